"""Step time of scaletrain beside a hand-tuned raw DDP loop, in turns, on the same GPT and the same batches."""

import argparse
import logging
import shutil
import tempfile
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Subset

import scaletrain as st
from common import hardware, spread, start_ranks
from scaletrain.cluster.device import DTYPES, default_workers, synchronize
from scaletrain.cluster.world import World
from scaletrain.recipes.gpt import GPT

WARM_UP = 5  # steps that are not timed


class Work(GPT):
    """The GPT recipe over a fixed list of windows, with a clock."""

    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        super().__init__(options.text, options.layers, options.heads, options.width, options.context)
        self.steps, self.batch, self.device = WARM_UP + options.steps + 1, options.batch, device
        self.marks: list[float] = []

    def data(self) -> dict[str, st.Data]:
        windows = super().data()["train"].dataset
        chosen = torch.randint(len(windows), (self.steps * self.batch,), generator=torch.Generator().manual_seed(0))
        return {"train": st.Data(Subset(windows, chosen.tolist()), shuffle=False)}

    def train_step(self, step: st.Step) -> None:
        self.tick(step.index)
        super().train_step(step)

    def tick(self, step: int) -> None:
        if step in (WARM_UP, self.steps - 1):
            synchronize(self.device)
            self.marks.append(time.perf_counter())

    def milliseconds(self) -> float:
        return 1000 * (self.marks[1] - self.marks[0]) / (self.steps - 1 - WARM_UP)


def raw_ddp(work: Work, options: argparse.Namespace, world: World) -> float:
    """Fused AdamW, no_sync, bucket views, pinned prefetching, and no host sync at all. Returns the last loss."""
    device, micro, cuda = world.device, options.micro, world.device.type == "cuda"
    torch.manual_seed(0)
    model = DistributedDataParallel(work.build().to(device), gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, fused=True)
    dataset, rounds = work.data()["train"].dataset, options.batch // (micro * world.size)
    own = [range(start, start + micro) for start in range(world.rank * micro, len(dataset), world.size * micro)]
    workers = default_workers(device, world.cores)
    batches = iter(DataLoader(dataset, batch_sampler=own, num_workers=workers, pin_memory=cuda))
    for step in range(work.steps):
        work.tick(step)
        total = torch.zeros((), device=device)
        for turn in range(rounds):
            batch = next(batches).to(device, non_blocking=True)
            model.require_backward_grad_sync = turn == rounds - 1
            with torch.autocast(device.type, DTYPES[options.precision], enabled=options.precision != "fp32"):
                loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten()) / rounds
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    dist.all_reduce(total)
    return total.item() / world.size


def through_scaletrain(work: Work, options: argparse.Namespace, world: World, backend: str) -> float:
    folder = world.on_main(tempfile.mkdtemp)
    config = {"output_dir": folder, "backend": backend, "precision": options.precision, "steps": work.steps}
    config |= {"batch_size": options.batch, "micro_batch_size": options.micro}
    loss = st.train(config | {"optimizer": {"lr": options.lr, "clip_norm": 1.0}}, work).metrics["gpt/loss"]
    world.on_main(lambda: shutil.rmtree(folder))
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"ranks": 2, "turns": 7, "steps": 40, "batch": 32, "micro": 4}
    for name, default in (sizes | {"layers": 4, "heads": 4, "width": 128, "context": 64}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--backends", default="ddp", help="separated by commas")
    parser.add_argument("--text")
    options = parser.parse_args()
    if options.batch % (options.micro * options.ranks):
        parser.error("the raw loop needs --batch to be a multiple of --micro times --ranks")
    start_ranks(options.ranks)
    logging.getLogger("scaletrain").setLevel(logging.WARNING)
    world = World()
    world.require_process_group()

    names = ["raw DDP", *options.backends.split(",")]
    times: dict[str, list[float]] = {name: [] for name in names}
    losses = {}
    for turn in range(options.turns):
        for name in names[:: -1 if turn % 2 else 1]:
            work = Work(options, world.device)
            raw = name == names[0]
            losses[name] = raw_ddp(work, options, world) if raw else through_scaletrain(work, options, world, name)
            times[name].append(work.milliseconds())
    if world.is_main:
        print(f"{hardware(world.device, world.size)}, {options.precision}; median and range of {options.turns} turns")
        print(f"{'':15}{'ms per step':28}{'speed against raw DDP':24}last loss")
        for name in names:
            speeds = [raw / own for raw, own in zip(times[names[0]], times[name], strict=True)]
            print(f"{name:15}{spread(times[name], 1):28}{spread(speeds):24}{losses[name]:.5f}")
    tolerance = 1e-3 if options.precision == "fp32" else 2e-2
    assert all(abs(loss - losses[names[0]]) < tolerance for loss in losses.values()), "the loops didn't learn alike"


if __name__ == "__main__":
    main()
