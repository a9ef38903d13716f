"""The training loop."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scaletrain.cluster.world import World
from scaletrain.config.launcher import check_launcher
from scaletrain.config.loading import Source, load_config
from scaletrain.config.schema import is_due
from scaletrain.reporting.console import Progress, console
from scaletrain.seeds import seed_all
from scaletrain.task import Task
from scaletrain.training.checkpoints import Checkpoints
from scaletrain.training.evaluation import evaluate
from scaletrain.training.optimizers import check_optimizer_keys
from scaletrain.training.run import Run
from scaletrain.training.summary import summary
from scaletrain.training.tasks import build_task

log = logging.getLogger("scaletrain")


@dataclass(frozen=True)
class Result:
    """How a run ended. It is the same on every rank."""

    step: int
    metrics: dict[str, Any]  # the last row of metrics.jsonl
    output_dir: Path
    checkpoint: Path


def train(config: Source | Sequence[Source], task: Task | type[Task] | None = None) -> Result:
    """Train to the end, resuming if `output_dir` holds a checkpoint. Every rank calls this.

    Args:
        config: A path, a dict or an `st.Config`, or a list of them to merge from left to right.
        task: A Task or its class, in place of the config's `task`.
    """
    config = load_config(config)
    check_launcher(config)
    world = World()
    with console(speaks=world.is_main), ExitStack() as cleanup:
        seed_all(config.seed, world.device)
        task = build_task(config, task)
        check_optimizer_keys(task, config)
        checkpoints = Checkpoints(config, world, cleanup)
        run = Run(config, task, world, checkpoints.resumed_seed, cleanup)
        checkpoints.start(run)
        log.info(summary(run))
        _loop(run, checkpoints)
        checkpoint = checkpoints.finish()
        log.info(
            "%s at step %d. Checkpoint: %s",
            "Stopped" if run.step < run.total_steps else "Finished",
            run.step,
            checkpoint,
        )
        return Result(run.step, run.journal.last_row, run.folder, checkpoint)


def _loop(run: Run, checkpoints: Checkpoints) -> None:
    with closing(Progress(run.step, run.total_steps, run.world.is_main)) as progress, closing(run.batches()) as batches:
        if run.step and _owes_evaluation(run):
            progress.show(run.step, run.journal.amend(run.step, evaluate(run)))
        for batch in batches:
            run.train_step(batch)
            progress.advance()
            evaluating = _evaluates_now(run)
            if evaluating or run.step == run.last_step or is_due(run.step, run.config.log.every_steps):
                progress.show(run.step, run.journal.write(run.step))
            checkpoints.after_step(run)
            if evaluating:  # after the save, so that a fault in it costs no training
                progress.show(run.step, run.journal.amend(run.step, evaluate(run)))


def _evaluates_now(run: Run) -> bool:
    return run.evaluates and (run.step == run.last_step or is_due(run.step, run.config.eval.every_steps))


def _owes_evaluation(run: Run) -> bool:
    """A checkpoint predates its step's evaluation, which may have been cut short or have changed the task's state."""
    recorded = any(name.partition("/")[0] not in ("step", *run.updaters) for name in run.journal.last_row)
    return _evaluates_now(run) and (run.step < run.last_step or not recorded)
