"""What surrounds any work on a task: the ranks, their checks of each other, the console and the watchdog."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from scaletrain import torch_internals
from scaletrain.config.schema import Config
from scaletrain.distributed.agreement import require_same_setup
from scaletrain.distributed.device import kernel_settings, release_memory, reset_peak_memory
from scaletrain.distributed.process import lasting, left_as_found
from scaletrain.distributed.world import World
from scaletrain.errors import OutOfMemory, is_out_of_memory
from scaletrain.health.watchdog import Watchdog
from scaletrain.optim.optimizers import check_optimizer_keys
from scaletrain.reporting.console import console
from scaletrain.seeds import generators_kept, seed_all
from scaletrain.task import Task
from scaletrain.trainer.tasks import build_task


@contextmanager
def supervised(config: Config, reports: bool = True) -> Iterator[tuple[World, Watchdog, ExitStack]]:
    """The stack unwinds after a failure has been reported, and before the other ranks are made to raise it.

    Without `reports`, an exception leaves at once, with nothing unwound: the caller ends all the ranks.
    """
    with ExitStack() as surroundings:
        surroundings.enter_context(left_as_found())
        world = World(config.watchdog)
        surroundings.enter_context(generators_kept(world.device))
        surroundings.enter_context(console(speaks=world.is_main))
        watchdog = surroundings.enter_context(Watchdog(config.watchdog, world))
        cleanup = surroundings.enter_context(ExitStack())
        on_failure = _abandoning(cleanup)
        if reports:
            on_failure = watchdog.reporting()
        with on_failure, config._origins.located():
            torch_internals.check()
            require_same_setup(config, world)
            world.divide(config.parallel.context, config.parallel.tensor)
            cleanup.enter_context(kernel_settings(config.tf32, config.cudnn_benchmark, config.deterministic))
            if world.device.type == "cuda":
                release_memory()  # what an earlier run's exception has kept alive
                reset_peak_memory(world.device)
            yield world, watchdog, cleanup
        world.heartbeat.enter("done")


@contextmanager
def _abandoning(cleanup: ExitStack) -> Iterator[None]:
    try:
        yield
    except Exception:
        cleanup.pop_all()
        raise


def general_memory_advice(world: World) -> str:
    """What to change after running out of memory, where the planner can't say."""
    return (
        "Try a smaller micro_batch_size, activation_checkpointing or another backend; see `scaletrain plan`. "
        "The same command then resumes from the last checkpoint."
    )


@contextmanager
def explaining_memory(advise: Callable[[World], str], world: World) -> Iterator[None]:
    """Turns an allocator's error into one that says where it happened, and what `advise` suggests."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # frees the activations
        where = f"rank {world.rank} on {world.host} ran out of memory after {world.heartbeat.step} completed step(s)"
        raise OutOfMemory(f"{where}. {advise(world)}") from error


def prepared_task(
    config: Config,
    given: Task | type[Task] | None,
    world: World,
    first_seed: int | None = None,
    needs_step: bool = True,
) -> Task:
    """A resume gives the run's `first_seed`, so that the task draws what it drew then, whatever `seed` is now."""
    if first_seed is None:
        first_seed = config.seed
    seed_all(first_seed, world.device)
    with lasting():  # the task's file may set variables as it is imported
        task = build_task(config, given, needs_step)
    check_optimizer_keys(task, config)
    return task
