"""How closely a mixture keeps to its shares, and what it and its loss by source cost beside a plain set."""

import argparse
import logging
import statistics
import tempfile
import time
from itertools import islice

import numpy as np
import torch
from torch import nn
from torch.utils.data import ConcatDataset

import scaletrain as st
from common import hardware, spread, start_ranks
from scaletrain.data.mixing.sampling import MixtureSampling
from scaletrain.data.order import Order, Position
from scaletrain.distributed.world import World

WEIGHTS = {"web": 67, "code": 21, "books": 9, "chat": 3}
BATCH = 32
STRETCH = 10_000


def network() -> nn.Module:
    layers = [nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True) for _ in range(2)]
    return nn.Sequential(*layers)


class Sequences(st.Task):
    def __init__(self, kind: str):
        self.kind = kind

    def models(self):
        return {"net": network}

    def data(self):
        sources = {name: list(torch.randn(256, 64, 128)) for name in WEIGHTS}
        if self.kind == "plain":
            return {"train": st.Data(ConcatDataset(sources.values()), per_rank=False)}
        return {"train": st.Mixture(sources, WEIGHTS, loss_by_source=self.kind == "by source")}

    def loss(self, batch, ctx):
        return (ctx.models["net"](batch) - batch).square().mean()


def step_seconds(kind: str, backend: str, micro_batch_size: int | None, steps: int) -> float:
    world = World()
    with tempfile.TemporaryDirectory() as own_folder:
        config = {
            "output_dir": world.on_main(lambda: own_folder),
            "backend": backend,
            "steps": steps,
            "batch_size": BATCH,
            "micro_batch_size": micro_batch_size,
            "loader": {"workers": 0},
        }
        times = []
        with st.Trainer(config, Sequences(kind)) as trainer:
            for step in trainer.steps():
                trainer.task.train_step(step)
                times.append(time.perf_counter())
        world.sum([0])
    return statistics.median(np.diff(times))


def worst_share_error() -> float:
    """Of any source, in any stretch of STRETCH among a million draws."""
    mixture = st.Mixture({name: range(10**6) for name in WEIGHTS}, WEIGHTS)
    sampling = MixtureSampling(mixture.layout, Order(len(mixture), 1000, True, False, 0), 0)
    batches = islice(sampling.batches(Position(0, 0, 0)), 1000)
    sources = np.concatenate([batch.indices for batch in batches]) // 10**6
    errors = []
    for number, weight in enumerate(WEIGHTS.values()):
        counts = np.cumsum(sources == number)
        shares = (counts[STRETCH:] - counts[:-STRETCH]) / STRETCH
        errors.append(np.abs(shares - weight / sum(WEIGHTS.values())).max())
    return max(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--backend", default="ddp")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    start_ranks(args.ranks)
    logging.getLogger("scaletrain").setLevel(logging.WARNING)
    world = World()

    lines = [
        hardware(world.device, args.ranks),
        f"worst error of a share in {STRETCH:,} draws: {worst_share_error():.4%}",
    ]
    for size in (None, BATCH // args.ranks):
        ratios: dict[str, list[float]] = {"mixed": [], "by source": []}
        for _ in range(args.turns):
            plain = step_seconds("plain", args.backend, size, args.steps)
            for kind, own in ratios.items():
                own.append(step_seconds(kind, args.backend, size, args.steps) / plain)
        lines += [
            f"micro_batch_size {size}, {kind}: {spread(own)} of a plain set's step" for kind, own in ratios.items()
        ]
    if world.is_main:
        print("\n".join(lines))


if __name__ == "__main__":
    main()
