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
    """A copy of an example or a micro-batch, with its tensors on the devices that they are on."""
    return _Copier().copy(content)


class _Copier:
    """Walks through one micro-batch. It copies what holds the batch's fields, and shares everything else."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}  # by the original's id, since objects may refer to each other

    def copy(self, content: Any, device: torch.device | None = None, channels_last: bool = False) -> Any:
        """Without a `device`, tensors stay where they are."""
        if isinstance(content, torch.Tensor):
            layout = torch.preserve_format
            if channels_last and content.ndim == 4 and content.is_floating_point():  # images
                layout = torch.channels_last
            return upload(content, device or content.device, layout)
        if isinstance(content, _SHARED):
            return content
        if isinstance(content, np.ndarray) and content.dtype != object:
            if content.flags.writeable:
                return content.copy(order="K")
            return content
        if device and hasattr(content, "to") and not isinstance(content, dict | UserDict):
            return _moved_by_itself(self.copy(content), device)
        return self._container(content, partial(self.copy, device=device, channels_last=channels_last))

    def _container(self, content: Any, copy_part: Callable[[Any], Any]) -> Any:
        if isinstance(content, tuple):
            parts = [copy_part(value) for value in content]
            if hasattr(content, "_make"):  # a named tuple
                return content._make(parts)
            return type(content)(parts)
        if isinstance(content, dict | UserDict):
            mapping = copy(content)
            for key, value in content.items():
                mapping[key] = copy_part(value)
            return mapping
        if isinstance(content, Mapping):
            return type(content)({key: copy_part(value) for key, value in content.items()})  # type: ignore[call-arg]
        if isinstance(content, list | UserList | deque | np.ndarray):
            sequence = copy(content)
            slots: Any = sequence
            if isinstance(sequence, np.ndarray):
                slots = sequence.flat
            for index, value in enumerate(list(slots)):
                slots[index] = copy_part(value)
            return sequence
        if callable(content):  # such as a tokenizer or a module
            return content
        if not _is_record(content):  # such as a vocabulary or a replay buffer, which the batch only refers to
            return content
        if is_dataclass(content):
            return self._object(content, copy_part)
        return self._object(content, self.copy)  # its tensors stay where they are

    def _object(self, content: Any, copy_part: Callable[[Any], Any]) -> Any:
        if id(content) in self._copies:
            return self._copies[id(content)]
        try:
            duplicate = copy(content)
        except Exception:  # an open file, a lock or the like
            return content
        self._copies[id(content)] = duplicate
        if duplicate is not content:
            for name, value in attributes(duplicate).items():
                object.__setattr__(duplicate, name, copy_part(value))
        return duplicate


def _is_record(value: Any) -> bool:
    """Whether an object is there to hold a batch's fields. It then has no methods of its own, or moves itself."""
    if is_dataclass(value) or hasattr(value, "to"):
        return True
    if _has_methods(type(value)):
        return False
    return any(isinstance(attribute, torch.Tensor | np.ndarray) for attribute in attributes(value).values())


def _has_methods(kind: type) -> bool:
    """Other than special methods and the DataLoader's `pin_memory`."""
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if inspect.isfunction(member) and not name.startswith("__") and name != "pin_memory":
                return True
    return False


def attributes(value: Any) -> dict[str, Any]:
    """What an object holds, in its dict or in slots."""
    slots = {}
    for base in type(value).__mro__:
        for name in vars(base).get("__slots__", ()):
            if not name.startswith("__") and hasattr(value, name):
                slots[name] = getattr(value, name)
    return slots | getattr(value, "__dict__", {})


def _moved_by_itself(content: Any, device: torch.device) -> Any:
    try:
        return content.to(device, non_blocking=True)
    except TypeError:
        return content.to(device)
