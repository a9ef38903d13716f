"""Finds the plain values that modules keep: in their attributes, and in the dicts and config objects there."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from scaletrain.backends import is_engine_attribute

_TORCHS = vars(nn.Module()).keys()
_MOST_ITEMS = 256  # a longer list or dict is data, and not a setting
_MOST_DEPTH = 3  # as in config.rope_scaling["factor"]
_CONFIG_NAMES = ("config", "cfg", "args", "opt", "hparams")


@dataclass(frozen=True)
class Place:
    """Where one value is kept."""

    holder: dict[Any, Any]
    key: Any

    def read(self) -> Any:
        value = self.holder[self.key]
        return list(value) if type(value) is list else value

    def write(self, value: Any) -> None:
        present = self.holder.get(self.key)
        if type(present) is list and type(value) is list:
            present[:] = value  # others may refer to it
        else:
            self.holder[self.key] = value


def find_places(modules: Mapping[str, nn.Module]) -> dict[tuple[str, str], Place]:
    """By the module's name and the path from it. A config that many modules share is listed under the first."""
    seen: set[int] = set()
    places = {}
    for name, module in modules.items():
        for key in vars(module):
            if key == "training" or not (key in _TORCHS or is_engine_attribute(key)):
                for path, place in _places_under(key, Place(vars(module), key), 1, seen):
                    places[name, path] = place
    return places


def other_objects(module: nn.Module) -> dict[str, Any]:
    """Enough to tell whether the module's other attributes have changed, without keeping them alive."""
    marks: dict[str, Any] = {"_modules": list(module._modules)}
    for key, value in vars(module).items():
        if isinstance(value, torch.Tensor):
            marks[key] = value.shape  # one that keeps its shape is saved
        elif key not in _TORCHS and not _is_plain(value) and not is_engine_attribute(key):
            marks[key] = _mark(key, value, 1)
    for key in module._non_persistent_buffers_set:
        marks[key] = getattr(module._buffers.get(key), "shape", None)
    return marks


def _mark(name: str, value: Any, depth: int) -> Any:
    size = len(value) if isinstance(value, list | dict | set) else None
    inner = _entries(name, value, depth)
    if inner is None:
        return id(value), size
    return id(value), size, [_mark(str(key), item, depth + 1) for key, item in inner.items() if not _is_plain(item)]


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return len(value) <= _MOST_ITEMS and all(map(_is_scalar, value))
    return _is_scalar(value)


def _is_scalar(value: Any) -> bool:
    if value is None or type(value) in (bool, int, float, str):
        return True
    return isinstance(value, np.floating | np.integer | np.bool_)


def _places_under(path: str, place: Place, depth: int, seen: set[int]) -> Iterator[tuple[str, Place]]:
    if "device" in str(place.key):  # a device's name would be wrong on other hardware
        return
    value = place.holder[place.key]
    if _is_plain(value):
        yield path, place
        return
    inner = _entries(str(place.key), value, depth)
    if inner is None or id(inner) in seen:
        return
    seen.add(id(inner))
    for key in inner:
        if type(key) in (str, int):
            step = f"[{key!r}]" if inner is value else f".{key}"
            yield from _places_under(path + step, Place(inner, key), depth + 1, seen)


def _entries(name: str, value: Any, depth: int) -> dict[Any, Any] | None:
    """None for a value that isn't looked into."""
    inner = _as_dict(name, value)
    if inner is None or depth == _MOST_DEPTH or len(inner) > _MOST_ITEMS:
        return None
    return inner


def _as_dict(name: str, value: Any) -> dict[Any, Any] | None:
    """Other objects, such as a logger or a tokenizer, have state that isn't the model's."""
    if isinstance(value, dict):
        return value
    if isinstance(value, type):
        return None
    if name.endswith(_CONFIG_NAMES) or is_dataclass(value) or isinstance(value, Namespace | SimpleNamespace):
        return getattr(value, "__dict__", None)
    return None
