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

from scaletrain.backends.optimizers.step_hooks import PATCHED_MARK, is_patched
from scaletrain.config.backends import BACKENDS
from scaletrain.errors import UsageError
from scaletrain.torch_internals import step_hook_table, tree_map

Create = Callable[[list[dict[str, Any]]], torch.optim.Optimizer]


class ModelUse(TorchFunctionMode):
    """Gives trial steps copies of the models' parameters, and notes when they ask for one."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._ids: set[int] = set()
        for model in models:
            self._ids.update(id(parameter) for parameter in model.parameters())
        self._phase = "step"  # or "pre" or "post", inside such a hook
        self._used_in: set[str] = set()  # the phases that have used a parameter
        self._by_identity = False  # whether the optimizer keeps a list of them

    def watching(self, create: Create) -> Create:
        """Like `create`, for trials: its optimizers step under this mode."""

        def watched(groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
            optimizer = create(groups)
            self._by_identity |= self._lists_parameters(optimizer)
            for phase in ("pre", "post"):
                hooks = step_hook_table(optimizer, phase)
                hooks.update({number: partial(self._call_hook, phase, hook) for number, hook in hooks.items()})
            step = optimizer.step

            @wraps(step)  # a scheduler looks for its mark on the step
            def guarded_step(*args: Any, **kwargs: Any) -> Any:
                with torch.compiler.set_stance("force_eager"), self:  # the compiler would trace us too
                    return step(*args, **kwargs)

            setattr(guarded_step, PATCHED_MARK, is_patched(optimizer))
            optimizer.step = guarded_step  # type: ignore[method-assign]
            return optimizer

        return watched

    @property
    def in_hooks(self) -> bool:
        """Whether a step hook has used a parameter."""
        return bool(self._used_in - {"step"})

    @property
    def in_step(self) -> bool:
        """Whether the step itself has."""
        return "step" in self._used_in

    def check(self, name: str, backend: str, steps_shards: bool, on_owners: bool) -> None:
        """Refuse what the trials have shown, if it would go wrong on `backend`. `on_owners` step whole copies."""
        if self._by_identity and steps_shards:
            raise UsageError(
                f"The optimizer of {name!r} keeps a list of the model's own parameters, but on {backend} it steps "
                "shards, and would find none of them there. Tell them apart with the config's `groups`, or use ddp."
            )
        if self._sees_stale_parameters(backend) or (on_owners and self.in_step):
            raise UsageError(
                f"The step of the optimizer of {name!r}, or a hook on it, uses a model's own parameters. On {backend} "
                "they don't follow the step until it is over. Do that in train_step, after step.update. For "
                "gradients, use clip_norm, clip_value or parameter.register_hook."
            )

    def _sees_stale_parameters(self, backend: str) -> bool:
        kind = BACKENDS.get(backend)
        if kind is None:  # "auto"
            return False
        if kind.engine == "zero":
            return bool(self._used_in)
        if kind.engine == "ddp" and kind.shards_optimizer_state:
            return bool(self._used_in - {"pre"})
        return False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*tree_map(self._harmless, args), **tree_map(self._harmless, kwargs or {}))

    def _harmless(self, value: Any) -> Any:
        if id(value) not in self._ids:
            return value
        self._used_in.add(self._phase)
        return value.detach().clone()

    def _call_hook(self, phase: str, hook: Callable[..., Any], *args: Any) -> Any:
        self._phase = phase
        try:
            return hook(*args)
        finally:
            self._phase = "step"

    def _lists_parameters(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether an attribute, a group's entry or a variable of its `step` holds parameters, or their ids."""
        places = list(vars(optimizer).values())
        for group in optimizer.param_groups:
            places += group.values()
        places += _closed_over(type(optimizer).step)
        collections = [place for place in places if isinstance(place, Mapping | set | list | tuple)]
        return any(self._holds_parameter(collection) for collection in collections)

    def _holds_parameter(self, collection: Iterable[Any]) -> bool:
        for member in collection:
            is_its_id = type(member) is int and member in self._ids
            if is_its_id or id(member) in self._ids:
                return True
        return False


def _closed_over(function: Any) -> list[Any]:
    """The values in the closures of a function, and of those that it wraps."""
    found = []
    while function is not None:
        cells = getattr(function, "__closure__", None) or ()
        for cell in cells:
            with suppress(ValueError):  # a variable that has no value yet
                found.append(cell.cell_contents)
        function = getattr(function, "__wrapped__", None)
    return found
