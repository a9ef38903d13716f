"""What `spikes` skips in healthy runs of the recipes, what it saves of a poisoned one, and what it costs a step."""

import argparse
import logging
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import scaletrain as st
from common import hardware, spread, start_ranks
from scaletrain.config.loading import load_config
from scaletrain.distributed.world import World
from scaletrain.recipes.gpt import GPT
from scaletrain.trainer.tasks import task_class

CONFIGS = Path(__file__).parent.parent / "configs"
POISONED_STEP = 50


class PoisonedGPT(GPT):
    """One batch has a loss and a gradient that are ten thousand times too large."""

    def loss(self, batch, ctx):
        loss = super().loss(batch, ctx)
        if ctx.step + 1 == POISONED_STEP:
            return 1e4 * loss
        return loss


def settings(recipe: str, folder: str, *changes: str) -> st.Config:
    output_dir = World().on_main(lambda: folder)
    return load_config(CONFIGS / f"{recipe}.json", [f"output_dir={output_dir}", "precision=fp32", *changes])


def train(recipe: str, *changes: str, task: type[st.Task] | None = None) -> st.Result:
    with tempfile.TemporaryDirectory() as folder:
        return st.train(settings(recipe, folder, *changes), task)


def healthy(recipe: str) -> str:
    result = train(recipe, "spikes=true")
    skipped = result.metrics["spikes/skipped_updates"]
    return f"{recipe}, {result.step} steps: {skipped} skipped, {result.metrics['spikes/rollbacks']} rollback(s)"


def poisoned() -> list[str]:
    """Without clipping, which would hide most of this poison."""
    unclipped = ["optimizer.clip_norm=null", "steps=300"]
    clean = train("gpt", *unclipped).metrics["val/loss"]
    lines = []
    for switch in ("spikes=false", "spikes=true", "spikes.rollback=true"):
        loss = train("gpt", *unclipped, switch, task=PoisonedGPT).metrics["val/loss"]
        lines.append(f"poisoned gpt, {switch}: {loss / clean:.4f} of the clean run's validation loss, {clean:.4f}")
    return lines


def step_seconds(recipe: str, watching: bool) -> float:
    times = []

    class Clock(st.Callback):
        def after_step(self, trainer):
            times.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        config = settings(recipe, folder, "steps=150", f"spikes={watching}")

        class Timed(task_class(config)):
            def callbacks(self):
                return [Clock()]

        st.train(config, Timed)
    return statistics.median(np.diff(times[100:]))  # once the window is full


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--recipes", default="gpt,gan,vqgan,contrastive,super-resolution")
    parser.add_argument("--parts", default="healthy,poisoned,cost")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    start_ranks(args.ranks)
    logging.getLogger("scaletrain").setLevel(logging.WARNING)
    world = World()

    def say(*lines: str) -> None:
        if world.is_main:
            print(*lines, sep="\n", flush=True)

    say(hardware(world.device, args.ranks))
    if "healthy" in args.parts:
        for recipe in args.recipes.split(","):
            say(healthy(recipe))
    if "poisoned" in args.parts:
        say(*poisoned())
    if "cost" in args.parts:
        for recipe in ("gpt", "gan"):
            ratios = [step_seconds(recipe, True) / step_seconds(recipe, False) for _ in range(args.turns)]
            say(f"{recipe}: a step takes {spread(ratios)} of the time without spikes")


if __name__ == "__main__":
    main()
