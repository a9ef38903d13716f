"""Runs a list of callbacks, hook by hook."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from scaletrain.callback import Callback, Trainer

C = TypeVar("C", bound=Callback)


class CallbackSequence(Callback):
    """Passes each hook on to its `members`, in their order."""

    def __init__(self) -> None:
        self.members: list[Callback] = []

    def find(self, kind: type[C]) -> C:
        return next(callback for callback in self.members if isinstance(callback, kind))

    def on_start(self, trainer: Trainer) -> None:
        for callback in self.members:
            callback.on_start(trainer)

    def before_optimizer_step(self, trainer: Trainer, names: Sequence[str]) -> None:
        for callback in self.members:
            callback.before_optimizer_step(trainer, names)

    def after_step(self, trainer: Trainer) -> None:
        for callback in self.members:
            callback.after_step(trainer)

    def after_evaluation(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        for callback in self.members:
            callback.after_evaluation(trainer, metrics)

    def after_save(self, trainer: Trainer, path: Path) -> None:
        for callback in self.members:
            callback.after_save(trainer, path)

    def on_end(self, trainer: Trainer) -> None:
        for callback in self.members:
            callback.on_end(trainer)
