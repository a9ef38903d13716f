"""Starts a step before the other ranks have said that they could load it, and takes it back if one couldn't.

With loader workers their word comes a step ahead. Without, waiting for it would hold up every step, so it is read just
before the first optimizer step, and a rank that has lost a micro-batch runs a filler until then.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from scaletrain.checksums import checksum
from scaletrain.data.batches import LocalBatch
from scaletrain.data.feed import Feed
from scaletrain.errors import DataError
from scaletrain.reporting.metrics.log import MetricsLog
from scaletrain.reporting.profiling import phase
from scaletrain.task import overrides
from scaletrain.train_module.module import TrainModule
from scaletrain.train_module.state import UNKNOWN, TrainState

NOT_SAVED = (
    "Nothing more is saved, because the task had already changed its models in that step. With loader.workers of 1 "
    "or more, such a fault is known before its step begins."
)
_TRIAL_STEPS = (1, 3, 7)  # of a start; they wait, and show whether a step could have been taken back


class _Abandoned(BaseException):
    """Carries a DataError out of train_step, past a task's `except Exception`."""


class BatchSupply:
    """Gives the loop its batches. A DataError from it leaves the run as it was before that step.

    Attributes:
        between_steps: False once a step was begun that can't be taken back.
    """

    def __init__(
        self, feed: Feed, module: TrainModule, state: TrainState, metrics_log: MetricsLog, own_loop: bool
    ) -> None:
        self.between_steps = True
        self._feed = feed
        self._module = module
        self._state = state
        self._metrics_log = metrics_log
        self.open()
        self._unchecked: LocalBatch | None = None
        self._before_trial: list[Any] | None = None
        self._changes_early = False
        self._waits = module.world.size == 1 or feed.loading.ahead or own_loop or _has_state_of_its_own(module)
        if module.world.mesh.group_size > 1:  # a filler on one rank wouldn't fit the exchanges with its group
            self._waits = True

    def open(self) -> None:
        """Load from the state's position on. After `close`, a rollback calls this again."""
        state = self._state
        self._batches = self._feed.unchecked_batches(state.position, state.place, state.steps_left)
        self._first_step = state.step

    def close(self) -> None:
        self._batches.close()

    def next_batch(self) -> LocalBatch | None:
        """None if the last epoch of a stream has ended, with a rest that was too short for a batch."""
        state = self._state
        with phase("data"):
            batch = next(self._batches)
        if batch.whole.start.epoch >= (self._module.config.epochs or UNKNOWN):
            state.move_to(state.step, batch.whole.start, state.place)
            return None
        steps_done = state.step - self._first_step
        # In the first step there is no micro-batch yet to fill in with, and modules set themselves up.
        if self._waits or batch.tally is None or steps_done == 0:
            return self._feed.checked(batch)
        if steps_done in _TRIAL_STEPS:
            batch = self._feed.checked(batch)
            self._before_trial = lasting_state(self._module)
            return batch
        self._unchecked = batch
        return batch

    @contextmanager
    def provisional(self, batch: LocalBatch) -> Iterator[None]:
        """Surrounds the updates on `batch`, and undoes them if it turns out that some rank couldn't load it."""
        if self._unchecked is None:
            is_trial = self._before_trial is not None
            yield
            if is_trial:
                self._before_trial = None
                self._waits = any(self._module.world.all_gather(self._changes_early))
            return
        before = None
        if batch.faults:  # a rank that has a fault knows, and can speak for all
            before = _whole_state(self._module)
        forget_step = self._metrics_log.mark()
        in_update = True
        try:
            yield
            in_update = False
            self._check()  # if it made no update
            return
        except _Abandoned as abandoned:
            (error,) = abandoned.args
        if in_update:
            self._module.buffers.undo_update()
        forget_step()
        unchanged = before is None or before == _whole_state(self._module)
        self.between_steps = all(self._module.world.all_gather(unchanged))
        raise error

    def confirm_unused(self) -> None:
        """In place of `provisional`, for a batch that is passed over."""
        self._before_trial = None
        self._wait_for_other_ranks()

    def confirm(self) -> None:
        """Precedes each optimizer step, after which there is no way back."""
        if self._before_trial is not None:
            self._changes_early = self._before_trial != lasting_state(self._module)
            self._before_trial = None
        self._check()

    def _check(self) -> None:
        try:
            self._wait_for_other_ranks()
        except DataError as error:
            raise _Abandoned(error) from None

    def _wait_for_other_ranks(self) -> None:
        """For their word on the unchecked batch. Raises a DataError if one couldn't load its share."""
        batch = self._unchecked
        self._unchecked = None
        if batch is not None:
            self._feed.checked(batch)


def _has_state_of_its_own(module: TrainModule) -> bool:
    """Any line of the task may change it, and copying it at every step could cost more than the wait."""
    return overrides(module.task, "state_dict") or any(map(_has_extra_state, module.models.modules.values()))


def _has_extra_state(model: nn.Module) -> bool:
    return any(type(layer).get_extra_state is not nn.Module.get_extra_state for layer in model.modules())


def lasting_state(module: TrainModule) -> list[Any]:
    """What a checkpoint holds of the models and optimizers, and a step that is taken back wouldn't restore."""
    pieces = list(module.model_state.fixed.pieces().values())
    for engine in module.backend.engines.values():
        pieces += engine.values.values()
    for teacher in module.models.teachers:
        pieces += teacher.pieces()
    state: list[Any] = [checksum(piece.view) for piece in pieces]
    state.append(repr(module.model_state.flags.settings()))
    for updater in module.updaters.values():
        ignored = {"params", *updater.scheduled_keys}
        for group in updater.engine.optimizer.param_groups:
            state.append({key: repr(value) for key, value in group.items() if key not in ignored})
    return state


def _whole_state(module: TrainModule) -> list[Any]:
    state = lasting_state(module)
    for model in module.models.trained.values():
        state += [checksum(buffer.to_dense()) for buffer in model.buffers()]
    return state
