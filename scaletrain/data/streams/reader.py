"""Reads one epoch of a stream a batch at a time, in a loader worker or in the rank itself."""

import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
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
from scaletrain.data.workers import Activity, ActivityLog
from scaletrain.errors import UsageError
from scaletrain.seeds import derive, seed_all
from scaletrain.task import Data
from scaletrain.torch_internals import forget_worker_info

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
    comparable: bool  # whether its fingerprint says anything
    fault: Fault | None = None  # in reading it, after which the stream can't go on


class _Broken(Exception):
    """The stream has raised, and can't be read any further."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


def keeps_state(stream: Any) -> bool:
    """Whether a stream can be resumed from its state_dict. Any other is resumed by replay: by reading it again."""
    if not (hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")):
        return False
    # Hugging Face's state leaves out a shuffle buffer, whose examples a resume would lose.
    pending = [getattr(stream, "_ex_iterable", None)]
    while pending:
        iterable = pending.pop()
        if "BufferShuffled" in type(iterable).__name__:
            return False
        pending.extend(getattr(iterable, "ex_iterables", ()))
        wrapped = getattr(iterable, "ex_iterable", None)
        if wrapped:
            pending.append(wrapped)
    return True


def fingerprint(example: Any) -> int | None:
    """A checksum of an example. None if nothing in it can be read."""
    total = None
    for raw in _contents(example, depth=6):
        total = zlib.crc32(raw, total or 0)
    return total


def _contents(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        flat = value.detach().to_dense().cpu().flatten()
        value = flat.contiguous().view(torch.uint8).numpy()
    if isinstance(value, str | bytes | int | float | np.generic | PurePath):
        yield ascii(value).encode()
    elif hasattr(value, "tobytes") and getattr(value, "dtype", None) != np.dtype(object):  # arrays and images
        yield value.tobytes()
    elif depth:
        for item in _items(value):
            yield from _contents(item, depth - 1)


def _items(value: Any) -> Iterable[Any]:
    """What a container or an object holds."""
    if is_dataclass(value):
        return [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple | np.ndarray):
        return value
    return [item for item in getattr(value, "__dict__", {}).values() if not callable(item)]


@dataclass
class Reader(IterableDataset[Any]):
    """Yields each chunk of a stream, from `place` to the end of the epoch, with the micro-batches cut from it."""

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
    activity_log: ActivityLog

    def __iter__(self) -> Iterator[Any]:
        # Streams split and reseed themselves by worker. This one reads all, and must read as the rank itself would.
        forget_worker_info()
        try:
            yield from self._chunks()
        except UsageError as error:
            yield error  # raised in a worker, it would get a traceback pasted into its message
        except _Broken as broken:
            yield Chunk(0, self.place, comparable=True, fault=broken.fault), []

    def _chunks(self) -> Iterator[tuple[Chunk, Any]]:
        if self.place.ended:
            return
        examples = islice(self._examples(), self.most)
        read = self.place.read
        chunk = list(islice(examples, self.size))
        while self._is_a_batch(chunk):
            read += len(chunk)
            # The state is taken before the look ahead, which shows whether this chunk ends the epoch.
            state = self._state()
            checksum = fingerprint(chunk[-1])
            try:
                following = list(islice(examples, self.size))
            except _Broken:  # that is the next step's fault
                yield self._collated(chunk, Place(read, state, checksum or 0), checksum)
                raise
            ended = not self._is_a_batch(following)
            if ended:
                state = self._state()
            yield self._collated(chunk, Place(read, state, checksum or 0, ended), checksum)
            chunk = following

    def _collated(self, chunk: list[Any], after: Place, checksum: int | None) -> tuple[Chunk, Any]:
        first = after.read - len(chunk)
        self.activity_log.mark(Activity.COLLATING, first)
        micro_batches = self.cut(chunk, first)
        self.activity_log.mark(Activity.NOTHING, after.read)
        comparable = checksum is not None or chunk[-1] is None
        return Chunk(len(chunk), after, comparable), micro_batches

    def _is_a_batch(self, chunk: list[Any]) -> bool:
        if self.drop_last:
            return len(chunk) >= self.size
        return len(chunk) > 0

    def _examples(self) -> Iterator[Any]:
        """The rest of the epoch, from `place` on."""
        if self.first_state is None or self.place.state is None:
            examples = self._read_from(self.first_state, 0)
            self._replay(examples)
            yield from examples
            return
        empty = True
        for example in self._read_from(self.place.state, self.place.read):
            empty = False
            yield example
        if empty and not self.place.read:  # a stream that doesn't rewind by itself at the end of an epoch
            yield from self._read_from(self.first_state, 0)

    def _replay(self, examples: Iterator[Any]) -> None:
        """Pass over the examples before `place`, and check that they end as they did when it was saved."""
        replayed = 0
        last = None
        for example in islice(examples, self.place.read):
            replayed += 1
            last = example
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

    def _read_from(self, state: Any, read: int) -> Iterator[Any]:
        """The stream's examples from `state` on, each under a seed of its own. `read` came before them."""
        stream = self.data.dataset
        start = self.start
        calls = []
        if state is not None:
            calls.append(lambda: stream.load_state_dict(deepcopy(state)))
        if hasattr(stream, "set_epoch"):
            calls.append(lambda: stream.set_epoch(start.epoch))
        if read:  # set_epoch may rewind, which is right only at an epoch's start
            calls.reverse()
        self.activity_log.mark(Activity.READING, read)
        try:
            for call in calls:
                call()
            seed_all(derive(start.seed, "stream", start.epoch, self.salt))
            iterator = iter(stream)
        except Exception as error:
            fault = Fault.of(error, [read], "can't be read, since the stream doesn't start", skippable=False)
            raise _Broken(fault) from None
        for index in count(read):
            seed_all(derive(start.seed, "example", start.epoch, index, self.salt))
            self.activity_log.mark(Activity.READING, index)
            try:
                example = next(iterator)
            except StopIteration:
                return
            except Exception as error:
                fault = Fault.of(error, [index], "can't be read")
                raise _Broken(unskippable(fault, _CANT_GO_ON)) from None
            yield example

    def _state(self) -> Any:
        if self.first_state is None:
            return None
        return deepcopy(self.data.dataset.state_dict())
