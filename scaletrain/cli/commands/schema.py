"""Print the config's JSON Schema, with which an editor completes and checks keys."""

import argparse

from scaletrain.config.reference.json_schema import schema_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    print(schema_text(), end="")
    return 0
