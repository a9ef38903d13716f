"""Builds the callbacks that the task and the config name."""

import inspect
from collections.abc import Iterable

from scaletrain.callback import Callback
from scaletrain.config.schema import CallbackConfig, Config
from scaletrain.distributed.process import lasting
from scaletrain.errors import UsageError, suggest
from scaletrain.importing import import_object, keywords
from scaletrain.task import Task, describe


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
    return callbacks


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
        if parameter.default is inspect.Parameter.empty and name not in arguments:
            example = f'{{"type": "{settings.type}", "{name}": ...}}'
            raise UsageError(f"callbacks: {kind.__name__} requires the argument {name!r}. Give it as {example}.")
    return kind
