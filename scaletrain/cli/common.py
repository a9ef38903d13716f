"""Arguments that several commands share."""

import argparse
import json
import os
from typing import Any

from scaletrain.config.environment import launched_ranks
from scaletrain.config.loading import load_config
from scaletrain.config.schema import Config
from scaletrain.distributed.mesh import data_ranks
from scaletrain.errors import UsageError

_OUR_RANK = "SCALETRAIN_NPROC"  # set for the ranks that --nproc starts, which see that option again


def add_config(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    """Add the CONFIG arguments and --set."""
    parser.add_argument(
        "configs",
        nargs="*" if optional else "+",
        metavar="CONFIG",
        help="JSON or YAML files, or a run's folder, merged from left to right",
    )
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="such as optimizer.lr=3e-4")


def add_nproc(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc", type=int, metavar="N", help="start N ranks on this machine")


def at_least(least: int, **options: float | None) -> None:
    """Refuse any of the `options` that is given and below `least`."""
    for name, value in options.items():
        if value is not None and not value >= least:
            raise UsageError(f"--{name.replace('_', '-')} should be {least} or more, not {value}.")


def starts_ranks(arguments: argparse.Namespace) -> bool:
    """Whether this process is to launch the ranks, rather than be one."""
    at_least(1, nproc=arguments.nproc)
    if arguments.nproc is None or _OUR_RANK in os.environ:
        return False
    if "LOCAL_RANK" in os.environ or launched_ranks() > 1:
        raise UsageError("--nproc starts ranks, but a launcher has already started this one. Leave --nproc out.")
    return arguments.nproc > 1


def start_ranks(arguments: argparse.Namespace, config: Config | None = None) -> int:
    """Run the same command on --nproc ranks."""
    from scaletrain.launch.local import launch

    if config is not None:
        data_ranks(config.parallel, arguments.nproc)
        check_task(config)
    max_restarts = getattr(arguments, "max_restarts", 0)
    return launch(arguments.nproc, arguments.words, max_restarts, {_OUR_RANK: "1"})


def config_of(arguments: argparse.Namespace) -> Config:
    """The command's config, for the number of ranks that will run it."""
    return load_config(arguments.configs, arguments.set, forked_ranks(arguments))


def check_task(config: Config) -> None:
    """One quick failure here, instead of one for each rank."""
    from scaletrain.optim.optimizers import check_optimizer_keys
    from scaletrain.trainer.tasks import task_arguments, task_class
    from scaletrain.trainer.user_callbacks import callback_class

    with config._origins.located():
        kind = task_class(config)
        task_arguments(kind, config)
        check_optimizer_keys(kind, config)
        for settings in config.callbacks:
            callback_class(settings)


def forked_ranks(arguments: argparse.Namespace) -> int | None:
    """--nproc, if this process is to start the ranks."""
    if starts_ranks(arguments):
        return arguments.nproc
    return None


def is_main_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def show(arguments: argparse.Namespace, findings: Any, text: str) -> None:
    """On rank 0, print `text`, or with --json the `findings`."""
    if not is_main_rank():
        return
    if arguments.json:
        print(json.dumps(findings, indent=2))
    else:
        print(text)
