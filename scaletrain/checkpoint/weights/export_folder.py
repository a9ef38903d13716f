"""Which files in a folder an earlier export wrote, so that the next one replaces those and nothing else.

Each weight file carries a mark: the checkpoint that it came from, and a checksum of each small file written with it.
"""

import json
import pickle
import re
import zipfile
import zlib
from collections.abc import Collection, Mapping
from itertools import pairwise
from pathlib import Path

import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from scaletrain.checkpoint.tensorfile import DTYPES
from scaletrain.checkpoint.weights.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, DIFFUSERS_ADAPTER_WEIGHTS
from scaletrain.errors import UsageError, abridge

MARK_KEY = "scaletrain"  # in a safetensors file's metadata; a torch file has the mark as its zip comment
_SAFETENSORS = re.compile(r"(diffusion_pytorch_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_BIN = re.compile(r"(diffusion_)?pytorch_model\.bin(\.index\.json)?")
_TORCH = re.compile(r"model\.pt|optimizer(-.+)?\.pt")
_INDEX = "model.safetensors.index.json"


class Mark(BaseModel):
    """What an exported weight file records of itself: its checkpoint, and the small files written beside it."""

    source: str
    files: dict[str, int]  # CRC-32 by name


def read_mark(path: Path) -> Mark | None:
    """A weight file's mark, or None if it has none or can't be read."""
    try:
        if path.suffix == ".pt":
            with zipfile.ZipFile(path) as archive:
                return Mark.model_validate_json(archive.comment)
        with safe_open(path, "pt") as file:
            return Mark.model_validate_json((file.metadata() or {}).get(MARK_KEY, ""))
    except (OSError, ValueError, SafetensorError, zipfile.BadZipFile):
        return None


def outdated_files(
    folder: Path, source: str, small: Mapping[str, bytes], large: Collection[str], names: list[str], overwrite: bool
) -> list[Path]:
    """What must go once the `small` and `large` files are written. Refuses if that would cost someone else's file.

    `names` are those of the model's tensors.
    """
    present = _listing(folder, [*small, *large])
    ours = _marked_files(folder, present) or _unmarked_export(folder, present, small, names)
    new = {*small, *large}
    as_safetensors = any(_SAFETENSORS.fullmatch(name) for name in large)
    # A loader would take one of these for the new weights, or the new weights for them.
    rivals = {name for name in present if _SAFETENSORS.fullmatch(name)}
    if not as_safetensors:
        rivals |= {name for name in present if _BIN.fullmatch(name)}
    in_the_way = (rivals | new.intersection(present)) - ours.keys()
    identical = {name for name in in_the_way if name in small and _content(folder / name) == small[name]}
    foreign = sorted(in_the_way - identical)
    if foreign and not overwrite:
        raise UsageError(
            f"{folder} holds {abridge(foreign)}, which no export wrote or which changed since. Nothing was written. "
            "Export to another folder, or pass --overwrite to give those files up."
        )
    # The same checkpoint in the other format, or its optimizer, still fits the new files.
    outdated = {name for name, origin in ours.items() if origin != source}
    if as_safetensors:
        outdated |= rivals.intersection(ours)
    return [folder / name for name in sorted((outdated | in_the_way) - new)]


def differing_exports(first: Path, second: Path) -> bool:
    """Whether two weight files may hold different weights, as far as their marks tell."""
    first_mark = read_mark(first)
    second_mark = read_mark(second)
    return first_mark is None or second_mark is None or first_mark.source != second_mark.source


def _listing(folder: Path, new: list[str]) -> list[str]:
    """The folder's files and those in the folders below it that hold an adapter, or will."""
    places = {folder}
    places.update((folder / name).parent for name in new)
    places.update(path.parent for path in folder.glob(f"*/{ADAPTER_CONFIG}"))
    paths: list[Path] = []
    for place in places:
        if place.is_dir():
            paths += place.iterdir()
    return [path.relative_to(folder).as_posix() for path in paths if not path.is_dir()]


def _marked_files(folder: Path, present: list[str]) -> dict[str, str]:
    """The files that a mark vouches for, each with the checkpoint that it came from."""
    ours = {}
    for name in present:
        if not _is_export_name(name):
            continue
        mark = read_mark(folder / name)
        if mark is None:
            continue
        ours[name] = mark.source
        for small, checksum in mark.files.items():
            if small in present and zlib.crc32(_content(folder / small) or b"") == checksum:
                ours[small] = mark.source
    return ours


def _is_export_name(name: str) -> bool:
    """A weight file that the user has renamed, to keep it, is theirs."""
    adapter = Path(name).name in (ADAPTER_WEIGHTS, DIFFUSERS_ADAPTER_WEIGHTS)
    return bool(adapter or _SAFETENSORS.fullmatch(name) or _TORCH.fullmatch(name))


def _unmarked_export(folder: Path, present: list[str], small: Collection[str], names: list[str]) -> dict[str, str]:
    """The first release marked nothing. Its files are known by how it wrote them, and their source is unknown."""
    ours = [name for name in present if _TORCH.fullmatch(name) and _saved_to_a_stream(folder / name, names)]
    if "model.safetensors" in present and _in_module_order(folder / "model.safetensors", names):
        ours.append("model.safetensors")
    if _INDEX in present:
        ours += _shards_in_module_order(folder / _INDEX, names)
    if not any(name.startswith("model") for name in ours):
        return {}
    beside = [name for name in present if name in small or name == ADAPTER_WEIGHTS]
    return dict.fromkeys(ours + beside, "")


def _saved_to_a_stream(path: Path, names: list[str]) -> bool:
    """Given a path, as it usually is, torch.save names the archive inside after it."""
    try:
        with zipfile.ZipFile(path) as archive:
            if "archive/data.pkl" not in archive.namelist():
                return False
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, pickle.UnpicklingError, zipfile.BadZipFile):
        return False
    # A state dict from a module is an OrderedDict.
    return type(content) is dict and list(content) in (names, ["state", "param_groups"])


def _in_module_order(path: Path, names: list[str]) -> bool:
    """The safetensors library sorts the tensors of a dtype by name."""
    try:
        with safe_open(path, "pt") as file:
            dtypes = {name: file.get_slice(name).get_dtype() for name in file.offset_keys()}
            metadata = file.metadata()
    except (OSError, SafetensorError):
        return False
    if metadata != {"format": "pt"} or not set(dtypes.values()) <= DTYPES.keys():
        return False
    stored = list(dtypes)
    expected = [name for name in names if name in dtypes]
    expected.sort(key=lambda name: -DTYPES[dtypes[name]].itemsize)
    unsorted = any(dtypes[earlier] == dtypes[later] and earlier > later for earlier, later in pairwise(stored))
    return stored == expected and unsorted


def _shards_in_module_order(index: Path, names: list[str]) -> list[str]:
    """The libraries sort an index by name, and end it with a newline."""
    try:
        text = index.read_text("utf-8")
        weight_map = dict(json.loads(text)["weight_map"])
    except (OSError, ValueError, KeyError, TypeError):
        return []
    in_order = list(weight_map) == [name for name in names if name in weight_map]
    formatted_as_ours = text.startswith('{\n  "metadata": {\n    "total_size"') and text.endswith("}")
    if not (weight_map and in_order and formatted_as_ours):
        return []
    shards = {name for name in map(str, weight_map.values()) if _SAFETENSORS.fullmatch(name)}
    return [index.name, *(name for name in shards if (index.parent / name).exists())]


def _content(path: Path) -> bytes | None:
    if not path.is_file():
        return None
    return path.read_bytes()
