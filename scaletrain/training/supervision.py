"""What surrounds any work on a task: the ranks, their checks of each other, the console and the watchdog."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from scaletrain.cluster.watchdog import Watchdog
from scaletrain.cluster.world import World
from scaletrain.config.schema import Config
from scaletrain.reporting.console import console
from scaletrain.seeds import seed_all
from scaletrain.task import Task
from scaletrain.training.agreement import require_same_setup
from scaletrain.training.optimizers import check_optimizer_keys
from scaletrain.training.tasks import build_task


@contextmanager
def supervised(config: Config) -> Iterator[tuple[World, Watchdog, ExitStack]]:
    """The stack unwinds after a failure has been reported, and before the other ranks are ended."""
    world = World(config.watchdog)
    with console(speaks=world.is_main), Watchdog(config.watchdog, world) as watchdog, ExitStack() as cleanup:
        with watchdog.reporting():
            require_same_setup(config, world)
            yield world, watchdog, cleanup
        world.pulse.enter("done")


def prepared_task(config: Config, given: Task | type[Task] | None, world: World) -> Task:
    seed_all(config.seed, world.device)
    task = build_task(config, given)
    check_optimizer_keys(task, config)
    return task
