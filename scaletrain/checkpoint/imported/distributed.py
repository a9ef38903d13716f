"""Reads the files of `torch.distributed.checkpoint`, in which each tensor is a set of boxes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from scaletrain.checkpoint.imported.source import Shape, Stored
from scaletrain.checkpoint.imported.trees import with_stored
from scaletrain.checkpoint.imported.unpickling import load_metadata, load_torch
from scaletrain.errors import UsageError

METADATA = ".metadata"


@dataclass(frozen=True)
class _Item:
    """A range of a file's bytes that `torch.save` wrote."""

    file: Path
    offset: int
    length: int

    def load(self) -> Any:
        with self.file.open("rb") as file:
            file.seek(self.offset)
            return load_torch(self.file, file.read(self.length))


@dataclass(frozen=True)
class _Box:
    """One rank's part of a tensor."""

    offsets: Shape
    sizes: Shape
    item: _Item


def read_tree(folder: Path) -> dict[Any, Any]:
    """The nested dict that was saved, with a Stored for each tensor."""
    if not (folder / METADATA).is_file():
        raise UsageError(f"{folder / METADATA} is missing. Copy hidden files too. An unfinished save has none.")
    metadata = load_metadata(folder / METADATA).fields
    items = _items(folder, metadata["storage_data"])
    paths = metadata.get("planner_data") or {}
    tree: dict[Any, Any] = {}
    for key, described in metadata["state_dict_metadata"].items():
        if described.fields:
            value = _tensor(folder, key, described.fields, items)
        else:
            value = with_stored(items[key, None].load())
        *parents, last = paths.get(key, (key,))
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = value
    return _with_lists(tree)


def _items(folder: Path, storage: dict[Any, Any]) -> dict[tuple[str, Shape | None], _Item]:
    """By key and by the offsets of the box. Every file is checked to be there, and long enough."""
    items = {}
    needed: dict[Path, int] = {}
    for index, place in storage.items():
        name = place.fields["relative_path"]
        if Path(name).name != name:
            raise UsageError(f"{folder / METADATA} points to {name!r}, which is not a file in its own folder.")
        if place.fields.get("transform_descriptors"):
            raise UsageError(f"{folder / name} is compressed or encrypted. Save it without extensions.")
        item = _Item(folder / name, place.fields["offset"], place.fields["length"])
        items[index.fields["fqn"], index.fields.get("offset")] = item
        needed[item.file] = max(needed.get(item.file, 0), item.offset + item.length)
    for file, size in needed.items():
        if not file.is_file():
            raise UsageError(f"{file} is missing. Copy every rank's file.")
        if file.stat().st_size < size:
            raise UsageError(f"{file} is truncated: {file.stat().st_size:,} of {size:,} bytes. Was it copied whole?")
    return items


def _tensor(folder: Path, key: str, fields: dict[str, Any], items: dict[tuple[str, Shape | None], _Item]) -> Stored:
    shape = tuple(fields["size"])
    boxes = []
    for chunk in fields["chunks"]:
        offsets, sizes = chunk.fields["offsets"], chunk.fields["sizes"]
        if math.prod(sizes):
            boxes.append(_Box(offsets, sizes, items[key, offsets]))
    if sum(math.prod(box.sizes) for box in boxes) != math.prod(shape):
        raise UsageError(f"The parts of {key} in {folder} don't add up to its shape. Did every rank save?")
    return Stored(shape, partial(_read_range, shape, boxes))


def _read_range(shape: Shape, boxes: Sequence[_Box], start: int, stop: int) -> torch.Tensor:
    """Only the boxes in the rows from `start` to `stop` are read."""
    if start == stop:
        return torch.empty(0)
    if not shape:
        return boxes[0].item.load().detach().reshape(1)
    row_size = math.prod(shape[1:])
    first_row = start // row_size
    end_row = math.ceil(stop / row_size)
    rows = None
    for box in boxes:
        low = max(first_row, box.offsets[0])
        high = min(end_row, box.offsets[0] + box.sizes[0])
        if low >= high:
            continue
        values = box.item.load().detach()
        if rows is None:
            rows = torch.empty(end_row - first_row, *shape[1:], dtype=values.dtype)
        columns = [slice(at, at + size) for at, size in zip(box.offsets[1:], box.sizes[1:], strict=True)]
        place = (slice(low - first_row, high - first_row), *columns)
        rows[place] = values[low - box.offsets[0] : high - box.offsets[0]]
    assert rows is not None
    skipped = first_row * row_size
    return rows.reshape(-1)[start - skipped : stop - skipped]


def _with_lists(node: Any) -> Any:
    """In a path, a list's places are numbers, and a dict's keys are always text."""
    if not isinstance(node, dict):
        return node
    if node and node.keys() == set(range(len(node))):
        return [_with_lists(node[place]) for place in range(len(node))]
    return {key: _with_lists(value) for key, value in node.items()}
