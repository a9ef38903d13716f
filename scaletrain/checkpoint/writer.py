"""One rank's file of a checkpoint, and the manifest that joins all ranks' files."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

from scaletrain.checkpoint.manifest import Manifest, Progress, StoredFile, StoredTensor, pack_ranges
from scaletrain.checkpoint.tensorfile import Entry, dtype_code, write_tensors
from scaletrain.pieces import Piece

Counters = dict[str, dict[str, int | float]]


@dataclass(frozen=True)
class Receipt:
    """What one rank wrote."""

    file: StoredFile
    ranges: list[tuple[str, str, tuple[int, ...], int, int]]  # key, dtype, whole shape, start, length
    counters: Counters


def own_share(pieces: Iterable[Piece]) -> list[Piece]:
    """The flat ranges that this rank writes. Replicas lay their pieces end to end, and each takes an equal run."""
    by_replicas: dict[int, list[Piece]] = defaultdict(list)
    for piece in sorted(pieces, key=lambda piece: piece.key):
        by_replicas[piece.replicas].append(piece)
    share = []
    for replicas, group in by_replicas.items():
        total = sum(piece.view.numel() for piece in group)
        first, last = (total * turn // replicas for turn in (group[0].replica, group[0].replica + 1))
        for piece in group:
            start, stop = max(first, 0), min(last, piece.view.numel())
            if start < stop or not prod(piece.shape):
                view = piece.view.detach().reshape(-1)[start : max(start, stop)]
                share.append(replace(piece, start=piece.start + start, view=view))
            first, last = first - piece.view.numel(), last - piece.view.numel()
    return share


def write_share(folder: Path, rank: int, share: Sequence[Piece], counters: Counters) -> Receipt:
    path = folder / f"rank-{rank:05d}.safetensors"
    header_crc = write_tensors(path, [_entry(piece) for piece in share if len(piece.view)], checksums=True)
    return Receipt(
        StoredFile(name=path.name, bytes=path.stat().st_size, header_crc32=header_crc),
        [(p.key, dtype_code(p.view.dtype, p.key), p.shape, p.start, len(p.view)) for p in share],
        counters,
    )


def build_manifest(progress: Progress, receipts: Sequence[Receipt]) -> Manifest:
    kinds: dict[str, tuple[str, tuple[int, ...]]] = {}
    held: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
    for index, receipt in enumerate(receipts):
        for key, dtype, shape, start, length in receipt.ranges:
            kinds[key] = dtype, shape
            if length:
                held[key].append((start, length, index))
    return Manifest(
        **dict(progress),
        counters={name: values for receipt in receipts for name, values in receipt.counters.items()},
        files=[receipt.file for receipt in receipts],
        tensors={
            key: StoredTensor(dtype=dtype, shape=list(shape), ranges=pack_ranges(key, held[key], prod(shape)))
            for key, (dtype, shape) in sorted(kinds.items())
        },
    )


def _entry(piece: Piece) -> Entry:
    return Entry(piece.key, piece.view.dtype, (len(piece.view),), lambda start, stop: piece.view[start:stop])
