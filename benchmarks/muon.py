"""How evenly Muon's work is spread over the ranks, and with --text what it does for the GPT recipe's loss.

The work is the time inside `Muon.step` on the busiest rank, as a share of that of plain torch's Muon over all the same
matrices, which every rank steps in turn with the run. On a CPU it is the thread's CPU time, so ranks may share cores.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import scaletrain as st
from common import hardware, spread, start_ranks
from scaletrain.distributed.device import synchronize
from scaletrain.distributed.world import World
from scaletrain.recipes.gpt import GPT, Transformer

CONFIGS = Path(__file__).parent.parent / "configs"
WARM_UP = 1  # steps


class Stopwatch(st.Callback):
    """Adds up the time in any Muon's step. After each step of the run, it times plain torch's as well."""

    def __init__(self, shape: dict[str, int], device: torch.device) -> None:
        self.device = device
        self.turns: list[tuple[float, float]] = []  # this rank's seconds in a step of the run, and plain torch's
        self._seconds = 0.0
        matrices = [tensor for tensor in Transformer(**shape).to(device).blocks.parameters() if tensor.ndim == 2]
        for matrix in matrices:
            matrix.grad = torch.randn_like(matrix)
        self._plain = torch.optim.Muon(matrices)

    def __enter__(self) -> "Stopwatch":
        self._hooks = [register_optimizer_step_pre_hook(self._start), register_optimizer_step_post_hook(self._stop)]
        return self

    def __exit__(self, *_: Any) -> None:
        for hook in self._hooks:
            hook.remove()

    def after_step(self, trainer: st.Trainer) -> None:
        ours = self._seconds
        self._plain.step()
        self.turns.append((ours, self._seconds - ours))
        self._seconds = 0.0

    def _start(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if isinstance(optimizer, torch.optim.Muon):
            self._seconds -= self._now()

    def _stop(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if isinstance(optimizer, torch.optim.Muon):
            self._seconds += self._now()

    def _now(self) -> float:
        if self.device.type == "cpu":
            return time.thread_time()
        synchronize(self.device)
        return time.perf_counter()


def work(world: World, backend: str, options: argparse.Namespace, folder: Path) -> str:
    shape = {"layers": options.layers, "heads": 4, "width": options.width, "context": 16}
    changes = {"task_args": shape, "steps": WARM_UP + options.turns, "batch_size": world.size, "backend": backend}
    with Stopwatch(shape, world.device) as stopwatch:

        class Timed(GPT):
            def callbacks(self) -> list[st.Callback]:
                return [stopwatch]

        layers = [CONFIGS / "gpt-muon.json", changes, {"output_dir": folder / backend, "precision": "fp32"}]
        st.train(layers, Timed)
    shares = []
    for turn in zip(*world.all_gather(stopwatch.turns[WARM_UP:]), strict=True):
        busiest = max(ours for ours, _ in turn)
        shares.append(busiest / (sum(plain for _, plain in turn) / world.size))
    return f"{backend}: the busiest rank orthogonalises for {spread(shares)} of one process's time"


def loss(recipe: str, options: argparse.Namespace, folder: Path) -> str:
    """With the settings of benchmarks/quality.py."""
    changes = {
        "output_dir": folder / recipe,
        "backend": options.backends[0],
        "precision": "fp32",
        "task_args": {"text": str(options.text)},
        "steps": options.steps,
        "batch_size": 12,
        "optimizer": {"schedule": {"type": "cosine", "warmup_steps": 100, "min_factor": 0.05}},
        "eval": {"every_steps": None},
    }
    result = st.train([CONFIGS / f"{recipe}.json", changes])
    return f"{recipe}.json: validation loss {result.metrics['val/loss']:.3f} after {options.steps} steps"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=["fsdp", "zero2", "ddp"], help="--text takes the first")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--text", type=Path, help="tiny Shakespeare: compare the losses, and time nothing")
    parser.add_argument("--steps", type=int, default=2000, help="for --text")
    options = parser.parse_args()
    start_ranks(options.ranks)
    world = World()
    with tempfile.TemporaryDirectory() as own_folder:
        folder = Path(world.on_main(lambda: own_folder))
        if options.text:
            lines = [loss(recipe, options, folder) for recipe in ("gpt", "gpt-muon")]
        else:
            lines = [work(world, backend, options, folder) for backend in options.backends]
    if world.is_main:
        print(hardware(world.device, world.size), *lines, sep="\n")


if __name__ == "__main__":
    main()
