"""Each optimizer's mean loss over many updates: a running one, and that of the epoch."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scaletrain.reporting.metrics.means import Means, fetch
from scaletrain.reporting.metrics.shares import Shares

log = logging.getLogger("scaletrain")

RUNNING = "loss_running"
EPOCH = "loss_epoch"
RUNNING_DECAY = 0.98  # for each update, so a running loss reflects about the last fifty
_ROUNDING = 1e-3  # of a loss, by kernels that aren't deterministic


@dataclass(frozen=True)
class _Update:
    optimizer: str
    step: int
    epoch: int | None  # None if the epoch's earlier losses are unknown
    count: float


class LossMeans:
    """The running mean and the epoch's mean of each optimizer's loss.

    No step waits for these. Each rank notes its share of every loss, and rank 0 adds them up for a row or a save.
    """

    def __init__(self) -> None:
        self._step = 0
        self._epoch: int | None = None
        self._begun_epoch: int | None = None  # the last one whose first step was seen
        self._latest_epoch: dict[str, int | None] = {}  # by optimizer, of its latest update
        self._updates: list[_Update] = []  # that the sums still lack
        self._shares = Shares(_read_losses)  # this rank's, of their losses
        # By optimizer, on rank 0: a weight and a weighted sum, and the same with the epoch that they are of.
        self._running: dict[str, tuple[float, float]] = {}
        self._epochs: dict[str, tuple[int, float, float]] = {}
        self._warned: set[str] = set()
        self._copies_differ = False

    def start_step(self, step: int, epoch: int, begins_epoch: bool) -> None:
        self._step = step
        if begins_epoch:
            self._begun_epoch = epoch
        # A checkpoint of an earlier release has no sums for the epoch that it stands in.
        if epoch == self._begun_epoch:
            self._epoch = epoch
        else:
            self._epoch = None

    def note(self, optimizer: str, means: Means, count: float, stepped: bool) -> None:
        """Record an update. Its loss stays on the device until it is needed."""
        self._latest_epoch[optimizer] = self._epoch
        if not stepped:
            return
        self._updates.append(_Update(optimizer, self._step, self._epoch, count))
        self._shares.append(means)

    def take_shares(self) -> list[float]:
        """This rank's share of the loss of each update since the last call. `add` must follow."""
        return self._shares.take()

    def compare_copies(self, everyone: Sequence[list[float]], tensor_size: int) -> None:
        """Before `add`: warn once if the ranks of a tensor group, which must compute one loss, have not."""
        if tensor_size == 1 or self._copies_differ:
            return
        for rank, shares in enumerate(everyone):
            first = rank - rank % tensor_size
            for update, own, firsts in zip(self._updates, shares, everyone[first], strict=True):
                if abs(own - firsts) > _ROUNDING * max(abs(firsts), _ROUNDING):
                    self._copies_differ = True
                    log.warning(
                        "step %d: ranks %d and %d share their layers under parallel.tensor, but their losses of %s "
                        "differ, so the gradient is wrong. The task must not depend on the rank, or draw from a "
                        "generator of its own.",
                        update.step,
                        first,
                        rank,
                        update.optimizer,
                    )
                    return

    def add(self, everyone: Sequence[list[float]]) -> None:
        """`everyone` holds all ranks' shares on rank 0, and nothing elsewhere."""
        updates = self._updates
        self._updates = []
        if not everyone:
            return
        for update, *shares in zip(updates, *everyone, strict=True):
            loss = sum(shares)
            if math.isfinite(loss):
                self._add(update, loss)
            else:
                self._warn(update, loss)

    def _add(self, update: _Update, loss: float) -> None:
        name = update.optimizer
        weight, total = self._running.get(name, (0.0, 0.0))
        self._running[name] = RUNNING_DECAY * weight + 1, RUNNING_DECAY * total + loss
        if update.epoch is None:
            return
        epoch, count, total = self._epochs.get(name, (update.epoch, 0.0, 0.0))
        if epoch != update.epoch:
            count = 0.0
            total = 0.0
        self._epochs[name] = update.epoch, count + update.count, total + update.count * loss

    def _warn(self, update: _Update, loss: float) -> None:
        if update.optimizer in self._warned:
            return
        self._warned.add(update.optimizer)
        if math.isnan(loss):
            fault = "NaN"
        else:
            fault = "infinite"
        log.warning(
            "step %d: the loss of %s is %s, though its gradient is finite, so the update was made. Look for a term "
            "such as the mean of an empty selection. The running and epoch means leave out all such losses.",
            update.step,
            update.optimizer,
            fault,
        )

    def of(self, optimizer: str) -> dict[str, float]:
        """An optimizer's means as of its latest update, by metric name. Only rank 0 has them."""
        means = {}
        if optimizer in self._running:
            weight, total = self._running[optimizer]
            means[RUNNING] = total / weight
        if optimizer in self._epochs:
            epoch, count, total = self._epochs[optimizer]
            if epoch == self._latest_epoch[optimizer]:
                means[EPOCH] = total / count
        return means

    def state(self) -> dict[str, Any]:
        return {"running": dict(self._running), "epochs": dict(self._epochs), "begun_epoch": self._begun_epoch}

    def load(self, state: Mapping[str, Any]) -> None:
        self._running = dict(state.get("running", {}))
        self._epochs = dict(state.get("epochs", {}))
        self._begun_epoch = state.get("begun_epoch")


def _read_losses(unread: list[Means]) -> list[float]:
    fetch(unread)
    return [means.total("loss") for means in unread]
