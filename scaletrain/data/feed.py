"""A set as a supply of batches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from scaletrain.data.batches import LOST, Examples, LocalBatch, with_upcoming
from scaletrain.data.dealing import MicroBatch
from scaletrain.data.faults import Skips
from scaletrain.data.fingerprints.sample import Sample
from scaletrain.data.order import GlobalBatch, Order, Position
from scaletrain.data.sets import index_in_the_source
from scaletrain.distributed.world import World
from scaletrain.task import Data

Batches = Generator[LocalBatch, None, None]


@dataclass(frozen=True)
class Loading:
    """How a run loads its sets."""

    world: World
    seed: int
    batch_size: int
    micro_batch_size: int
    workers: int
    stream_workers: int
    prefetch_steps: int
    micro_batch_tokens: int | None
    skip_limit: int
    ahead: bool  # whether all ranks may load a batch, and speak of it, a step before its turn

    @property
    def rounds(self) -> int:
        """The gradient accumulation: how many micro-batches a rank runs for a full batch."""
        return math.ceil(self.batch_size / (self.micro_batch_size * self.world.mesh.data_size))


class Feed(ABC):
    """A dataset as this rank's share of each global batch. The ranks agree on the examples that fail to load."""

    size: int | None  # None for a stream
    per_rank = False

    def __init__(self, name: str, data: Data, loading: Loading) -> None:
        self.name = name
        self.data = data
        self.loading = loading
        self.skips = Skips(name, loading.skip_limit, loading.world, self._label)
        self.sample: Sample = {}  # of its examples, to compare with other ranks' and a checkpoint's
        self._stand_in: MicroBatch | None = None  # the last that was loaded, to run in place of one that is lost

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def steps_until(self, epochs: int, position: Position) -> int | None:
        """None where that shows only at the end."""

    def batches(self, position: Position, place: Any, steps: int) -> Batches:
        """For training: `steps` batches, from `position` and, in a stream, from `place`."""
        return self._each(self.checked, self.unchecked_batches(position, place, steps))

    @abstractmethod
    def unchecked_batches(self, position: Position, place: Any, steps: int) -> Batches:
        """The same, but a batch with a `tally` has yet to pass through `checked`."""

    @abstractmethod
    def once(self, micro_batch_size: int, most: int | None) -> Batches:
        """For evaluation: each example once, or the first `most`."""

    def checked(self, batch: LocalBatch) -> LocalBatch:
        """Waits for the other ranks' word on `batch`. All raise a DataError, or leave out the same examples."""
        if batch.tally is None:
            return batch
        if batch.tally.result()[1]:
            batch = self._without_faults(batch)
        return replace(batch, tally=None)

    def _without_faults(self, batch: LocalBatch) -> LocalBatch:
        world = self.loading.world
        left_out = self.skips.judge(batch.faults)
        whole = replace(batch.whole, indices=[index for index in batch.whole.indices if index not in left_out])
        supplied = world.all_gather(self._stand_in is not None)
        if any(supplied) and not all(supplied):
            lender = supplied.index(True)
            offered = None
            if world.rank == lender:
                offered = self._stand_in
            lent = world.all_gather(offered)[lender]
            self._stand_in = self._stand_in or lent
        return self._with_stand_ins(replace(batch, whole=whole, faults=[]))

    def _with_stand_ins(self, batch: LocalBatch) -> LocalBatch:
        """A rank runs a filler for a micro-batch that it has lost, to stay in the collectives."""
        loaded = (micro for micro in batch.micro_batches if micro.content is not LOST)
        self._stand_in = next(loaded, self._stand_in)
        if self._stand_in is None or not is_incomplete(batch):
            return batch
        filler = replace(self._stand_in, filler=True)
        micro_batches = list(batch.micro_batches)
        for slot, micro in enumerate(micro_batches):
            if micro.content is LOST:
                micro_batches[slot] = filler
        return replace(batch, micro_batches=micro_batches)

    def _label(self, index: int) -> str:
        return str(index_in_the_source(self.data.dataset, index))

    @staticmethod
    def _each(change: Callable[[LocalBatch], LocalBatch], batches: Batches) -> Batches:
        with closing(batches):
            for batch in batches:
                yield change(batch)


def is_incomplete(batch: LocalBatch) -> bool:
    return any(micro.content is LOST for micro in batch.micro_batches)


class IndexedFeed(Feed):
    """A dataset with `len()` and indexing, whose order follows from the seed."""

    def __init__(self, name: str, data: Data, loading: Loading) -> None:
        self._examples = Examples(data, loading.world, loading.workers, skipping=loading.skip_limit > 0)
        super().__init__(name, self._examples.data, loading)
        self.size = len(data.dataset)
        self._order = Order(self.size, loading.batch_size, bool(data.shuffle), data.drop_last, loading.seed)

    def describe(self) -> str:
        steps = self._order.steps_left_in_epoch(0)
        workers = self.loading.workers
        return f"{self.size:,} examples, {steps:,} steps per epoch, {workers} loader workers per rank"

    def steps_until(self, epochs: int, position: Position) -> int:
        return self._order.steps_until(epochs, position)

    def unchecked_batches(self, position: Position, place: Any, steps: int) -> Batches:
        loading = self.loading
        batches = islice(self._order.batches(position), steps)
        loaded = self._load(batches, loading.micro_batch_size, loading.rounds * loading.prefetch_steps)
        # Without workers nothing is loaded ahead, so a dataset may depend on the step before.
        if loading.ahead and loading.world.size > 1:
            return with_upcoming(loaded)
        return loaded

    def once(self, micro_batch_size: int, most: int | None) -> Batches:
        loading = self.loading
        start = Position(0, 0, loading.seed)
        everything = replace(self._order, batch_size=min(self._order.size, most or self._order.size), drop_last=False)
        indices = next(everything.batches(start)).indices
        if self.data.length:  # all at once, so that the micro-batches don't depend on the number of ranks
            indices.sort(key=self.data.length, reverse=True)
        stride = micro_batch_size * loading.world.mesh.data_size
        batches = (GlobalBatch(indices[at : at + stride], start, start) for at in range(0, len(indices), stride))
        return self._each(self.checked, self._load(batches, micro_batch_size, loading.prefetch_steps))

    def _load(self, batches: Iterable[GlobalBatch], micro_batch_size: int, prefetch: int) -> Batches:
        loaded = self._examples.load(batches, micro_batch_size, prefetch, self.loading.micro_batch_tokens)
        return self._each(self._announced, loaded)

    def _announced(self, batch: LocalBatch) -> LocalBatch:
        """Tells the other ranks how the loading went, without waiting for them."""
        batch = self._with_stand_ins(batch)
        loaded = sum(len(micro.indices) for micro in batch.micro_batches if not micro.filler)
        return replace(batch, tally=self.loading.world.start_sum([loaded, len(batch.faults) + is_incomplete(batch)]))
