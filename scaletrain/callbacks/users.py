"""Runs the user's callbacks, and keeps the ranks together when one of them asks for something or raises."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any

from scaletrain.callback import Callback, Trainer
from scaletrain.callbacks.control import Control
from scaletrain.errors import UsageError, abridge
from scaletrain.launch.sweeps import is_pruning
from scaletrain.seeds import derive, seed_all
from scaletrain.task import describe
from scaletrain.train_module.module import TrainModule
from scaletrain.train_module.state import TrainState

log = logging.getLogger("scaletrain")


class UserCallbacks(Callback):
    """All of the user's callbacks, as one. An exception in any is held back until the completed steps are saved.

    Attributes:
        failure: This rank's first such exception.
    """

    def __init__(
        self, callbacks: Sequence[Callback], module: TrainModule, state: TrainState, control: Control, own_loop: bool
    ) -> None:
        self.failure: Exception | None = None
        self._callbacks = _by_name(callbacks)
        self._module = module
        self._state = state
        self._control = control
        self._own_loop = own_loop
        self._evaluated_steps: dict[str, int] = {}  # by callback, the last evaluation that it has seen

    def any_has(self, hook: str) -> bool:
        return any(defines(callback, hook) for callback in self._callbacks.values())

    def on_start(self, trainer: Trainer) -> None:
        self._run("on_start", trainer)

    def before_optimizer_step(self, trainer: Trainer, names: Sequence[str]) -> None:
        """An update can't be taken back, so the ranks hear of requests and failures only when the step is over."""
        self._call_each("before_optimizer_step", trainer, names)

    def after_step(self, trainer: Trainer) -> None:
        if self.any_has("after_step"):
            self._run("after_step", trainer)
        elif self._callbacks or self._own_loop:  # they may have asked for something during the step
            self.agree()

    def after_evaluation(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        self._run("after_evaluation", trainer, metrics)

    def await_evaluation(self) -> bool:
        """Whether the state of some callback has yet to see this step's evaluation."""
        for name, callback in self._callbacks.items():
            keeps_evaluations = defines(callback, "after_evaluation") and defines(callback, "state_dict")
            if keeps_evaluations and not self._has_seen_evaluation(name):
                return True
        return False

    def _has_seen_evaluation(self, name: str) -> bool:
        return self._evaluated_steps.get(name) == self._state.step

    def after_save(self, trainer: Trainer, path: Path) -> None:
        self._run("after_save", trainer, path)

    def after_last_save(self, trainer: Trainer) -> None:
        """The user's `on_end`. It is out of the usual order, so that it finds the last row and checkpoint written."""
        self._run("on_end", trainer)

    def agree(self) -> None:
        self._control.agree(failed_here=self.failure is not None)

    def state_dict(self) -> dict[str, Any]:
        states = {}
        for name, callback in self._callbacks.items():
            if defines(callback, "state_dict"):
                states[name] = callback.state_dict()
                if not isinstance(states[name], Mapping):
                    raise UsageError(f"{name}.state_dict() should return a dict, not {describe(states[name])}.")
        if not states:
            return {}
        evaluated_steps = {name: step for name, step in self._evaluated_steps.items() if name in states}
        return {"states": states, "evaluated_steps": evaluated_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A callback that is new to the run keeps the state that it was built with."""
        self._evaluated_steps = dict(state.get("evaluated_steps", {}))
        states = state.get("states", {})
        for name, callback in self._callbacks.items():
            if name in states:
                callback.load_state_dict(states[name])
        gone = [name for name in states if name not in self._callbacks]
        if gone:
            log.warning("The run no longer has the callback %s, so later checkpoints lack its state.", abridge(gone))

    def _run(self, hook: str, trainer: Trainer, *arguments: Any) -> None:
        """A hook between steps. The models are usable in it as they are in `train_step`."""
        if self._control.callback_failed or not self.any_has(hook):
            return
        module = self._module
        module.wait_for_save()  # a callback may reach an optimizer's state through the task
        module.world.heartbeat.beat()
        seed_all(derive(module.config.seed, "callbacks", self._state.step, hook), module.world.device)
        with module.backend.between_steps(hook):
            self._call_each(hook, trainer, *arguments)
        self.agree()

    def _call_each(self, hook: str, trainer: Trainer, *arguments: Any) -> None:
        """The later callbacks run after an exception too, since other ranks may wait for them in a collective."""
        backend = self._module.backend
        for name, callback in self._callbacks.items():
            if hook == "after_evaluation" and self._has_seen_evaluation(name):  # a resume is repeating it
                continue
            try:
                getattr(callback, hook)(trainer, *map(copy, arguments))
                if hook == "after_evaluation":
                    self._evaluated_steps[name] = self._state.step
            except Exception as error:
                if backend.out_of_step:  # the ranks can't save together
                    raise
                if is_pruning(error):
                    self._control.asked_here.pruning = str(error)
                else:
                    self._hold_back(error, hook)
        backend.announce_in_callback(f"is done with the callbacks' {hook}")

    def _hold_back(self, error: Exception, hook: str) -> None:
        """It is named at once, since the other ranks may be in a collective that this one will never join."""
        if self.failure is not None:
            return
        self.failure = error
        world = self._module.world
        if world.size > 1:
            log.error("A callback's %s has raised %r on rank %d. The ranks will try to save.", hook, error, world.rank)
        if hook == "before_optimizer_step":
            log.error(
                "Step %d goes ahead without the rest of a callback's before_optimizer_step, and is saved. If that "
                "changes gradients, set resume_from to an earlier checkpoint.",
                self._state.step + 1,
            )


def defines(callback: Callback, hook: str) -> bool:
    method = getattr(callback, hook)
    return getattr(method, "__func__", method) is not getattr(Callback, hook)


def _by_name(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """A checkpoint knows a callback by its class's name, so that others may be added or removed around it."""
    seen: Counter[str] = Counter()
    named = {}
    for callback in callbacks:
        name = type(callback).__name__
        seen[name] += 1
        if seen[name] > 1:
            name = f"{name}#{seen[name]}"
        named[name] = callback
    return named
