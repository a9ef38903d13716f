"""An update's loss over all ranks, for `update.loss`."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from scaletrain.distributed.world import World
from scaletrain.reporting.metrics.means import Means

_READ_IT_EVERYWHERE = "In train_step, read update.loss on every rank, and then use it on the one that you want."


class GlobalLoss:
    """Sums the ranks' shares of a loss. Nothing waits for that until it is read.

    With `at_once` the sum starts now, so that any one rank may read it. Otherwise it costs nothing unless it is read,
    and then every rank must.
    """

    def __init__(self, means: Means, world: World, announce: Callable[[str, str], None], at_once: bool) -> None:
        self._means = means
        self._world = world
        self._announce = announce
        self._total: torch.Tensor | None = None
        self._work: dist.Work | None = None
        if at_once:
            self._total = self._start_sum()

    def read(self) -> float:
        if self._total is None:
            self._announce("reads update.loss", _READ_IT_EVERYWHERE)
            self._total = self._start_sum()
        if self._work is not None:
            self._work.wait()
        return self._total.item()

    def _start_sum(self) -> torch.Tensor:
        total = self._means.total_on("loss", self._world.device)
        if not self._world.per_loss.speaks:
            total.zero_()
        if self._world.size > 1:
            self._work = dist.all_reduce(total, async_op=True)
        return total
