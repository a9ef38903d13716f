"""Evaluate a run's checkpoint, without training."""

import argparse
import json
import math
import sys
from contextlib import redirect_stdout
from pathlib import Path

from scaletrain.cli.common import add_config, add_nproc, config_of, is_main_rank, start_ranks, starts_ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_nproc(parser)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--checkpoint", type=Path, metavar="PATH", help="default: the newest in output_dir")
    which.add_argument("--best", action="store_true", help="the run's best checkpoint")
    parser.add_argument("--json", action="store_true")


def run(arguments: argparse.Namespace) -> int:
    config = config_of(arguments)
    if starts_ranks(arguments):
        return start_ranks(arguments, config)

    from scaletrain.checkpoint.folder.store import best_checkpoint
    from scaletrain.reporting.console import table
    from scaletrain.trainer.standalone import evaluate

    checkpoint = arguments.checkpoint
    if arguments.best:
        checkpoint = best_checkpoint(Path(config.output_dir).expanduser())
    other_output = sys.stderr if arguments.json else sys.stdout
    with redirect_stdout(other_output):
        metrics = evaluate(config, checkpoint=checkpoint)
    if not is_main_rank():
        return 0
    if arguments.json:
        print(json.dumps({name: _finite_or_none(value) for name, value in metrics.items()}))
    else:
        print(table([(name, f"{value:.7g}") for name, value in metrics.items()]))
    return 0


def _finite_or_none(value: float) -> float | None:
    """JSON has no NaN or infinity."""
    if math.isfinite(value):
        return value
    return None
