"""Evaluate a run's checkpoint, without training."""

import argparse
import json
import math
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

from scaletrain.cli.common import add_config, add_nproc, config_of, start_ranks, starts_ranks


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

    checkpoint = best_checkpoint(Path(config.output_dir).expanduser()) if arguments.best else arguments.checkpoint
    with redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        metrics = evaluate(config, checkpoint=checkpoint)
    if os.environ.get("RANK", "0") == "0":
        storable = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        print(
            json.dumps(storable)
            if arguments.json
            else table([(name, f"{value:.7g}") for name, value in metrics.items()])
        )
    return 0
