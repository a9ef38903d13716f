"""Reads one epoch of a stream a batch at a time, in a loader worker or in the rank itself."""

import logging
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from scaletrain.data.order import Position
from scaletrain.errors import UsageError
from scaletrain.seeds import derive, seed_all
from scaletrain.task import Data

log = logging.getLogger("scaletrain")


@dataclass(frozen=True)
class Place:
    """Where one rank's stream stands in its epoch."""

    read: int = 0
    state: Any = None  # the stream's own state_dict(). Without one, the examples so far are read again.
    fingerprint: int = 0  # of the last example


@dataclass(frozen=True)
class Chunk:
    """What the loader says of a batch, beside the micro-batches that it made of it."""

    size: int
    after: Place
    last: bool


def keeps_state(stream: Any) -> bool:
    if not (hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")):
        return False
    # Hugging Face's state leaves out a shuffle buffer, whose examples a resume would lose.
    pending = [getattr(stream, "_ex_iterable", None)]
    while pending:
        if "BufferShuffled" in type(inner := pending.pop()).__name__:
            return False
        pending += [*getattr(inner, "ex_iterables", ()), *filter(None, [getattr(inner, "ex_iterable", None)])]
    return True


def fingerprint(value: Any, total: int = 0) -> int:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            total = fingerprint(item, total)
        return total
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return zlib.crc32(value.tobytes(), total)
    plain = isinstance(value, str | bytes | int | float | np.generic)
    return zlib.crc32(ascii(value if plain else type(value).__name__).encode(), total)


@dataclass
class Reader(IterableDataset[Any]):
    name: str
    data: Data
    start: Position
    place: Place
    first_state: Any  # of a stream that keeps state, from before it was read
    salt: int  # makes the noise of ranks with streams of their own differ
    size: int  # examples in a chunk
    drop_last: bool
    most: int | None
    cut: Callable[[list[Any], int], Any]  # from a chunk's examples, and how many came before, to micro-batches

    def __iter__(self) -> Iterator[Any]:
        # Streams split and reseed themselves by worker. This one reads all, and must read as the rank itself would.
        torch.utils.data._utils.worker._worker_info = None
        try:
            yield from self._chunks()
        except UsageError as error:
            yield error  # raised in a worker, it would get a traceback pasted into its message

    def _chunks(self) -> Iterator[tuple[Chunk, Any]]:
        examples, read = islice(self._examples(), self.most), self.place.read
        chunk = list(islice(examples, self.size))
        while self._counts(chunk):
            # The state is taken before the look ahead, which shows whether this chunk ends the epoch.
            state, seen = self._state(), fingerprint(chunk[-1])
            following = list(islice(examples, self.size))
            last = not self._counts(following)
            after = Place(read + len(chunk), self._state() if last else state, seen)
            yield Chunk(len(chunk), after, last), self.cut(chunk, read)
            chunk, read = following, after.read

    def _counts(self, chunk: list[Any]) -> bool:
        return len(chunk) >= (self.size if self.drop_last else 1)

    def _examples(self) -> Iterator[Any]:
        if self.first_state is None or self.place.state is None:
            examples = self._from(self.first_state, 0)
            replayed, last = max(deque(enumerate(islice(examples, self.place.read), 1), 1), default=(0, None))
            if replayed < self.place.read:
                raise UsageError(
                    f"The stream {self.name!r} ends after {replayed} examples, but the checkpoint was saved after "
                    f"{self.place.read}. Restore the data, or start a new run with `weights` pointing at this one."
                )
            if replayed and fingerprint(last) != self.place.fingerprint:
                log.warning(
                    "The stream %r gives other examples than before the save, so this resume is not exact. "
                    "Seed it, or give it state_dict and load_state_dict.",
                    self.name,
                )
            yield from examples
            return
        empty = True
        for example in self._from(self.place.state, self.place.read):
            empty = False
            yield example
        if empty and not self.place.read:  # a stream that doesn't rewind by itself at the end of an epoch
            yield from self._from(self.first_state, 0)

    def _from(self, state: Any, read: int) -> Iterator[Any]:
        stream, start = self.data.dataset, self.start
        if state is not None:
            stream.load_state_dict(deepcopy(state))
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(start.epoch)
        seed_all(derive(start.seed, "stream", start.epoch, self.salt))
        iterator = iter(stream)
        for index in count(read):
            seed_all(derive(start.seed, "example", start.epoch, index, self.salt))
            try:
                yield next(iterator)
            except StopIteration:
                return

    def _state(self) -> Any:
        return None if self.first_state is None else deepcopy(self.data.dataset.state_dict())
