"""Loads this rank's micro-batches of an indexed set."""

import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import islice
from typing import Any

from torch.utils.data import Dataset

from scaletrain.data.collating import Loaded, collate_good_examples
from scaletrain.data.dealing import MicroBatch, deal
from scaletrain.data.faults import Fault
from scaletrain.data.order import GlobalBatch, Position
from scaletrain.data.sets import is_in_memory
from scaletrain.data.workers import Activity, ActivityLog, Loader, WorkerDied
from scaletrain.distributed.device import pins_memory
from scaletrain.distributed.messages import Message
from scaletrain.distributed.world import World
from scaletrain.seeds import derive, seed_all
from scaletrain.task import Data


class _Content(Enum):
    """Unlike a bare object, its member is still itself on another rank."""

    LOST = auto()


LOST = _Content.LOST  # the content of a micro-batch of which nothing could be loaded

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
    tally: Message | None = None  # until it is checked: the examples that all ranks have loaded, and any trouble

    def size(self) -> int:
        """The examples in the global batch, without any that are left out."""
        if self.tally is None:
            return len(self.whole.indices)
        return int(self.tally.result()[0])


def with_contents(micro_batches: Iterable[MicroBatch], contents: Iterable[Any]) -> tuple[list[MicroBatch], list[Fault]]:
    """Each micro-batch with what was loaded for it, and the faults. A filler's are its owner's to report."""
    filled = []
    faults = []
    for micro, (keys, content, micro_faults) in zip(micro_batches, contents, strict=True):
        if keys == micro.keys:
            filled.append(replace(micro, content=content))
        elif keys:
            filled.append(replace(micro.only(keys), content=content))
        else:
            filled.append(replace(micro, filler=True, content=LOST))
        if not micro.filler:
            faults += micro_faults
    return filled, faults


class Examples:
    """Reads an indexed set. It remembers the examples that fail outside a worker's reach, and tries none again."""

    def __init__(self, data: Data, world: World, workers: int, skipping: bool) -> None:
        self.data = data
        if data.length:
            self.data = replace(data, length=self._length)
        self._given = data
        self._world = world
        self._workers = workers
        self._skipping = skipping
        self._failed: dict[int, Fault] = {}

    def load(
        self,
        batches: Iterable[GlobalBatch],
        micro_batch_size: int,
        prefetch: int,
        budget: int | None,
        multiple: int | None,
    ) -> Generator[LocalBatch, None, None]:
        """This rank's share of each of `batches`, with `prefetch` micro-batches loaded ahead by the workers."""
        mesh = self._world.mesh
        planned: deque[tuple[GlobalBatch, list[MicroBatch]]] = deque()

        def plan() -> Iterator[MicroBatch]:
            for batch in batches:
                dealt = deal(batch, self.data, micro_batch_size, mesh.data_rank, mesh.data_size, budget, multiple)
                planned.append((batch, dealt))
                yield from dealt

        asked_at = time.perf_counter()
        with closing(self._contents(plan(), prefetch)) as contents:
            for first in contents:
                whole, dealt = planned.popleft()
                rest = islice(contents, len(dealt) - 1)
                filled, faults = with_contents(dealt, [first, *rest])
                yield LocalBatch(whole, filled, waited=time.perf_counter() - asked_at, faults=faults)
                asked_at = time.perf_counter()

    def _contents(self, plan: Iterator[MicroBatch], prefetch: int) -> Generator[Loaded, None, None]:
        """After a worker's death, new workers take over from the first micro-batch that hadn't arrived."""
        activity_log = ActivityLog(self._workers)
        reader = _MicroBatchReader(self._given, activity_log, self._skipping)
        if not self._workers and not pins_memory(self._world.device):  # a DataLoader would only add its own time
            for micro in plan:
                yield reader[self._request(micro)]
            return

        sent: deque[MicroBatch] = deque()  # to the workers, and not back yet
        unsent: deque[MicroBatch] = deque()  # lost with the last workers, and due before the rest of the plan

        def next_micro_batch() -> MicroBatch | None:
            if unsent:
                return unsent.popleft()
            return next(plan, None)

        def requests() -> Iterator[Request]:
            while True:
                micro = next_micro_batch()
                if micro is None:
                    return
                sent.append(micro)
                yield self._request(micro)

        while True:
            try:
                with closing(Loader(reader, self._world, self._workers, prefetch, sampler=requests())) as loader:
                    for loaded in loader:
                        sent.popleft()
                        yield loaded
                return
            except WorkerDied as death:
                activity, index = activity_log.last(death.worker)
                if activity is not Activity.NOTHING:
                    self._blame(death, activity, index, sent)
                elif sent:
                    what = f"didn't arrive, because a loader worker died between two examples ({death.how})"
                    lost = sent.popleft()
                    yield Loaded([], None, [Fault(lost.indices, what, skippable=False)])
            unsent.extendleft(reversed(sent))
            sent.clear()
            activity_log = ActivityLog(self._workers)
            reader.activity_log = activity_log

    def _request(self, micro: MicroBatch) -> Request:
        known_faults = {index: self._failed[index] for index in micro.indices if index in self._failed}
        return micro, known_faults

    def _blame(self, death: WorkerDied, activity: Activity, index: int, sent: deque[MicroBatch]) -> None:
        """Remember the example, or the micro-batch, that a worker died on."""
        if activity is Activity.READING:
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


def read_example(dataset: Any, start: Position, index: int, key: int) -> Any:
    """One example, read under a seed of its own, so that its augmentation is the same on any rank and worker."""
    seed_all(derive(start.seed, "example", start.epoch, key))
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
            if following is None:
                yield current
            else:
                yield replace(current, upcoming=following.micro_batches)
            current = following


class _MicroBatchReader(Dataset[Loaded]):
    """Runs in the workers. It returns faults as values, so that they keep their index and wait for their step."""

    def __init__(self, data: Data, activity_log: ActivityLog, skipping: bool) -> None:
        self.data = data
        self.activity_log = activity_log
        self.skipping = skipping
        self.in_memory = is_in_memory(data.dataset)  # seeding would then cost more than reading

    def __getitem__(self, request: Request) -> Loaded:
        micro, failed = request
        index_of = dict(zip(micro.keys, micro.indices, strict=True))

        def read(key: int) -> Any:
            if self.in_memory:
                return self.data.dataset[index_of[key]]
            return read_example(self.data.dataset, micro.start, index_of[key], key)

        examples = {}
        faults = list(failed.values())
        for key, index in index_of.items():
            if index in failed:
                continue
            self.activity_log.mark(Activity.READING, index)
            try:
                examples[key] = read(key)
            except Exception as error:
                faults.append(Fault.of(error, [index], "can't be read"))

        loaded = Loaded([], None, [])
        if all(self.skipping and fault.skippable for fault in faults):
            self.activity_log.mark(Activity.COLLATING, micro.indices[0])
            loaded = collate_good_examples(self.data, examples, micro.start, read, self.skipping)
        self.activity_log.mark(Activity.NOTHING)
        faults += [replace(fault, indices=[index_of[key] for key in fault.indices]) for fault in loaded.faults]
        return loaded._replace(faults=faults)
