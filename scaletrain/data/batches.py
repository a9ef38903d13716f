"""Loads this rank's micro-batches of an indexed set."""

import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import Dataset

from scaletrain.data.collating import Loaded, collate_the_sound
from scaletrain.data.dealing import MicroBatch, deal
from scaletrain.data.faults import Fault
from scaletrain.data.order import GlobalBatch, Position
from scaletrain.data.sets import is_in_memory
from scaletrain.data.workers import Doing, Loader, Trail, WorkerDied
from scaletrain.distributed.device import pins_memory
from scaletrain.distributed.messages import Message
from scaletrain.distributed.world import World
from scaletrain.seeds import derive, seed_all
from scaletrain.task import Data

LOST = object()  # the content of a micro-batch of which nothing could be loaded

Request = tuple[MicroBatch, Mapping[int, Fault]]  # with those of its examples that are known to fail


@dataclass(frozen=True)
class LocalBatch:
    """This rank's share of a global batch."""

    whole: GlobalBatch
    micro_batches: list[MicroBatch]
    place: Any = None  # where a stream stands after it
    waited: float = 0.0  # seconds that training stood still for it
    upcoming: list[MicroBatch] | None = None  # the next step's, where the loader has them ready
    faults: list[Fault] = field(default_factory=list)  # this rank's
    tally: Message | None = None  # until it is checked: the examples that all ranks have loaded, and their faults

    def size(self) -> int:
        """The examples in the global batch, without any that are left out."""
        return len(self.whole.indices) if self.tally is None else int(self.tally.result()[0])


def with_contents(micro_batches: Iterable[MicroBatch], contents: Iterable[Any]) -> tuple[list[MicroBatch], list[Fault]]:
    """Each micro-batch with what was loaded for it, and the faults. A filler's are its owner's to report."""
    filled, faults = [], []
    for micro, (indices, content, own_faults) in zip(micro_batches, contents, strict=True):
        if indices:
            filled.append(replace(micro, indices=indices, content=content))
        else:
            filled.append(replace(micro, filler=True, content=LOST))
        if not micro.filler:
            faults += own_faults
    return filled, faults


class Examples:
    """Reads an indexed set. It remembers the examples that fail outside a worker's reach, and tries none again."""

    def __init__(self, data: Data, world: World, workers: int, skipping: bool) -> None:
        self.data = replace(data, length=self._length) if data.length else data
        self._given, self._world, self._workers, self._skipping = data, world, workers, skipping
        self._failed: dict[int, Fault] = {}

    def load(
        self, batches: Iterable[GlobalBatch], micro_batch_size: int, prefetch: int, budget: int | None
    ) -> Generator[LocalBatch, None, None]:
        """This rank's share of each of `batches`, with `prefetch` micro-batches loaded ahead by the workers."""
        planned: deque[tuple[GlobalBatch, list[MicroBatch]]] = deque()

        def plan() -> Iterator[MicroBatch]:
            for batch in batches:
                dealt = deal(batch, self.data, micro_batch_size, self._world.rank, self._world.size, budget)
                planned.append((batch, dealt))
                yield from dealt

        asked = time.perf_counter()
        with closing(self._contents(plan(), prefetch)) as contents:
            for first in contents:
                whole, dealt = planned.popleft()
                filled, faults = with_contents(dealt, [first, *islice(contents, len(dealt) - 1)])
                yield LocalBatch(whole, filled, waited=time.perf_counter() - asked, faults=faults)
                asked = time.perf_counter()

    def _contents(self, plan: Iterator[MicroBatch], prefetch: int) -> Generator[Loaded, None, None]:
        """After a worker's death, new workers take over from the first micro-batch that hadn't arrived."""
        trail = Trail(self._workers)
        reading = _Reading(self._given, trail, self._skipping)
        if not self._workers and not pins_memory(self._world.device):  # a DataLoader would only add its own time
            yield from (reading[self._request(micro)] for micro in plan)
            return
        sent: deque[MicroBatch] = deque()
        unsent: deque[MicroBatch] = deque()

        def requests() -> Iterator[Request]:
            while True:
                micro = unsent.popleft() if unsent else next(plan, None)
                if micro is None:
                    return
                sent.append(micro)
                yield self._request(micro)

        while True:
            try:
                with closing(Loader(reading, self._world, self._workers, prefetch, sampler=requests())) as loader:
                    for loaded in loader:
                        sent.popleft()
                        yield loaded
                return
            except WorkerDied as death:
                doing, index = trail.last(death.worker)
                if doing is not Doing.NOTHING:
                    self._blame(death, doing, index, sent)
                elif sent:
                    what = f"didn't arrive, because a loader worker died between two examples ({death.how})"
                    yield Loaded([], None, [Fault(sent.popleft().indices, what, skippable=False)])
            unsent.extendleft(reversed(sent))
            sent.clear()
            trail = reading.trail = Trail(self._workers)

    def _request(self, micro: MicroBatch) -> Request:
        return micro, {index: self._failed[index] for index in micro.indices if index in self._failed}

    def _blame(self, death: WorkerDied, doing: Doing, index: int, sent: deque[MicroBatch]) -> None:
        if doing is Doing.READING:
            self._failed[index] = Fault([index], f"ended the loader worker that read it ({death.how})")
        else:
            indices = next(micro.indices for micro in sent if index in micro.indices)
            self._failed[index] = Fault(indices, f"ended the loader worker in collate ({death.how})", skippable=False)

    def _length(self, index: int) -> float:
        assert self._given.length is not None
        try:
            return float(self._given.length(index))
        except Exception as error:
            self._failed[index] = Fault.of(error, [index], "has no length")
            return 0.0


def read_example(dataset: Any, start: Position, index: int) -> Any:
    seed_all(derive(start.seed, "example", start.epoch, index))
    return dataset[index]


def with_upcoming(batches: Generator[LocalBatch, None, None]) -> Generator[LocalBatch, None, None]:
    """Each of `batches` with the micro-batches of the next. A fault in a batch still shows only at its own step."""
    with closing(batches):
        current = next(batches, None)
        while current is not None:
            try:
                following = next(batches, None)
            except Exception:
                yield current
                raise
            yield current if following is None else replace(current, upcoming=following.micro_batches)
            current = following


class _Reading(Dataset[Loaded]):
    """Runs in the workers. It returns faults as values, so that they keep their index and wait for their step."""

    def __init__(self, data: Data, trail: Trail, skipping: bool) -> None:
        self.data, self.trail, self.skipping = data, trail, skipping
        self.in_memory = is_in_memory(data.dataset)  # seeding would then cost more than reading

    def __getitem__(self, request: Request) -> Loaded:
        micro, failed = request
        dataset = self.data.dataset
        read = dataset.__getitem__ if self.in_memory else partial(read_example, dataset, micro.start)
        examples, faults = {}, list(failed.values())
        for index in micro.indices:
            if index in failed:
                continue
            self.trail.mark(Doing.READING, index)
            try:
                examples[index] = read(index)
            except Exception as error:
                faults.append(Fault.of(error, [index], "can't be read"))
        loaded = Loaded([], None, [])
        if all(self.skipping and fault.skippable for fault in faults):
            self.trail.mark(Doing.COLLATING, micro.indices[0])
            loaded = collate_the_sound(self.data, examples, micro.start, read, self.skipping)
        self.trail.mark(Doing.NOTHING)
        return loaded._replace(faults=faults + loaded.faults)
