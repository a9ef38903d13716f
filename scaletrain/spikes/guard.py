"""Decides which updates are skipped, when the run must go back, and which steps it then passes over.

It goes by the global loss and gradient norm alone, so every rank and backend decides alike.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from scaletrain.config.schema import Config
from scaletrain.errors import ScaletrainError
from scaletrain.spikes.record import Rollback, Skip, SpikeRecord
from scaletrain.spikes.window import Rise, Spike, Window

log = logging.getLogger("scaletrain")

PREFIX = "spikes/"  # of its metrics


class Measured(NamedTuple):
    """An update whose gradient is ready."""

    step: int  # from 1
    optimizer: str  # or several, as "a+b"
    turn: int  # how many updates that optimizer has had in this step
    loss: float
    norm: float | None  # None after an fp16 overflow, which the loss scale deals with
    adversarial: bool  # whether the task has optimizers that this update leaves out
    batch_share: float = 1.0  # its examples, as a share of batch_size
    nonfinite_before: int = 0  # that optimizer's updates in a row that had no finite gradient


class SpikeGuard:
    """Keeps a window for each kind of update, since a GAN's losses have nothing in common.

    Attributes:
        record: What it has skipped and rolled back.
        acted_at: The last step with a spike, or that was passed over.
    """

    def __init__(self, config: Config) -> None:
        self.settings = config.spikes
        self.record = SpikeRecord()
        self.acted_at: int | None = None
        self._nonfinite_limit = config.nonfinite_limit
        self._windows: dict[str, Window] = {}
        self._due: Rollback | None = None

    def skips(self, update: Measured) -> bool:
        """Take in an update, and say whether it is to be skipped. One without a finite gradient is skipped anyway."""
        settings = self.settings
        window = self._windows.setdefault(f"{update.optimizer} {update.turn}", Window())
        spike = window.find_spike(update.loss, update.norm or 0.0, update.batch_share, settings)
        if spike is None and update.norm is None:
            return False
        has_gradient = update.norm is not None and math.isfinite(update.norm)
        skipped = spike is not None and settings.skip and has_gradient
        applied = has_gradient and not skipped

        window.follow_rise(update.step, update.loss, spike, applied, update.adversarial, settings)
        if spike:
            self._note_spike(update, spike, window, applied, skipped)
        else:
            window.add(update.loss, update.norm or 0.0, settings.window)

        cause = self._cause_for_rollback(update, window, has_gradient)
        if cause and window.rise and not self._due:
            self._due = self._plan(update.step, update.optimizer, cause, window.rise)
        elif spike and math.isfinite(spike.value) and window.spikes_in_a_row >= settings.patience:
            self._accept_new_level(update, spike, window)
        return skipped

    def _note_spike(self, update: Measured, spike: Spike, window: Window, applied: bool, skipped: bool) -> None:
        self.acted_at = update.step
        window.spikes_in_a_row += 1
        where = f"step {update.step}: the update of {update.optimizer}"
        if applied:
            log.warning("%s is a spike: %s. It is made, since spikes.skip is off.", where, spike)
            return
        self.record.skips.append(Skip(step=update.step, optimizer=update.optimizer, cause=str(spike)))
        if not skipped:  # the optimizer says why it can't step
            return
        if not math.isfinite(spike.value) and window.spikes_in_a_row >= self._nonfinite_limit:
            raise ScaletrainError(
                f"{where} is skipped, as {window.spikes_in_a_row - 1} before it were: {spike}, though its gradient "
                "is. Look for a term such as the mean of an empty selection, or raise nonfinite_limit."
            )
        log.warning("%s is skipped: %s.", where, spike)

    def _cause_for_rollback(self, update: Measured, window: Window, has_gradient: bool) -> str | None:
        settings = self.settings
        # A loss that has never been finite is a fault of the task, and passing over its batches would only hide that.
        if not (settings.rollback and window.has_been_sound):
            return None
        if not math.isfinite(update.loss) and not settings.skip:
            return "its loss is not finite"
        if window.rise and window.rise.high_in_a_row >= settings.patience:
            return f"its loss has been high or not finite for {window.rise.high_in_a_row} update(s)"
        if not has_gradient and update.nonfinite_before + 1 >= self._nonfinite_limit:  # or the run would stop
            return f"its gradient has not been finite for {update.nonfinite_before + 1} update(s)"
        return None

    def _accept_new_level(self, update: Measured, spike: Spike, window: Window) -> None:
        """A new term in the loss, or a layer that is unfrozen, must not be skipped for the rest of the run."""
        log.warning(
            "step %d: %s has had %d spikes in a row, so the present %s counts as its new level.",
            update.step,
            update.optimizer,
            window.spikes_in_a_row,
            spike.figure,
        )
        window.start_afresh()

    @property
    def nonfinite_limit(self) -> float:
        """So many gradients in a row that are not finite stop the run, unless it is about to go back."""
        if self._due:
            return math.inf
        return self._nonfinite_limit

    def take_rollback(self, step: int, is_last: bool) -> Rollback | None:
        """After a step: the rollback that is due. The run's last step can't wait to see what a spike has done."""
        due = self._due
        self._due = None
        if due or not (is_last and self.settings.rollback):
            return due
        for name, window in self._windows.items():
            rise = window.rise
            if rise and rise.applied_spikes and rise.high_in_a_row:
                optimizer = name.rpartition(" ")[0]
                return self._plan(step, optimizer, "its loss is still high at the last step", rise)
        return None

    def _plan(self, step: int, optimizer: str, cause: str, rise: Rise) -> Rollback:
        """Pass over as little as may do. If the trouble comes back, pass over all that is near it."""
        if rise.applied_spikes:
            suspects = list(rise.applied_spikes)
            since = suspects[0]
        elif rise.high_in_a_row == 1:  # a single batch that gives no finite loss
            suspects = [step]
            since = step
        else:  # no update stood out, so the one before the rise is a suspect too
            since = rise.first_step
            suspects = list(range(since - 1, step + 1))
        earlier = self._rollback_near(since)
        if earlier:
            since = earlier.since
            ahead = len(earlier.passed_over)  # so that a long stretch of bad data takes few rollbacks
            suspects = list(range(since - self.settings.patience, step + ahead + 1))
        return Rollback(step=step, optimizer=optimizer, cause=cause, since=since, passed_over=suspects)

    def _rollback_near(self, step: int) -> Rollback | None:
        """The last rollback, if `step` is in or beside its stretch."""
        rollbacks = self.record.rollbacks
        if not rollbacks:
            return None
        last = rollbacks[-1]
        stretch = [last.step, *last.passed_over]
        patience = self.settings.patience
        if min(stretch) - patience <= step <= max(stretch) + patience:
            return last
        return None

    def fallback_step(self, step: int) -> int | None:
        """How far back a rollback after `step` may have to go. A checkpoint that is no later must be kept."""
        if not self.settings.rollback:
            return None
        beginnings = [window.rise.first_step for window in self._windows.values() if window.rise]
        since = min([step + 1, *beginnings])
        earlier = self._rollback_near(since)
        if earlier:
            since = min(since, earlier.since)
        return max(0, since - self.settings.patience - 1)

    def forget_rises(self) -> None:
        """For when there is no checkpoint to go back to. Later trouble is measured from here."""
        for window in self._windows.values():
            window.rise = None

    def passes_over(self, step: int) -> bool:
        return any(step in rollback.passed_over for rollback in self.record.rollbacks)

    def figures(self, step: int) -> dict[str, float]:
        """What the metrics show: counts up to `step`."""
        if not self.settings.is_on and self.record.is_empty:
            return {}
        return {
            f"{PREFIX}skipped_updates": len(self.record.skips),
            f"{PREFIX}rollbacks": len(self.record.rollbacks),
            f"{PREFIX}passed_over_steps": sum(passed <= step for passed in self.record.passed_over()),
        }

    def state_dict(self) -> dict[str, Any]:
        if not self._windows and self.record.is_empty:
            return {}
        windows = {name: asdict(window) for name, window in self._windows.items()}
        return {"windows": windows, "record": self.record.model_dump()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.record = SpikeRecord.model_validate(state.get("record", {}))
        self.acted_at = None
        self._windows = {}
        if self.settings.is_on:  # or they would be out of date when it is turned on again
            self._windows = {name: Window.of(stored) for name, stored in state.get("windows", {}).items()}
