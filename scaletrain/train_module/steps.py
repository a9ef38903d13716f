"""Begins and ends the steps of a start."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from scaletrain.data.batches import LocalBatch
from scaletrain.reporting.metrics.log import MetricsLog
from scaletrain.spikes.guard import SpikeGuard
from scaletrain.task import overrides
from scaletrain.train_module.context.probe import Probe
from scaletrain.train_module.counting import Counting
from scaletrain.train_module.meters import Meters
from scaletrain.train_module.module import TrainModule
from scaletrain.train_module.state import TrainState
from scaletrain.train_module.step import StepServices, TrainStep


class Steps:
    """What surrounds the user's part of each step: `open` lends out the models, and `close` completes the step.

    Attributes:
        stepped: The optimizers that the last completed step has stepped.
    """

    def __init__(self, module: TrainModule, state: TrainState, metrics_log: MetricsLog, meters: Meters) -> None:
        counting = Counting(module.world, skips_examples=bool(module.config.loader.skip_limit))
        self.services = StepServices(metrics_log, counting, meters.flops, SpikeGuard(module.config), Probe(module))
        self.stepped: set[str] = set()
        self._module = module
        self._state = state
        self._meters = meters
        self._runs_users_code = overrides(module.task, "train_step")  # between the updates

    def for_own_loop(self) -> None:
        self._runs_users_code = True
        self.services.sums_loss_at_once = True

    @contextmanager
    def open(self, batch: LocalBatch) -> Iterator[TrainStep]:
        """Inside, the user's code updates the models, and may use their parameters as in plain torch."""
        start = batch.whole.start
        forget_logged = self.services.metrics_log.mark()
        self.services.metrics_log.start_step(self._state.step, start.epoch, begins_epoch=not start.offset)
        if self._runs_users_code and overrides(self._module.task, "optimizer"):
            self._module.wait_for_save()  # the task holds its optimizer, and may change its state
        step = TrainStep(self._module, self._state, self.services, batch)
        with ExitStack() as stack:
            if self._runs_users_code:
                stack.enter_context(self._module.backend.train_step())
            self.services.in_step = True
            stack.callback(setattr, self.services, "in_step", False)
            yield step
        # Before any other collective, which a rank that has made fewer updates would wait in for ever.
        if step.is_dropped:
            self._module.backend.announce("leaves its loop", "Before a step's first update, `break` on every rank.")
            forget_logged()
        else:
            self._module.backend.end_step()

    def close(self, step: TrainStep, batch: LocalBatch) -> None:
        """Bring the ranks' buffers together, count the step, and measure it."""
        module = self._module
        self.services.counting.end_step()
        module.buffers.sync()
        self.stepped = step.stepped_optimizers
        self._state.advance(batch)
        module.world.heartbeat.enter("training")
        self._meters.after_step(batch, step.counted_tokens)
        module.model_state.check_after_step()

    def pass_over(self, batch: LocalBatch) -> None:
        """Count a step without running any of the user's code on its batch."""
        start = batch.whole.start
        self.services.metrics_log.start_step(self._state.step, start.epoch, begins_epoch=not start.offset)
        self.services.counting.end_step()
        self.stepped = set()
        self._state.advance(batch)
        self.services.guard.acted_at = self._state.step

    def train_on(self, batch: LocalBatch) -> None:
        """A whole step of the task, without callbacks, for the tools that only try a task out."""
        with self.open(batch) as step:
            self._module.task.train_step(step)
        self.close(step, batch)
