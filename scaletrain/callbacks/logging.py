"""Writes the rows of metrics.jsonl, shows them on the console, and sends them to the trackers."""

from collections.abc import Callable, Mapping
from typing import Any

from scaletrain.callback import Callback, Trainer
from scaletrain.callbacks.control import Control
from scaletrain.callbacks.optional import norms
from scaletrain.config.schema import LogConfig
from scaletrain.reporting.console import Progress
from scaletrain.reporting.metrics.log import MetricsLog
from scaletrain.reporting.trackers import Trackers
from scaletrain.spikes import guard
from scaletrain.train_module.state import UNKNOWN, TrainState


class Logger(Callback):
    """Writes a step's row on the config's schedule, and whenever `row_is_needed` by a later callback."""

    def __init__(
        self,
        settings: LogConfig,
        metrics_log: MetricsLog,
        progress: Progress,
        state: TrainState,
        control: Control,
        row_is_needed: Callable[[], bool],
    ) -> None:
        self._settings = settings
        self._metrics_log = metrics_log
        self._progress = progress
        self._state = state
        self._control = control
        self._row_is_needed = row_is_needed

    def after_step(self, trainer: Trainer) -> None:
        state = self._state
        settings = self._settings
        self._progress.advance()
        scheduled = state.step <= settings.first_steps or state.is_due(settings.every_steps, settings.every_epochs)
        last = state.at_last_step or self._control.is_ending
        if scheduled or last or self._row_is_needed():
            self._write_row()

    def after_evaluation(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        if self._metrics_log.unwritten:  # the evaluation was requested after this step's turn to log
            self._write_row()
        self._show(self._metrics_log.amend(self._state.step, metrics))
        self._metrics_log.add_logged(self._state.step)

    def on_end(self, trainer: Trainer) -> None:
        if self._metrics_log.unwritten:
            self._write_row()

    def _write_row(self) -> None:
        steps_left = None
        if self._state.last_step != UNKNOWN:
            steps_left = self._state.steps_left
        self._show(self._metrics_log.write(self._state.step, steps_left))

    def _show(self, metrics: Mapping[str, Any]) -> None:
        # Two figures for each parameter would bury the rest, and each spike has a warning of its own.
        hidden = (*norms.PREFIXES, guard.PREFIX)
        shown = {name: value for name, value in metrics.items() if not name.startswith(hidden)}
        self._progress.show(self._state.step, shown)


class Tracking(Callback):
    """Sends a step's row to wandb, TensorBoard and the like, once no evaluation can add to it.

    The user's `on_end` can add to the last row, so that one is left to `Start.finish`.
    """

    def __init__(self, trackers: Trackers, metrics_log: MetricsLog, state: TrainState, control: Control) -> None:
        self._trackers = trackers
        self._state = state
        self._metrics_log = metrics_log
        self._control = control

    def on_start(self, trainer: Trainer) -> None:
        if not self._control.is_cut_short:
            self._trackers.send(self._metrics_log.last_row)

    def after_step(self, trainer: Trainer) -> None:
        row = self._metrics_log.last_row
        is_last = self._state.at_last_step or self._control.is_ending
        if row.get("step") == trainer.step and not is_last:
            self._trackers.send(row)
