"""Finds how the user's code reaches an object, so that an error can name it."""

import gc
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any


def path_to(wanted: Any, roots: Mapping[str, Any], definitions: Iterable[Any]) -> str | None:
    """The shortest way, such as "task.writer.file". Of all classes and functions, it enters only `definitions`."""
    entered = {id(definition) for definition in definitions}
    waiting = deque(roots.items())
    seen = {}  # it keeps the objects too, or their ids could be used again
    while waiting:
        path, value = waiting.popleft()
        if value is wanted:
            return path
        is_foreign = isinstance(value, type | FunctionType | ModuleType) and id(value) not in entered
        if id(value) not in seen and not is_foreign:
            seen[id(value)] = value
            waiting.extend(_parts(path, value))
    return None


def _parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, FunctionType):
        yield from _variables(value)
        return
    if isinstance(value, type):
        path = value.__name__
    if isinstance(value, dict):
        yield from ((f"{path}[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
    yield from ((f"{path}.{name}", item) for name, item in getattr(value, "__dict__", {}).items())
    yield from ((path, item) for item in gc.get_referents(value))  # whatever has no name, such as its class


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """What a function takes from outside of itself."""
    owner = function.__qualname__.rpartition("<locals>.")[2]
    for name in _names(function.__code__):
        if name in function.__globals__:
            yield f"{owner}'s global {name}", function.__globals__[name]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield f"{owner}'s variable {name}", cell
    yield f"{owner}'s defaults", function.__defaults__
    yield f"{owner}'s defaults", function.__kwdefaults__


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
