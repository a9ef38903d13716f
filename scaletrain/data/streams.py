"""Streams as feeds. Either every rank reads the same stream and keeps its share, or each has a stream of its own."""

import sys
import time
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from scaletrain.data.batches import LocalBatch, collated, start_loader
from scaletrain.data.dealing import MicroBatch, deal
from scaletrain.data.feed import Batches, Feed, Loading
from scaletrain.data.order import GlobalBatch, Position
from scaletrain.data.stream_reader import Chunk, Place, Reader, keeps_state
from scaletrain.errors import UsageError
from scaletrain.task import Data

_RANK_STRIDE = 2**48  # between the indices of two ranks' own streams


class StreamFeed(Feed):
    size = None

    def __init__(self, name: str, data: Data, loading: Loading) -> None:
        super().__init__(name, data, loading)
        self._world = world = loading.world
        self._first_state = deepcopy(data.dataset.state_dict()) if keeps_state(data.dataset) else None
        self._salt = world.rank if data.per_rank else 0
        self.per_rank = world.size > 1 and (self._first_examples_differ() if data.per_rank is None else data.per_rank)
        if self.per_rank and name == "train" and loading.batch_size < world.size:
            raise UsageError(
                f"Each of {world.size} ranks has a stream of its own, so batch_size must be at least that."
            )

    @property
    def first_place(self) -> Place:
        return Place(0, self._first_state)

    def describe(self) -> str:
        kind = "a stream for each rank" if self.per_rank else "one stream"
        resumed = "replay" if self._first_state is None else "its state_dict"
        return f"{kind}, resumed by {resumed}, {self.loading.stream_workers} loader worker per rank"

    def steps_until(self, epochs: int, position: Position) -> int | None:
        return 0 if position.epoch >= epochs else None

    def batches(self, position: Position, place: Place, steps: int) -> Batches:
        own = self.loading
        while steps > 0:
            position = position if position.offset else replace(position, seed=own.seed)
            epoch = self._epoch(
                position, place, own.batch_size, own.micro_batch_size, self.data.drop_last, None, own.stream_workers
            )
            ended, empty = False, True
            for batch in islice(epoch, steps):
                steps, position, place = steps - 1, batch.whole.end, batch.place
                ended, empty = not position.offset, False
                yield batch
            if empty and not position.offset:
                raise self._empty(position.epoch)
            if not ended:  # a larger batch_size left too few examples for one more batch
                position, place = Position(position.epoch + 1, 0, own.seed), self.first_place

    def once(self, micro_batch_size: int, most: int | None) -> Batches:
        start, size = Position(0, 0, self.loading.seed), micro_batch_size * self._world.size
        # Training may be in the middle of this very object, whose state a worker leaves alone.
        empty, workers = True, self.loading.stream_workers or int(self._first_state is not None)
        for batch in self._epoch(start, self.first_place, size, micro_batch_size, False, most, workers):
            empty = False
            yield batch
        if empty:
            raise self._empty(0)

    def _epoch(
        self, at: Position, place: Place, size: int, micro: int, drop_last: bool, most: int | None, workers: int
    ) -> Batches:
        world = self._world
        if self.per_rank:
            size, most = self._share(size), None if most is None else self._share(most)
        cut = partial(self._cut, at, micro)
        reader = Reader(self.name, self.data, at, place, self._first_state, self._salt, size, drop_last, most, cut)
        chunks = start_loader(reader, world, workers, self.loading.prefetch_steps)
        while True:
            asked = time.perf_counter()
            chunk, loaded = _next_chunk(chunks, place)
            waited, place = time.perf_counter() - asked, chunk.after
            everyone = world.gather_integers(chunk.size, chunk.after.ended, chunk.after.fingerprint)
            if not self.per_rank and len(set(everyone)) > 1:
                raise UsageError(
                    f"The stream {self.name!r} differs between ranks after {at.offset} examples. Seed it the same "
                    "everywhere or, if each rank has its own part, say st.Data(..., per_rank=True)."
                )
            if not (total := sum(size for size, _, _ in everyone) if self.per_rank else chunk.size):
                return
            own = [MicroBatch(number, indices, at, filler, content) for number, indices, filler, content in loaded]
            if self.per_rank:
                own = self._filled(own, [size for size, _, _ in everyone], micro)
            end = Position(at.epoch, at.offset + total, at.seed)
            if all(last for _, last, _ in everyone):
                end, place = Position(at.epoch + 1, 0, self.loading.seed), Place(0, place.state)
            yield LocalBatch(GlobalBatch(list(range(at.offset, at.offset + total)), at, end), own, place, waited)
            if not (at := end).offset:
                return

    def _cut(self, start: Position, micro: int, examples: list[Any], read: int) -> list[tuple[Any, ...]]:
        """Plain tuples, whose tensors the loader can pin."""
        rank, ranks = self._world.rank, self._world.size
        first = read + rank * _RANK_STRIDE * self.per_rank
        batch = GlobalBatch(list(range(first, first + len(examples))), start, start)
        dealt = deal(batch, self.data, micro, *((0, 1) if self.per_rank else (rank, ranks)))
        return [
            (
                own.number * ranks + rank if self.per_rank else own.number,
                own.indices,
                own.filler,
                collated(self.data, [examples[index - first] for index in own.indices], start, own.indices[0]),
            )
            for own in dealt
        ]

    def _filled(self, own: list[MicroBatch], sizes: list[int], micro: int) -> list[MicroBatch]:
        """A rank whose stream has ended borrows a micro-batch, to stay in the collectives."""
        spare = own
        if not all(sizes):
            lender = sizes.index(max(sizes))
            spare = self._world.gather(own[:1] if self._world.rank == lender else [])[lender]
        return own + [replace(spare[0], filler=True)] * (-(-max(sizes) // micro) - len(own))

    def _share(self, total: int) -> int:
        return total // self._world.size + (self._world.rank < total % self._world.size)

    def _first_examples_differ(self) -> bool:
        start, place = Position(0, 0, self.loading.seed), self.first_place
        reader = Reader(self.name, self.data, start, place, self._first_state, 0, 1, False, 1, _nothing)
        # In a forked worker, so that the stream itself stays untouched.
        chunk, _ = _next_chunk(start_loader(reader, self._world, int(sys.platform == "linux"), 1), place)
        everyone = self._world.gather((chunk.size, chunk.after.fingerprint, chunk.legible))
        if not all(legible for _, _, legible in everyone):
            raise UsageError(
                f"The examples of the stream {self.name!r} can't be compared between ranks. Say whether each rank has "
                "its own part: st.Data(..., per_rank=True), or per_rank=False."
            )
        return len(set(everyone)) > 1

    def _empty(self, epoch: int) -> UsageError:
        fix = "Its __iter__ must start afresh each time." if epoch else "Check its path and filters."
        return UsageError(f"The stream {self.name!r} gives no batch in epoch {epoch + 1}. {fix}")


def _next_chunk(chunks: Iterator[Any], place: Place) -> tuple[Chunk, list[Any]]:
    found: Any = next(chunks, (Chunk(0, replace(place, ended=True), True), []))
    if isinstance(found, UsageError):
        raise found
    return found


def _nothing(examples: list[Any], read: int) -> list[Any]:
    return []
