"""Reads one epoch of a stream a batch at a time, in a loader worker or in the rank itself."""

import logging
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, fields, is_dataclass
from itertools import count, islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from scaletrain.data.faults import Fault, unskippable
from scaletrain.data.order import Position
from scaletrain.data.workers import Doing, Trail
from scaletrain.errors import UsageError
from scaletrain.seeds import derive, seed_all
from scaletrain.task import Data

log = logging.getLogger("scaletrain")

_CANT_GO_ON = "Mend it, or catch that in the stream, yield None in its place, and set loader.skip_limit"


@dataclass(frozen=True)
class Place:
    """Where one rank's stream stands in its epoch."""

    read: int = 0
    state: Any = None  # the stream's own state_dict(). Without one, the examples so far are read again.
    fingerprint: int = 0  # of the last example
    ended: bool = False  # while other ranks' streams go on


@dataclass(frozen=True)
class Chunk:
    """What the loader says of a batch, beside the micro-batches that it made of it."""

    size: int
    after: Place
    legible: bool  # whether its fingerprint says anything
    fault: Fault | None = None  # in reading it, after which the stream can't go on


class _Broken(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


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


def fingerprint(example: Any) -> int | None:
    """None if nothing in the example can be read."""
    total = None
    for raw in _contents(example, depth=6):
        total = zlib.crc32(raw, total or 0)
    return total


def _contents(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        value = value.detach().to_dense().cpu().flatten().contiguous().view(torch.uint8).numpy()
    if isinstance(value, str | bytes | int | float | np.generic | PurePath):
        yield ascii(value).encode()
    elif hasattr(value, "tobytes") and getattr(value, "dtype", None) != np.dtype(object):  # arrays and images
        yield value.tobytes()
    elif depth:
        if is_dataclass(value):
            value = [getattr(value, field.name) for field in fields(value)]
        elif not isinstance(value, Mapping | list | tuple | np.ndarray):
            value = {name: item for name, item in getattr(value, "__dict__", {}).items() if not callable(item)}
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _contents(item, depth - 1)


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
    trail: Trail

    def __iter__(self) -> Iterator[Any]:
        # Streams split and reseed themselves by worker. This one reads all, and must read as the rank itself would.
        torch.utils.data._utils.worker._worker_info = None
        try:
            yield from self._chunks()
        except UsageError as error:
            yield error  # raised in a worker, it would get a traceback pasted into its message
        except _Broken as broken:
            yield Chunk(0, self.place, True, broken.fault), []

    def _chunks(self) -> Iterator[tuple[Chunk, Any]]:
        if self.place.ended:
            return
        examples, read = islice(self._examples(), self.most), self.place.read
        chunk = list(islice(examples, self.size))
        while self._counts(chunk):
            # The state is taken before the look ahead, which shows whether this chunk ends the epoch.
            state, seen = self._state(), fingerprint(chunk[-1])
            try:
                following = list(islice(examples, self.size))
            except _Broken:  # that is the next step's fault
                yield self._packed(chunk, Place(read + len(chunk), state, seen or 0), seen)
                raise
            last = not self._counts(following)
            after = Place(read + len(chunk), self._state() if last else state, seen or 0, last)
            yield self._packed(chunk, after, seen)
            chunk, read = following, after.read

    def _packed(self, chunk: list[Any], after: Place, seen: int | None) -> tuple[Chunk, Any]:
        first = after.read - len(chunk)
        self.trail.mark(Doing.COLLATING, first)
        micro_batches = self.cut(chunk, first)
        self.trail.mark(Doing.NOTHING, after.read)
        return Chunk(len(chunk), after, seen is not None or chunk[-1] is None), micro_batches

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
            if replayed and (fingerprint(last) or 0) != self.place.fingerprint:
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
        calls = [lambda: stream.load_state_dict(deepcopy(state))] * (state is not None)
        calls += [lambda: stream.set_epoch(start.epoch)] * hasattr(stream, "set_epoch")
        if read:  # set_epoch may rewind, which is right only at an epoch's start
            calls.reverse()
        self.trail.mark(Doing.READING, read)
        try:
            for call in calls:
                call()
            seed_all(derive(start.seed, "stream", start.epoch, self.salt))
            iterator = iter(stream)
        except Exception as error:
            raise _Broken(Fault.of(error, [read], "can't be read, since the stream doesn't start", False)) from None
        for index in count(read):
            seed_all(derive(start.seed, "example", start.epoch, index, self.salt))
            self.trail.mark(Doing.READING, index)
            try:
                example = next(iterator)
            except StopIteration:
                return
            except Exception as error:
                raise _Broken(unskippable(Fault.of(error, [index], "can't be read"), _CANT_GO_ON)) from None
            yield example

    def _state(self) -> Any:
        return None if self.first_state is None else deepcopy(self.data.dataset.state_dict())
