"""Train, or resume if the output folder holds a checkpoint."""

import argparse
import os

from scaletrain.config.loading import load_config
from scaletrain.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("configs", nargs="+", metavar="CONFIG", help="JSON files, merged from left to right")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="such as optimizer.lr=3e-4")
    parser.add_argument("--nproc", type=int, metavar="N", help="start N ranks on this machine")


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.configs, arguments.set)
    if arguments.nproc is not None and arguments.nproc < 1:
        raise UsageError(f"--nproc should be 1 or more, not {arguments.nproc}.")
    if arguments.nproc is not None and "LOCAL_RANK" in os.environ:
        raise UsageError("--nproc starts ranks, but a launcher has already started this one. Leave --nproc out.")
    if arguments.nproc in (None, 1):
        from scaletrain.training.loop import train

        train(config)
        return 0

    from scaletrain.cluster.launch import launch
    from scaletrain.training.tasks import task_arguments, task_class

    task_arguments(task_class(config), config.task_args)  # one quick failure here, instead of one for each rank
    return launch(arguments.nproc, ["train", *(f"--set={item}" for item in arguments.set), "--", *arguments.configs])
