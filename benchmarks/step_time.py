"""Step time of scaletrain beside its peers, in turns, on the same models and batches."""

import argparse
import gc
import logging
from collections.abc import Callable
from copy import copy
from functools import partial

from greenlet import greenlet

from common import hardware, median_within, start_ranks
from frameworks import accelerate_loop, hf_trainer, lightning_trainer
from loops import raw_ddp, raw_fsdp, raw_gan, raw_zero, through_scaletrain
from scaletrain.distributed.world import World
from scaletrain.reporting.console import table
from work import Gan, Text, Work

FRAMEWORKS = {"Accelerate": accelerate_loop, "HF Trainer": hf_trainer, "Lightning": lightning_trainer}
RAW = {"ddp": raw_ddp, "fsdp": raw_fsdp, "zero2": partial(raw_zero, 2), "zero3": partial(raw_zero, 3)}
Contest = tuple[Work, Callable[..., None], dict[str, Callable[..., None]]]  # the work, our loop, and its peers


def contests(options: argparse.Namespace, world: World) -> dict[str, Contest]:
    frameworks, ddp = FRAMEWORKS if options.frameworks else {}, partial(through_scaletrain, "ddp")
    grouped = {"HF Trainer, grouped": partial(hf_trainer, grouped=True)} if options.frameworks else {}
    budget = {"micro_batch_size": None, "micro_batch_tokens": options.tokens} if options.tokens else {}
    fixed = Text(options, world, ragged=False)
    found: dict[str, Contest] = {
        name: (fixed, partial(through_scaletrain, name), {f"raw {name}": raw} | (frameworks if name == "ddp" else {}))
        for name, raw in RAW.items()
    }
    found["ragged"] = (
        Text(options, world, ragged=True),
        partial(ddp, **budget),
        {"raw ddp": raw_ddp} | frameworks | grouped,
    )
    for name in RAW:
        one_path = partial(through_scaletrain, name)
        found[f"branching-{name}"] = fixed, partial(one_path, branching=True), {"without branching": one_path}
    found["gan"] = Gan(options, world), ddp, {"raw ddp": raw_gan}
    sizes = {"layers": 1, "heads": 1, "width": 8, "context": 8, "batch": 2 * world.size, "micro": 2, "steps": 10}
    nothing = Text(argparse.Namespace(**vars(options) | sizes), world, ragged=False)
    found["overhead"] = nothing, ddp, {"raw ddp": raw_ddp}  # so small that a step is all overhead
    return {name: found[name] for name in options.work.split(",")}


def in_turns(work: Work, *loops: Callable[..., None]) -> list[Work]:
    """Both loops stay alive and alternate, so that a machine whose speed drifts treats them alike."""
    gc.collect()
    works = [copy(work) for _ in loops]
    running = [greenlet(partial(own.run, loop)) for own, loop in zip(works, loops, strict=True)]
    last_started_first = running[::-1]  # two runs of ours hand the signals back in that order
    for _ in range(work.options.turns + 1):
        for loop in running:
            loop.switch()
        running.reverse()
    for loop in last_started_first:  # only now may one clean up, or save
        loop.switch()
    return works


def compare(title: str, contest: Contest) -> bool:
    """Returns whether all loops learned alike."""
    work, ours, peers = contest
    # On ragged text the peers average the micro-batches' means, which is a slightly different gradient.
    tolerance, alike = 0.02 if title == "ragged" or work.options.precision != "fp32" else 1e-3, True
    rows = [(title, "its ms per step", "scaletrain's ms more", "scaletrain's speed over it", "losses")]
    for name, peer in peers.items():
        own, theirs = in_turns(work, ours, peer)
        speeds = [a / b for a, b in zip(theirs.milliseconds, own.milliseconds, strict=True)]
        losses = theirs.noted_loss(), own.noted_loss()
        alike &= abs(losses[0] / losses[1] - 1) < (0.1 if "grouped" in name else tolerance)
        extra = [b - a for a, b in zip(theirs.milliseconds, own.milliseconds, strict=True)]
        figures = median_within(theirs.milliseconds, 1), median_within(extra, 1), median_within(speeds, 3)
        rows.append((f"  {name}", *figures, "{:.4f} and {:.4f}".format(*losses)))
    if work.world.is_main:
        print(table(rows), flush=True)
    return alike


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"ranks": 2, "turns": 300, "steps": 1, "batch": 32, "micro": 4, "tokens": 0}
    for name, default in (sizes | {"layers": 4, "heads": 4, "width": 128, "context": 64, "vocabulary": 256}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--work", default="ddp,fsdp,zero2,zero3,ragged,gan,overhead", help="default: %(default)s")
    parser.add_argument("--frameworks", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--text", help="default: Python's reference text")
    options = parser.parse_args()
    if options.batch % (options.micro * options.ranks):
        parser.error("the peers need --batch to be a multiple of --micro times --ranks")
    start_ranks(options.ranks)
    logging.getLogger("scaletrain").setLevel(logging.ERROR)
    world = World()
    world.require_process_group()
    if world.is_main:
        print(f"{hardware(world.device, world.size)}, {options.precision}")
        print(f"Medians of {options.turns} turns, with their 95% confidence intervals")
    alike = [compare(title, contest) for title, contest in contests(options, world).items()]
    assert all(alike), "the loops didn't learn alike"


if __name__ == "__main__":
    main()
