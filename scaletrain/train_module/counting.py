"""Sums a step's counts over the ranks, so that no rank has to wait for the sum."""

import math
from functools import partial
from typing import Any

from scaletrain.data.batches import LocalBatch
from scaletrain.distributed.messages import Message
from scaletrain.distributed.world import World
from scaletrain.task import CountFunction
from scaletrain.train_module.losses import call_count


class Count:
    """One function's counts of this rank's micro-batches, and their sum over all ranks, which may be on its way.

    `message` carries that sum and the next batch's. `forecast` is the sum as it came with the last step's message.
    """

    def __init__(self, own: list[float], message: Message, forecast: float) -> None:
        self.own = own
        self._message = message
        self._forecast = forecast

    def is_zero(self) -> bool:
        return not any(self.own) and not self.total()

    def divisor(self) -> float:
        """What the counts are shares of in the backward: the total, unless the function has changed since its forecast.

        It is the same on every rank, so the update can make up for any difference.
        """
        if self._forecast > 0:
            return self._forecast
        return self.total()

    def total(self) -> float:
        return self._message.result()[0]

    def next_total(self) -> float:
        """NaN if some rank couldn't count its next batch."""
        return self._message.result()[1]


class Counting:
    """Counts each batch a step ahead where the loader has it ready, and again when its turn comes."""

    def __init__(self, world: World, skips_examples: bool) -> None:
        self._world = world
        self._skips_examples = skips_examples
        self._counted: list[tuple[CountFunction, Count]] = []  # in this step
        self._earlier: list[tuple[CountFunction, Count]] = []  # in the last step
        self._foreseeable = True  # until a forecast has been wrong

    def end_step(self) -> None:
        if any(count.divisor() != count.total() for _, count in self._counted):
            self._foreseeable = False
        self._earlier = self._counted
        self._counted = []

    def count(self, function: CountFunction | None, batch: LocalBatch) -> Count:
        """None counts examples. Every rank must call this alike."""
        for known, count in self._counted:
            if known == function:
                return count
        own = [call_count(function, micro) for micro in batch.micro_batches]
        if function is None:
            return self._count_examples(own, batch)
        message = self._world.start_sum([sum(own), _count_ahead(function, batch)])
        count = Count(own, message, self._forecast(function))
        self._counted.append((function, count))
        return count

    def _count_examples(self, own: list[float], batch: LocalBatch) -> Count:
        """Unless bad examples may be left out, a step either has all of its own or is taken back."""
        planned = len(batch.whole.indices)
        loaded = batch.tally or Message([planned, math.nan])
        if self._skips_examples:
            return Count(own, loaded, math.nan)
        return Count(own, loaded, planned)

    def _forecast(self, function: CountFunction) -> float:
        """Functions are matched by their order in a step and by their code, since a lambda is new each time."""
        position = len(self._counted)
        if self._foreseeable and position < len(self._earlier):
            earlier_function, count = self._earlier[position]
            if _code(earlier_function) is _code(function):
                return count.next_total()
        return math.nan


def _code(function: Any) -> Any:
    if isinstance(function, partial):
        return _code(function.func)
    return getattr(function, "__code__", function)


def _count_ahead(function: CountFunction, batch: LocalBatch) -> float:
    if batch.upcoming is None:
        return math.nan
    try:
        return sum(call_count(function, micro) for micro in batch.upcoming)
    except Exception:  # if the fault is real, that batch's own step raises it
        return math.nan
