"""Print a few of the task's examples, or a step's, with the tokens that are trained on marked. No model is built."""

import argparse
import math
import reprlib
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

from scaletrain.cli.common import add_config, at_least
from scaletrain.config.loading import load_config
from scaletrain.config.schema import Config

_OPEN = "⟦"
_CLOSE = "⟧"
_LEGEND = f"Tokens between {_OPEN} and {_CLOSE} are trained on."
_FEW = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--examples", type=int, metavar="N", help="of each set or mixture's source (default: 3), or of a step (all)"
    )
    parser.add_argument("--step", type=int, metavar="N", help="print the examples that this step trains on, from 1")


def run(arguments: argparse.Namespace) -> int:
    at_least(0, examples=arguments.examples)
    at_least(1, step=arguments.step)
    config = load_config(arguments.configs, arguments.set)

    from scaletrain.reporting.console import console

    with console(speaks=True):
        if arguments.step is None:
            lines = _first_examples(config, arguments.examples)
        else:
            lines = _step_examples(config, arguments.step, arguments.examples)
        for line in lines:
            encoding = sys.stdout.encoding or "utf-8"
            print(line.encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _given_sets(config: Config, first_seed: int) -> Any:
    """What the task's data() returns, under the seeds that a run gives it."""
    import torch

    from scaletrain.seeds import seed_all
    from scaletrain.trainer.tasks import build_task

    seed_all(first_seed, torch.device("cpu"))
    task = build_task(config, None, needs_step=False)
    seed_all(first_seed, torch.device("cpu"))
    return task.data()


def _first_examples(config: Config, count: int | None) -> Iterator[str]:
    from scaletrain.data.sets import checked_sets

    given = _given_sets(config, config.seed)
    checked_sets(given, config, config.seed)  # what a run would refuse
    # Unsplit, so that the examples come in the order of their files.
    sets = checked_sets(given, config.model_copy(update={"validation_split": None}), config.seed)
    if count is None:
        count = _FEW
    for name, data in sets.items():
        yield from _lines(name, data.dataset, count)
    if config.validation_split:
        yield f"\nvalidation_split holds out {config.validation_split:g} of the set 'train', at random."


def _step_examples(config: Config, step: int, count: int | None) -> Iterator[str]:
    from scaletrain.data.lookup.steps import examples_after
    from scaletrain.data.sets import checked_sets, label_of
    from scaletrain.run_folder.data_history import beginning_before

    first_step, beginning = beginning_before(step, config)
    seed = beginning.first_seed
    data = checked_sets(_given_sets(config, seed), config, seed)["train"]
    epoch, found = examples_after(data, beginning, step - 1 - first_step)
    yield f"== step {step}, in epoch {epoch + 1}: {len(found)} example(s)"
    for number, one in enumerate(found[:count]):
        index = one.index
        example = one.example
        heading = f"-- example {label_of(data.dataset, index)}"
        if isinstance(example, Exception):
            yield f"{heading} can't be read: {_escaped(repr(example))}"
        elif _marks_tokens(data.dataset, index):
            if number == 0:
                yield _LEGEND
            yield from _marked_example(heading, data.dataset, index)
        else:
            yield f"{heading}\n{_described(example)}"


def _lines(title: str, dataset: Any, count: int) -> Iterator[str]:
    from scaletrain.data.mixing.mixture import Mixture
    from scaletrain.data.sets import is_stream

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
        if not _marks_tokens(dataset, index):
            yield f"-- example {index}\n{_described(dataset[index])}"
            continue
        if index == 0:
            yield _LEGEND
        yield from _marked_example(f"-- example {index}", dataset, index)


def _innermost(dataset: Any, index: int) -> tuple[Any, int]:
    """The dataset that holds an example, behind splits and mixtures, and its index there."""
    from scaletrain.data.mixing.mixture import Mixture
    from scaletrain.data.sets import source_of

    source = source_of(dataset, index)
    if isinstance(source.dataset, Mixture):
        name, inner_index = source.dataset.locate(source.index)
        return _innermost(source.dataset.sources[name], inner_index)
    return source.dataset, source.index


def _marks_tokens(dataset: Any, index: int) -> bool:
    """Such a dataset has `preview(index)`, which gives, by name, lists of (text, whether it is trained on)."""
    from scaletrain.data.sets import is_stream

    return not is_stream(dataset) and callable(getattr(_innermost(dataset, index)[0], "preview", None))


def _marked_example(heading: str, dataset: Any, index: int) -> Iterator[str]:
    holder, inner_index = _innermost(dataset, index)
    for side, runs in holder.preview(inner_index).items():
        yield f"{heading} {side}".rstrip()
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
        described = f"{value.dtype} of shape {tuple(value.shape)}: {first}"
        if math.prod(value.shape) > self.maxlist and any(kind in str(value.dtype) for kind in ("float", "int")):
            described += f", from {value.min().item():.4g} to {value.max().item():.4g}"  # an outlier may be anywhere
        return described


def _described(example: Any) -> str:
    return _escaped(_Brief().repr(example))
