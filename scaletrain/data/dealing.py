"""Cuts a global batch into micro-batches, and deals them to the ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from scaletrain.data.order import GlobalBatch, Position
from scaletrain.task import Data


@dataclass(frozen=True)
class MicroBatch:
    number: int  # its place in the global batch, the same on any number of ranks
    indices: list[int]
    start: Position
    filler: bool  # a copy of another rank's micro-batch, run with no weight to keep this rank in the collectives
    content: Any = None


def deal(
    batch: GlobalBatch, data: Data, size: int, rank: int, ranks: int, budget: int | None = None
) -> list[MicroBatch]:
    """A micro-batch has at most `size` examples and, with `data.length`, at most `budget` tokens once it is padded."""
    if data.length is None:
        cuts = [batch.indices[first : first + size] for first in range(0, len(batch.indices), size)]
        hand = [(first + rank, first) for first in range(0, len(cuts), ranks)]
    else:
        cuts, costs = _cut_by_length(batch.indices, data.length, size, budget)
        hand = _balanced(costs, ranks)[rank]
    # A filler repeats a real micro-batch of its round, so it takes a path through the model that is valid.
    return [
        MicroBatch(own, cuts[own], batch.start, False)
        if own < len(cuts)
        else MicroBatch(spare, cuts[spare], batch.start, True)
        for own, spare in hand
    ]


def padded_size(micro: MicroBatch, data: Data) -> float:
    """In examples, or with `data.length` in tokens."""
    return len(micro.indices) * (float(data.length(micro.indices[0])) if data.length else 1.0)


def _cut_by_length(
    indices: list[int], length: Callable[[int], float], size: int, budget: int | None
) -> tuple[list[list[int]], list[float]]:
    """Examples of like length go together. Returns the micro-batches, and their padded sizes."""
    lengths = {index: float(length(index)) for index in indices}
    ordered, cuts, first = sorted(indices, key=lengths.__getitem__, reverse=True), [], 0
    while first < len(ordered):
        room = size if budget is None else min(size, max(1, int(budget // max(1, lengths[ordered[first]]))))
        cuts.append(ordered[first : (first := first + room)])
    return cuts, [len(cut) * lengths[cut[0]] for cut in cuts]


def _balanced(costs: list[float], ranks: int) -> list[list[tuple[int, int]]]:
    """For each rank and round: a micro-batch's number, which is past the end for a filler, and the round's cheapest.

    A round holds micro-batches of like cost, since sharded engines wait for each other in every round. Its dearest goes
    to the rank with the least work so far, since DDP waits only at the end.
    """
    dearest = sorted(range(len(costs)), key=costs.__getitem__, reverse=True)
    hands: list[list[tuple[int, int]]] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for first in range(0, len(costs), ranks):
        numbers = dearest[first : first + ranks]
        for turn, rank in enumerate(sorted(range(ranks), key=loads.__getitem__)):
            hands[rank].append((numbers[turn] if turn < len(numbers) else len(costs), numbers[-1]))
            loads[rank] += costs[numbers[min(turn, len(numbers) - 1)]]
    return sorted(hands, key=lambda hand: hand[-1][0] == len(costs))  # rank 0 gets no filler: its buffers are kept
