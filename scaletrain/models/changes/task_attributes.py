"""Looks through what a task keeps in its attributes, for schedulers and for views of its parameters."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import islice
from types import ModuleType
from typing import Any

import torch
from torch import nn

from scaletrain.errors import UsageError
from scaletrain.task import Task

_MAX_DEPTH = 5
_MAX_MEMBERS = 100  # of one container; a larger one is data, or has more of the same
_MAX_VALUES = 20_000


def attributes(task: Task) -> Iterator[tuple[str, Any]]:
    """Each value and its path, nearest first, through objects, lists and dicts."""
    pending: deque[tuple[str, Any, int]] = deque([("self", task, 0)])
    seen = {id(task)}
    while pending and len(seen) < _MAX_VALUES:
        path, value, depth = pending.popleft()
        for key, member in islice(_members(value), _MAX_MEMBERS):
            if id(member) in seen:
                continue
            seen.add(id(member))
            member_path = f"{path}.{key}"
            yield member_path, member
            if depth + 1 < _MAX_DEPTH:
                pending.append((member_path, member, depth + 1))


def _members(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, nn.Module | torch.Tensor | torch.optim.Optimizer | type | ModuleType):
        return iter(())
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, dict):
        return iter(value.items())
    return iter(getattr(value, "__dict__", {}).items())


class KeptViews:
    """Tensors such as a `state_dict()`'s, which the task took from its models before they were moved or sharded."""

    def __init__(self, task: Task, models: Mapping[str, nn.Module]) -> None:
        self._models = models
        owners = self._owners()
        self._views = []  # each with its path from the task, and the name of its parameter
        for path, value in attributes(task):
            if type(value) is torch.Tensor and _address(value) in owners:
                self._views.append((path, value, owners[_address(value)]))

    def refuse_stale_ones(self, cleanup: ExitStack) -> None:
        """Those that no longer share their parameter's memory raise when they are used."""
        owners = self._owners()
        for path, view, name in self._views:
            if _address(view) not in owners:
                view.__class__ = _stale_class(path, name)
                cleanup.callback(setattr, view, "__class__", torch.Tensor)

    def _owners(self) -> dict[int, str]:
        """The parameters' names, by the address of their memory."""
        owners = {}
        for name, model in self._models.items():
            for key, parameter in model.named_parameters():
                if type(parameter) is nn.Parameter and _address(parameter):
                    owners[_address(parameter)] = f"{name}/{key}"
        return owners


def _address(tensor: torch.Tensor) -> int:
    """Where its storage starts, or 0 if it has none."""
    if tensor.layout != torch.strided:
        return 0
    return tensor.untyped_storage().data_ptr()


def _stale_class(path: str, name: str) -> type[torch.Tensor]:
    class Stale(torch.Tensor):
        """A tensor on which every operation raises."""

        @classmethod
        def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
            raise UsageError(
                f"{path} is a view of {name} from before the run, and no longer follows it. Keep the parameters "
                "themselves, call state_dict() in train_step, or clone() it if you mean the first values."
            )

    return Stale
