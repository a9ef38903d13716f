"""Carries out, on the run's folder and its state, what the spike guard decides."""

import logging
import shlex
from typing import Any

from scaletrain.callback import Callback, Trainer
from scaletrain.callbacks.control import Control
from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.errors import ScaletrainError, abridge
from scaletrain.run_folder.folder import RunFolder
from scaletrain.run_folder.snapshots import Snapshots
from scaletrain.spikes.guard import SpikeGuard
from scaletrain.spikes.record import Rollback, steps_in_words
from scaletrain.train_module.module import TrainModule
from scaletrain.trainer.batch_supply import lasting_state

log = logging.getLogger("scaletrain")


class SpikeKeeping(Callback):
    """Writes each skip down, and asks for a checkpoint to go back to. It comes before the checkpointer."""

    def __init__(self, guard: SpikeGuard, folder: RunFolder, control: Control) -> None:
        self._guard = guard
        self._folder = folder
        self._control = control
        self._wants_checkpoint = guard.settings.rollback

    def after_step(self, trainer: Trainer) -> None:
        skips = self._guard.record.skips
        if skips and skips[-1].step == trainer.step:
            self._folder.write_spikes()
        # In each start, and after a step, so that it holds what the user's code and the models set up.
        if self._wants_checkpoint:
            self._wants_checkpoint = False
            self._control.save_requested = True


class Rollbacks:
    """Gets the folder, the models and the optimizers ready for each of a start's rollbacks. Every rank calls it alike.

    Attributes:
        has_made_one: Whether this start has gone back.
    """

    def __init__(self, guard: SpikeGuard, folder: RunFolder, snapshots: Snapshots, module: TrainModule) -> None:
        self.has_made_one = False
        self._guard = guard
        self._folder = folder
        self._snapshots = snapshots
        self._module = module
        self._before_set_up: list[Any] | None = None
        self._set_up_step = 0
        self._set_up_has_changed_state = False

    def watch_set_up(self, step: int) -> None:
        """The set-up is `on_start` and the code before a user's loop. A rollback doesn't run it again."""
        self._set_up_step = step
        self._before_set_up = self._present_state()

    def end_set_up(self) -> None:
        if self._before_set_up is None:
            return
        has_changed_here = self._before_set_up != self._present_state()
        self._before_set_up = None
        self._set_up_has_changed_state = any(self._module.world.all_gather(has_changed_here))

    def _present_state(self) -> list[Any]:
        return [*lasting_state(self._module), self._module.model_state.flags.frozen()]

    def prepare(self, planned: Rollback, total_steps: int) -> bool:
        """Leave the folder as a resume needs it, and the models and optimizers as if they were newly built.

        Returns False if there is no checkpoint to go back to.
        """
        trouble = f"step {planned.step}: {planned.optimizer} is in trouble: {planned.cause}."
        target = self._target_step(planned)
        if target is None:
            log.warning("%s No checkpoint is from before step %d, so the run goes on.", trouble, planned.since)
            self._guard.forget_rises()
            return False
        objection = self._objection(planned, total_steps)
        if objection:
            self._folder.go_back_to(target)
            raise ScaletrainError(f"{trouble} {objection}, so {self._stops_at(target, planned.since)}")

        passed_over = [step for step in planned.passed_over if step > target]
        facts = {"to": target, "passed_over": passed_over, "resume_from": self._module.config.resume_from}
        self._guard.record.rollbacks.append(planned.model_copy(update=facts))
        steps = steps_in_words(passed_over)
        log.warning("%s The run goes back to step %d, and will pass over %s.", trouble, target, steps)
        self._folder.write_spikes()  # first, so that a start after a kill finishes this rollback
        self._reset_for(Checkpoint(self._folder.go_back_to(target)))
        self.has_made_one = True
        return True

    def _target_step(self, planned: Rollback) -> int | None:
        """The newest checkpoint from before every suspect or, failing that, the oldest that is not known to be bad."""
        first_suspect = planned.passed_over[0]
        for step in sorted({first_suspect, planned.since}):
            self._folder.fetch_before(step)
        good = [step for step in self._folder.saved_steps() if step < planned.since]
        before_suspects = [step for step in good if step < first_suspect]
        return max(before_suspects, default=min(good, default=None))

    def _objection(self, planned: Rollback, total_steps: int) -> str | None:
        """Why this trouble is beyond a rollback, if it is."""
        most = self._guard.settings.max_rollbacks
        if len(self._guard.record.rollbacks) >= most:
            return f"The {most} rollback(s) of spikes.max_rollbacks are used up"
        has_come_back = planned.passed_over[-1] > planned.step
        is_much = total_steps - planned.since > total_steps / 10
        if has_come_back and is_much and planned.passed_over[-1] >= total_steps:  # it would "finish" untrained
            return "Another rollback would pass over all the steps that are left"
        return None

    def _stops_at(self, target: int, first_bad_step: int) -> str:
        preview = f"scaletrain preview {shlex.quote(str(self._folder.path))} --step {first_bad_step}"
        return (
            f"the run stops, with step {target} as its newest checkpoint. Lower the learning rate, or look at the "
            f"data with `{preview}`. If the loss is meant to rise here, set spikes.rollback to false. The same "
            "command then goes on."
        )

    def _reset_for(self, checkpoint: Checkpoint) -> None:
        step = checkpoint.manifest.step
        lasting = self._snapshots.reset(checkpoint)
        if lasting:
            cause = f"the task has changed {abridge(lasting)} since, and only the builder can undo that"
        elif self._set_up_has_changed_state and step <= self._set_up_step:
            cause = "that checkpoint lacks what on_start, or the code before the loop, has changed"
        else:
            return
        raise ScaletrainError(
            f"The rollback to step {step} needs a new start: {cause}. Run the same command again, and it goes on "
            "from there."
        )
