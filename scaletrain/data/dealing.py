"""Deals a global batch's micro-batches to the data-parallel ranks, and their slices to a context group's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from scaletrain.context.slices import SHORTEST, Slices, cut, sequence_length
from scaletrain.data.cutting import Cutter
from scaletrain.data.order import GlobalBatch, Group, Position
from scaletrain.distributed.mesh import Mesh
from scaletrain.task import Data


@dataclass(frozen=True)
class MicroBatch:
    """The examples of one forward and backward on one rank: a round of gradient accumulation."""

    number: int  # its place in the global batch, the same on any number of ranks
    indices: list[int]
    start: Position
    filler: bool  # a copy of another rank's micro-batch, run with no weight to keep this rank in the collectives
    content: Any = None
    draws: list[int] | None = None  # as in a GlobalBatch
    source: str | None = None  # the one source of a mixture that it holds
    share: float = 1.0  # of its sequences' positions, where `content` is a context rank's slice
    slices: Slices | None = None  # how its sequences are divided, in that case
    uncut: Any = None  # and the content that the slice is from

    @property
    def keys(self) -> list[int]:
        """What tells its examples apart, and seeds their augmentation."""
        if self.draws is None:
            return self.indices
        return self.draws

    def only(self, keys: list[int]) -> "MicroBatch":
        """The same with just these of its examples."""
        if self.draws is None:
            return replace(self, indices=keys)
        index_of = dict(zip(self.draws, self.indices, strict=True))
        return replace(self, indices=[index_of[key] for key in keys], draws=keys)

    @property
    def copies(self) -> int:
        """How many ranks of a context group run this very content: all, where it is too short to cut."""
        if self.slices is None:
            return round(1 / self.share)
        return 1

    def unsliced(self) -> "MicroBatch":
        """The same with its whole sequences."""
        if self.slices is None:
            return self
        return replace(self, content=self.uncut, share=1.0, slices=None, uncut=None)

    def other_slice(self, rank: int) -> "MicroBatch":
        """The same as another rank of the context group has it."""
        assert self.slices is not None
        slices = replace(self.slices, rank=rank % self.slices.ranks)
        content = cut(self.uncut, slices.keys, slices.start, slices.size)
        return replace(self, content=content, share=slices.size / slices.length, slices=slices)

    @property
    def size(self) -> int:
        """The examples that it adds to the global batch."""
        if self.filler:
            return 0
        return len(self.indices)

    @property
    def weight(self) -> float:
        """What a mean over its examples counts for. The slices of a micro-batch divide its `size` between them."""
        return self.size * self.share


# What one rank gets in one round: a micro-batch's number, which is past the end if none is left for that rank, and the
# number of the micro-batch to run as a filler in that case.
_Turn = tuple[int, int]


def deal(
    batch: GlobalBatch,
    data: Data,
    size: int,
    rank: int,
    ranks: int,
    budget: int | None = None,
    multiple: int | None = None,
) -> list[MicroBatch]:
    """The micro-batches of data-parallel rank `rank` of `ranks`. Every rank gets equally many.

    `size`, `budget` and `multiple` are a Cutter's.
    """
    groups = batch.groups or [Group(None, batch.keys)]
    index_of = None
    if batch.draws is not None:
        index_of = dict(zip(batch.draws, batch.indices, strict=True))
    lengths = None
    if data.length is not None:
        lengths = {key: float(data.length(index)) for key, index in zip(batch.keys, batch.indices, strict=True)}

    cutter = Cutter(lengths, size, budget, data.pack, multiple)
    cuts = cutter.cut(groups)
    if lengths is None and len(groups) == 1:
        turns = [(first + rank, first) for first in range(0, len(cuts), ranks)]
    else:
        turns = _balanced([cutter.cost(cut.keys) for cut in cuts], ranks)[rank]

    micro_batches = []
    for number, spare in turns:
        filler = number >= len(cuts)
        if filler:  # it repeats a real micro-batch of its round, so it takes a path through the model that is valid
            number = spare
        source, keys = cuts[number]
        if index_of is None:
            micro_batches.append(MicroBatch(number, keys, batch.start, filler, source=source))
        else:
            indices = [index_of[key] for key in keys]
            micro_batches.append(MicroBatch(number, indices, batch.start, filler, draws=keys, source=source))
    return micro_batches


def sliced(micro: MicroBatch, keys: Sequence[str], mesh: Mesh, set_name: str) -> MicroBatch:
    """`micro` with this rank's slice. One that is too short stays whole, and counts for a part on each rank."""
    whole = micro.unsliced()
    length = sequence_length(whole.content, keys, set_name)
    if length < SHORTEST * mesh.context_size:
        return replace(whole, share=1 / mesh.context_size)
    slices = Slices(length, mesh.context_rank, mesh.context_size, tuple(keys), rows=len(whole.content[keys[0]]))
    content = cut(whole.content, keys, slices.start, slices.size)
    return replace(whole, content=content, share=slices.size / length, slices=slices, uncut=whole.content)


def padded_size(micro: MicroBatch, data: Data) -> float:
    """In examples, or with `data.length` in tokens."""
    if not data.length:
        return float(len(micro.indices))
    if data.pack:
        return float(sum(map(data.length, micro.indices)))
    longest = float(data.length(micro.indices[0]))
    return len(micro.indices) * longest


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
