"""The `scaletrain` command. Each subcommand imports what it needs only when it runs, to keep mistakes quick."""

import argparse
import sys
from collections.abc import Sequence

from scaletrain.cli.commands import (
    doctor,
    eval,
    export,
    find_batch_size,
    find_lr,
    init,
    inspect,
    plan,
    report,
    submit,
    train,
    verify,
)
from scaletrain.cli.failure import explain
from scaletrain.version import VERSION


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="scaletrain", description="The same training on DDP, FSDP and ZeRO.")
    parser.add_argument("--version", action="version", version=f"scaletrain {VERSION}")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # the deepspeed launcher adds it
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (init, train, submit, eval, report, export, inspect, plan, find_lr, find_batch_size, verify, doctor):
        summary = command.__doc__
        subparser = commands.add_parser(
            command.__name__.rpartition(".")[2].replace("_", "-"), help=summary, description=summary
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    arguments.words = list(sys.argv[1:] if argv is None else argv)
    try:
        return arguments.run(arguments)
    except Exception as error:
        return explain(error)
    except KeyboardInterrupt:
        return 130
