"""What a run keeps and shows of a mixture or of sampling weights, and how it goes on when they have changed."""

import hashlib
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from scaletrain.data.mixing.mixture import Sources
from scaletrain.data.mixing.pools import source_pools, weight_pools
from scaletrain.data.mixing.sampler import Sampler
from scaletrain.data.mixing.turns import spread
from scaletrain.data.order import GlobalBatch, Group, Order, Position
from scaletrain.errors import abridge

log = logging.getLogger("scaletrain")

State = Mapping[str, Any]  # empty for a set that was gone through in plain epochs


class WeightedSampling:
    """The training order of a set with a weight for each example."""

    def __init__(self, weights: np.ndarray, order: Order, seed: int) -> None:
        self._sampler = Sampler(weight_pools(weights), order, seed)
        self._digest = digest(weights)
        self._drawable = np.count_nonzero(weights)

    def batches(self, position: Position) -> Iterator[GlobalBatch]:
        return self._sampler.batches(position)

    def describe(self) -> str:
        return f"{self._drawable:,} examples, drawn by their weights"

    def state(self, position: Position) -> State:
        return {"weights": self._digest, **self._sampler.state(position)}

    def resume(self, position: Position, state: State) -> None:
        if state.get("weights") == self._digest:
            self._sampler.resume(position, state)
            return
        log.warning("The examples' weights have changed since the save, so the draws begin afresh, in a new order.")
        self._sampler.restart(position)


class MixtureSampling:
    """The training order of a mixture.

    Attributes:
        separates: Whether each micro-batch holds one source.
    """

    def __init__(self, sources: Sources, order: Order, seed: int) -> None:
        self.sources = sources
        self.separates = sources.loss_by_source is not False
        self._sampler = Sampler(source_pools(sources), order, seed)

    def batches(self, position: Position) -> Iterator[GlobalBatch]:
        for batch in self._sampler.batches(position):
            if self.separates:
                yield replace(batch, groups=by_source(self.sources, batch.keys, batch.indices))
            else:
                yield batch

    def describe(self) -> str:
        sources = self.sources
        return f"{sum(sources.sizes):,} examples, drawn as {_shares_in_words(sources.names, sources.shares)}"

    def figures(self, position: Position) -> dict[str, float]:
        """Each source's share of all draws so far, and how many times over it has been seen."""
        counts = self._sampler.counts(position)
        total = max(1, sum(counts))
        figures = {}
        for name, size, count in zip(self.sources.names, self.sources.sizes, counts, strict=True):
            figures[f"mixture/{name}/share"] = count / total
            figures[f"mixture/{name}/passes"] = count / size
        return figures

    def state(self, position: Position) -> State:
        return {"sources": _listed(self.sources), **self._sampler.state(position)}

    def resume(self, position: Position, state: State) -> None:
        sources = self.sources
        if not np.allclose(state["shares"], sources.shares, rtol=1e-9, atol=0):
            log.warning(
                "The mixture was %s, and is %s from here on. Each source goes on where it stood.",
                _shares_in_words(sources.names, state["shares"]),
                _shares_in_words(sources.names, sources.shares),
            )
        self._sampler.resume(position, state)


def changed_sources(sources: Sources | None, state: State) -> list[str]:
    """Why a run can't go on from `state` with these `sources`, if it can't."""
    before = [list(source) for source in state.get("sources", ())]
    now = _listed(sources)
    if before == now:
        return []
    return [f"the training mixture's sources changed: {_sizes_in_words(before)} -> {_sizes_in_words(now)}"]


def by_source(sources: Sources, keys: Iterable[int], indices: Iterable[int]) -> list[Group]:
    """A group for each source that has some of these examples."""
    found: dict[int, list[int]] = {}
    for key, index in zip(keys, indices, strict=True):
        found.setdefault(sources.number_of(index), []).append(key)
    return [Group(sources.names[number], found[number]) for number in sorted(found)]


def first_of_each(sources: Sources, most: int) -> list[int]:
    """`most` examples for an evaluation, from all sources in proportion to their sizes."""
    indices: list[int] = []
    for start, count in zip(sources.starts, spread(most, sources.sizes), strict=True):
        indices += range(start, start + count)
    return indices


def digest(weights: np.ndarray) -> str:
    return hashlib.blake2b(weights.data, digest_size=8).hexdigest()


def _listed(sources: Sources | None) -> list[list[Any]]:
    if sources is None:
        return []
    return [[name, size] for name, size in zip(sources.names, sources.sizes, strict=True)]


def _sizes_in_words(listed: list[list[Any]]) -> str:
    return abridge([f"{name} ({size} examples)" for name, size in listed], 30) or "no mixture"


def _shares_in_words(names: list[str], shares: list[float]) -> str:
    return abridge([f"{100 * share:.3g}% {name}" for name, share in zip(names, shares, strict=True)], 8)
