"""A manifest's size, and the time to build it and to plan a load, for a simulated 70B model under AdamW."""

import argparse
import math
import time
from pathlib import Path

import torch

from scaletrain.checkpoint.manifest import Progress, StoredFile, StoredModel, decode_manifest
from scaletrain.checkpoint.reader import Checkpoint, plan_reads
from scaletrain.checkpoint.writer import Receipt, build_manifest, own_share
from scaletrain.pieces import Piece

EXAMPLE = Path(__file__).parent.parent / "tests/fixtures/format-1/checkpoints/step-00000003"
WIDTH, HIDDEN, KEYS, VOCABULARY = 8192, 28672, 1024, 128256
BLOCK = [(WIDTH,)] * 2 + [(WIDTH, WIDTH), (KEYS, WIDTH)] * 2 + [(HIDDEN, WIDTH)] * 2 + [(WIDTH, HIDDEN)]
SHAPES = {f"net/layers.{i // 9}.weight{i % 9}": s for i, s in enumerate(BLOCK * 80 + [(VOCABULARY, WIDTH)] * 2)}
MEMORY = torch.empty(2**31, device="meta")


def pieces(rank: int, shards: int, replicas: int) -> list[Piece]:
    """What FSDP gives `rank`: rows of every tensor, without the memory."""
    replica, place = divmod(rank, shards)
    held = []
    for name, shape in SHAPES.items():
        rows, row = -(-shape[0] // shards), math.prod(shape[1:])
        start, stop = (min(turn * rows, shape[0]) * row for turn in (place, place + 1))
        view = MEMORY[: stop - start]
        held += [Piece(name, slot, start, view, shape, replica, replicas) for slot in ("", "exp_avg", "exp_avg_sq")]
    return held


def receipt(rank: int, share: list[Piece]) -> Receipt:
    size = sum(piece.view.nbytes for piece in share)
    file = StoredFile(name=f"rank-{rank:05d}.safetensors", bytes=size, header_crc32=2**32 - 1)
    counters = {piece.name: {"step": 1000.0} for piece in share if not piece.start}
    return Receipt(file, [(p.key, "F32", p.shape, p.start, len(p.view)) for p in share], counters)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    ranks = parser.parse_args().ranks
    example = Checkpoint(EXAMPLE).manifest
    model = StoredModel(tensors={name.removeprefix("net/"): name for name in SHAPES})
    fields = {key: getattr(example, key) for key in Progress.model_fields}
    progress = Progress(**fields | {"models": {"net": model}, "optimizers": {}})
    print(f"{sum(map(math.prod, SHAPES.values())) / 1e9:.1f}B parameters in {len(SHAPES)} tensors, from {ranks} ranks")
    for title, shards in (("fsdp", ranks), ("hsdp in groups of 8", 8)):
        receipts = [receipt(rank, own_share(pieces(rank, shards, ranks // shards))) for rank in range(ranks)]
        start = time.perf_counter()
        raw = build_manifest(progress, receipts).encode()
        print(f"{title}: manifest of {len(raw) / 1e6:.2f} MB, built in {time.perf_counter() - start:.2f} s")
        for readers in (ranks, ranks * 3 // 4, 8):
            wanted = [(p.key, p.start, p.start + len(p.view)) for p in pieces(readers // 2, readers, 1)]
            start = time.perf_counter()
            plan = plan_reads(decode_manifest(raw), wanted)
            seconds = time.perf_counter() - start
            print(f"  one of {readers} ranks parses it and plans in {seconds:.2f} s, and opens {len(plan)} file(s)")


if __name__ == "__main__":
    main()
