"""Starts a step before the other ranks have said that they could load it, and takes it back if one couldn't.

With loader workers their word comes a step ahead. Without, waiting for it would hold up every step, so it is read just
before the first optimizer step, and a rank that has lost a micro-batch runs a filler until then.
"""

from typing import Any

from torch import nn

from scaletrain.checksums import checksum
from scaletrain.data.batches import LocalBatch
from scaletrain.data.feed import Batches
from scaletrain.errors import DataError
from scaletrain.task import overrides
from scaletrain.trainer.run import Run

NOT_SAVED = (
    "Nothing more is saved, because the task had already changed its models in that step. With loader.workers of 1 "
    "or more, such a fault is known before its step begins."
)
_TRIAL_STEPS = (1, 3, 7)  # of a start; they wait, and show whether a step could have been taken back


class _Abandoned(BaseException):
    """Carries a DataError out of train_step, past a task's `except Exception`."""


class Stepper:
    """Gives the loop its batches, and trains on each. A DataError from it leaves the run as it was before that step."""

    def __init__(self, run: Run) -> None:
        self.between_steps = True  # False once a step was begun that can't be taken back
        self._run = run
        self._first_step = run.step
        self._epoch = run.position.epoch  # of the last step
        self._unchecked: LocalBatch | None = None
        self._before_trial: list[Any] | None = None
        self._changes_early = False
        self._waits = run.world.size == 1 or run.feed.loading.ahead or _has_state_of_its_own(run)
        self._wait_for_save = run.before_optimizer_step
        run.before_optimizer_step = self._before_optimizer_step

    def batches(self) -> Batches:
        run = self._run
        return run.feed.unchecked_batches(run.position, run.place, max(0, run.last_step - run.step))

    def step(self, batch: LocalBatch) -> None:
        run = self._run
        # In the first step there is no micro-batch yet to fill in with, and modules set themselves up.
        if self._waits or batch.tally is None or run.step == self._first_step:
            run.train_step(run.feed.checked(batch))
        elif run.step - self._first_step in _TRIAL_STEPS:
            self._try_out(run.feed.checked(batch))
        else:
            self._venture(batch)
        self._epoch = batch.whole.start.epoch

    def _try_out(self, batch: LocalBatch) -> None:
        self._before_trial = _lasting_state(self._run)
        self._run.train_step(batch)
        self._before_trial = None
        self._waits = any(self._run.world.all_gather(self._changes_early))

    def _venture(self, batch: LocalBatch) -> None:
        run, metrics_log = self._run, self._run.metrics_log
        before = _whole_state(run) if batch.faults else None  # a rank that has a fault knows, and can speak for all
        step, position, place = run.step, run.position, run.place
        forget_step = metrics_log.mark()
        self._unchecked = batch
        try:
            run.train_step(batch)
            self._check()  # if it made no update
            return
        except _Abandoned as abandoned:
            (error,) = abandoned.args
        if run.step == step:
            run.buffers.undo_update()
        run.move_to(step, position, place)
        metrics_log.start_step(step - 1, self._epoch, begins_epoch=False)
        forget_step()
        self.between_steps = all(run.world.all_gather(before is None or before == _whole_state(run)))
        raise error

    def _before_optimizer_step(self) -> None:
        if self._before_trial is not None:
            self._changes_early = self._before_trial != _lasting_state(self._run)
            self._before_trial = None
        self._check()
        self._wait_for_save()

    def _check(self) -> None:
        batch, self._unchecked = self._unchecked, None
        if batch is not None:
            try:
                self._run.feed.checked(batch)
            except DataError as error:
                raise _Abandoned(error) from None


def _has_state_of_its_own(run: Run) -> bool:
    """Any line of the task may change it, and copying it at every step could cost more than the wait."""
    modules = (module for model in run.models.modules.values() for module in model.modules())
    extra = any(type(module).get_extra_state is not nn.Module.get_extra_state for module in modules)
    return extra or overrides(run.task, "state_dict")


def _lasting_state(run: Run) -> list[Any]:
    """What a checkpoint holds of the models and optimizers, and a step that is taken back wouldn't restore."""
    pieces = [piece for engine in run.backend.engines.values() for piece in engine.values.values()]
    pieces += run.fixed.pieces().values()
    state: list[Any] = [checksum(piece.view) for piece in pieces]
    state.append(repr(run.flags.settings()))
    for updater in run.updaters.values():
        ours = ("params", "lr") if updater.is_scheduled else ("params",)
        for group in updater.engine.optimizer.param_groups:
            state.append({key: repr(value) for key, value in group.items() if key not in ours})
    return state


def _whole_state(run: Run) -> list[Any]:
    buffers = [buffer for model in run.models.trained.values() for buffer in model.buffers()]
    return _lasting_state(run) + [checksum(buffer.to_dense()) for buffer in buffers]
