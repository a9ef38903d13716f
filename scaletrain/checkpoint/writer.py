"""One rank's file of a checkpoint, and the manifest that joins all ranks' files."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path

import torch

from scaletrain.checkpoint.manifest import Manifest, Progress, StoredFile, StoredTensor, pack_ranges
from scaletrain.checkpoint.tensorfile import Entry, dtype_code, write_tensors
from scaletrain.pieces import Columns, Piece

Counters = dict[str, dict[str, int | float]]
Read = Callable[[Piece, int, int], torch.Tensor]  # a piece's elements from a start to a stop


@dataclass(frozen=True)
class Receipt:
    """What one rank wrote."""

    file: StoredFile
    ranges: list[tuple[str, str, tuple[int, ...], int, int]]  # key, dtype, whole shape, start, length
    counters: Counters


def own_share(pieces: Iterable[Piece]) -> list[Piece]:
    """The flat ranges that this rank writes. Replicas lay their pieces end to end, and each takes an equal run."""
    by_replicas: dict[int, list[Piece]] = defaultdict(list)
    share = []
    for piece in sorted(pieces, key=lambda piece: piece.key):
        if piece.columns:
            share.append(_equal_rows(piece, piece.columns))
        else:
            by_replicas[piece.replicas].append(piece)
    for replicas, group in by_replicas.items():
        share += _equal_run(group, replicas)
    return share


def _equal_rows(piece: Piece, columns: Columns) -> Piece:
    """This rank's part of the rows of `piece`, which its replicas all hold."""
    rows = piece.view.detach().view(-1, columns.width)
    first = len(rows) * piece.replica // piece.replicas
    last = len(rows) * (piece.replica + 1) // piece.replicas
    start = piece.start + first * columns.width * columns.slices
    return replace(piece, start=start, view=rows[first:last].view(-1))


def _equal_run(pieces: list[Piece], replicas: int) -> list[Piece]:
    """This rank's part of `pieces`, which `replicas` ranks all hold."""
    total = sum(piece.view.numel() for piece in pieces)
    replica = pieces[0].replica
    # The run's bounds, counted from the start of the piece at hand.
    first = total * replica // replicas
    last = total * (replica + 1) // replicas
    run = []
    for piece in pieces:
        numel = piece.view.numel()
        start = max(first, 0)
        stop = min(last, numel)
        if start < stop or not prod(piece.shape):  # a tensor without elements must reach the manifest too
            view = piece.view.detach().reshape(-1)[start : max(start, stop)]
            run.append(replace(piece, start=piece.start + start, view=view))
        first -= numel
        last -= numel
    return run


def _read_view(piece: Piece, start: int, stop: int) -> torch.Tensor:
    return piece.view[start:stop]


def write_share(
    folder: Path, rank: int, share: Sequence[Piece], counters: Counters, read: Read = _read_view
) -> Receipt:
    """Write and sync one rank's file. For a piece with `columns`, `read` must give the range that it is traded for."""
    path = folder / f"rank-{rank:05d}.safetensors"
    entries = [_entry(piece, read) for piece in share if len(piece.view)]
    header_crc = write_tensors(path, entries, checksums=True)
    file = StoredFile(name=path.name, bytes=path.stat().st_size, header_crc32=header_crc)
    ranges = []
    for piece in share:
        dtype = dtype_code(piece.view.dtype, piece.key)
        ranges.append((piece.key, dtype, piece.shape, stored_start(piece), len(piece.view)))
    return Receipt(file, ranges, counters)


def build_manifest(progress: Progress, receipts: Sequence[Receipt]) -> Manifest:
    """Join what all ranks wrote. Raises UsageError unless they cover every tensor exactly once."""
    kinds: dict[str, tuple[str, tuple[int, ...]]] = {}
    held: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
    counters: Counters = {}
    for index, receipt in enumerate(receipts):
        counters.update(receipt.counters)
        for key, dtype, shape, start, length in receipt.ranges:
            kinds[key] = dtype, shape
            if length:
                held[key].append((start, length, index))
    tensors = {}
    for key, (dtype, shape) in sorted(kinds.items()):
        ranges = pack_ranges(key, held[key], prod(shape))
        tensors[key] = StoredTensor(dtype=dtype, shape=list(shape), ranges=ranges)
    files = [receipt.file for receipt in receipts]
    return Manifest(**dict(progress), counters=counters, files=files, tensors=tensors)


def stored_start(piece: Piece) -> int:
    """Files hold ranges. So the ranks that have the columns of some rows each store an equal range of those rows."""
    if piece.columns:
        return piece.start + piece.columns.slice * len(piece.view)
    return piece.start


def _entry(piece: Piece, read: Read) -> Entry:
    return Entry(piece.key, piece.view.dtype, (len(piece.view),), partial(read, piece))
