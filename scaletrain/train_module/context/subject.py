"""A function of the task's that is tested on slices, and how to know it again in a later step."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from scaletrain.task import Context, CountFunction
from scaletrain.train_module.losses import name_of

_MOST_VARIANTS = 16  # of one function, by the strings that are bound to it


@dataclass(frozen=True)
class Subject:
    """A function of `(batch, ctx)` to test. It returns a loss, rows for a batch_loss, or what `step.infer` keeps."""

    function: Callable[[Any, Context], Any]
    count: CountFunction | None = None
    returns: Literal["loss", "rows", "cache"] = "loss"
    optimizers: tuple[str, ...] = ()  # that it trains; one function may serve several, each with another model
    by_names: bool = True  # whether a string that is bound to it, such as a model's name, makes it another function

    @property
    def identity(self) -> Any:
        return self.optimizers, _identity(self.function, self.by_names), self.count_identity

    @property
    def count_identity(self) -> Any:
        return _identity(self.count, self.by_names)

    @property
    def name(self) -> str:
        function = self.function
        while isinstance(function, partial):
            function = function.func
        return name_of(function)


class Subjects:
    """Keeps a bound string that is new in every step, such as a prompt, from bringing a test in every step."""

    def __init__(self) -> None:
        self._variants: dict[Any, set[Any]] = defaultdict(set)  # identities, by the identity without names

    def known_as(self, subject: Subject) -> Subject:
        nameless = replace(subject, by_names=False)
        variants = self._variants[nameless.identity]
        if len(variants) < _MOST_VARIANTS:
            variants.add(subject.identity)
        if subject.identity in variants:
            return subject
        return nameless


def _identity(function: Any, by_names: bool) -> Any:
    """By its code and what is bound to it, since a lambda or a partial is new in every step."""
    if isinstance(function, str):
        return function if by_names else str
    if isinstance(function, partial):
        parts = (function.func, *function.args, *function.keywords.values())
        return tuple(_identity(part, by_names) for part in parts if callable(part) or isinstance(part, str))
    return getattr(function, "__code__", type(function))
