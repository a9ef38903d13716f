"""Tries a layout for real, since only the run's own tests of a model can tell whether it may be split."""

from functools import partial

from scaletrain.config.schema import Config
from scaletrain.launch.subprocesses import Note, run_in_subprocesses
from scaletrain.task import Task
from scaletrain.trainer.assembly import assemble
from scaletrain.trainer.supervision import prepared_task, supervised


def failure_of_trial(config: Config, task: Task | type[Task] | None, nproc: int | None) -> str | None:
    """What ends a start and a first step, if anything but memory does. Under a launcher, every rank calls this."""
    if config.micro_batch_size == "auto":
        config = config.model_copy(update={"micro_batch_size": 1})
    outcome = run_in_subprocesses(partial(_first_step, config, task), nproc)
    if not outcome.fault or outcome.fault[0] == "memory":
        return None
    kind, message = outcome.fault
    if kind == "interrupt":
        outcome.result()
    return message


def _first_step(config: Config, task: Task | type[Task] | None, note: Note) -> None:
    with supervised(config, reports=False) as (world, _, cleanup):
        built = assemble(config, prepared_task(config, task, world), world, None, cleanup)
        for batch in built.batches():
            built.steps.train_on(batch)
            break
