"""The `scaletrain` command. Each subcommand imports what it needs only when it runs, to keep mistakes quick."""

import argparse
from collections.abc import Sequence

from scaletrain.cli import export, inspect, train
from scaletrain.cli.failure import report
from scaletrain.errors import ScaletrainError
from scaletrain.version import VERSION


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="scaletrain", description="The same training on DDP, FSDP and ZeRO.")
    parser.add_argument("--version", action="version", version=f"scaletrain {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (train, export, inspect):
        summary = command.__doc__
        subparser = commands.add_parser(command.__name__.rpartition(".")[2], help=summary, description=summary)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except ScaletrainError as error:
        return report(error)
    except KeyboardInterrupt:
        return 130
