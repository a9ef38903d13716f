"""Train, or resume if the output folder holds a checkpoint."""

import argparse

from scaletrain.cli.common import add_config, add_nproc, at_least, config_of, start_ranks, starts_ranks
from scaletrain.cli.sweep_arguments import trial_settings
from scaletrain.config.folders import require_password
from scaletrain.errors import UsageError
from scaletrain.launch.sweeps import wandb_trial


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_nproc(parser)
    parser.add_argument(
        "--max-restarts",
        "--max_restarts",
        type=int,
        default=0,
        metavar="N",
        help="with --nproc: resume after N failures",
    )


def run(arguments: argparse.Namespace) -> int:
    config = config_of(arguments)
    require_password(config.checkpoint.mirror or "")
    trial = wandb_trial()
    if trial:
        arguments.set += trial_settings(config, trial)
        config = config_of(arguments)
    at_least(0, max_restarts=arguments.max_restarts)
    if arguments.max_restarts and (arguments.nproc or 1) == 1:
        raise UsageError("--max-restarts needs --nproc 2 or more. Under another launcher, give it to that launcher.")
    if starts_ranks(arguments):
        return start_ranks(arguments, config)

    from scaletrain.tools.automatic import train

    train(config)
    return 0
