"""The `scaletrain` command. Each subcommand imports what it needs only when it runs, to keep mistakes quick."""

import argparse
import sys
from collections.abc import Sequence

from scaletrain.cli.commands import (
    doctor,
    eval,
    export,
    init,
    inspect,
    plan,
    preview,
    report,
    schema,
    submit,
    train,
    verify,
)
from scaletrain.cli.commands.finders import find_batch_size, find_lr
from scaletrain.cli.failure import explain
from scaletrain.cli.sweep_arguments import take_settings
from scaletrain.version import VERSION

# In the order of the help.
_COMMANDS = (
    init,
    schema,
    train,
    submit,
    eval,
    report,
    export,
    inspect,
    preview,
    plan,
    find_lr,
    find_batch_size,
    verify,
    doctor,
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, and return its exit code."""
    if argv is None:
        argv = sys.argv[1:]
    arguments = _parse(argv)
    arguments.words = list(argv)  # for the ranks that --nproc starts
    try:
        return arguments.run(arguments)
    except Exception as error:
        return explain(error)
    except KeyboardInterrupt:
        return 130


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    """`train` also takes `--key=value` and `key=value`, which is how a sweep's agent passes its values."""
    parser = _parser()
    arguments, unknown = parser.parse_known_args(argv)
    if arguments.run is train.run:
        first, arguments.configs = take_settings(arguments.configs)
        later, unknown = take_settings(unknown)
        arguments.set = [*arguments.set, *first, *later]
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scaletrain", description="The same training on DDP, FSDP and ZeRO.")
    parser.add_argument("--version", action="version", version=f"scaletrain {VERSION}")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # the deepspeed launcher adds it
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        name = command.__name__.rpartition(".")[2].replace("_", "-")
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser
