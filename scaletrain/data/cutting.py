"""Cuts a global batch into micro-batches."""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from scaletrain.data.order import Group


@dataclass(frozen=True)
class Cutter:
    """Cuts each group of a global batch by itself.

    Attributes:
        lengths: The examples' sizes by their keys, where they are known.
        size: The most examples in a micro-batch. With `pack`, it is their mean.
        budget: The most tokens in a micro-batch, padding included. A longer example runs alone.
        multiple: What the number of micro-batches should be a multiple of, where that can be chosen. It is the number
            of ranks if the config leaves the cut to us. Without it the ranks have no say, so dropout's masks are the
            same on any number of them.
    """

    lengths: Mapping[int, float] | None
    size: int
    budget: int | None
    pack: bool
    multiple: int | None

    def cut(self, groups: Sequence[Group]) -> list[Group]:
        """The micro-batches, each with its group's source."""
        ordered = [self._longest_first(group.keys) for group in groups]
        if self.pack and self.budget:
            cuts = self._packed_to_budget(ordered, self.budget)
        elif self.multiple and not self.budget and (self.pack or len(groups) > 1):
            counts = self._in_whole_rounds(ordered, [self._fewest(keys) for keys in ordered], self.multiple)
            cuts = [self._evenly(keys, count) for keys, count in zip(ordered, counts, strict=True)]
        elif self.pack and len(groups) == 1:
            cuts = [self._evenly(ordered[0], self._fewest(ordered[0]))]
        else:
            cuts = [self._full_ones_and_rest(keys) for keys in ordered]
        return [Group(group.source, keys) for group, own in zip(groups, cuts, strict=True) for keys in own]

    def cost(self, keys: list[int]) -> float:
        """A micro-batch's examples or, with lengths, its tokens and their padding."""
        if self.lengths is None:
            return len(keys)
        if self.pack:
            return self._work(keys)
        return len(keys) * self.lengths[keys[0]]

    def _work(self, keys: list[int]) -> float:
        if self.lengths is None:
            return len(keys)
        return sum(self.lengths[key] for key in keys)

    def _longest_first(self, keys: list[int]) -> list[int]:
        if self.lengths is None:
            return keys
        return sorted(keys, key=self.lengths.__getitem__, reverse=True)

    def _fewest(self, keys: list[int]) -> int:
        return math.ceil(len(keys) / self.size)

    def _full_ones_and_rest(self, keys: list[int]) -> list[list[int]]:
        """The rest has the shortest examples, so a round that only the groups' rests make necessary is a quick one."""
        cuts = []
        if self.pack:
            full = len(keys) // self.size
            cuts = self._evenly(keys[: full * self.size], full)
            keys = keys[full * self.size :]
        first = 0
        while first < len(keys):
            room = self.size
            if self.budget is not None and self.lengths is not None:
                fitting = int(self.budget // max(1, self.lengths[keys[first]]))
                room = min(room, max(1, fitting))
            cuts.append(keys[first : first + room])
            first += room
        return cuts

    def _packed_to_budget(self, groups: list[list[int]], budget: int) -> list[list[list[int]]]:
        """The fewest whole rounds of equally full micro-batches that keep to the budget."""
        # Any number of ranks that `size` would keep busy is then kept busy too.
        multiple = self.multiple or math.ceil(sum(map(len, groups)) / self.size)
        counts = [self._fewest_in_budget(keys, budget) for keys in groups]
        while True:
            counts = self._in_whole_rounds(groups, counts, multiple)
            cuts = [self._evenly(keys, count) for keys, count in zip(groups, counts, strict=True)]
            too_full = [number for number, own in enumerate(cuts) if not self._keep_to(own, budget)]
            if not too_full:
                return cuts
            for number in too_full:
                counts[number] += 1

    def _fewest_in_budget(self, keys: list[int], budget: int) -> int:
        """A lower bound."""
        tokens = sum(min(self._work([key]), budget) for key in keys)
        return min(len(keys), max(self._fewest(keys), math.ceil(tokens / budget)))

    def _keep_to(self, cuts: list[list[int]], budget: int) -> bool:
        return all(len(keys) == 1 or self._work(keys) <= budget for keys in cuts)

    def _in_whole_rounds(self, groups: list[list[int]], counts: list[int], multiple: int) -> list[int]:
        """The groups' `counts` of micro-batches, raised to a `multiple` by cutting the fullest ones finer."""
        counts = list(counts)
        work = [self._work(keys) for keys in groups]
        while sum(counts) % multiple:
            divisible = [number for number, keys in enumerate(groups) if counts[number] < len(keys)]
            if not divisible:
                break
            fullest = max(divisible, key=lambda number: work[number] / counts[number])
            counts[fullest] += 1
        return counts

    def _evenly(self, keys: list[int], count: int) -> list[list[int]]:
        """`count` micro-batches, none of them empty. In packing, each example goes to the emptiest."""
        if not self.pack or self.lengths is None:
            ends = [len(keys) * number // count for number in range(count + 1)]
            return [keys[first:stop] for first, stop in pairwise(ends)]
        cuts = [[key] for key in keys[:count]]
        emptiest = sorted((self.lengths[cut[0]], number) for number, cut in enumerate(cuts))
        for key in keys[count:]:
            tokens, number = emptiest[0]
            cuts[number].append(key)
            heapq.heapreplace(emptiest, (tokens + self.lengths[key], number))
        return cuts
