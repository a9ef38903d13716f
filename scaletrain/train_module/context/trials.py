"""Chooses the samples for a test. A function that reads `ctx.cache` needs the one that the cache was filled from."""

from collections.abc import Iterator
from typing import Any

from scaletrain.train_module.context.gaps import has_gaps_of
from scaletrain.train_module.context.samples import Sample
from scaletrain.train_module.losses import Cache


class _WatchedCache(Cache):
    """Notes which keys are read."""

    def __init__(self) -> None:
        super().__init__()
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        self.read.add(key)
        return value


class Trial:
    """A sample, and what the functions that were tested on it have put in its caches."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.whole_cache = _WatchedCache()
        self.slice_cache = Cache()


class Trials:
    """Once a function has filled a cache, its sample stays for all later tests. A second one has the newer gaps."""

    def __init__(self) -> None:
        self._first: Trial | None = None
        self._second: Trial | None = None
        self._writers: dict[str, Any] = {}  # by key of the cache, the first function to write it

    def of(self, function: Any, sample: Sample) -> Iterator[Trial]:
        """Test the function, which is given by its identity, on each trial before you take the next."""
        if not (self._first and self._first.whole_cache):
            self._first = Trial(sample)
        cache = self._first.whole_cache
        cache.read.clear()
        yield self._first
        for key in cache:
            self._writers.setdefault(key, function)
        if has_gaps_of(self._first.sample, sample):
            return

        from_others = {key for key in cache.read if self._writers.get(key, function) != function}
        if not (from_others or (self._second and has_gaps_of(self._second.sample, sample))):
            self._second = Trial(sample)
        if self._second and from_others <= self._second.whole_cache.keys():
            yield self._second
