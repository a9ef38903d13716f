"""Sums and gathers in which ranks that hold the same thing count once."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from scaletrain.distributed.messages import Message

T = TypeVar("T")


class _Ranks(Protocol):
    rank: int

    def start_sum(self, values: Sequence[float]) -> Message: ...

    def all_gather(self, value: Any) -> list[Any]: ...

    def gather_on_main(self, value: Any) -> list[Any]: ...


class Once:
    """Collectives in which each run of `alike` neighbouring ranks holds the same, and its first speaks for it.

    All ranks take part, and get the same result. So ranks that should be alike, and aren't, still decide alike.
    """

    def __init__(self, world: _Ranks, alike: int) -> None:
        self.speaks = world.rank % alike == 0
        self._world = world
        self._alike = alike

    def start_sum(self, values: Sequence[float]) -> Message:
        if not self.speaks:
            values = [0.0] * len(values)
        return self._world.start_sum(values)

    def sum(self, values: Sequence[float]) -> list[float]:
        return self.start_sum(values).result()

    def all_gather(self, value: T) -> list[T]:
        return self.pick(self._world.all_gather(self._said(value)))

    def gather_on_main(self, value: T) -> list[T]:
        return self.pick(self._world.gather_on_main(self._said(value)))

    def pick(self, by_rank: Sequence[T]) -> list[T]:
        """Of something from every rank, what the speakers gave."""
        return list(by_rank[:: self._alike])

    def _said(self, value: T) -> T | None:
        if self.speaks:
            return value
        return None
