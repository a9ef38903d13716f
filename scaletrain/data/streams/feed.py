"""Streams as feeds. Either every rank reads the same stream and keeps its share, or each has a stream of its own."""

import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from scaletrain.data.batches import LOST, LocalBatch, with_contents
from scaletrain.data.collating import collate_the_sound
from scaletrain.data.copies import copied
from scaletrain.data.dealing import MicroBatch, deal
from scaletrain.data.faults import Fault
from scaletrain.data.feed import Batches, Feed, Loading
from scaletrain.data.order import GlobalBatch, Position
from scaletrain.data.streams.reader import Chunk, Place, Reader, keeps_state
from scaletrain.data.workers import Doing, Loader, Trail, WorkerDied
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

    def unchecked_batches(self, position: Position, place: Place, steps: int) -> Batches:
        own = self.loading
        while steps > 0:
            position = position if position.offset else replace(position, seed=own.seed)
            epoch = self._epoch(
                position, place, own.batch_size, own.micro_batch_size, self.data.drop_last, None, own.stream_workers
            )
            ended, empty = False, True
            with closing(epoch):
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
        with closing(self._epoch(start, self.first_place, size, micro_batch_size, False, most, workers)) as epoch:
            for batch in epoch:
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
        cut, trail = partial(self._cut, at, micro), Trail(workers)
        reader = Reader(
            self.name, self.data, at, place, self._first_state, self._salt, size, drop_last, most, cut, trail
        )
        replaying = bool(at.offset)
        with closing(Loader(reader, world, workers, self.loading.prefetch_steps)) as chunks:
            while True:
                asked = time.perf_counter()
                with self._replay(trail, place) if replaying else nullcontext():
                    chunk, loaded = _next_chunk(chunks, place, trail)
                replaying, place = False, chunk.after
                batch = self._joined(at, micro, chunk, loaded, time.perf_counter() - asked)
                if batch is None:
                    return
                yield batch
                at = batch.whole.end
                if not at.offset:
                    return

    @contextmanager
    def _replay(self, trail: Trail, place: Place) -> Iterator[None]:
        """Reading up to `place` again may take longer than any limit. It is no hang for as long as it moves."""
        heartbeat = self._world.heartbeat
        heartbeat.replayed = lambda: min(trail.last()[1], place.read)
        try:
            yield
            self._world.wait_for_all()
        finally:
            heartbeat.replayed = None

    def _joined(self, at: Position, micro: int, chunk: Chunk, loaded: list[Any], waited: float) -> LocalBatch | None:
        """This rank's part of the batch that all ranks' chunks make up. None if the epoch has no more."""
        dealt = [MicroBatch(number, indices, at, filler) for number, indices, filler, _ in loaded]
        own, faults = with_contents(dealt, [contents for *_, contents in loaded])
        faults += self._reading_faults(chunk)
        troubled = bool(faults) or any(micro.content is LOST for micro in own)
        place = chunk.after
        everyone = self._world.all_gather_integers(chunk.size, place.ended, place.fingerprint, place.read, troubled)
        sizes, ended, _, reads, troubles = zip(*everyone, strict=True)
        streams = range(self._world.size if self.per_rank else 1)
        indices = [
            index + rank * _RANK_STRIDE for rank in streams for index in range(reads[rank] - sizes[rank], reads[rank])
        ]
        end = Position(at.epoch, at.offset + len(indices), at.seed)
        if all(ended):
            end, place = Position(at.epoch + 1, 0, self.loading.seed), Place(0, place.state)
        batch = self._with_stand_ins(LocalBatch(GlobalBatch(indices, at, end), own, place, waited, faults=faults))
        if any(troubles):
            batch = self._without_faults(batch)
        if not self.per_rank and len({theirs[:3] for theirs in everyone}) > 1:
            raise UsageError(
                f"The stream {self.name!r} differs between ranks after {at.offset} examples. Seed it the same "
                "everywhere or, if each rank has its own part, say st.Data(..., per_rank=True)."
            )
        if not indices:
            return None
        if self.per_rank:
            return replace(batch, micro_batches=self._filled(batch.micro_batches, list(sizes), micro))
        return batch

    def _reading_faults(self, chunk: Chunk) -> list[Fault]:
        if chunk.fault is None:
            return []
        return [replace(chunk.fault, indices=[self._own_first_index() + index for index in chunk.fault.indices])]

    def _own_first_index(self) -> int:
        return self._world.rank * _RANK_STRIDE if self.per_rank else 0

    def _label(self, index: int) -> str:
        rank, own = divmod(index, _RANK_STRIDE)
        return f"{own} (in the stream of rank {rank})" if self.per_rank else str(own)

    def _cut(self, start: Position, micro: int, examples: list[Any], read: int) -> list[tuple[Any, ...]]:
        """Plain tuples, whose tensors the loader can pin."""
        rank, ranks = self._world.rank, self._world.size
        by_index = dict(enumerate(examples, self._own_first_index() + read))
        batch = GlobalBatch(list(by_index), start, start)
        dealt = deal(batch, self.data, micro, *((0, 1) if self.per_rank else (rank, ranks)))
        skipping = self.loading.skip_limit > 0
        cuts = []
        for own in dealt:
            chosen = {index: by_index[index] for index in own.indices}
            # An example can't be read again, so under a limit on skips, collate gets copies to change.
            again = partial(_copy_of, chosen)
            given = {index: again(index) for index in chosen} if skipping else chosen
            number = own.number * ranks + rank if self.per_rank else own.number
            cuts.append((number, own.indices, own.filler, collate_the_sound(self.data, given, start, again, skipping)))
        return cuts

    def _filled(self, own: list[MicroBatch], sizes: list[int], micro: int) -> list[MicroBatch]:
        """A rank whose stream has ended borrows a micro-batch, to stay in the collectives."""
        spare = own
        if not all(sizes):
            lender = sizes.index(max(sizes))
            spare = self._world.all_gather(own[:1] if self._world.rank == lender else [])[lender]
        return own + [replace(spare[0], filler=True)] * (-(-max(sizes) // micro) - len(own))

    def _share(self, total: int) -> int:
        return total // self._world.size + (self._world.rank < total % self._world.size)

    def _first_examples_differ(self) -> bool:
        start, place = Position(0, 0, self.loading.seed), self.first_place
        workers = int(sys.platform == "linux")  # in a forked worker, so that the stream itself stays untouched
        trail = Trail(workers)
        reader = Reader(self.name, self.data, start, place, self._first_state, 0, 1, False, 1, _nothing, trail)
        with closing(Loader(reader, self._world, workers, 1)) as chunks:
            chunk, _ = _next_chunk(chunks, place, trail)
        self.skips.judge(self._reading_faults(chunk))
        everyone = self._world.all_gather((chunk.size, chunk.after.fingerprint, chunk.legible))
        if not all(legible for _, _, legible in everyone):
            raise UsageError(
                f"The examples of the stream {self.name!r} can't be compared between ranks. Say whether each rank has "
                "its own part: st.Data(..., per_rank=True), or per_rank=False."
            )
        return len(set(everyone)) > 1

    def _empty(self, epoch: int) -> UsageError:
        fix = "Its __iter__ must start afresh each time." if epoch else "Check its path and filters."
        return UsageError(f"The stream {self.name!r} gives no batch in epoch {epoch + 1}. {fix}")


def _next_chunk(chunks: Iterator[Any], place: Place, trail: Trail) -> tuple[Chunk, list[Any]]:
    try:
        found: Any = next(chunks, (Chunk(0, replace(place, ended=True), True), []))
    except WorkerDied as death:
        doing, index = trail.last()
        what = {
            Doing.READING: "ended the loader worker that read it",
            Doing.COLLATING: "begins the batch that ended the loader worker in collate",
            Doing.NOTHING: "didn't arrive, because the loader worker died between two examples",
        }[doing]
        return Chunk(0, place, True, Fault([index], f"{what} ({death.how})", skippable=False)), []
    if isinstance(found, UsageError):
        raise found
    return found


def _copy_of(examples: dict[int, Any], index: int) -> Any:
    return copied(examples[index])


def _nothing(examples: list[Any], read: int) -> list[Any]:
    return []
