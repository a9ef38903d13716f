"""Each optimizer's loss on each source of a mixture."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from scaletrain.reporting.metrics.losses import RUNNING, RUNNING_DECAY
from scaletrain.reporting.metrics.means import Means, Totals, fetch
from scaletrain.reporting.metrics.shares import Shares

# By source. Each has a mean for every term that has a count of its own, and its loss is their sum.
SourceMeans = dict[str, Means]
SourceTotals = dict[str, Totals]


class SourceLosses:
    """A source's loss in the latest update that had any of it, and its running mean.

    No step waits for these. Each rank notes its share, and rank 0 adds them up for a row or a save.
    """

    def __init__(self) -> None:
        self._updates: list[tuple[str, bool]] = []  # that the sums still lack: the optimizer, and whether it stepped
        self._shares = Shares(_read_totals)  # this rank's, of those
        # By optimizer and source, on rank 0.
        self._latest: dict[str, dict[str, float]] = {}  # since the last row
        self._running: dict[str, SourceTotals] = {}

    def note(self, optimizer: str, means: SourceMeans, stepped: bool) -> None:
        self._updates.append((optimizer, stepped))
        self._shares.append(means)

    def take_shares(self) -> list[SourceTotals]:
        """This rank's share of each update since the last call. `add` must follow."""
        return self._shares.take()

    def add(self, everyone: Sequence[list[SourceTotals]]) -> None:
        """`everyone` holds all ranks' shares on rank 0, and nothing elsewhere."""
        updates = self._updates
        self._updates = []
        if not everyone:
            return
        for (optimizer, stepped), *shares in zip(updates, *everyone, strict=True):
            for source, totals in summed(shares).items():
                loss = loss_of(totals)
                self._latest.setdefault(optimizer, {})[source] = loss
                if stepped and math.isfinite(loss):
                    running = self._running.setdefault(optimizer, {})
                    running[source] = _added(running.get(source, {}), totals, RUNNING_DECAY)

    def of(self, optimizer: str) -> dict[str, float]:
        """The figures for a row, without the optimizer's name. Only rank 0 has them."""
        figures = {f"loss/{source}": loss for source, loss in sorted(self._latest.get(optimizer, {}).items())}
        for source, totals in sorted(self._running.get(optimizer, {}).items()):
            figures[f"{RUNNING}/{source}"] = loss_of(totals)
        return figures

    def end_row(self) -> None:
        self._latest = {}

    def state(self) -> dict[str, Any]:
        if not self._latest and not self._running:
            return {}
        return {"sources": {"latest": self._latest, "running": self._running}}

    def load(self, state: Mapping[str, Any]) -> None:
        own = state.get("sources", {})
        self._latest = dict(own.get("latest", {}))
        self._running = dict(own.get("running", {}))


def _read_totals(unread: list[SourceMeans]) -> list[SourceTotals]:
    fetch(means for by_source in unread for means in by_source.values())
    return [totals_of(by_source) for by_source in unread]


def totals_of(means: SourceMeans) -> SourceTotals:
    return {source: own.totals() for source, own in means.items()}


def summed(everyone: Iterable[SourceTotals]) -> SourceTotals:
    """All ranks' shares together."""
    totals: SourceTotals = {}
    for of_one_rank in everyone:
        for source, own in of_one_rank.items():
            totals[source] = _added(totals.get(source, {}), own)
    return totals


def loss_of(totals: Totals) -> float:
    return sum(total / weight for weight, total in totals.values())


def _added(earlier: Totals, new: Totals, decay: float = 1.0) -> Totals:
    totals = dict(earlier)
    for term, (weight, total) in new.items():
        earlier_weight, earlier_total = earlier.get(term, (0.0, 0.0))
        totals[term] = (decay * earlier_weight + weight, decay * earlier_total + total)
    return totals
