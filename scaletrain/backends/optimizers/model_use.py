"""Finds an optimizer that reaches past the tensors it was given, to a model's own parameters.

A trial step must leave those alone. On most backends they are also not the tensors that the real step changes.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial, wraps
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from scaletrain.errors import UsageError
from scaletrain.torch_internals import step_hook_table, tree_map

Create = Callable[[list[dict[str, Any]]], torch.optim.Optimizer]


class ModelUse(TorchFunctionMode):
    """Gives trial steps copies of the models' parameters, and notes when they ask for one."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._ids = {id(parameter) for model in models for parameter in model.parameters()}
        self._in_pre_hook = False
        self._before_step = False
        self._from_step_on = False
        self._by_identity = False

    def watching(self, create: Create) -> Create:
        """For trials."""

        def watched(groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
            optimizer = create(groups)
            self._by_identity |= self._lists_parameters(optimizer)
            hooks = step_hook_table(optimizer, "pre")
            hooks.update({number: partial(self._call_pre_hook, hook) for number, hook in hooks.items()})
            step = optimizer.step

            @wraps(step)  # a scheduler looks for its mark on the step
            def guarded_step(*args: Any, **kwargs: Any) -> Any:
                with torch.compiler.set_stance("force_eager"), self:  # the compiler would trace us too
                    return step(*args, **kwargs)

            optimizer.step = guarded_step  # type: ignore[method-assign]
            return optimizer

        return watched

    def check(self, name: str, backend: str, steps_shards: bool) -> None:
        """Refuse what the trials have shown, if it would go wrong on `backend`."""
        if self._by_identity and steps_shards:
            raise UsageError(
                f"The optimizer of {name!r} keeps a list of the model's own parameters, but on {backend} it steps "
                "shards, and would find none of them there. Tell them apart with the config's `groups`, or use ddp."
            )
        on_zero = backend.startswith("zero")
        if (self._before_step and on_zero) or (self._from_step_on and (on_zero or backend == "ddp-zero1")):
            raise UsageError(
                f"The step of the optimizer of {name!r}, or a hook on it, uses a model's own parameters. On {backend} "
                "they don't follow the step until it is over. Do that in train_step, after step.update. For "
                "gradients, use clip_norm, clip_value or parameter.register_hook."
            )

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*tree_map(self._harmless, args), **tree_map(self._harmless, kwargs or {}))

    def _harmless(self, value: Any) -> Any:
        if id(value) not in self._ids:
            return value
        if self._in_pre_hook:
            self._before_step = True
        else:
            self._from_step_on = True
        return value.detach().clone()

    def _call_pre_hook(self, hook: Callable[..., Any], *args: Any) -> Any:
        self._in_pre_hook = True
        try:
            return hook(*args)
        finally:
            self._in_pre_hook = False

    def _lists_parameters(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether an attribute, a group's entry or a variable of its `step` holds parameters, or their ids."""
        places = [*vars(optimizer).values(), *(value for group in optimizer.param_groups for value in group.values())]
        places += _closed_over(type(optimizer).step)
        members = (member for place in places if isinstance(place, Mapping | set | list | tuple) for member in place)
        return any(id(member) in self._ids or (type(member) is int and member in self._ids) for member in members)


def _closed_over(function: Any) -> list[Any]:
    """Through its decorators too."""
    found = []
    while function is not None:
        for cell in getattr(function, "__closure__", None) or ():
            with suppress(ValueError):  # a variable that has no value yet
                found.append(cell.cell_contents)
        function = getattr(function, "__wrapped__", None)
    return found
