"""Losses with several terms, each a mean over its own count."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from scaletrain.backends.graph import ancestors
from scaletrain.distributed.world import World
from scaletrain.errors import UsageError, suggest
from scaletrain.models.context.idle import silence_own
from scaletrain.reporting.metrics.log import MetricsLog
from scaletrain.reporting.metrics.means import Means
from scaletrain.reporting.metrics.sources import SourceMeans
from scaletrain.task import Context
from scaletrain.train_module.losses import Terms


class Record(NamedTuple):
    """What is kept of one call of a loss function, for the metrics."""

    loss: torch.Tensor | Terms
    logged: dict[str, Any]

    @classmethod
    def of(cls, loss: torch.Tensor | Terms, ctx: Context) -> "Record":
        if isinstance(loss, torch.Tensor):
            return cls(loss.detach(), ctx._logged)
        return cls({term: value.detach() for term, value in loss.items()}, ctx._logged)


@dataclass(frozen=True)
class TermCounts:
    """The terms' counts in each of this rank's micro-batches, and their sums over all ranks.

    A term that no micro-batch has counted is a mean over examples.
    """

    own: list[dict[str, float]]
    totals: dict[str, float]
    device: torch.device

    @classmethod
    def summed(cls, counts: Sequence[float | dict[str, float]], world: World) -> "TermCounts":
        """Every rank must call this. A filler's count is a number, which stands for no term."""
        own = [count if isinstance(count, dict) else {} for count in counts]
        return cls(own, _summed(world.per_loss.all_gather(_summed(own))), world.device)

    def any_is_zero(self) -> bool:
        return not all(self.totals.values())

    def shares(self, loss: torch.Tensor | Terms, slot: int, of_examples: float) -> dict[str, float]:
        """A micro-batch's share of each of its terms, without those that count nothing in the whole batch."""
        own = self.own[slot]
        if isinstance(loss, torch.Tensor):
            raise UsageError(
                f"There is a count for each of the terms {list(self.totals)}, but the loss is a single tensor. "
                "Return a dict of terms from the loss, or one number as the count."
            )
        for term, count in own.items():
            if count and term not in loss:
                raise UsageError(
                    f"There is a count of {count:g} for the term {term!r}, but the loss has no such term. "
                    f"{suggest(str(term), loss)} A term may be left out only where its count is zero."
                )
        shares = {}
        for term in loss:
            if term not in self.totals:
                shares[term] = of_examples
            elif self.totals[term]:
                shares[term] = own.get(term, 0.0) / self.totals[term]
        return shares

    def combine(self, loss: Any, slot: int, of_examples: float) -> torch.Tensor:
        """The loss whose backward, weighted by the micro-batch's share `of_examples`, gives each term its own share.

        A term that counts only in other micro-batches stays in the graph, since sharded engines need the same backward
        on every rank. One that counts nowhere is left out, so that its parameters get no gradient, as in plain torch.
        """
        shares = self.shares(loss, slot, of_examples)
        if not of_examples:  # a filler, whose whole gradient the backend makes zero
            return add_up({term: loss[term] for term in shares}, self.device)
        idle = [loss[term] for term, share in shares.items() if not share]
        if idle:
            _silence(idle, but=[loss[term] for term, share in shares.items() if share])
        return add_up({term: loss[term] * (share / of_examples) for term, share in shares.items()}, self.device)


def mixed_counts() -> UsageError:
    return UsageError(
        "The count is a dict for some micro-batches, and a number or None for others. Return a dict for all of them, "
        "with 0 for a term that has nothing to count."
    )


def add_up(loss: torch.Tensor | Terms, device: torch.device) -> torch.Tensor:
    """For terms that are all means over the same."""
    if isinstance(loss, torch.Tensor):
        return loss
    return sum(loss.values(), torch.zeros((), device=device))


def weighted_means(
    records: Sequence[Record],
    weights: Sequence[float],
    counts: TermCounts | None,
    metrics_log: MetricsLog,
    name: str = "loss",
) -> Means:
    """This rank's part of the means of the loss, which is called `name`, of its terms and of what was logged.

    With `counts`, the `weights` are the micro-batches' shares of all examples.
    """
    means = Means()
    for slot, ((loss, logged), weight) in enumerate(zip(records, weights, strict=True)):
        if not weight:
            continue
        if counts is None and isinstance(loss, torch.Tensor):
            means.add(metrics_log.with_loss(logged, loss, name), weight)
            continue
        shares = dict.fromkeys(loss, weight)
        if counts:
            shares = counts.shares(loss, slot, weight)
            if not shares and not any(counts.totals.values()):  # a mean over nothing, which isn't zero
                continue
        assert isinstance(loss, dict)
        counted = {term: share for term, share in shares.items() if share}
        for label, term in metrics_log.apart_from([name], {term: term for term in counted}).items():
            means.add({label: loss[term]}, counted[term])
        total = sum(loss[term] * (share / weight) for term, share in counted.items())
        means.add({**metrics_log.apart_from([name, *loss], logged), name: total}, weight)
    return means


def source_means(
    records: Sequence[Record], weights: Sequence[float], counts: TermCounts | None, sources: Sequence[str | None]
) -> SourceMeans:
    """This rank's part of the loss on each source of a mixture. `sources` are those of the micro-batches."""
    by_source: SourceMeans = {}
    for slot, ((loss, _), weight, source) in enumerate(zip(records, weights, sources, strict=True)):
        if source is None or not weight:
            continue
        if isinstance(loss, torch.Tensor):
            by_source.setdefault(source, Means()).add({"": loss}, weight)
            continue
        uncounted = []
        for term, value in loss.items():
            if counts is None or term not in counts.totals:
                uncounted.append(value)
            elif counts.own[slot].get(term):
                by_source.setdefault(source, Means()).add({f"term {term}": value}, counts.own[slot][term])
        by_source.setdefault(source, Means()).add({"": sum(uncounted)}, weight)
    return by_source


def add_logged(means: Means, logged: Iterable[tuple[Mapping[str, Any], float]], metrics_log: MetricsLog) -> None:
    """Add what micro-batches have logged, each with its weight, beside the figures that `means` has already."""
    taken = means.names()
    for values, weight in logged:
        if weight:
            means.add(metrics_log.apart_from(taken, values), weight)


def _summed(counts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for by_term in counts:
        for term, count in by_term.items():
            totals[term] = totals.get(term, 0.0) + count
    return totals


def _silence(terms: Sequence[torch.Tensor], but: Sequence[torch.Tensor]) -> None:
    """Make the operations that only `terms` depend on pass exact zeros back."""
    nodes = ancestors(term.grad_fn for term in terms) - ancestors(term.grad_fn for term in but)
    silence_own(nodes)
