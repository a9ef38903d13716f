"""A set as a supply of batches."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from scaletrain.cluster.world import World
from scaletrain.data.batches import LocalBatch, load_batches, with_upcoming
from scaletrain.data.order import GlobalBatch, Order, Position
from scaletrain.task import Data

Batches = Generator[LocalBatch, None, None]


@dataclass(frozen=True)
class Loading:
    world: World
    seed: int
    batch_size: int
    micro_batch_size: int
    workers: int
    stream_workers: int
    prefetch_steps: int
    micro_batch_tokens: int | None


class Feed(ABC):
    size: int | None  # None for a stream
    per_rank = False

    def __init__(self, name: str, data: Data, loading: Loading) -> None:
        self.name, self.data, self.loading = name, data, loading

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def steps_until(self, epochs: int, position: Position) -> int | None:
        """None where that shows only at the end."""

    @abstractmethod
    def batches(self, position: Position, place: Any, steps: int) -> Batches:
        """For training: `steps` batches, from `position` and, in a stream, from `place`."""

    @abstractmethod
    def once(self, micro_batch_size: int, most: int | None) -> Batches:
        """For evaluation: each example once, or the first `most`."""


class IndexedFeed(Feed):
    def __init__(self, name: str, data: Data, loading: Loading) -> None:
        super().__init__(name, data, loading)
        self.size = len(data.dataset)
        self._order = Order(self.size, loading.batch_size, bool(data.shuffle), data.drop_last, loading.seed)

    def describe(self) -> str:
        steps, workers = self._order.steps_left_in_epoch(0), self.loading.workers
        return f"{self.size:,} examples, {steps:,} steps per epoch, {workers} loader workers per rank"

    def steps_until(self, epochs: int, position: Position) -> int:
        return self._order.steps_until(epochs, position)

    def batches(self, position: Position, place: Any, steps: int) -> Batches:
        own = self.loading
        rounds = -(-own.batch_size // (own.micro_batch_size * own.world.size))
        batches = islice(self._order.batches(position), steps)
        loaded = load_batches(
            self.data,
            batches,
            own.micro_batch_size,
            own.world,
            own.workers,
            rounds * own.prefetch_steps,
            own.micro_batch_tokens,
        )
        # Without workers nothing is loaded ahead, so a dataset may depend on the step before.
        if own.workers and own.world.size > 1:
            return with_upcoming(loaded)
        return loaded

    def once(self, micro_batch_size: int, most: int | None) -> Batches:
        own, start = self.loading, Position(0, 0, self.loading.seed)
        everything = replace(self._order, batch_size=min(self._order.size, most or self._order.size), drop_last=False)
        indices = next(everything.batches(start)).indices
        if self.data.length:  # all at once, so that the micro-batches don't depend on the number of ranks
            indices.sort(key=self.data.length, reverse=True)
        stride = micro_batch_size * own.world.size
        batches = (GlobalBatch(indices[at : at + stride], start, start) for at in range(0, len(indices), stride))
        return load_batches(
            self.data, batches, micro_batch_size, own.world, own.workers, own.prefetch_steps, own.micro_batch_tokens
        )
