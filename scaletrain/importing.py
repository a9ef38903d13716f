"""Finds the user's classes and functions from `file.py:name` or `package.module:name`, and checks their arguments."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from scaletrain.errors import UsageError, suggest


def import_object(reference: str, key: str) -> Any:
    """The object that `reference` names; `key` is the config key that it came from."""
    if ":" in reference:
        location, _, name = reference.rpartition(":")
    else:
        location, _, name = reference.rpartition(".")
    if not location or not name or reference.endswith(".py"):
        raise UsageError(f"{key}: {reference!r} should look like 'file.py:Name' or 'package.module:Name'.")
    is_file = location.endswith(".py")
    if is_file and not Path(location).is_file():
        raise UsageError(f"{key}: there is no file {location!r} (looked from {Path.cwd()}).")

    try:
        if is_file:
            module = _import_file(Path(location).resolve())
        else:
            module = _import_module(location)
    except Exception as error:
        raise UsageError(f"{key}: can't import {location}: {type(error).__name__}: {error}{_where(error)}") from error
    if not hasattr(module, name):
        callables = [attribute for attribute, value in vars(module).items() if callable(value)]
        public = [attribute for attribute in getattr(module, "__all__", callables) if not attribute.startswith("_")]
        raise UsageError(f"{key}: {location} has no {name!r}. {suggest(name, public)}")
    return getattr(module, name)


def keywords(function: Callable[..., Any], skip: int = 0) -> tuple[dict[str, inspect.Parameter], bool]:
    """The named arguments of `function` after the first `skip`, and whether it takes any others."""
    parameters = list(inspect.signature(function).parameters.values())
    named = {}
    for parameter in parameters[skip:]:
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            named[parameter.name] = parameter
    takes_others = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    return named, takes_others


def _import_module(name: str) -> ModuleType:
    # `python -m scaletrain` has the working folder on its path; the `scaletrain` script must behave the same.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    # Named by its path, so that a task in `data.py` or `random.py` displaces no other module.
    stem = path.stem.replace(".", "_")
    digest = hashlib.sha256(bytes(path)).hexdigest()[:8]
    name = f"_scaletrain_{stem}_{digest}"
    if name in sys.modules:
        return sys.modules[name]
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _where(error: Exception) -> str:
    """The file and line at which an import failed, to end a message with."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    if not frames:
        return ""
    innermost = frames[-1]
    return f" ({innermost.filename}, line {innermost.lineno})"
