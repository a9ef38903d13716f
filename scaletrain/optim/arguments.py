"""Finds the optimizer class that a config names, and checks the config's keys against its constructor."""

from collections.abc import Mapping
from typing import Any

import torch

from scaletrain.config.keys import suggest_key
from scaletrain.config.schema import OptimizerConfig
from scaletrain.errors import UsageError, suggest
from scaletrain.importing import import_object, keywords

_TORCH_OPTIMIZERS = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and kind is not torch.optim.Optimizer
}


def optimizer_class(name: str, where: str) -> Any:
    """The class for an import path, or for a `torch.optim` name in any letter case. `where` is the config section."""
    if ":" in name or "." in name:
        return import_object(name, f"{where}.type")
    for known, kind in _TORCH_OPTIMIZERS.items():
        if known.lower() == name.lower():
            return kind
    raise UsageError(f"{where}.type: torch.optim has no {name!r}. {suggest(name, _TORCH_OPTIMIZERS)}")


def merged_arguments(kind: Any, shared: OptimizerConfig, override: OptimizerConfig, where: str) -> dict[str, Any]:
    """The constructor's arguments: those of the `optimizer` section, overridden by those of the section `where`."""
    # An optimizer of another class doesn't inherit arguments that only the default class knows.
    default_class = optimizer_class(shared.type, "optimizer")
    known_to_default, _ = keywords(default_class, skip=1)
    known_to_kind, _ = keywords(kind, skip=1)
    foreign = known_to_default.keys() - known_to_kind.keys()
    inherited = {key: value for key, value in shared.arguments().items() if key.lower() not in foreign}

    arguments = checked_arguments(kind, inherited, "optimizer")
    arguments.update(checked_arguments(kind, override.arguments(), where))

    # A class with an argument of this name keeps getting it, and then clips in its own way.
    for section in (shared, override):
        if "clip_value" in known_to_kind and "clip_value" in section.model_fields_set:
            arguments["clip_value"] = section.clip_value
    if arguments.get("clip_value") is None:  # a stored config has the key, whether it was set or not
        arguments.pop("clip_value", None)
    return arguments


def inherited_arguments(kind: Any, section_kind: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a section's `arguments` that a group of another class takes over: the ones that its class names."""
    if kind is section_kind:
        return dict(arguments)
    named, _ = keywords(kind, skip=1)
    return {key: value for key, value in arguments.items() if key in named}


def checked_arguments(kind: Any, given: Mapping[str, Any], where: str) -> dict[str, Any]:
    """`given`, in the spelling and with the types that the constructor of `kind` expects."""
    named, takes_others = keywords(kind, skip=1)
    arguments = {}
    for written, value in given.items():
        key = written
        if written not in named and written.lower() in named:
            key = written.lower()
        if key not in named and not takes_others:
            hint = suggest_key(key, [*named, *OptimizerConfig.model_fields], ["optimizer"])
            raise UsageError(f"unknown key '{where}.{written}' for {kind.__name__}. {hint}")
        if key in arguments:
            raise UsageError(f"duplicate key '{where}.{written}': it is also there in another spelling. Keep one.")

        if key in named:
            value = _typed_like(named[key].default, value, f"{where}.{written}")
        arguments[key] = value
    return arguments


def _typed_like(default: Any, value: Any, config_key: str) -> Any:
    """Check `value` against an argument's default, and turn a JSON list into the tuple that it stands for."""
    # torch takes any non-empty text, "false" too, for true.
    if isinstance(value, str | list | dict):
        if isinstance(default, bool):
            raise UsageError(f"{config_key}: should be true or false, not {value!r}.")
        if isinstance(default, int | float):
            raise UsageError(f"{config_key}: should be a number, not {value!r}.")
    if isinstance(value, list) and isinstance(default, tuple):
        return tuple(value)
    return value
