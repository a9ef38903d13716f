"""Raise the learning rate step by step, and suggest the one at which the loss falls fastest."""

import argparse
from pathlib import Path
from typing import Any

from scaletrain.cli.common import add_config, add_nproc, config_of, forked_ranks, is_main_rank, show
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
    config = config_of(arguments)
    plot = arguments.plot
    if plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir():
        raise UsageError(f"--plot should name a .png, .svg or .pdf file in a folder that exists, not {str(plot)!r}.")

    from scaletrain.reporting.report.charts import draw_range_test
    from scaletrain.tools.lr_finder import find_lr

    found = find_lr(
        config,
        nproc=forked_ranks(arguments),
        optimizer=arguments.optimizer,
        min_lr=arguments.min_lr,
        max_lr=arguments.max_lr,
        steps=arguments.steps,
    )
    show(arguments, found, _describe(found, plot))
    if found["curve"] and is_main_rank():
        with explained(f"write {plot}"):
            draw_range_test(found, plot)
    return 0


def _describe(found: dict[str, Any], plot: Path) -> str:
    if found["suggestion"]:
        lines = [f"Suggested rate for {found['optimizer']}: {found['suggestion']:.2g}, where the loss falls fastest."]
    else:
        lines = [f"No suggestion. {found['reason']}"]
    if found["minimum"]:
        lines.append(f"The loss is lowest at {found['minimum']:.2g}.")
    if found["curve"]:
        lines.append(f"The curve is in {plot}.")
    return "\n".join(lines)
