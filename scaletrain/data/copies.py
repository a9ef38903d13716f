"""Gives each update a copy of its micro-batch, whatever that is made of."""

import inspect
from collections import UserDict, UserList, deque
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from scaletrain.distributed.device import upload

# Values that can't change, and things that a batch only refers to.
_SHARED = (str, bytes, int, float, type(None), np.generic, PurePath, Enum, ModuleType, Dataset)


def to_device(content: Any, device: torch.device, channels_last: bool = False) -> Any:
    """A copy of a micro-batch on `device`. What a loss function does to it never reaches the step's next update."""
    return _Copier().copy(content, device, channels_last)


def copied(content: Any) -> Any:
    return _Copier().copy(content)


class _Copier:
    def __init__(self) -> None:
        self._twins: dict[int, Any] = {}  # objects may refer to each other

    def copy(self, content: Any, device: torch.device | None = None, channels_last: bool = False) -> Any:
        """Without a `device`, tensors stay where they are."""
        if isinstance(content, torch.Tensor):
            image = channels_last and content.ndim == 4 and content.is_floating_point()
            return upload(content, device or content.device, torch.channels_last if image else torch.preserve_format)
        if isinstance(content, _SHARED):
            return content
        if isinstance(content, np.ndarray) and content.dtype != object:
            return content.copy(order="K") if content.flags.writeable else content
        if device and hasattr(content, "to") and not isinstance(content, dict | UserDict):
            return _moved_by_itself(self.copy(content), device)
        return self._container(content, partial(self.copy, device=device, channels_last=channels_last))

    def _container(self, content: Any, part: Callable[[Any], Any]) -> Any:
        if isinstance(content, tuple):
            parts = [part(value) for value in content]
            return content._make(parts) if hasattr(content, "_make") else type(content)(parts)
        if isinstance(content, dict | UserDict):
            mapping = copy(content)
            for key, value in content.items():
                mapping[key] = part(value)
            return mapping
        if isinstance(content, Mapping):
            return type(content)({key: part(value) for key, value in content.items()})  # type: ignore[call-arg]
        if isinstance(content, list | UserList | deque | np.ndarray):
            sequence = copy(content)
            places = sequence.flat if isinstance(sequence, np.ndarray) else sequence
            for index, value in enumerate(list(places)):
                places[index] = part(value)
            return sequence
        if callable(content):  # such as a tokenizer or a module
            return content
        if not _is_record(content):  # such as a vocabulary or a replay buffer, which the batch only refers to
            return content
        return self._object(content, part if is_dataclass(content) else self.copy)

    def _object(self, content: Any, part: Callable[[Any], Any]) -> Any:
        if id(content) in self._twins:
            return self._twins[id(content)]
        try:
            twin = copy(content)
        except Exception:  # an open file, a lock or the like
            return content
        self._twins[id(content)] = twin
        if twin is not content:
            for name, value in attributes(twin).items():
                object.__setattr__(twin, name, part(value))
        return twin


def _is_record(value: Any) -> bool:
    """Whether an object is there to hold a batch's fields. It then has no methods of its own, or moves itself."""
    if is_dataclass(value) or hasattr(value, "to"):
        return True
    methods = [name for kind in type(value).__mro__ for name, own in vars(kind).items() if inspect.isfunction(own)]
    if not all(name.startswith("__") or name == "pin_memory" for name in methods):
        return False
    return any(isinstance(own, torch.Tensor | np.ndarray) for own in attributes(value).values())


def attributes(value: Any) -> dict[str, Any]:
    """What an object holds, in its dict or in slots."""
    names = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    slots = {name: getattr(value, name) for name in names if not name.startswith("__") and hasattr(value, name)}
    return slots | getattr(value, "__dict__", {})


def _moved_by_itself(content: Any, device: torch.device) -> Any:
    try:
        return content.to(device, non_blocking=True)
    except TypeError:
        return content.to(device)
