"""Builds the callbacks that the task and the config name."""

import inspect
import logging
from collections.abc import Iterable

from scaletrain.callback import Callback
from scaletrain.callbacks.users import defines
from scaletrain.config.faults import refuse_switch_word
from scaletrain.config.schema import CallbackConfig, Config
from scaletrain.distributed.process import lasting
from scaletrain.errors import UsageError, suggest
from scaletrain.importing import import_object, keywords
from scaletrain.task import Task, describe

log = logging.getLogger("scaletrain")

_HOOKS = [name for name in vars(Callback) if not name.startswith("_")]


def build_callbacks(task: Task, config: Config) -> list[Callback]:
    """The task's, and then the config's."""
    listed = task.callbacks()
    if not isinstance(listed, Iterable):
        raise UsageError(f"callbacks() should return a list of st.Callback, not {describe(listed)}.")
    callbacks = list(listed)
    for callback in callbacks:
        if isinstance(callback, type):
            raise UsageError(
                f"callbacks() lists the class {callback.__name__}. List an instance: {callback.__name__}()."
            )
        if not isinstance(callback, Callback):
            raise UsageError(f"callbacks() lists {describe(callback)}, which is not an st.Callback. Subclass that.")
    for settings in config.callbacks:
        callbacks.append(callback_class(settings)(**(settings.model_extra or {})))
    for callback in callbacks:
        _check_hooks(callback)
    return callbacks


def _check_hooks(callback: Callback) -> None:
    """Now, since some hooks first run after days."""
    kind = type(callback).__name__
    for hook in _HOOKS:
        method = getattr(callback, hook)
        expected = list(inspect.signature(getattr(Callback, hook)).parameters)
        if inspect.iscoroutinefunction(method) or inspect.isgeneratorfunction(method):
            raise UsageError(f"{kind}.{hook} would never run. Make it a plain method, without `async` or `yield`.")
        try:
            inspect.signature(method).bind(*expected[1:])
        except TypeError:
            raise UsageError(f"{kind}.{hook} should be defined as {hook}({', '.join(expected)}).") from None
    if defines(callback, "state_dict") and not defines(callback, "load_state_dict"):
        raise UsageError(f"{kind} has state_dict, so a resume needs load_state_dict(self, state). Add it.")
    if defines(callback, "load_state_dict") and not defines(callback, "state_dict"):
        raise UsageError(f"{kind} has load_state_dict, but nothing would be saved for it. Add state_dict(self).")
    for name, _ in inspect.getmembers(type(callback), callable):
        if name.startswith(("on_", "before_", "after_")) and name not in _HOOKS:
            log.warning("%s.%s is no hook, so the trainer never calls it. %s", kind, name, suggest(name, _HOOKS))


def callback_class(settings: CallbackConfig) -> type[Callback]:
    """The class that an entry of the config's `callbacks` names, if it takes that entry's arguments."""
    with lasting():  # its file may set variables as it is imported
        kind = import_object(settings.type, "callbacks")
    if not (isinstance(kind, type) and issubclass(kind, Callback)):
        raise UsageError(f"callbacks: {settings.type} is not a subclass of st.Callback.")
    arguments = settings.model_extra or {}
    named, takes_others = keywords(kind)
    for name in arguments:
        if name not in named and not takes_others:
            raise UsageError(f"callbacks: {kind.__name__} takes no argument {name!r}. {suggest(name, named)}")
    for name, parameter in named.items():
        if parameter.annotation in (bool, "bool"):
            refuse_switch_word(arguments.get(name), False, f"callbacks: {kind.__name__}'s {name}")
        elif parameter.annotation is parameter.empty:
            refuse_switch_word(arguments.get(name), parameter.default, f"callbacks: {kind.__name__}'s {name}")
        if parameter.default is inspect.Parameter.empty and name not in arguments:
            example = f'{{"type": "{settings.type}", "{name}": ...}}'
            raise UsageError(f"callbacks: {kind.__name__} requires the argument {name!r}. Give it as {example}.")
    return kind
