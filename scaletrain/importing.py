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
    location, _, name = reference.rpartition(":" if ":" in reference else ".")
    if not location or not name or reference.endswith(".py"):
        raise UsageError(f"{key}: {reference!r} should look like 'file.py:Name' or 'package.module:Name'.")
    if location.endswith(".py") and not Path(location).is_file():
        raise UsageError(f"{key}: there is no file {location!r} (looked from {Path.cwd()}).")
    try:
        module = _import_file(Path(location).resolve()) if location.endswith(".py") else _import_module(location)
    except Exception as error:
        raise UsageError(f"{key}: can't import {location}: {type(error).__name__}: {error}{_where(error)}") from error
    if not hasattr(module, name):
        public = [n for n, value in vars(module).items() if callable(value) and not n.startswith("_")]
        raise UsageError(f"{key}: {location} has no {name!r}. {suggest(name, public)}")
    return getattr(module, name)


def keywords(function: Callable[..., Any], skip: int = 0) -> tuple[dict[str, inspect.Parameter], bool]:
    """The named arguments of `function` after the first `skip`, and whether it takes any others."""
    parameters = list(inspect.signature(function).parameters.values())
    named = {p.name: p for p in parameters[skip:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters)


def _import_module(name: str) -> ModuleType:
    # `python -m scaletrain` has the working folder on its path; the `scaletrain` script must behave the same.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    # Named by its path, so that a task in `data.py` or `random.py` displaces no other module.
    name = f"_scaletrain_{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name in sys.modules:
        return sys.modules[name]
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _where(error: Exception) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
    return f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
