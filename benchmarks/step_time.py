"""Step time of scaletrain beside its peers, in turns, on the same models and batches."""

import argparse
import gc
import logging
from collections.abc import Callable
from functools import partial

from common import hardware, spread, start_ranks
from frameworks import accelerate_loop, hf_trainer, lightning_trainer
from loops import raw_ddp, raw_fsdp, raw_gan, raw_zero, through_scaletrain
from scaletrain.cluster.world import World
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
    found["gan"] = Gan(options, world), ddp, {"raw ddp": raw_gan}
    return {name: found[name] for name in options.work.split(",")}


def compare(title: str, contest: Contest, options: argparse.Namespace) -> bool:
    """Returns whether all loops learned alike."""
    work, ours, peers = contest
    loops, losses = {"scaletrain": ours} | peers, {}
    times: dict[str, list[float]] = {name: [] for name in loops}
    for turn in range(options.turns):
        for name in list(loops)[:: -1 if turn % 2 else 1]:
            work.restart()
            gc.collect()
            loops[name](work)
            milliseconds, losses[name] = work.result()
            times[name].append(milliseconds)
    rows = [(title, "ms per step", "scaletrain's speed over it", "last loss")]
    for name in loops:
        speeds = [theirs / own for theirs, own in zip(times[name], times["scaletrain"], strict=True)]
        rows.append((f"  {name}", spread(times[name], 1), spread(speeds) * (name in peers), f"{losses[name]:.4f}"))
    if work.world.is_main:
        print(table(rows), flush=True)
    # On ragged text the peers average the micro-batches' means, which is a slightly different gradient.
    tolerance = 0.02 if title == "ragged" or options.precision != "fp32" else 1e-3
    return all(
        abs(loss / losses["scaletrain"] - 1) < (0.1 if "grouped" in name else tolerance)
        for name, loss in losses.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"ranks": 2, "turns": 5, "steps": 15, "batch": 32, "micro": 4, "tokens": 0}
    for name, default in (sizes | {"layers": 4, "heads": 4, "width": 128, "context": 64, "vocabulary": 256}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--work", default="ddp,fsdp,zero2,zero3,ragged,gan", help="default: %(default)s")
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
        print(f"{hardware(world.device, world.size)}, {options.precision}; median and range of {options.turns} turns")
    alike = [compare(title, contest, options) for title, contest in contests(options, world).items()]
    assert all(alike), "the loops didn't learn alike"


if __name__ == "__main__":
    main()
