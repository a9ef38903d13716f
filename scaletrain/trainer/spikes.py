"""Carries out, on the run's folder and its state, what the spike guard decides."""

import logging

from scaletrain.callback import Callback, Trainer
from scaletrain.callbacks.control import Control
from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.errors import ScaletrainError, abridge
from scaletrain.run_folder.folder import RunFolder
from scaletrain.run_folder.snapshots import Snapshots
from scaletrain.spikes.guard import SpikeGuard
from scaletrain.spikes.record import Rollback, steps_in_words

log = logging.getLogger("scaletrain")


class SpikeKeeping(Callback):
    """Writes each skip down, and asks for a first checkpoint to go back to. It comes before the checkpointer."""

    def __init__(self, guard: SpikeGuard, folder: RunFolder, control: Control) -> None:
        self._guard = guard
        self._folder = folder
        self._control = control

    def after_step(self, trainer: Trainer) -> None:
        skips = self._guard.record.skips
        if skips and skips[-1].step == trainer.step:
            self._folder.write_spikes()
        # After a step and not before, so that it also holds what the models set up or change in every step.
        has_checkpoint = self._folder.saved_step is not None and self._folder.has_own_checkpoint
        if self._guard.settings.rollback and not has_checkpoint:
            self._control.save_requested = True


def prepare_rollback(planned: Rollback, guard: SpikeGuard, folder: RunFolder, snapshots: Snapshots) -> bool:
    """Leave the folder as a resume needs it, and the models and optimizers as if they were newly built.

    Returns False if there is no checkpoint to go back to.
    """
    trouble = f"step {planned.step}: {planned.optimizer} is in trouble: {planned.cause}."
    target = _target_step(planned, folder.saved_steps())
    if target is None:
        log.warning("%s No checkpoint is from before step %d, so the run goes on.", trouble, planned.since)
        guard.forget_rises()
        return False

    if len(guard.record.rollbacks) >= guard.settings.max_rollbacks:
        folder.go_back_to(target)
        raise ScaletrainError(
            f"{trouble} The {guard.settings.max_rollbacks} rollback(s) of spikes.max_rollbacks are used up, so the "
            f"run stops, with step {target} as its newest checkpoint. Lower the learning rate, or look at the data "
            f"with `scaletrain preview {folder.path} --step {planned.since}`. If the loss is meant to rise here, "
            "set spikes.rollback to false. The same command then goes on."
        )

    passed_over = [step for step in planned.passed_over if step > target]
    guard.record.rollbacks.append(planned.model_copy(update={"to": target, "passed_over": passed_over}))
    log.warning("%s The run goes back to step %d, and will pass over %s.", trouble, target, steps_in_words(passed_over))
    folder.write_spikes()  # first, so that a start after a kill finishes this rollback
    checkpoint = Checkpoint(folder.go_back_to(target))

    lasting = snapshots.reset(checkpoint)
    if lasting:
        raise ScaletrainError(
            f"The rollback to step {target} needs a new start: the task has changed {abridge(lasting)} since, and "
            "only the builder has the first values. Run the same command again, and it goes on from there."
        )
    return True


def _target_step(planned: Rollback, saved_steps: list[int]) -> int | None:
    """The newest from before every suspect or, failing that, the oldest that is not known to be bad."""
    good = [step for step in saved_steps if step < planned.since]
    before_suspects = [step for step in good if step < planned.passed_over[0]]
    return max(before_suspects, default=min(good, default=None))
