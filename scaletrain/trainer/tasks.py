"""Builds the task that a config names, and checks its constructor's arguments."""

import inspect
import logging
import os
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from scaletrain.config.faults import explain, refuse_switch_word
from scaletrain.config.keys import suggest_key
from scaletrain.config.schema import Config
from scaletrain.config.sections.base import whole_number
from scaletrain.errors import UsageError
from scaletrain.importing import import_object, keywords
from scaletrain.task import Task, describe, overrides

log = logging.getLogger("scaletrain")

# Arguments with these annotations are checked as the config's own keys are. Others are passed on as they come.
_CHECKED: dict[Any, Any] = {int: Annotated[int, BeforeValidator(whole_number)], float: float, bool: bool, str: str}
_CHECKED |= {kind | None: checked | None for kind, checked in _CHECKED.items()}


def task_class(config: Config) -> type[Task]:
    """Import the class that the config's `task` key names."""
    if config.task is None:
        raise UsageError('task: this key is required, such as "task": "my_task.py:MyTask".')
    found = import_object(config.task, "task")
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise UsageError(f"task: {config.task} is not a subclass of st.Task.")
    return found


def build_task(config: Config, given: Task | type[Task] | None, needs_step: bool = True) -> Task:
    """The task that was `given`, an instance of the class that was, or else one of the config's class.

    Without `needs_step`, it may lack both `loss` and `train_step`.
    """
    if isinstance(given, Task):
        task = given
        if config.task_args:
            log.warning("task_args is not used, because st.train was given a task that is already built.")
    elif given is None or (isinstance(given, type) and issubclass(given, Task)):
        with config._origins.located():
            kind = given or task_class(config)
            arguments = task_arguments(kind, config)
        task = kind(**arguments)
    else:
        raise UsageError(f"The task should be an st.Task, not {describe(given)}.")
    if needs_step and not (overrides(task, "loss") or overrides(task, "train_step")):
        raise UsageError(f"{type(task).__name__} needs a loss(batch, ctx) method, or a train_step(step) of its own.")
    return task


def task_arguments(kind: type[Task], config: Config) -> dict[str, Any]:
    """The config's `task_args`, checked against the constructor of `kind`.

    Where `--set` took a text argument for a number, this also puts the text back into the config.
    """
    named, takes_others = keywords(kind)
    hints = _type_hints(kind)
    arguments: dict[str, Any] = {}
    for written, value in list(config.task_args.items()):
        name = _argument_name(written, named)
        if name not in named and not takes_others:
            advice = suggest_key(written, named, ["task_args"])
            raise UsageError(f"unknown key 'task_args.{written}' for {kind.__name__}. {advice}")
        if name in arguments:
            raise UsageError(f"duplicate key 'task_args.{written}': it is also there in another spelling. Keep one.")

        default: Any = inspect.Parameter.empty
        if name in named:
            default = named[name].default
        if written in config._as_typed and _takes_text(hints.get(name, type(default))):
            value = config._as_typed[written]
            config.task_args[written] = value
        if name not in hints and type(default) is int:
            value = whole_number(value)
        if name not in hints:
            refuse_switch_word(value, default, f"task_args.{written}")
        if value is not default:
            value = _validated(name, value, hints.get(name))
        arguments[name] = value

    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise UsageError(f"task_args.{name}: {kind.__name__} requires this key.")
    return arguments


def _type_hints(kind: type[Task]) -> dict[str, Any]:
    try:
        return get_type_hints(kind.__init__)
    except NameError:  # annotations that only a type checker can resolve
        return {}


def _argument_name(written: str, named: Mapping[str, inspect.Parameter]) -> str:
    """The constructor's spelling of a key that may be written in another letter case."""
    if written in named:
        return written
    by_lower = {name.lower(): name for name in named}
    return by_lower.get(written.lower(), written)


def _validated(name: str, value: Any, hint: Any) -> Any:
    for annotation, checked_type in _CHECKED.items():  # no look-up, since a hint need not be hashable
        if annotation == hint:
            try:
                return TypeAdapter(checked_type).validate_python(value, strict=True)
            except ValidationError as error:
                raise UsageError(explain(error, f"task_args.{name}")) from None
    return value


def _takes_text(hint: Any) -> bool:
    """Whether an argument of this type is text or a path, and can't be a number."""
    origin = get_origin(hint)
    if origin in (Union, UnionType):
        members = [member for member in get_args(hint) if member is not NoneType]
        may_be_text = any(_takes_text(member) for member in members)
        return may_be_text and {int, float, bool}.isdisjoint(members)
    if origin is Literal:
        return all(isinstance(value, str) for value in get_args(hint))
    kind = origin or hint
    return isinstance(kind, type) and issubclass(kind, str | os.PathLike)
