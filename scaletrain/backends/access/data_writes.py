"""Notices writes through a parameter's `.data`, which torch leaves out of the parameter's version."""

import weakref
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from scaletrain.backends.access.callers import called_by_task
from scaletrain.torch_internals import version_of

PASSES_CALLS_ON = True  # so `called_by_task` looks at whoever called this module

_DATA: Any = torch.Tensor.data


@dataclass
class _Alias:
    """A `parameter.data` that the task has read."""

    parameter: torch.Tensor
    tensor: weakref.ref[torch.Tensor]
    counter: torch.Tensor  # shares that tensor's version but not its memory, which may be gathered weights
    version: int = 0


class DataWrites:
    """Each `.data` is a new tensor with a version of its own, so it is enough to keep those versions."""

    def __init__(self, cleanup: ExitStack) -> None:
        self.watching = False
        self._aliases: list[_Alias] = []
        self._assigned: list[torch.Tensor] = []
        cleanup.enter_context(patch.object(nn.Parameter, "data", property(self._get, self._set)))

    def take(self) -> set[int]:
        """The ids of the parameters that were written to since the last call."""
        written = set(map(id, self._assigned))
        for alias in self._aliases:
            version = version_of(alias.counter)
            if version != alias.version:
                alias.version = version
                written.add(id(alias.parameter))
        self._aliases = [alias for alias in self._aliases if alias.tensor() is not None]
        self._assigned = []
        return written

    def _get(self, parameter: torch.Tensor) -> torch.Tensor:
        alias = _DATA.__get__(parameter)
        if self.watching and type(parameter) is nn.Parameter and called_by_task() and not alias.is_inference():
            counter = alias.detach()
            counter.data = alias.new_empty(0)
            self._aliases.append(_Alias(parameter, weakref.ref(alias), counter))
        return alias

    def _set(self, parameter: torch.Tensor, value: torch.Tensor) -> None:
        if self.watching and type(parameter) is nn.Parameter and called_by_task() and not parameter.is_set_to(value):
            self._assigned.append(parameter)
        _DATA.__set__(parameter, value)
