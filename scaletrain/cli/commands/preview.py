"""Print a few of the task's examples, with the tokens that are trained on marked. No model is built."""

import argparse
import reprlib
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

from scaletrain.cli.common import add_config, at_least
from scaletrain.config.loading import load_config

_OPEN = "⟦"
_CLOSE = "⟧"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--examples", type=int, default=3, metavar="N", help="of each set, or each mixture's source")


def run(arguments: argparse.Namespace) -> int:
    at_least(0, examples=arguments.examples)
    config = load_config(arguments.configs, arguments.set)

    import torch

    from scaletrain.data.sets import checked_sets
    from scaletrain.reporting.console import console
    from scaletrain.seeds import seed_all
    from scaletrain.trainer.tasks import build_task

    with console(speaks=True):
        seed_all(config.seed, torch.device("cpu"))
        task = build_task(config, None, needs_step=False)
        seed_all(config.seed, torch.device("cpu"))
        given = task.data()
        checked_sets(given, config, config.seed)  # what a run would refuse
        # Unsplit, so that the examples come in the order of their files.
        sets = checked_sets(given, config.model_copy(update={"validation_split": None}), config.seed)
    for name, data in sets.items():
        for line in _lines(name, data.dataset, arguments.examples):
            encoding = sys.stdout.encoding or "utf-8"
            print(line.encode(encoding, "backslashreplace").decode(encoding))
    if config.validation_split:
        print(f"\nvalidation_split holds out {config.validation_split:g} of the set 'train', at random.")
    return 0


def _lines(title: str, dataset: Any, count: int) -> Iterator[str]:
    """A dataset marks its own tokens: `preview(index)` gives, by name, lists of (text, whether it is trained on)."""
    from scaletrain.data.mixing.mixture import Mixture
    from scaletrain.data.sets import is_stream, source_of

    if isinstance(dataset, Mixture):
        for name, source in dataset.sources.items():
            yield from _lines(f"{title}/{name}", source, count)
        return
    if is_stream(dataset):
        yield f"\n== {title}: a stream"
        for index, example in enumerate(islice(dataset, count)):
            yield f"-- example {index}\n{_described(example)}"
        return
    yield f"\n== {title}: {len(dataset):,} example(s)"
    for index in range(min(count, len(dataset))):
        source = source_of(dataset, index)
        if not callable(getattr(source.dataset, "preview", None)):
            yield f"-- example {index}\n{_described(dataset[index])}"
            continue
        if index == 0:
            yield f"Tokens between {_OPEN} and {_CLOSE} are trained on."
        for side, runs in source.dataset.preview(source.index).items():
            yield f"-- example {index} {side}".rstrip()
            yield "".join(_marked(text, trained) for text, trained in runs).removesuffix("\n")


def _marked(text: str, trained: bool) -> str:
    shown = _escaped(text).replace("\n", "\\n\n")
    if trained:
        return f"{_OPEN}{shown}{_CLOSE}"
    return shown


def _escaped(text: str) -> str:
    """So that the data can neither steer the terminal nor pass for a mark."""
    shown = []
    for character in text:
        if character in (_OPEN, _CLOSE) or not (character.isprintable() or character == "\n"):
            character = character.encode("unicode_escape").decode()
        shown.append(character)
    return "".join(shown)


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxdict = self.maxlist = self.maxtuple = 12
        self.maxstring = self.maxother = 200

    def repr_instance(self, value: Any, level: int) -> str:
        if not (hasattr(value, "shape") and hasattr(value, "flatten")):
            return super().repr_instance(value, level)
        first = self.repr1(value.flatten()[: self.maxlist + 1].tolist(), 1)
        return f"{value.dtype} of shape {tuple(value.shape)}: {first}"


def _described(example: Any) -> str:
    return _escaped(_Brief().repr(example))
