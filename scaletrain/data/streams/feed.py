"""Streams as feeds. Either every rank reads the same stream and keeps its share, or each has a stream of its own."""

import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from scaletrain.data.batches import LOST, LocalBatch, with_contents
from scaletrain.data.collating import collate_good_examples
from scaletrain.data.copies import copied
from scaletrain.data.dealing import MicroBatch, deal
from scaletrain.data.faults import Fault
from scaletrain.data.feed import Batches, Feed, Loading
from scaletrain.data.fingerprints.groups import imbalance
from scaletrain.data.order import GlobalBatch, Position
from scaletrain.data.streams.reader import Chunk, Place, Reader, keeps_state
from scaletrain.data.workers import Activity, ActivityLog, Loader, WorkerDied
from scaletrain.errors import UsageError
from scaletrain.task import Data

_RANK_STRIDE = 2**48  # between the indices of two data-parallel ranks' own streams
_WORKER_DEATHS = {
    Activity.READING: "ended the loader worker that read it",
    Activity.COLLATING: "begins the batch that ended the loader worker in collate",
    Activity.NOTHING: "didn't arrive, because the loader worker died between two examples",
}


class _First(NamedTuple):
    """How one rank's stream begins."""

    size: int  # 0 if it is empty
    fingerprint: int
    comparable: bool


class StreamFeed(Feed):
    """Batches from an iterable-style dataset. With `per_rank`, each data-parallel rank has a stream of its own."""

    size = None

    def __init__(self, name: str, data: Data, loading: Loading) -> None:
        super().__init__(name, data, loading)
        self._world = loading.world
        self._mesh = loading.world.mesh
        self._first_state = None
        if keeps_state(data.dataset):
            self._first_state = deepcopy(data.dataset.state_dict())
        self._salt = 0
        if data.per_rank:
            self._salt = self._mesh.data_rank

        data_size = self._mesh.data_size
        must_tell_kind = data_size > 1 and data.per_rank is None
        self.per_rank = data_size > 1 and bool(data.per_rank)
        if must_tell_kind or self._mesh.group_size > 1:
            firsts = self._first_examples()
            self._require_one_stream_in_each_group(firsts)
            if must_tell_kind:
                self.per_rank = self._differ(firsts)
        if self.per_rank and name == "train" and loading.batch_size < data_size:
            raise UsageError(f"Each of {data_size} ranks has a stream of its own, so batch_size must be at least that.")

    @property
    def first_place(self) -> Place:
        return Place(0, self._first_state)

    def describe(self) -> str:
        kind = "one stream"
        if self.per_rank and self._mesh.group_size > 1:
            kind = "a stream for each group of ranks"
        elif self.per_rank:
            kind = "a stream for each rank"
        resumed = "its state_dict"
        if self._first_state is None:
            resumed = "replay"
        return f"{kind}, resumed by {resumed}, {self.loading.stream_workers} loader worker per rank"

    def steps_until(self, epochs: int, position: Position) -> int | None:
        if position.epoch >= epochs:
            return 0
        return None

    def unchecked_batches(self, position: Position, place: Place, steps: int) -> Batches:
        loading = self.loading
        while steps > 0:
            if not position.offset:
                position = replace(position, seed=loading.seed)
            epoch = self._epoch(
                position,
                place,
                loading.batch_size,
                loading.micro_batch_size,
                drop_last=self.data.drop_last,
                most=None,
                workers=loading.stream_workers,
            )
            ended = False
            empty = True
            with closing(epoch):
                for batch in islice(epoch, steps):
                    steps -= 1
                    position = batch.whole.end
                    place = batch.place
                    ended = not position.offset
                    empty = False
                    yield batch
            if empty and not position.offset:
                raise self._empty(position.epoch)
            if not ended:  # a larger batch_size left too few examples for one more batch
                position = Position(position.epoch + 1, 0, loading.seed)
                place = self.first_place

    def once(self, micro_batch_size: int, most: int | None) -> Batches:
        start = Position(0, 0, self.loading.seed)
        size = micro_batch_size * self._mesh.data_size
        workers = self.loading.stream_workers
        if not workers and self._first_state is not None:
            workers = 1  # training may be in the middle of this very object, whose state a worker leaves alone
        epoch = self._epoch(
            start, self.first_place, size, micro_batch_size, drop_last=False, most=most, workers=workers
        )
        empty = True
        with closing(epoch):
            for batch in epoch:
                empty = False
                yield self.checked(batch)
        if empty:
            raise self._empty(0)

    def _epoch(
        self,
        position: Position,
        place: Place,
        size: int,
        micro_batch_size: int,
        drop_last: bool,
        most: int | None,
        workers: int,
    ) -> Batches:
        """The rest of an epoch, in global batches of `size` examples, up to `most` examples in all."""
        if self.per_rank:
            size = self._share(size)
            if most is not None:
                most = self._share(most)
        activity_log = ActivityLog(workers)
        reader = Reader(
            self.name,
            self.data,
            position,
            place,
            self._first_state,
            salt=self._salt,
            size=size,
            drop_last=drop_last,
            most=most,
            cut=partial(self._cut, position, micro_batch_size),
            activity_log=activity_log,
        )
        replaying = bool(position.offset)
        with closing(Loader(reader, self._world, workers, self.loading.prefetch_steps)) as chunks:
            while True:
                asked_at = time.perf_counter()
                if replaying:
                    with self._replay(activity_log, place):
                        chunk, loaded = _next_chunk(chunks, place, activity_log)
                    replaying = False
                else:
                    chunk, loaded = _next_chunk(chunks, place, activity_log)
                place = chunk.after
                batch = self._joined(position, micro_batch_size, chunk, loaded, time.perf_counter() - asked_at)
                if batch is None:
                    return
                yield batch
                position = batch.whole.end
                if not position.offset:
                    return

    @contextmanager
    def _replay(self, activity_log: ActivityLog, place: Place) -> Iterator[None]:
        """Reading up to `place` again may take longer than any limit. It is no hang for as long as it moves."""
        heartbeat = self._world.heartbeat
        heartbeat.replayed = lambda: min(activity_log.last()[1], place.read)
        try:
            yield
            self._world.wait_for_all()
        finally:
            heartbeat.replayed = None

    def _joined(
        self, start: Position, micro_batch_size: int, chunk: Chunk, loaded: list[Any], waited: float
    ) -> LocalBatch | None:
        """This rank's part of the batch that all ranks' chunks make up. None if the epoch has no more."""
        dealt = [MicroBatch(number, indices, start, filler) for number, indices, filler, _ in loaded]
        micro_batches, faults = with_contents(dealt, [contents for *_, contents in loaded])
        faults += self._reading_faults(chunk)
        troubled = bool(faults) or any(micro.content is LOST for micro in micro_batches)

        place = chunk.after
        batch = LocalBatch(GlobalBatch([], start, start), micro_batches, waited=waited, faults=faults)
        batch = self._with_stand_ins(batch)
        rows = self._world.all_gather_integers(
            chunk.size, place.ended, place.fingerprint, place.read, troubled, imbalance(batch, self._world)
        )
        sizes, ended, fingerprints, reads, troubles, imbalances = zip(*rows, strict=True)
        indices = self._global_indices(self._world.per_group.pick(sizes), self._world.per_group.pick(reads))
        end = Position(start.epoch, start.offset + len(indices), start.seed)
        if all(ended):
            end = Position(start.epoch + 1, 0, self.loading.seed)
            place = Place(0, place.state)

        batch = replace(batch, whole=GlobalBatch(indices, start, end), place=place)
        if any(troubles) or sum(imbalances):
            batch = self._without_faults(batch)
        if not self.per_rank and len(set(zip(sizes, ended, fingerprints, strict=True))) > 1:
            raise UsageError(
                f"The stream {self.name!r} differs between ranks after {start.offset} examples. Seed it the same "
                "everywhere or, if each rank has its own part, say st.Data(..., per_rank=True)."
            )
        if not indices:
            return None
        if self.per_rank:
            return replace(batch, micro_batches=self._filled(batch.micro_batches, sizes, micro_batch_size))
        return batch

    def _global_indices(self, sizes: Sequence[int], reads: Sequence[int]) -> list[int]:
        """The examples of the global batch, stream by stream. The arguments have an entry for each group."""
        if not self.per_rank:
            return list(range(reads[0] - sizes[0], reads[0]))
        indices: list[int] = []
        for data_rank, (size, read) in enumerate(zip(sizes, reads, strict=True)):
            stop = data_rank * _RANK_STRIDE + read
            indices.extend(range(stop - size, stop))
        return indices

    def _reading_faults(self, chunk: Chunk) -> list[Fault]:
        if chunk.fault is None:
            return []
        indices = [self._first_index() + index for index in chunk.fault.indices]
        return [replace(chunk.fault, indices=indices)]

    def _first_index(self) -> int:
        """The index that the first example of this rank's stream has among all ranks' examples."""
        if self.per_rank:
            return self._mesh.data_rank * _RANK_STRIDE
        return 0

    def _label(self, index: int) -> str:
        data_rank, index_in_stream = divmod(index, _RANK_STRIDE)
        if self.per_rank:
            return f"{index_in_stream} (in the stream of rank {data_rank * self._mesh.group_size})"
        return str(index_in_stream)

    def _cut(self, start: Position, micro_batch_size: int, examples: list[Any], read: int) -> list[tuple[Any, ...]]:
        """This rank's collated micro-batches of a chunk, as plain tuples, whose tensors the loader can pin."""
        mesh = self._mesh
        by_index = dict(enumerate(examples, self._first_index() + read))
        batch = GlobalBatch(list(by_index), start, start)
        if self.per_rank:  # the whole chunk is this rank's
            dealt = deal(batch, self.data, micro_batch_size, rank=0, ranks=1)
        else:
            dealt = deal(batch, self.data, micro_batch_size, mesh.data_rank, mesh.data_size)

        skipping = self.loading.skip_limit > 0
        cuts = []
        for micro in dealt:
            chosen = {index: by_index[index] for index in micro.indices}
            reread = partial(_copy_of, chosen)
            given = chosen
            if skipping:  # an example can't be read again, so collate gets copies to change
                given = {index: reread(index) for index in chosen}
            number = micro.number
            if self.per_rank:
                number = micro.number * mesh.data_size + mesh.data_rank
            loaded = collate_good_examples(self.data, given, start, reread, skipping)
            cuts.append((number, micro.indices, micro.filler, loaded))
        return cuts

    def _filled(self, micro_batches: list[MicroBatch], sizes: Sequence[int], micro_batch_size: int) -> list[MicroBatch]:
        """With fillers up to the longest rank's count, to stay in the collectives.

        A rank whose stream has ended borrows its filler from the process with the largest chunk.
        """
        spare = micro_batches
        if not all(sizes):
            lender = sizes.index(max(sizes))
            offer = []
            if self._world.rank == lender:
                offer = micro_batches[:1]
            spare = self._world.all_gather(offer)[lender]
        filler = replace(spare[0], filler=True)
        rounds = math.ceil(max(sizes) / micro_batch_size)
        return micro_batches + [filler] * (rounds - len(micro_batches))

    def _share(self, total: int) -> int:
        """This rank's part of `total` examples. The first ranks take one more each, if it doesn't divide."""
        share, rest = divmod(total, self._mesh.data_size)
        if self._mesh.data_rank < rest:
            return share + 1
        return share

    def _first_examples(self) -> list[_First]:
        """Every rank's."""
        start = Position(0, 0, self.loading.seed)
        place = self.first_place
        workers = 0
        if sys.platform == "linux":
            workers = 1  # in a forked worker, so that the stream itself stays untouched
        activity_log = ActivityLog(workers)
        reader = Reader(
            self.name,
            self.data,
            start,
            place,
            self._first_state,
            salt=0,
            size=1,
            drop_last=False,
            most=1,
            cut=_nothing,
            activity_log=activity_log,
        )
        with closing(Loader(reader, self._world, workers, 1)) as chunks:
            chunk, _ = _next_chunk(chunks, place, activity_log)
        self.skips.judge(self._reading_faults(chunk))
        return self._world.all_gather(_First(chunk.size, chunk.after.fingerprint, chunk.comparable))

    def _require_one_stream_in_each_group(self, firsts: list[_First]) -> None:
        for rank, first in enumerate(firsts):
            speaker = rank - rank % self._mesh.group_size
            if first != firsts[speaker]:
                raise UsageError(
                    f"Ranks {speaker} and {rank} work on the same examples under `parallel`, but the stream "
                    f"{self.name!r} begins differently on them. {self._how_to_load_alike()}"
                )

    def _how_to_load_alike(self) -> str:
        size = self._mesh.group_size
        return (
            f"Give every rank the whole stream, or split it into WORLD_SIZE // {size} parts and take the part "
            f"RANK // {size}. {super()._how_to_load_alike()}"
        )

    def _differ(self, firsts: list[_First]) -> bool:
        if not all(first.comparable for first in firsts):
            raise UsageError(
                f"The examples of the stream {self.name!r} can't be compared between ranks. Say whether each rank has "
                "its own part: st.Data(..., per_rank=True), or per_rank=False."
            )
        return len(set(firsts)) > 1

    def _empty(self, epoch: int) -> UsageError:
        fix = "Check its path and filters."
        if epoch:
            fix = "Its __iter__ must start afresh each time."
        return UsageError(f"The stream {self.name!r} gives no batch in epoch {epoch + 1}. {fix}")


def _next_chunk(chunks: Iterator[Any], place: Place, activity_log: ActivityLog) -> tuple[Chunk, list[Any]]:
    """The next chunk with its micro-batches. It is empty after the stream's end, and after the worker's death."""
    past_the_end = Chunk(0, replace(place, ended=True), comparable=True)
    try:
        found: Any = next(chunks, (past_the_end, []))
    except WorkerDied as death:
        activity, index = activity_log.last()
        fault = Fault([index], f"{_WORKER_DEATHS[activity]} ({death.how})", skippable=False)
        return Chunk(0, place, comparable=True, fault=fault), []
    if isinstance(found, UsageError):
        raise found
    return found


def _copy_of(examples: dict[int, Any], index: int) -> Any:
    return copied(examples[index])


def _nothing(examples: list[Any], read: int) -> list[Any]:
    return []
