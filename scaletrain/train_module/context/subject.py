"""A function of the task's that is tested on slices, and how to know it again in a later step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from scaletrain.task import Context, CountFunction
from scaletrain.train_module.losses import name_of


@dataclass(frozen=True)
class Subject:
    """A function of `(batch, ctx)` to test. It returns a loss, rows for a batch_loss, or what `step.infer` keeps."""

    function: Callable[[Any, Context], Any]
    count: CountFunction | None = None
    returns: Literal["loss", "rows", "cache"] = "loss"
    optimizers: tuple[str, ...] = ()  # that it trains; one function may serve several, each with another model

    @property
    def identity(self) -> Any:
        return self.optimizers, identity_of(self.function)

    @property
    def name(self) -> str:
        function = self.function
        while isinstance(function, partial):
            function = function.func
        return name_of(function)


def identity_of(function: Any) -> Any:
    """By its code and any names bound to it, since a lambda or a partial is new in every step."""
    if isinstance(function, str):
        return function
    if isinstance(function, partial):
        parts = (function.func, *function.args, *function.keywords.values())
        return tuple(identity_of(part) for part in parts if callable(part) or isinstance(part, str))
    return getattr(function, "__code__", type(function))
