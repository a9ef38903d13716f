"""Pools: examples that are gone through in passes. A source is one, and so are examples of like weight."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from scaletrain.data.mixing.mixture import Sources
from scaletrain.data.order import permuted
from scaletrain.seeds import derive

_MOST_POOLS = 128
_GOLDEN = (5**0.5 - 1) / 2  # its multiples fill the gaps between each other most evenly


@dataclass(frozen=True)
class Pool:
    """Some of a set's examples, and their share of the draws. A pass is as many draws as there are members."""

    name: str
    share: float
    members: range | np.ndarray
    bounds: np.ndarray | None = None  # where the members' weights differ: their running sum

    def examples(self, first: int, count: int, seed: int | None) -> np.ndarray:
        """The examples of its draws from `first` on. Without a `seed`, each pass is in order."""
        size = len(self.members)
        stop = first + count
        found = []
        for number in range(first // size, (stop - 1) // size + 1):
            places = np.arange(max(0, first - number * size), min(size, stop - number * size))
            if seed is not None:
                places = permuted(size, derive(seed, self.name, number), places)
            found.append(self._members_at(places, number, seed))
        return np.concatenate(found)

    def _members_at(self, places: np.ndarray, pass_number: int, seed: int | None) -> np.ndarray:
        if isinstance(self.members, range):
            return self.members.start + places
        if self.bounds is None:
            return self.members[places]
        # Systematic sampling: a pass has evenly spaced points, so a member comes its due times, rounded up or down.
        shift = (derive(seed or 0, self.name) / 2**63 + pass_number * _GOLDEN) % 1
        points = (places + shift) * (self.bounds[-1] / len(self.members))
        return self.members[self.bounds[:-1].searchsorted(points, "right")]


def source_pools(sources: Sources) -> list[Pool]:
    return [Pool(*columns) for columns in zip(sources.names, sources.shares, sources.ranges, strict=True)]


def weight_pools(weights: np.ndarray) -> list[Pool]:
    """A pool for each weight but zero. Where there are many, neighbouring weights share a pool."""
    weights = weights / weights.max()
    lightest_first = np.argsort(weights, kind="stable")[np.count_nonzero(weights == 0) :]
    ordered = weights[lightest_first]
    running = np.cumsum(ordered)
    cuts = np.flatnonzero(np.diff(ordered)) + 1
    if len(cuts) >= _MOST_POOLS:
        cuts = running.searchsorted(running[-1] * np.arange(1, _MOST_POOLS) / _MOST_POOLS)

    pools = []
    for first, stop in pairwise(sorted({0, *cuts.tolist(), len(ordered)})):
        bounds = np.cumsum(ordered[first:stop])  # np.sum's rounding depends on the processor
        share = float(bounds[-1] / running[-1])
        if ordered[first] == ordered[stop - 1]:
            pools.append(Pool(str(first), share, lightest_first[first:stop]))
        else:
            pools.append(Pool(str(first), share, lightest_first[first:stop], bounds))
    return pools
