"""Overhead and memory from step 1,000 to 10,000, and start-up and resume with a dataset of 100M examples."""

import argparse
import json
import logging
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import scaletrain as st
from common import hardware, start_ranks
from scaletrain.distributed.world import World


class Huge:
    def __len__(self) -> int:
        return 10**8

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.full((8,), index / 1e8)


class Tiny(st.Task):
    """So small that a step is all overhead."""

    first_step_at = 0.0

    def models(self) -> dict[str, st.Model]:
        return {"net": st.Model(lambda: nn.Linear(8, 8))}

    def data(self) -> dict[str, st.Data]:
        return {"train": st.Data(Huge())}

    def loss(self, batch: torch.Tensor, ctx: st.Context) -> torch.Tensor:
        self.first_step_at = self.first_step_at or time.perf_counter()
        return ctx.models["net"](batch).square().mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--backends", default="ddp", help="separated by commas")
    options = parser.parse_args()
    start_ranks(options.ranks)
    logging.getLogger("scaletrain").setLevel(logging.ERROR)
    world, lines = World(), []
    for backend in options.backends.split(","):
        folder, starts = Path(world.on_main(tempfile.mkdtemp)), []
        for steps in (10_000, 10_001):
            start, task = time.perf_counter(), Tiny()
            config = {"output_dir": folder, "backend": backend, "steps": steps, "batch_size": 8}
            st.train(config | {"checkpoint": {"every_steps": 500}}, task)
            starts.append(task.first_step_at - start)
        if world.is_main:
            rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
            for step in (1000, 10_000):
                near = [row for row in rows if step - 500 < row["step"] <= step]
                milliseconds = 1000 * statistics.median(row["speed/step_seconds"] for row in near)
                memory = near[-1]["memory/process_rss_bytes"] / 2**20
                lines.append(f"{backend}, step {step:,}: {milliseconds:.2f} ms a step, {memory:.1f} MiB")
            lines.append(f"{backend}: {starts[0]:.2f} s to the first step, and {starts[1]:.2f} s on a resume")
            shutil.rmtree(folder)
    if world.is_main:
        print("\n".join([hardware(world.device, world.size), *lines]))


if __name__ == "__main__":
    main()
