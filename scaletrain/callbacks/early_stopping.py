"""Acts on the watched metrics: early stopping, the best checkpoint, and cuts of the learning rate on a plateau."""

from collections.abc import Mapping

from scaletrain.callback import Callback, Trainer
from scaletrain.callbacks.checkpointing import Checkpointer
from scaletrain.callbacks.control import Control
from scaletrain.callbacks.monitors import Monitors
from scaletrain.errors import UsageError
from scaletrain.reporting.metrics.log import MetricsLog


class EarlyStopping(Callback):
    """Has the monitors judge a step by its evaluation or, without one, by the figures of its training."""

    def __init__(
        self, monitors: Monitors, metrics_log: MetricsLog, checkpointer: Checkpointer, control: Control
    ) -> None:
        self._monitors = monitors
        self._metrics_log = metrics_log
        self._checkpointer = checkpointer
        self._control = control

    def on_start(self, trainer: Trainer) -> None:
        self._control.stopped_early = self._monitors.exhausted
        self.after_step(trainer)  # the checkpoint predates its step's check

    def after_step(self, trainer: Trainer) -> None:
        if self._monitors.checks_training() and not self._control.is_cut_short:
            self._judge(trainer, {})

    def after_evaluation(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        self._judge(trainer, metrics)

    def _judge(self, trainer: Trainer, evaluated: Mapping[str, float]) -> None:
        try:
            is_best = self._monitors.judge(self._metrics_log.latest, evaluated)
        except UsageError:  # a misspelt metric shows only now, and on every rank alike
            self._checkpointer.on_end(trainer)
            raise
        self._control.stopped_early = self._monitors.exhausted
        if is_best:
            self._checkpointer.keep_as_best(trainer, self._monitors.records["best"])
