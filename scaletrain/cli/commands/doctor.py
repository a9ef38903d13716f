"""Check this machine, or under a launcher all ranks: versions, devices, backends, the folder and the network."""

import argparse
import json
from pathlib import Path

from scaletrain.cli.common import add_nproc, start_ranks, starts_ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), help="must be shared; default: this one")
    add_nproc(parser)
    parser.add_argument("--json", action="store_true")


def run(arguments: argparse.Namespace) -> int:
    """Exits with 1 if no run could work. A backend that can't run is only reported."""
    if starts_ranks(arguments):
        return start_ranks(arguments)

    from scaletrain.tools.doctor import describe, examine

    findings, this_rank_reports = examine(arguments.folder)
    if not this_rank_reports:
        return 0
    if arguments.json:
        print(json.dumps(findings, indent=2), flush=True)
    else:
        print(describe(findings), flush=True)
    return int(bool(findings["problems"]))
