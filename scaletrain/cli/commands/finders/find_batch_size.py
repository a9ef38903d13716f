"""Find the largest micro-batch that fits in memory, by real updates. The global batch stays as it is."""

import argparse
import json

from scaletrain.cli.common import add_config, add_nproc, config_of, forked_ranks, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_nproc(parser)
    parser.add_argument("--limit", type=int, metavar="N", help="the most that is wanted; default: a rank's share")
    parser.add_argument("--margin", type=float, default=0.1, help="the share that is left unused; default: %(default)s")
    parser.add_argument("--json", action="store_true")


def run(arguments: argparse.Namespace) -> int:
    config = config_of(arguments)

    from scaletrain.tools.batch_finder import find_batch_size

    found = find_batch_size(config, nproc=forked_ranks(arguments), limit=arguments.limit, margin=arguments.margin)
    lines = []
    for trial in found["trials"]:
        outcome = "fits" if trial["fits"] else "out of memory"
        lines.append(f"{trial['micro_batch_size']:>6}  {outcome}")
    lines.append("With the margin, and evened out over the batch:")
    lines.append(json.dumps({"micro_batch_size": found["micro_batch_size"]}))
    show(arguments, found, "\n".join(lines))
    return 0
