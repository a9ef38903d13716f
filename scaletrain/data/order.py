"""Which examples make up each global batch. Nothing here depends on the backend or the number of ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from scaletrain.seeds import derive

_WINDOW = 4096
_ROUNDS = 8


@dataclass(frozen=True)
class Position:
    """Where the next batch starts. An epoch keeps the seed that it began with, even if the config's changes."""

    epoch: int
    offset: int
    seed: int


class Group(NamedTuple):
    """Examples of a global batch that share micro-batches with no others."""

    source: str | None  # of a mixture
    keys: list[int]


@dataclass(frozen=True)
class GlobalBatch:
    """The examples of one step on all ranks together, and the positions before and after it."""

    indices: list[int]
    start: Position
    end: Position
    draws: list[int] | None = None  # where an example may come more than once: each one's place in the epoch
    groups: list[Group] | None = None

    @property
    def keys(self) -> list[int]:
        """What tells its examples apart, and seeds their augmentation."""
        if self.draws is None:
            return self.indices
        return self.draws


@dataclass(frozen=True)
class Order:
    """The sampler of an indexed set. It finds the batch at any position without going through the earlier ones."""

    size: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int

    def steps_left_in_epoch(self, offset: int) -> int:
        whole, rest = divmod(self.size - offset, self.batch_size)
        if rest > 0 and not self.drop_last:
            return whole + 1
        return whole

    def steps_until(self, epochs: int, position: Position) -> int:
        """The steps from `position` until `epochs` epochs are complete."""
        if position.epoch >= epochs:
            return 0
        later_epochs = epochs - position.epoch - 1
        return self.steps_left_in_epoch(position.offset) + later_epochs * self.steps_left_in_epoch(0)

    def after(self, position: Position, steps: int) -> Position:
        """Where the batch starts that follows `steps` others from `position` on."""
        position = self._settle(position)
        left = self.steps_left_in_epoch(position.offset)
        if steps < left:
            return Position(position.epoch, position.offset + steps * self.batch_size, position.seed)
        epochs, rest = divmod(steps - left, self.steps_left_in_epoch(0))
        return Position(position.epoch + 1 + epochs, rest * self.batch_size, self.seed)

    def batches(self, position: Position) -> Iterator[GlobalBatch]:
        """Batches from `position` on, without end. A batch never spans two epochs."""
        position = self._settle(position)
        while True:
            stop = min(position.offset + self.batch_size, self.size)
            end = self._settle(Position(position.epoch, stop, position.seed))
            yield GlobalBatch(self._indices(position, stop), position, end)
            position = end

    def _settle(self, position: Position) -> Position:
        """The end of an epoch is the start of the next, and an epoch that hasn't begun takes the present seed."""
        if not self.steps_left_in_epoch(position.offset):
            return Position(position.epoch + 1, 0, self.seed)
        if not position.offset:
            return Position(position.epoch, 0, self.seed)
        return position

    def _indices(self, start: Position, stop: int) -> list[int]:
        if not self.shuffle:
            return list(range(start.offset, stop))
        key = derive(start.seed, "order", start.epoch)
        return [_shuffled(self.size, key, place // _WINDOW)[place % _WINDOW] for place in range(start.offset, stop)]


@lru_cache(maxsize=8)
def _shuffled(size: int, key: int, window: int) -> list[int]:
    places = np.arange(window * _WINDOW, min((window + 1) * _WINDOW, size))
    return permuted(size, key, places).tolist()


def permuted(size: int, key: int, places: np.ndarray) -> np.ndarray:
    """What stands at `places` in a permutation of range(size).

    A Feistel network maps any place to its example directly, so a huge dataset costs no time or memory, and the
    order doesn't depend on any library's generator. Results past `size` go through it again.
    """
    if size <= _WINDOW:  # a network over so few bits would be uneven
        hashes = _mix(np.arange(size, dtype=np.uint64), np.uint64(key))
        return np.argsort(hashes, kind="stable")[places]
    half = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(derive(key, turn)) for turn in range(_ROUNDS)]
    values = places.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left = values[pending] >> half
        right = values[pending] & mask
        for turn_key in keys:
            left, right = right, left ^ (_mix(right, turn_key) & mask)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def _mix(values: np.ndarray, key: np.uint64) -> np.ndarray:
    """A keyed 64-bit hash."""
    mixed = values ^ key
    for multiplier in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93, 0xD6E8FEB86659FD93):
        mixed = mixed * np.uint64(multiplier)
        mixed ^= mixed >> np.uint64(32)
    return mixed
