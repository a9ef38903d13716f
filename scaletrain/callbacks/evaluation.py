"""Decides when a run is evaluated."""

from collections.abc import Callable

from scaletrain.callback import Callback, Trainer
from scaletrain.callbacks.checkpointing import Checkpointer
from scaletrain.callbacks.control import Control
from scaletrain.callbacks.ema import Ema
from scaletrain.callbacks.monitors import Monitors
from scaletrain.train_module.evaluation import EvaluationInputs, Interrupted, evaluate


class Evaluator(Callback):
    """Evaluates on the config's schedule, on request and at the last step.

    It runs after the step's save, which a fault in the evaluation then can't prevent. So a checkpoint usually predates
    its step's evaluation, and a resume repeats that.

    Args:
        listeners: Get `after_evaluation`.
        is_awaited: Whether the saved state of one of them lacks this step's evaluation.
    """

    def __init__(
        self,
        inputs: EvaluationInputs,
        ema: Ema,
        monitors: Monitors,
        checkpointer: Checkpointer,
        control: Control,
        listeners: Callback,
        is_awaited: Callable[[], bool],
    ) -> None:
        self._inputs = inputs
        self._state = inputs.state
        self._ema = ema
        self._monitors = monitors
        self._checkpointer = checkpointer
        self._control = control
        self._listeners = listeners
        self._is_awaited = is_awaited

    def is_due(self) -> bool:
        return self._control.evaluation_requested or self._is_scheduled()

    def on_start(self, trainer: Trainer) -> None:
        control = self._control
        if control.is_cut_short:
            return
        sets = ("val", *self._inputs.feeds)
        recorded = any(name.partition("/")[0] in sets for name in self._inputs.metrics_log.last_row)
        finished = not self._state.steps_left and recorded and not self._monitors.records and not self._is_awaited()
        unjudged = self._monitors.judged_step < self._state.step
        if control.evaluation_requested or (self._is_scheduled() and unjudged and not finished):
            stop_reason = control.stop_reason
            self._evaluate(trainer)
            if recorded:  # a stop that followed this evaluation has had its effect, and the run is to go on
                control.stop_reason = stop_reason

    def after_step(self, trainer: Trainer) -> None:
        if self.is_due() and not self._control.is_cut_short:
            self._evaluate(trainer)

    def _is_scheduled(self) -> bool:
        settings = self._inputs.module.config.eval
        if not self._inputs.is_possible:
            return False
        if self._state.step == 0:
            return settings.at_start
        return self._state.at_last_step or self._state.is_due(settings.every_steps, settings.every_epochs)

    def _evaluate(self, trainer: Trainer) -> None:
        """If an interruption cuts it short, the next start makes up for it."""
        if self._interruption():
            return
        try:
            with self._inputs.metrics_log.throughput.aside():
                metrics = evaluate(self._inputs, self._ema.for_evaluation(), self._interruption)
        except Interrupted:
            return
        self._control.evaluation_requested = False
        self._control.poll_is_due = True
        self._listeners.after_evaluation(trainer, metrics)
        self._checkpointer.save_if_requested(trainer)

    def _interruption(self) -> str | None:
        return self._control.poll(evaluating=True)
