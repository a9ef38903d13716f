"""Finds the largest micro-batch that fits, by real updates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from scaletrain.config.environment import launched_ranks
from scaletrain.config.loading import Source, load_config
from scaletrain.config.schema import Config, LossScaleConfig
from scaletrain.data.batches import LocalBatch
from scaletrain.data.dealing import MicroBatch
from scaletrain.data.order import GlobalBatch
from scaletrain.distributed.mesh import data_ranks
from scaletrain.errors import OutOfMemory, UsageError
from scaletrain.launch.subprocesses import Note, run_in_subprocesses
from scaletrain.task import Step, Task
from scaletrain.tools.estimates import evened
from scaletrain.tools.planner import with_backend
from scaletrain.tools.samples import Demanding
from scaletrain.trainer.assembly import Assembly, assemble
from scaletrain.trainer.supervision import prepared_task, supervised

_MARGIN = 0.1


def find_batch_size(
    config: Source | Sequence[Source],
    task: Task | type[Task] | None = None,
    *,
    nproc: int | None = None,
    limit: int | None = None,
    margin: float = _MARGIN,
) -> dict[str, Any]:
    """The `micro_batch_size` to use, the largest that fitted, and the trials. Under a launcher, every rank calls this.

    Args:
        nproc: Start so many ranks on this machine.
        limit: The most that is wanted. Default: a rank's share of the batch.
        margin: The share of the largest size that is left unused.
    """
    if not 0 <= margin < 1 or (limit is not None and limit < 1):
        raise UsageError("The margin should be from 0 to below 1, and the limit 1 or more.")
    config = with_backend(load_config(config, ranks=nproc), task, nproc)
    if config.micro_batch_tokens:
        raise UsageError("micro_batch_tokens already bounds the micro-batches. Remove it, or don't search for a size.")
    share = math.ceil(config.batch_size / data_ranks(config.parallel, nproc or launched_ranks()))
    wanted = min(limit or share, share)
    search = _Search(top=math.ceil(wanted / (1 - margin)))
    while search.next_size():
        outcome = run_in_subprocesses(partial(_climb, config, task, replace(search, trials={}), share), nproc)
        for size in outcome.notes:
            search.record(size, fits=True)
        failed_size = search.next_size()
        if outcome.fault and outcome.fault[0] == "memory" and failed_size:
            search.record(failed_size, fits=False)
        else:
            outcome.result()
    if not search.fits:
        raise OutOfMemory(
            f"Not even one example fits on {config.backend.name}. Try activation_checkpointing, bf16, a backend that "
            "shards or offloads more, more ranks, or shorter examples; `scaletrain plan` compares them."
        )
    safe = wanted
    if search.fits != search.top:
        safe = max(1, int(search.fits * (1 - margin)))
    trials = [{"micro_batch_size": size, "fits": fits} for size, fits in search.trials.items()]
    return {"micro_batch_size": evened(safe, share), "largest_fitting": search.fits, "trials": trials}


@dataclass
class _Search:
    """Doubles until a size fails, and then bisects."""

    top: int
    fits: int = 0
    fails: int | None = None
    trials: dict[int, bool] = field(default_factory=dict)

    def next_size(self) -> int | None:
        """None once the search is over."""
        if self.fails is None:
            size = min(max(1, 2 * self.fits), self.top)
        elif self.fails - self.fits <= self.fits // 32:  # close enough
            return None
        else:
            size = (self.fits + self.fails) // 2
        if size <= self.fits:
            return None
        return size

    def record(self, size: int, fits: bool) -> None:
        if fits:
            self.fits = size
        else:
            self.fails = size
        self.trials[size] = fits


def _climb(config: Config, task: Task | type[Task] | None, search: _Search, share: int, note: Note) -> None:
    """Try size after size until one fails, which ends these ranks."""
    # An update that is skipped would make no optimizer state.
    steady = {"nonfinite_limit": 10**9, "loss_scale": LossScaleConfig(initial=1.0, dynamic=False)}
    config = config.model_copy(update=steady | {"micro_batch_size": min(share, search.next_size() or 1)})
    with supervised(config, reports=False) as (world, _, cleanup):
        built = assemble(config, prepared_task(config, task, world), world, None, cleanup)
        examples = Demanding(built.feeds["train"].data, search.top)
        most_rounds = 2  # the second meets the first's gradients
        if len(built.module.updaters) > 1:  # ctx.cache then grows in each
            most_rounds = share
        size = search.next_size()
        while size:
            rounds = math.ceil(share / size)
            if examples.extra_cuts and built.feeds["train"].separates:
                rounds = min(share, rounds + 1)
            try:
                _try_steps(built, examples, size, min(rounds, most_rounds), whole=rounds <= most_rounds)
            except _NeedsWholeBatch:
                most_rounds = share
                continue
            search.record(size, fits=True)
            # Every rank has fitted before any says so, and all have said so before any goes on to fail.
            world.sum([0])
            note(size)
            world.sum([0])
            size = search.next_size()


def _try_steps(built: Assembly, examples: Demanding, size: int, rounds: int, whole: bool) -> None:
    """Train on `rounds` micro-batches of `size`, which are a `whole` batch or only stand for one."""
    module = built.module
    content = examples.micro_batch(size)
    position = built.state.position
    micro_batches = [MicroBatch(turn, [0] * size, position, False, content) for turn in range(rounds)]
    indices = [0] * (size * rounds * module.world.mesh.data_size)
    batch = built.feeds["train"].checked(LocalBatch(GlobalBatch(indices, position, position), micro_batches))
    for index in examples.telling_steps(module.config):
        built.state.step = index
        with built.steps.open(batch) as step:
            if not whole:
                _stop_at_whole_batch_work(step)
            module.task.train_step(step)
        built.steps.close(step, batch)


class _NeedsWholeBatch(BaseException):
    """The step's memory grows with the whole batch. A task's `except Exception` lets this pass."""


def _stop_at_whole_batch_work(step: Step) -> None:
    """A `batch_loss` holds every example's outputs, and `step.infer` every example's results."""
    plain_update = step.update

    def update(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("batch_loss") is not None:
            raise _NeedsWholeBatch
        return plain_update(*args, **kwargs)

    def infer(*args: Any, **kwargs: Any) -> None:
        raise _NeedsWholeBatch

    step.update = update  # type: ignore[method-assign]
    step.infer = infer  # type: ignore[method-assign]
