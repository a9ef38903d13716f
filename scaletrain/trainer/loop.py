"""The training loop."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from scaletrain.config.schema import Config
from scaletrain.data.feed import Batches
from scaletrain.distributed.world import World
from scaletrain.errors import DataError, UsageError
from scaletrain.health.watchdog import Watchdog
from scaletrain.launch.signals import Signals
from scaletrain.launch.stopping import REASONS, Stopping
from scaletrain.reporting.console import Progress
from scaletrain.reporting.profiling import phase, profiled
from scaletrain.reporting.trackers import Trackers
from scaletrain.task import Task
from scaletrain.train_module.evaluation import Interrupted, evaluate
from scaletrain.trainer.folder.checkpoints import Checkpoints
from scaletrain.trainer.run import UNKNOWN, Run
from scaletrain.trainer.stepper import NOT_SAVED, Stepper
from scaletrain.trainer.summary import closing_summary, summary
from scaletrain.trainer.supervision import explaining_memory, prepared_task, supervised

log = logging.getLogger("scaletrain")


@dataclass(frozen=True)
class Result:
    """How a run ended. It is the same on every rank."""

    step: int
    metrics: dict[str, Any]  # the last row of metrics.jsonl
    output_dir: Path
    checkpoint: Path
    interrupted: str | None  # what stopped it before its last step: a signal, the stop file or a time limit
    stopped_early: bool  # by early_stopping
    steps_trained: int = field(default=0, compare=False)  # by this start, so 0 if the run was already at its end


def train(config: Config, task: Task | type[Task] | None, advise: Callable[[World], str]) -> Result:
    """`advise` says what to change after running out of memory."""
    with supervised(config) as (world, watchdog, cleanup), explaining_memory(advise, world):
        signals = cleanup.enter_context(Signals(speaks=world.is_main))
        stopping = Stopping(Path(config.output_dir).expanduser(), config.max_minutes, signals, world)
        with signals.impatient():  # there is nothing to save yet
            run, checkpoints = _open(config, task, world, watchdog, cleanup)
        checkpoints.start(run)
        log.info(summary(run))
        first_step, first_totals = run.step, dict(run.metrics_log.throughput.totals)
        loop = _Loop(run, checkpoints, stopping, cleanup)
        reason = loop.go()
        checkpoint = checkpoints.finish()
        log.info(closing_summary(run, first_step, first_totals, reason, checkpoint))
        # Before the uploads, which a scheduler may cut short.
        world.on_main(lambda: stopping.record(reason, progressed=run.step > first_step))
        checkpoints.finish_mirror(stopping.spare_seconds())
        with world.heartbeat.during("saving"):
            loop.trackers.close()
            world.sum([0])  # no rank leaves before this, since a launcher ends all ranks when the first has gone
    if reason == "SIGINT":
        raise KeyboardInterrupt
    trained = run.step - first_step
    return Result(run.step, run.metrics_log.last_row, run.folder, checkpoint, reason, run.monitors.exhausted, trained)


def _open(
    config: Config, given: Task | type[Task] | None, world: World, watchdog: Watchdog, cleanup: ExitStack
) -> tuple[Run, Checkpoints]:
    """The task needs the run's first seed, which only the checkpoints know. In a new run it is built before them."""
    folder = Path(config.output_dir).expanduser()
    task = None
    if not world.on_main(lambda: os.path.exists(folder) or config.resume_from or config.checkpoint.mirror):
        task = prepared_task(config, given, world)  # so that a mistake in it leaves no folder behind
    checkpoints = Checkpoints(config, world, cleanup, given)
    watchdog.keep_failures_in(folder)
    if task is None:
        task = prepared_task(config, given, world, checkpoints.resumed_seed)
    return Run(config, task, world, checkpoints.resumed_seed, cleanup), checkpoints


class _Loop:
    def __init__(self, run: Run, checkpoints: Checkpoints, stopping: Stopping, cleanup: ExitStack) -> None:
        self.run, self.checkpoints, self.stopping = run, checkpoints, stopping
        run.interruption = partial(self.interruption, evaluating=True)
        self.stepper = Stepper(run)
        self.trackers = Trackers(run.config, run.folder, run.id, run.step, active=run.world.is_main)
        cleanup.callback(self.trackers.close)
        self.progress = Progress(run.step, None if run.total_steps == UNKNOWN else run.total_steps, run.world.is_main)

    def go(self) -> str | None:
        """Returns what interrupted the run, if anything did."""
        try:
            return self.train()
        except DataError as error:
            if not self.stepper.between_steps:
                error.args = (f"{error} {NOT_SAVED}",)
                raise
            if not self.run.step:
                raise
            self.wind_up()
            error.args = (f"{error} The {self.run.step} finished step(s) are saved in {self.checkpoints.finish()}.",)
            self.checkpoints.finish_mirror(self.stopping.spare_seconds())
            raise

    def train(self) -> str | None:
        run, settings = self.run, self.run.config.log
        with closing(self.progress), closing(self.stepper.batches()) as batches:
            reason = self.begin()
            while not reason and run.step < run.last_step and not run.monitors.exhausted:
                if not self.step(batches):
                    break
                evaluating, checking = self.evaluates_now(), self.checks_now()
                regular = run.step <= settings.first_steps or run.is_due(settings.every_steps, settings.every_epochs)
                if evaluating or checking or regular or run.step == run.last_step:
                    self.log()
                reason = self.checkpoints.after_step(run, self.stopping)
                if evaluating and not reason:  # after any save, which a fault in it then can't prevent
                    reason = self.evaluate()
                elif checking and not reason:
                    self.judge({})
                if run.metrics_log.last_row.get("step") == run.step and not reason:
                    self.trackers.send(run.metrics_log.last_row)
                if evaluating and not reason and run.step < run.last_step and not run.monitors.exhausted:
                    reason = self.interruption()  # the time that was left before the evaluation may be gone
            self.wind_up()
            return reason

    def wind_up(self) -> None:
        if self.run.metrics_log.unwritten:
            self.log()
        self.checkpoints.save(self.run)

    def begin(self) -> str | None:
        run = self.run
        # A checkpoint predates its step's evaluation, which may have been cut short or have changed the task's state.
        recorded = any(name.partition("/")[0] in ("val", *run.feeds) for name in run.metrics_log.last_row)
        finished = run.step >= run.last_step and recorded and not run.monitors.records
        if (
            self.evaluates_now()
            and run.monitors.judged_step < run.step
            and not finished
            and (reason := self.evaluate())
        ):
            return reason
        if self.checks_now():
            self.judge({})
        self.trackers.send(run.metrics_log.last_row)
        run.world.heartbeat.enter("warming up")
        run.metrics_log.throughput.restart()
        return self.interruption() if run.step < run.last_step else None

    def interruption(self, evaluating: bool = False) -> str | None:
        own = self.stopping.poll(self.checkpoints.save_seconds, evaluating)
        (reason,) = self.run.world.start_broadcast([own]).result()
        return REASONS[int(reason)]

    def step(self, batches: Batches) -> bool:
        run = self.run
        chosen = run.world.is_main and run.step + 1 in run.config.profile
        with profiled(run.folder / "profile", run.step + 1, run.world.device) if chosen else nullcontext():
            with phase("data"):
                batch = next(batches)
            if batch.whole.start.epoch >= (run.config.epochs or UNKNOWN):  # a stream's rest was too short for a batch
                run.move_to(run.step, batch.whole.start, run.place)
                return False
            self.stepper.step(batch)
        self.progress.advance()
        return True

    def evaluates_now(self) -> bool:
        run = self.run
        return run.evaluates and (
            run.step == run.last_step or self.on_schedule() if run.step else run.config.eval.at_start
        )

    def on_schedule(self) -> bool:
        return self.run.is_due(self.run.config.eval.every_steps, self.run.config.eval.every_epochs)

    def checks_now(self) -> bool:
        run = self.run
        return run.monitors.checks_training(run.step, run.step == run.total_steps, run.is_due)

    def log(self) -> None:
        run = self.run
        left = None if run.last_step == UNKNOWN else run.last_step - run.step
        self.progress.show(run.step, run.metrics_log.write(run.step, left))

    def evaluate(self) -> str | None:
        """Returns what cut it short, if anything did. The next start then makes up for it."""
        run = self.run
        reason = self.interruption(evaluating=True)
        if reason:
            return reason
        try:
            with run.metrics_log.throughput.aside():
                metrics = evaluate(run)
        except Interrupted as interruption:
            return str(interruption)
        self.progress.show(run.step, run.metrics_log.amend(run.step, metrics))
        self.judge(metrics)
        return None

    def judge(self, evaluated: Mapping[str, float]) -> None:
        run = self.run
        try:
            best = run.monitors.judge(
                run.step, run.step == run.total_steps, run.is_due, run.metrics_log.latest, evaluated
            )
        except UsageError:  # a misspelt metric shows only now, and on every rank alike
            self.checkpoints.save(run)
            raise
        if best:
            self.checkpoints.keep_as_best(run)
