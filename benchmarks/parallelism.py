"""Context and tensor parallelism on a Llama, as ratios from one run.

length: the longest sequence that context parallelism trains in the memory that fsdp alone needs for `--length` tokens.
speed:  each axis beside a hand-written loop that uses it, in turns. It needs a quiet machine.
plan:   the planner's peak beside the measured one, for each layout.
"""

import argparse
import logging
import subprocess
import sys
from dataclasses import replace
from functools import partial

from llama import Llama, Shape
from parallel_loops import LlamaText, raw_context, raw_tensor, with_axis
from plan_accuracy import CONFIG, LLAMAS, compare_layouts, measured_peak
from step_time import compare

from common import hardware, start_ranks
from scaletrain.distributed.world import World

MIB = 2**20
PARTS = ["length", "speed", "plan"]


def longest_sequence(options: argparse.Namespace) -> None:
    """Each rank or group trains on one sequence at a time."""
    shape = Shape(options.layers, options.width, options.length)
    config = CONFIG | {"backend": "fsdp", "precision": options.precision, "micro_batch_size": 1}

    def peak(length: int, context: int) -> int:
        layout = {"batch_size": options.ranks // context, "parallel": {"context": context}}
        tasks = [Llama(shape.tiny()), Llama(replace(shape, length=length))]
        found = measured_peak(config | layout, tasks, options.ranks)
        print(f"context {context}, {length:,} tokens: {found / MIB:,.0f} MiB", flush=True)
        return found

    budget = peak(options.length, context=1)
    fits = 0  # in quarters of the length
    too_long = 4 * options.ranks + 1  # more than a whole sequence on each rank can't fit
    while too_long - fits > 1:
        middle = (fits + too_long) // 2
        if peak(middle * options.length // 4, context=options.ranks) <= budget:
            fits = middle
        else:
            too_long = middle
    print(f"Context {options.ranks} trains a sequence {fits / 4:.2f} times as long as fsdp alone, in the same memory.")


def speed(options: argparse.Namespace) -> None:
    start_ranks(options.ranks)
    logging.getLogger("scaletrain").setLevel(logging.ERROR)
    logging.getLogger("torch.distributed.tensor").setLevel(logging.ERROR)  # its advice on the norm of a gradient
    world = World()
    world.require_process_group()
    if world.is_main:
        print(f"{hardware(world.device, world.size)}, {options.precision}, in groups of {options.size}")
        print(f"Medians of {options.turns} turns, with their 95% confidence intervals")
    work = LlamaText(options, world)
    peers = {"context": {"Ulysses and FSDP2": raw_context}, "tensor": {"torch's styles and FSDP2": raw_tensor}}
    alike = [compare(axis, (work, partial(with_axis, axis), peers[axis])) for axis in options.axes.split(",")]
    assert all(alike), "the loops didn't learn alike"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", choices=PARTS, help="default: one after the other")
    numbers = {
        "ranks": (4, "all parts"),
        "layers": (4, "length and speed"),
        "width": (256, "length and speed"),
        "length": (2048, "length: the tokens of fsdp alone"),
        "size": (2, "speed: the ranks along the axis"),
        "context": (1024, "speed: the tokens of an example"),
        "batch": (4, "speed"),
        "micro": (1, "speed"),
        "turns": (20, "speed"),
        "steps": (1, "speed: in a turn"),
    }
    for name, (default, use) in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{use}; default: {default}")
    parser.add_argument("--axes", default="context,tensor", help="speed; default: %(default)s")
    parser.add_argument("--work", default=",".join(LLAMAS), help="plan; default: %(default)s")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="length and speed")
    parser.set_defaults(lr=3e-4, text=None)
    options = parser.parse_args()
    if options.ranks % options.size or options.batch * options.size % (options.micro * options.ranks):
        parser.error("--size must divide --ranks, and --batch be a multiple of --micro times the groups")
    if options.context % options.size:
        parser.error("the hand-written loop needs --context to be a multiple of --size")

    if options.part == "length":
        longest_sequence(options)
    elif options.part == "speed":
        speed(options)
    elif options.part == "plan":
        for name in options.work.split(","):
            compare_layouts(name, options.ranks)
    else:
        for part in PARTS:  # each needs fresh processes
            subprocess.run([sys.executable, *sys.argv, f"--part={part}"], check=True)


if __name__ == "__main__":
    main()
