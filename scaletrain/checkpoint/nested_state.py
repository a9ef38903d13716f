"""A parameter's optimizer state as flat tensors and numbers, though it may hold lists and dicts, as Shampoo's does.

Member 0 of the slot "factors" is named `factors[0]`, and the number `factors:list` says that the slot is a list.
"""

import json
import re
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from scaletrain.errors import UsageError

_CONTAINERS = {"list": list, "tuple": tuple, "deque": deque, "dict": dict}
_MARK = re.compile(r"(.*):(list|tuple|deque|dict|bool|none)")
_MEMBER = re.compile(r'\[(-?\d+|"(?:[^"\\]|\\.)*")\]')


def flatten_state(state: Mapping[str, Any], holder: str) -> dict[str, Any]:
    """Only tensors, ints and floats. `holder` begins the error for anything that can't be stored."""
    flat: dict[str, Any] = {}
    for slot, value in state.items():
        _flatten(slot, value, flat, holder)
    return flat


def _flatten(name: str, value: Any, flat: dict[str, Any], holder: str) -> None:
    if value is None:
        flat[f"{name}:none"] = 0
    elif isinstance(value, bool):
        flat[f"{name}:bool"] = int(value)
    elif isinstance(value, torch.Tensor | int | float):
        flat[name] = value
    elif type(value) is dict and all(type(key) in (str, int) for key in value):
        flat[f"{name}:dict"] = 0
        for key, member in value.items():
            _flatten(f"{name}[{json.dumps(key)}]", member, flat, holder)
    elif type(value) in (list, tuple, deque):
        flat[f"{name}:{type(value).__name__}"] = getattr(value, "maxlen", None) or 0
        for index, member in enumerate(value):
            _flatten(f"{name}[{index}]", member, flat, holder)
    else:
        raise UsageError(
            f"{holder} keeps {name!r} as a {type(value).__name__}, which can't be saved. "
            "Keep its state in tensors and numbers, or in lists and dicts of them."
        )


def nest_state(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten_state`."""
    values = {}
    containers = {}  # by name: its kind, and a deque's greatest length
    for name, value in flat.items():
        mark = _MARK.fullmatch(name)
        if mark is None:
            values[name] = value
        elif mark[2] == "none":
            values[mark[1]] = None
        elif mark[2] == "bool":
            values[mark[1]] = bool(value)
        else:
            containers[mark[1]] = (_CONTAINERS[mark[2]], value)

    for name in sorted(containers, key=len, reverse=True):  # the innermost first
        members = {}
        for other in list(values):
            member = _MEMBER.fullmatch(other, len(name))
            if member and other.startswith(name):
                members[json.loads(member[1])] = values.pop(other)
        values[name] = _container(*containers[name], members)
    return values


def _container(kind: Any, limit: int, members: dict[Any, Any]) -> Any:
    if kind is dict:
        return members
    in_order = [members[index] for index in sorted(members)]
    if kind is deque:
        return deque(in_order, limit or None)
    return kind(in_order)
