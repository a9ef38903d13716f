"""How long a save holds up training, beside Accelerate's `save_state`, for 100M parameters under AdamW."""

import argparse
import logging
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

import scaletrain as st
from common import hardware, spread, start_ranks
from scaletrain.checkpoint.staging import Staging
from scaletrain.distributed.device import synchronize
from scaletrain.distributed.world import World

WIDTH = 2048


def build() -> nn.Module:
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(24)))


class Timed(st.Task):
    def __init__(self, world: World) -> None:
        self.world = world
        self.spans: list[tuple[float, float]] = []

    def models(self) -> dict[str, st.Model]:
        return {"net": st.Model(build)}

    def data(self) -> dict[str, st.Data]:
        return {"train": st.Data(torch.randn(4096, WIDTH))}

    def loss(self, batch: torch.Tensor, ctx: st.Context) -> torch.Tensor:
        return ctx.models["net"](batch).square().mean()

    def train_step(self, step: st.Step) -> None:
        start = time.perf_counter()
        super().train_step(step)
        synchronize(self.world.device)
        self.spans.append((start, time.perf_counter()))


def accelerate_stalls(folder: Path, world: World, saves: int) -> list[float]:
    accelerator = Accelerator(cpu=world.device.type == "cpu")
    model = build()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), fused=True))
    stalls = []
    for turn in range(saves):
        accelerator.backward(model(torch.randn(2, WIDTH, device=world.device)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        synchronize(world.device)
        start = time.perf_counter()
        accelerator.save_state(str(folder / f"accelerate-{turn}"))
        stalls.append(max(world.all_gather(time.perf_counter() - start)))
        world.on_main(lambda turn=turn: shutil.rmtree(folder / f"accelerate-{turn}"))
    accelerator.free_memory()
    return stalls


def scaletrain_stalls(folder: Path, world: World, options: argparse.Namespace) -> tuple[list[float], list[float]]:
    """For each save: how long the training thread stood still, and all the time lost until the next save."""
    task, every, waits, wait = Timed(world), options.every, [], Staging.wait_for_copy

    def timed_wait(staging: Staging) -> None:  # the next update waits if its optimizer's state is still being copied
        start = time.perf_counter()
        wait(staging)
        waits.append(time.perf_counter() - start)

    Staging.wait_for_copy = timed_wait
    config = {"output_dir": folder / "run", "backend": options.backend, "steps": every * (options.saves + 1)}
    config |= {"batch_size": 2 * world.size, "optimizer": {"lr": 1e-6}}
    st.train(config | {"checkpoint": {"every_steps": every, "keep": 1}}, task)
    spans, saves = task.spans, range(every, len(task.spans), every)
    usual = statistics.median(spans[step][1] - spans[step - 1][1] for step in range(2, every))
    pauses = [max(world.all_gather(spans[step][0] - spans[step - 1][1] + waits[step])) for step in saves]
    return pauses, [spans[step + every - 1][1] - spans[step - 1][1] - every * usual for step in saves]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--saves", type=int, default=5)
    parser.add_argument("--every", type=int, default=10, help="steps between saves; enough for one to finish")
    parser.add_argument("--backend", default="ddp")
    options = parser.parse_args()
    start_ranks(options.ranks)
    logging.getLogger("scaletrain").setLevel(logging.WARNING)
    world = World()
    folder = Path(world.on_main(tempfile.mkdtemp))
    theirs = accelerate_stalls(folder, world, options.saves)
    pauses, losses = scaletrain_stalls(folder, world, options)
    world.on_main(lambda: shutil.rmtree(folder))
    if world.is_main:
        print(f"{hardware(world.device, world.size)}; seconds, median and range of {options.saves} saves")
        print(f"Accelerate save_state, pause   {spread(theirs, 3)}")
        print(f"scaletrain, pause              {spread(pauses, 3)}, the first {pauses[0]:.3f}")
        print(f"scaletrain, all time lost      {spread(losses, 3)}")
        print(f"ratio of the pauses            {statistics.median(pauses) / statistics.median(theirs):.3f}")


if __name__ == "__main__":
    main()
