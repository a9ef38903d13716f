"""Raise the learning rate step by step, and suggest the one at which the loss falls fastest."""

import argparse
import os
from pathlib import Path

from scaletrain.cli.common import add_config, add_nproc, config_of, forked_ranks, show
from scaletrain.errors import UsageError, explained


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_nproc(parser)
    parser.add_argument("--optimizer", metavar="NAME", help="which one, where the task has several")
    parser.add_argument("--min-lr", type=float, default=1e-6, help="default: %(default)s")
    parser.add_argument("--max-lr", type=float, default=10.0, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=100, help="default: %(default)s")
    parser.add_argument("--plot", type=Path, default=Path("find-lr.png"), metavar="FILE", help="default: %(default)s")
    parser.add_argument("--json", action="store_true")


def run(arguments: argparse.Namespace) -> int:
    config, plot = config_of(arguments), arguments.plot
    if plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir():
        raise UsageError(f"--plot should name a .png, .svg or .pdf file in a folder that exists, not {str(plot)!r}.")

    from scaletrain.reporting.report.charts import draw_range_test
    from scaletrain.tools.lr_finder import find_lr

    options = {name: getattr(arguments, name) for name in ("optimizer", "min_lr", "max_lr", "steps")}
    found = find_lr(config, nproc=forked_ranks(arguments), **options)
    lines = [f"No suggestion. {found['reason']}"]
    if found["suggestion"]:
        lines = [f"Suggested rate for {found['optimizer']}: {found['suggestion']:.2g}, where the loss falls fastest."]
    lines += [f"The loss is lowest at {found['minimum']:.2g}."] if found["minimum"] else []
    show(arguments, found, "\n".join([*lines, *[f"The curve is in {plot}."] * bool(found["curve"])]))
    if found["curve"] and os.environ.get("RANK", "0") == "0":
        with explained(f"write {plot}"):
            draw_range_test(found, plot)
    return 0
