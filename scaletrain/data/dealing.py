"""Cuts a global batch into micro-batches, and deals them to the data-parallel ranks."""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from scaletrain.data.order import GlobalBatch, Position
from scaletrain.task import Data


@dataclass(frozen=True)
class MicroBatch:
    """The examples of one forward and backward on one rank: a round of gradient accumulation."""

    number: int  # its place in the global batch, the same on any number of ranks
    indices: list[int]
    start: Position
    filler: bool  # a copy of another rank's micro-batch, run with no weight to keep this rank in the collectives
    content: Any = None

    @property
    def size(self) -> int:
        """The examples that it adds to the global batch."""
        if self.filler:
            return 0
        return len(self.indices)


# What one rank gets in one round: a micro-batch's number, which is past the end if none is left for that rank, and the
# number of the micro-batch to run as a filler in that case.
_Turn = tuple[int, int]


def deal(
    batch: GlobalBatch, data: Data, size: int, rank: int, ranks: int, budget: int | None = None
) -> list[MicroBatch]:
    """The micro-batches of data-parallel rank `rank` of `ranks`. Every rank gets equally many.

    A micro-batch has at most `size` examples and, with `data.length`, at most `budget` tokens once it is padded.
    With `data.pack`, `size` is the mean.
    """
    if data.length is None:
        cuts = [batch.indices[first : first + size] for first in range(0, len(batch.indices), size)]
        turns = [(first + rank, first) for first in range(0, len(cuts), ranks)]
    elif data.pack:
        cuts, costs = _cut_for_packing(batch.indices, data.length, size, budget, ranks)
        turns = _balanced(costs, ranks)[rank]
    else:
        cuts, costs = _cut_by_length(batch.indices, data.length, size, budget)
        turns = _balanced(costs, ranks)[rank]

    micro_batches = []
    for number, spare in turns:
        if number < len(cuts):
            micro_batches.append(MicroBatch(number, cuts[number], batch.start, filler=False))
        else:
            # A filler repeats a real micro-batch of its round, so it takes a path through the model that is valid.
            micro_batches.append(MicroBatch(spare, cuts[spare], batch.start, filler=True))
    return micro_batches


def padded_size(micro: MicroBatch, data: Data) -> float:
    """In examples, or with `data.length` in tokens."""
    if not data.length:
        return float(len(micro.indices))
    if data.pack:
        return float(sum(map(data.length, micro.indices)))
    longest = float(data.length(micro.indices[0]))
    return len(micro.indices) * longest


def _cut_by_length(
    indices: list[int], length: Callable[[int], float], size: int, budget: int | None
) -> tuple[list[list[int]], list[float]]:
    """Examples of like length go together. Returns the micro-batches, and their padded sizes."""
    lengths = {index: float(length(index)) for index in indices}
    longest_first = sorted(indices, key=lambda index: lengths[index], reverse=True)
    cuts = []
    costs = []
    first = 0
    while first < len(longest_first):
        longest = lengths[longest_first[first]]
        room = size
        if budget is not None:
            fitting = int(budget // max(1, longest))
            room = min(size, max(1, fitting))
        cut = longest_first[first : first + room]
        cuts.append(cut)
        costs.append(len(cut) * longest)
        first += room
    return cuts, costs


def _cut_for_packing(
    indices: list[int], length: Callable[[int], float], size: int, budget: int | None, ranks: int
) -> tuple[list[list[int]], list[float]]:
    """The fewest whole rounds of equally full micro-batches that keep to `budget`. Returns them, and their tokens."""
    lengths = {index: float(length(index)) for index in indices}
    longest_first = sorted(indices, key=lambda index: lengths[index], reverse=True)
    # Where `size` cuts the batch, the number of ranks has no say, so dropout's masks are the same on any number.
    multiple = math.ceil(len(indices) / size)
    if budget is None:
        return _fill_evenly(longest_first, lengths, multiple)
    if multiple == 1:
        multiple = ranks

    tokens = sum(min(lengths[index], budget) for index in indices)
    count = multiple * max(1, math.ceil(tokens / (budget * multiple)))
    while True:
        cuts, costs = _fill_evenly(longest_first, lengths, count)
        if all(cost <= budget or len(cut) == 1 for cut, cost in zip(cuts, costs, strict=True)):
            return cuts, costs
        count += multiple


def _fill_evenly(
    longest_first: list[int], lengths: dict[int, float], count: int
) -> tuple[list[list[int]], list[float]]:
    """Each example goes to the emptiest of `count` micro-batches. None is left empty."""
    cuts = [[index] for index in longest_first[:count]]
    emptiest = sorted((lengths[cut[0]], number) for number, cut in enumerate(cuts))
    for index in longest_first[count:]:
        tokens, number = emptiest[0]
        cuts[number].append(index)
        heapq.heapreplace(emptiest, (tokens + lengths[index], number))
    return cuts, [sum(lengths[index] for index in cut) for cut in cuts]


def _balanced(costs: list[float], ranks: int) -> list[list[_Turn]]:
    """Each rank's turns. A filler repeats the cheapest micro-batch of its round.

    A round holds micro-batches of like cost, since sharded engines wait for each other in every round. Its costliest
    goes to the rank with the least work so far, since DDP waits only at the end.
    """
    none_left = len(costs)
    costliest_first = sorted(range(len(costs)), key=lambda number: costs[number], reverse=True)
    turns: list[list[_Turn]] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for first in range(0, len(costs), ranks):
        numbers = costliest_first[first : first + ranks]
        cheapest = numbers[-1]
        idlest_first = sorted(range(ranks), key=lambda rank: loads[rank])
        for rank, number in zip(idlest_first, numbers, strict=False):
            turns[rank].append((number, cheapest))
            loads[rank] += costs[number]
        for rank in idlest_first[len(numbers) :]:
            turns[rank].append((none_left, cheapest))
            loads[rank] += costs[cheapest]

    def ends_with_filler(rank_turns: list[_Turn]) -> bool:
        last_number, _ = rank_turns[-1]
        return last_number == none_left

    return sorted(turns, key=ends_with_filler)  # rank 0 gets no filler: its buffers are kept
