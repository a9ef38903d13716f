"""Finds the scheduler class that a config names, checks its arguments, and creates it."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from scaletrain.config.keys import suggest_key
from scaletrain.config.sections.base import choice, whole_number
from scaletrain.config.sections.optimizer import ScheduleConfig, is_import_path, is_own_schedule, torch_schedulers
from scaletrain.errors import UsageError
from scaletrain.importing import import_object, keywords

_LENGTH_KEYS = ("total_steps", "T_max", "num_training_steps")  # the last is transformers'
_FUNCTION_KEYS = ("lr_lambda", "scale_fn")
_NESTED_KEY = "schedulers"


@dataclass(frozen=True)
class Recipe:
    """How to create a scheduler, once the optimizer and the run's length are known."""

    factory: Any  # a class, or a function that takes the optimizer
    arguments: dict[str, Any]
    nested: list["Recipe"]
    length_key: str | None  # an argument that was left out, and gets the run's length

    @property
    def title(self) -> str:
        return _title(self.factory)

    @property
    def needs_length(self) -> bool:
        return bool(self.length_key) or any(recipe.needs_length for recipe in self.nested)

    @property
    def watches_metric(self) -> bool:
        """Whether its `step` takes a metric."""
        return inspect.isclass(self.factory) and issubclass(self.factory, ReduceLROnPlateau)

    def create(self, optimizer: torch.optim.Optimizer, length: int) -> Any:
        """The scheduler for so many steps."""
        arguments = dict(self.arguments)
        if self.length_key:
            arguments[self.length_key] = length
        if self.nested:
            phases = zip(self.nested, self._nested_lengths(length), strict=True)
            arguments[_NESTED_KEY] = [recipe.create(optimizer, steps) for recipe, steps in phases]
        if "optimizer" in keywords(self.factory)[0]:
            scheduler = self.factory(optimizer=optimizer, **arguments)
        else:
            scheduler = self.factory(optimizer, **arguments)
        # torch would raise only when the run gets there.
        if isinstance(scheduler, OneCycleLR) and scheduler.total_steps < length:
            raise ValueError(f"its cycle has {scheduler.total_steps} steps, which the run outlasts. Leave that out")
        return scheduler

    def _nested_lengths(self, length: int) -> list[int]:
        """In a sequence each scheduler has its own phase. In a chain all run throughout."""
        if "milestones" not in self.arguments:
            return [length] * len(self.nested)
        edges = [0, *self.arguments["milestones"], length]
        if len(edges) != len(self.nested) + 1:
            raise ValueError(f"{len(self.nested)} schedulers need {len(self.nested) - 1} milestone(s)")
        return [max(1, end - start) for start, end in pairwise(edges)]


def scheduler_recipe(config: ScheduleConfig) -> Recipe | None:
    """None for a schedule that is a factor on the rate: one of ours, or a function of the step."""
    if is_own_schedule(config.type):
        return None
    factory = _find(config.type, "schedule")
    recipe = None
    unused = list(config.arguments or ())
    if _makes_scheduler(factory):
        recipe = _recipe(factory, config.arguments or {}, "schedule")
        unused = []
    if config.metric != ScheduleConfig().metric and not (recipe and recipe.watches_metric):
        unused.append("metric")
    if unused:
        raise UsageError(f"{unused[0]!r} does not apply to the schedule {_title(factory)}. Remove it.")
    return recipe


def _title(factory: Any) -> str:
    return getattr(factory, "__name__", type(factory).__name__)


def _find(kind: Any, where: str) -> Any:
    if is_import_path(kind):
        kind = import_object(kind, f"{where}.type")
    elif isinstance(kind, str):
        classes = torch_schedulers()
        try:
            kind = classes[choice(kind, tuple(classes))]
        except ValueError as error:
            raise UsageError(f"{where}.type: {error}") from None
    if not callable(kind):
        raise UsageError(f"{where}.type: should name a scheduler class or a function, not {kind!r}.")
    return kind


def _makes_scheduler(factory: Any) -> bool:
    if inspect.isclass(factory):
        return True
    try:
        return "optimizer" in keywords(factory)[0]
    except ValueError:  # a built-in function may have no signature
        return False


def _recipe(factory: Any, given: Mapping[str, Any], where: str) -> Recipe:
    named, takes_others = keywords(factory)
    if "optimizer" in named:
        del named["optimizer"]
    else:  # it comes first, under another name
        named, takes_others = keywords(factory, skip=1)
    arguments = _checked_arguments(factory, named, takes_others, given, where)

    length_key = None
    if "steps_per_epoch" not in arguments:  # one-cycle's other way to give its length
        length_key = next((key for key in _LENGTH_KEYS if key in named and key not in arguments), None)
    for key, parameter in named.items():
        if parameter.default is parameter.empty and key not in arguments and key != length_key:
            raise UsageError(f"{where}: {_title(factory)} needs {key!r}.")

    nested = []
    if _NESTED_KEY in arguments:
        nested = _nested_recipes(arguments.pop(_NESTED_KEY), f"{where}.{_NESTED_KEY}")
    return Recipe(factory, arguments, nested, length_key)


def _checked_arguments(
    factory: Any, named: Mapping[str, inspect.Parameter], takes_others: bool, given: Mapping[str, Any], where: str
) -> dict[str, Any]:
    """`given`, in the spelling and with the types that the constructor expects."""
    spellings = {key.lower(): key for key in named}
    arguments = {}
    for written, value in given.items():
        key = spellings.get(written.lower().replace("-", "_"), written)
        if key not in named and not takes_others:
            hint = suggest_key(key, [*named, "warmup_steps"], ["optimizer"])
            raise UsageError(f"unknown key '{where}.{written}' for {_title(factory)}. {hint}")
        if key in arguments:
            raise UsageError(f"duplicate key '{where}.{written}': it is also there in another spelling. Keep one.")
        if key in _FUNCTION_KEYS:
            value = _imported(value, f"{where}.{written}")
        elif key in named:
            value = _typed_like(named[key], value, f"{where}.{written}")
        arguments[key] = value
    return arguments


def _typed_like(parameter: inspect.Parameter, value: Any, config_key: str) -> Any:
    """JSON doesn't tell 1 from 1.0, and torch takes any text, "false" too, for true."""
    if isinstance(parameter.default, bool) and not isinstance(value, bool):
        raise UsageError(f"{config_key}: should be true or false, not {value!r}.")
    if isinstance(parameter.default, float) and type(value) is int:
        return float(value)
    if parameter.annotation in (int, "int", int | None, "int | None"):
        return whole_number(value)
    if parameter.name == "milestones" and type(value) is int:
        return [value]
    return value


def _imported(value: Any, config_key: str) -> Any:
    """A function, or a list with one for each group, in place of its import path."""
    if isinstance(value, list):
        return [_imported(item, config_key) for item in value]
    if isinstance(value, str):
        return import_object(value, config_key)
    return value


def _nested_recipes(sections: Any, where: str) -> list[Recipe]:
    if not isinstance(sections, list) or not sections:
        raise UsageError(f'{where}: should be a list such as [{{"type": "LinearLR", "total_iters": 100}}, ...].')
    recipes = []
    for index, section in enumerate(sections):
        if not isinstance(section, Mapping):
            section = {"type": section}
        arguments = dict(section)
        factory = _find(arguments.pop("type", None), f"{where}.{index}")
        recipes.append(_recipe(factory, arguments, f"{where}.{index}"))
    return recipes
