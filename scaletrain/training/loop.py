"""The training loop."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scaletrain.cluster.signals import Signals
from scaletrain.cluster.stopping import REASONS, Stopping
from scaletrain.config.loading import Source, load_config
from scaletrain.config.schema import is_due
from scaletrain.reporting.console import Progress
from scaletrain.task import Task
from scaletrain.training.checkpoints import Checkpoints
from scaletrain.training.evaluation import evaluate
from scaletrain.training.run import Run
from scaletrain.training.summary import summary
from scaletrain.training.supervision import prepared_task, supervised

log = logging.getLogger("scaletrain")


@dataclass(frozen=True)
class Result:
    """How a run ended. It is the same on every rank."""

    step: int
    metrics: dict[str, Any]  # the last row of metrics.jsonl
    output_dir: Path
    checkpoint: Path
    interrupted: str | None  # what stopped it before its last step: a signal, the stop file or a time limit


def train(config: Source | Sequence[Source], task: Task | type[Task] | None = None) -> Result:
    """Train to the end, resuming if `output_dir` holds a checkpoint. Every rank calls this.

    Args:
        config: A path, a dict or an `st.Config`, or a list of them to merge from left to right.
        task: A Task or its class, in place of the config's `task`.
    """
    config = load_config(config)
    with supervised(config) as (world, watchdog, cleanup):
        signals = cleanup.enter_context(Signals(speaks=world.is_main))
        stopping = Stopping(folder := Path(config.output_dir).expanduser(), config.max_minutes, signals, world)
        task = prepared_task(config, task, world)
        checkpoints = Checkpoints(config, world, cleanup)
        watchdog.keep_failures_in(folder)
        with signals.impatient():  # there is nothing to save yet
            run = Run(config, task, world, checkpoints.resumed_seed, cleanup)
        checkpoints.start(run)
        log.info(summary(run))
        first_step = run.step
        reason = _loop(run, checkpoints, stopping)
        checkpoint = checkpoints.finish()
        ending = f"Stopped by {reason}" if reason else "Stopped" if run.step < run.total_steps else "Finished"
        log.info("%s at step %d. Checkpoint: %s", ending, run.step, checkpoint)
        # No rank leaves before this, since a launcher ends all ranks when the first has gone.
        world.on_main(lambda: stopping.record(reason, progressed=run.step > first_step))
    if reason == "SIGINT":
        raise KeyboardInterrupt
    return Result(run.step, run.journal.last_row, run.folder, checkpoint, reason)


def _loop(run: Run, checkpoints: Checkpoints, stopping: Stopping) -> str | None:
    """Returns why it stopped early, if it did."""
    with closing(Progress(run.step, run.total_steps, run.world.is_main)) as progress, closing(run.batches()) as batches:
        if run.step and _owes_evaluation(run):
            progress.show(run.step, run.journal.amend(run.step, evaluate(run)))
        reason = REASONS[run.world.flags_of_main(stopping.poll(0.0))[0]] if run.step < run.last_step else None
        run.world.pulse.enter("warming up")
        for batch in () if reason else batches:
            run.train_step(batch)
            progress.advance()
            evaluating = _evaluates_now(run)
            if evaluating or run.step == run.last_step or is_due(run.step, run.config.log.every_steps):
                progress.show(run.step, run.journal.write(run.step))
            if reason := checkpoints.after_step(run, stopping):
                break
            if evaluating:  # after the save, so that a fault in it costs no training
                progress.show(run.step, run.journal.amend(run.step, evaluate(run)))
        if reason:
            if run.journal.unwritten:
                progress.show(run.step, run.journal.write(run.step))
            checkpoints.save(run)
        return reason


def _evaluates_now(run: Run) -> bool:
    return run.evaluates and (run.step == run.last_step or is_due(run.step, run.config.eval.every_steps))


def _owes_evaluation(run: Run) -> bool:
    """A checkpoint predates its step's evaluation, which may have been cut short or have changed the task's state."""
    recorded = any(name.partition("/")[0] not in ("step", *run.updaters) for name in run.journal.last_row)
    return _evaluates_now(run) and (run.step < run.last_step or not recorded)
