"""What a step's control messages cost on up to 32 processes, and by a straight line, on 1,024 ranks.

The processes hold no model: a step is a sleep, as it is for a host that waits for its GPU.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import psutil
import torch

from scaletrain.distributed.device import usable_cores
from scaletrain.distributed.world import World
from scaletrain.launch.subprocesses import Note, run_in_subprocesses
from scaletrain.reporting.console import table

TARGET = 1024
FLAGS, COUNTS = [0.0] * 5, [1.0] * 2
ROW = {f"metric/{number}": 1.0 for number in range(20)}


def milliseconds(world: World, action: Callable[[], object], repeats: int) -> float:
    """Of one of many calls in a row, until the last rank is done."""
    world.sum([0])
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    return 1000 * max(world.all_gather(time.perf_counter() - start)) / repeats


def pause_in_a_step(world: World, steps: int, step_seconds: float) -> float:
    """The milliseconds that the worst rank spends on flags and counts which it reads a step after it sent them."""
    messages, pauses = [], []
    for _ in range(steps):
        start = time.perf_counter()
        for message in messages:
            message.result()
        messages = [world.broadcast_with_next_sum(FLAGS), world.start_sum(COUNTS)]
        pauses.append(time.perf_counter() - start)
        time.sleep(step_seconds)
    return 1000 * max(world.all_gather(statistics.median(pauses)))


def write_row(world: World) -> None:
    world.gather_on_main(ROW)
    world.on_main(lambda: ROW)


def measure(options: argparse.Namespace, note: Note) -> dict[str, float]:
    before = psutil.Process().num_fds()
    world = World()
    world.side_group("lockstep")
    return {
        "flags, if awaited": milliseconds(world, lambda: world.start_broadcast(FLAGS).result(), options.repeats),
        "counts, if awaited": milliseconds(world, lambda: world.sum(COUNTS), options.repeats),
        "both, a step late": pause_in_a_step(world, options.steps, options.step_seconds),
        "a row of metrics": milliseconds(world, partial(write_row, world), options.repeats),
        "rank 0's open files": psutil.Process().num_fds() - before,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", default="4,8,16,32", help="default: %(default)s")
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--step-seconds", type=float, default=0.25)
    options = parser.parse_args()
    if torch.cuda.device_count():
        parser.error("this measures hosts alone: set CUDA_VISIBLE_DEVICES=")
    sizes = [int(size) for size in options.ranks.split(",")]
    found = [run_in_subprocesses(partial(measure, options), size).result() for size in sizes]
    rows = [["ranks", *map(str, sizes), "for each rank", f"line at {TARGET}"]]
    for name in found[0]:
        values = [figures[name] for figures in found]
        slope, offset = np.polyfit(sizes, values, 1)
        rows.append([name, *(f"{value:.2f}" for value in values), f"{slope:.3f}", f"{offset + slope * TARGET:.0f}"])
    print(f"Milliseconds, over loopback on {usable_cores()} cores, torch {torch.__version__}\n{table(rows)}")


if __name__ == "__main__":
    main()
