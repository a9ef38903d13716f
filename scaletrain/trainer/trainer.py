"""`st.Trainer`. Its `_loop` is the training loop."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any

import torch

from scaletrain.config.loading import Source, load_config
from scaletrain.config.schema import Config
from scaletrain.distributed.world import World
from scaletrain.errors import ScaletrainError, UsageError
from scaletrain.launch.sweeps import raise_pruned
from scaletrain.models.changes.modes import Modes
from scaletrain.task import Step, Task, numbers
from scaletrain.train_module.evaluation import NEEDS
from scaletrain.train_module.step import TrainStep
from scaletrain.trainer.result import Result
from scaletrain.trainer.start import Start
from scaletrain.trainer.supervision import explaining_memory, general_memory_advice, supervised


class Trainer:
    """A run whose loop is yours. It resumes, logs, evaluates and saves as `st.train` does. Every rank makes one.

        with st.Trainer(config, task) as trainer:
            for step in trainer.steps():
                step.update("net", loss_fn)

    Args:
        config: A path, a dict or an `st.Config`, or a list of them to merge from left to right.
        task: A Task or its class, in place of the config's `task`. It needs only `models` and `data`.

    Attributes:
        config: The resolved config.
        task: The task, once the `with` block has begun, as are the next two.
        models: The user's own modules, by name.
        is_main: Whether this is rank 0.
    """

    task: Task
    models: Mapping[str, Any]
    is_main: bool

    def __init__(self, config: Source | Sequence[Source], task: Task | type[Task] | None = None) -> None:
        self.config = load_config(config)
        if "auto" in (self.config.backend.name, self.config.micro_batch_size):
            raise UsageError(
                '"auto" tries out the task\'s own step, so it needs st.train. For st.Trainer, set backend and '
                "micro_batch_size; `scaletrain plan` and `scaletrain find-batch-size` suggest values."
            )
        self._given_task = task
        self._own_loop = True
        self._memory_advice: Callable[[World], str] = general_memory_advice
        # The run is a generator that pauses whenever it is the turn of the code in the `with` block.
        self._run: Generator[TrainStep | None, None, None] | None = None
        self._open_step: TrainStep | None = None
        self._iterating = False
        self._modes_at_break = Modes([])
        self._last_step = 0
        self._start: Start | None = None
        self._result: Result | None = None

    def _loop(self, start: Start) -> Generator[TrainStep, None, None]:
        """The whole order of a step."""
        steps = start.built.steps
        while start.wants_another_step():  # until the last step, a stop, a signal or a time limit
            batch = start.batches.next_batch()  # this rank's micro-batches of the global batch
            if batch is None:
                return
            if start.passes_over(batch):  # an earlier rollback has blamed it for a loss spike
                start.callbacks.after_step(self)
                continue

            # `provisional` takes the step back if it turns out that another rank couldn't load its share.
            with start.batches.provisional(batch), steps.open(batch) as step:
                # The task's `train_step` runs here, or the body of the user's loop. Each of its updates
                # (TrainStep._optimize) accumulates gradients, sets the rate, calls `before_optimizer_step`,
                # and then clips and steps, or skips a spike or a gradient that is not finite.
                yield step
            if step.is_dropped:  # by a `break` before the first update, so it comes again
                start.users.agree()
                return

            steps.close(step, batch)  # syncs the buffers, and moves the step and the data position on
            if start.rolls_back(self):  # to the last good checkpoint, if the loss has stayed high
                continue

            # In the order of callback_order.py: teachers, EMA, the user's callbacks, logging, saving, evaluation,
            # early stopping and trackers. The profiler comes before and after them.
            start.callbacks.after_step(self)

    def _whole_run(self) -> Generator[TrainStep | None, None, None]:
        """Yields each step, and None before the first and after the last."""
        with supervised(self.config) as (world, watchdog, cleanup), explaining_memory(self._memory_advice, world):
            start = Start(self.config, self._given_task, self._own_loop, world, watchdog, cleanup)
            self._attach(start)
            cleanup.callback(self._detach)
            with start.running(self):
                start.callbacks.on_start(self)
                with start.outside_the_loop("before"):
                    yield None
                start.warm_up()
                yield from self._loop(start)
                start.callbacks.on_end(self)
            self._result = start.finish(self)
            with start.impatient(), start.outside_the_loop("after"):
                yield None
            self._result = start.with_late_metrics(self._result)
        if start.control.interruption == "SIGINT":
            raise KeyboardInterrupt
        if start.control.pruning is not None:
            raise_pruned(start.control.pruning)

    def steps(self) -> Iterator[Step]:
        """The steps that are left. Logging, evaluation and saving happen between them.

        After a `break`, the end of the `with` block saves the completed steps. A step that was left before its first
        update doesn't count, and comes again.
        """
        self._running("steps()")
        assert self._run is not None
        if self._open_step and not self._open_step.updates_made:  # an earlier loop has left it
            self._open_step.seed_for("between")
        elif self._result is None:
            self._advance()
        self._iterating = True
        try:
            while self._open_step:
                yield self._open_step
                self._advance()
        finally:
            self._iterating = False
            self._modes_at_break = Modes(self.models.values())

    def _advance(self) -> None:
        assert self._run is not None
        self._open_step = None
        self._open_step = next(self._run, None)

    def __enter__(self) -> "Trainer":
        if self._run is not None:
            raise UsageError("A Trainer runs once. Make a new one to go on: it resumes from the last checkpoint.")
        self._run = self._whole_run()
        self._advance()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        assert self._run is not None
        step = self._open_step
        self._open_step = None
        if error is None and step and step.update_failed:
            error = ScaletrainError("The loop was left after step.update had raised, so this step can't be saved.")
        if error is not None:
            _throw_into(self._run, error)
            return
        if step and not step.updates_made:
            step.is_dropped = True
        if self._start and self._result is None:
            self.stop("break")
        as_left = Modes([])
        if step and not self._iterating:
            # The step is saved only now. A `model.eval()` after the loop must not reach the run's next start.
            as_left = Modes(self.models.values())
            self._modes_at_break.restore()
        for _ in self._run:
            pass
        as_left.restore_flags()

    @property
    def step(self) -> int:
        """The completed steps. A rollback lowers it."""
        if self._start is None:
            return self._last_step
        completed = self._start.built.state.step
        if self._open_step and self._open_step.updates_made and not self._iterating:  # a `break` has left it
            return completed + 1
        return completed

    @property
    def result(self) -> Result:
        """How the run ended, as `st.train` returns it."""
        if self._result is None:
            raise UsageError("The run has not ended, or it has failed. Read trainer.result after the `with` block.")
        return self._result

    def log(self, **values: float | torch.Tensor) -> None:
        """Record rank 0's numbers under these names, in the next row of the metrics."""
        self._running("log()").built.metrics_log.log(numbers(values, "trainer.log"))

    def stop(self, reason: str = "trainer.stop()") -> None:
        """Have all ranks save and end, once this step is complete. Any one rank may call this."""
        requests = self._running("stop()").control.asked_here
        requests.stop_reason = requests.stop_reason or str(reason or "trainer.stop()")

    def request_save(self) -> None:
        """Have all ranks save, once this step is complete. Any one rank may call this."""
        self._training("request_save()").control.asked_here.save = True

    def request_evaluation(self) -> None:
        """Have all ranks evaluate, once this step is complete. Any one rank may call this."""
        start = self._training("request_evaluation()")
        if not start.built.evaluation_inputs().is_possible:
            raise UsageError(f"request_evaluation() was called, but {NEEDS}")
        start.control.asked_here.evaluation = True

    def gradient_norms(self, name: str) -> dict[str, float]:
        """In `before_optimizer_step`: the 2-norm of each whole gradient, by the module's own parameter names.

        `name` is an optimizer's or a model's. Every rank must call this.
        """
        return self._running("gradient_norms()").built.module.backend.gradient_norms(name)

    def weight_norms(self, name: str) -> dict[str, float]:
        """The same for the trained weights, at any time."""
        return self._running("weight_norms()").built.module.backend.weight_norms(name)

    def _running(self, call: str) -> Start:
        if self._start is None:
            raise UsageError(f"trainer.{call} works only inside the block `with st.Trainer(...) as trainer:`.")
        return self._start

    def _training(self, call: str) -> Start:
        start = self._running(call)
        if start.has_ended:
            raise UsageError(f"trainer.{call} comes too late: the loop has ended, and its last step is saved.")
        return start

    def _attach(self, start: Start) -> None:
        module = start.built.module
        self._start = start
        self.task = module.task
        self.models = module.models.modules
        self.is_main = module.world.is_main

    def _detach(self) -> None:
        """A trainer that the caller keeps must not keep the optimizers' memory."""
        self._last_step = self.step
        self._start = None


def _throw_into(run: Generator[Any, None, None], error: BaseException) -> None:
    """Raise an exception of the `with` block where the run has paused, so that it is reported and cleaned up after."""
    try:
        run.throw(error)
    except RuntimeError as raised:
        # Python replaces a StopIteration that leaves a generator.
        if not (isinstance(error, StopIteration) and raised.__cause__ is error):
            raise


def train_task(config: Config, task: Task | type[Task] | None, memory_advice: Callable[[World], str]) -> Result:
    """The loop of `st.train`. `memory_advice` says what to change after running out of memory."""
    trainer = Trainer(config, task)
    trainer._own_loop = False
    trainer._memory_advice = memory_advice
    with trainer:
        for step in trainer.steps():
            trainer.task.train_step(step)
    return trainer.result
