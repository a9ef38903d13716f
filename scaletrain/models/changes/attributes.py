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
from scaletrain.torch_internals import MODULE_CHILD_TABLE, buffer_table, child_table, non_persistent_buffer_names

_TORCH_ATTRIBUTES = vars(nn.Module()).keys()  # those that every module has
_MAX_ITEMS = 256  # a longer list or dict is data, and not a setting
_MAX_DEPTH = 3  # as in config.rope_scaling["factor"]
_CONFIG_NAMES = ("config", "cfg", "args", "opt", "hparams")


@dataclass(frozen=True)
class Place:
    """Where one value is kept: under a key of a dict, or of an object's `__dict__`."""

    holder: dict[Any, Any]
    key: Any

    def read(self) -> Any:
        value = self.holder[self.key]
        if type(value) is list:
            return list(value)  # a copy, since the task may change it in place
        return value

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
            if key != "training" and _is_framework_attribute(key):
                continue
            attribute = Place(vars(module), key)
            for path, place in _places_under(key, attribute, depth=1, seen=seen):
                places[name, path] = place
    return places


def other_objects(module: nn.Module) -> dict[str, Any]:
    """Enough to tell whether the module's other attributes have changed, without keeping them alive."""
    fingerprints: dict[str, Any] = {MODULE_CHILD_TABLE: list(child_table(module))}
    for key, value in vars(module).items():
        if isinstance(value, torch.Tensor):
            fingerprints[key] = value.shape  # one that keeps its shape is saved
        elif not _is_framework_attribute(key) and not _is_plain(value):
            fingerprints[key] = _fingerprint(key, value, depth=1)
    for key in non_persistent_buffer_names(module):
        fingerprints[key] = getattr(buffer_table(module).get(key), "shape", None)
    return fingerprints


def _is_framework_attribute(key: str) -> bool:
    """Whether torch or a backend put it on the module."""
    return key in _TORCH_ATTRIBUTES or is_engine_attribute(key)


def _fingerprint(name: str, value: Any, depth: int) -> Any:
    """An object's identity and size, and those of the objects in it."""
    size = None
    if isinstance(value, list | dict | set):
        size = len(value)
    entries = _entries(name, value, depth)
    if entries is None:
        return id(value), size
    nested = [_fingerprint(str(key), item, depth + 1) for key, item in entries.items() if not _is_plain(item)]
    return id(value), size, nested


def _is_plain(value: Any) -> bool:
    """Whether it is a scalar, or a short list or tuple of scalars."""
    if type(value) in (list, tuple):
        return len(value) <= _MAX_ITEMS and all(_is_scalar(item) for item in value)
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
    entries = _entries(str(place.key), value, depth)
    if entries is None or id(entries) in seen:
        return
    seen.add(id(entries))

    for key in entries:
        if type(key) not in (str, int):
            continue
        if isinstance(value, dict):
            entry_path = f"{path}[{key!r}]"
        else:
            entry_path = f"{path}.{key}"
        yield from _places_under(entry_path, Place(entries, key), depth + 1, seen)


def _entries(name: str, value: Any, depth: int) -> dict[Any, Any] | None:
    """None for a value that isn't looked into."""
    entries = _as_dict(name, value)
    if entries is None or depth == _MAX_DEPTH or len(entries) > _MAX_ITEMS:
        return None
    return entries


def _as_dict(name: str, value: Any) -> dict[Any, Any] | None:
    """Other objects, such as a logger or a tokenizer, have state that isn't the model's."""
    if isinstance(value, dict):
        return value
    if isinstance(value, type):
        return None
    if name.endswith(_CONFIG_NAMES) or is_dataclass(value) or isinstance(value, Namespace | SimpleNamespace):
        return getattr(value, "__dict__", None)
    return None
