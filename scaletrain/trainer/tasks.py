"""Builds the task that a config names, and checks its data."""

import inspect
import logging
import os
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from scaletrain.config.keys import suggest_key
from scaletrain.config.loading import explain
from scaletrain.config.schema import Config
from scaletrain.config.sections import whole_number
from scaletrain.errors import UsageError
from scaletrain.importing import import_object, keywords
from scaletrain.task import Task, describe, overrides

log = logging.getLogger("scaletrain")

# Arguments with these annotations are checked as the config's own keys are. Others are passed on as they come.
_CHECKED: dict[Any, Any] = {int: Annotated[int, BeforeValidator(whole_number)], float: float, bool: bool, str: str}
_CHECKED |= {kind | None: checked | None for kind, checked in _CHECKED.items()}


def task_class(config: Config) -> type[Task]:
    if config.task is None:
        raise UsageError('task: this key is required, such as "task": "my_task.py:MyTask".')
    found = import_object(config.task, "task")
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise UsageError(f"task: {config.task} is not a subclass of st.Task.")
    return found


def build_task(config: Config, given: Task | type[Task] | None) -> Task:
    if isinstance(given, Task):
        task = given
        if config.task_args:
            log.warning("task_args is not used, because st.train was given a task that is already built.")
    elif given is None or (isinstance(given, type) and issubclass(given, Task)):
        kind = given or task_class(config)
        task = kind(**task_arguments(kind, config))
    else:
        raise UsageError(f"The task should be an st.Task, not {describe(given)}.")
    if not (overrides(task, "loss") or overrides(task, "train_step")):
        raise UsageError(f"{type(task).__name__} needs a loss(batch, ctx) method, or a train_step(step) of its own.")
    return task


def task_arguments(kind: type[Task], config: Config) -> dict[str, Any]:
    """Where `--set` took a text argument for a number, this also puts the text back into the config."""
    named, takes_others = keywords(kind)
    try:
        hints = get_type_hints(kind.__init__)
    except NameError:  # annotations that only a type checker can resolve
        hints = {}
    by_lower = {name.lower(): name for name in named}
    arguments: dict[str, Any] = {}
    for written, value in list(config.task_args.items()):
        name = written if written in named else by_lower.get(written.lower(), written)
        if name not in named and not takes_others:
            advice = suggest_key(written, named, ["task_args"])
            raise UsageError(f"unknown key 'task_args.{written}' for {kind.__name__}. {advice}")
        if name in arguments:
            raise UsageError(f"duplicate key 'task_args.{written}': it is also there in another spelling. Keep one.")
        default = named[name].default if name in named else inspect.Parameter.empty
        hint = hints.get(name)
        if written in config._as_typed and _takes_text(hints.get(name, type(default))):
            value = config.task_args[written] = config._as_typed[written]
        if name not in hints and type(default) is int:
            value = whole_number(value)
        if value is not default and (checked := next((c for k, c in _CHECKED.items() if k == hint), None)):
            try:
                value = TypeAdapter(checked).validate_python(value, strict=True)
            except ValidationError as error:
                raise UsageError(explain(error, f"task_args.{name}")) from None
        arguments[name] = value
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise UsageError(f"task_args.{name}: {kind.__name__} requires this key.")
    return arguments


def _takes_text(hint: Any) -> bool:
    """Whether an argument of this type is text or a path, and can't be a number."""
    if get_origin(hint) in (Union, UnionType):
        kinds = [kind for kind in get_args(hint) if kind is not NoneType]
        return any(map(_takes_text, kinds)) and not {int, float, bool} & set(kinds)
    if get_origin(hint) is Literal:
        return all(isinstance(value, str) for value in get_args(hint))
    kind = get_origin(hint) or hint
    return isinstance(kind, type) and issubclass(kind, str | os.PathLike)
