"""Sums a step's counts over the ranks, so that no rank has to wait for the sum."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from scaletrain.data.batches import LocalBatch
from scaletrain.distributed.messages import Message
from scaletrain.distributed.world import World
from scaletrain.task import Context, CountFunction
from scaletrain.train_module.losses import call_count, miscount, miscounted, takes_context
from scaletrain.train_module.terms import TermCounts, mixed_counts


class Count:
    """One function's counts of this rank's micro-batches, and their sum over all ranks, which may be on its way.

    `message` carries that sum and the next batch's. `forecast` is the sum as it came with the last step's message.
    Where the function counts by term, that is in `terms`, and the rest counts examples.
    """

    def __init__(self, own: list[float], message: Message, forecast: float) -> None:
        self.own = own
        self._message = message
        self._forecast = forecast
        self.terms: TermCounts | None = None
        self.confirm: Callable[[], None] = lambda: None  # precedes the update on every rank, and may raise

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

    def shares(self) -> list[float]:
        """Each micro-batch's share of the total."""
        total = self.total()
        return [own / total for own in self.own]


class _Totals(Message):
    """The sums of a function that gives plain numbers on this rank, and must do so on all."""

    def __init__(self, message: Message) -> None:
        self._message = message

    def result(self) -> list[float]:
        total, next_total, by_term, _ = self._message.result()
        if by_term:
            raise mixed_counts()
        return [total, next_total]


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

    def count(self, function: CountFunction | None, batch: LocalBatch, context: Callable[[int], Context]) -> Count:
        """None counts examples. `context` gives a micro-batch's, by its slot. Every rank must call this alike."""
        if function is None:
            return self._count_examples(batch)
        for known, count in self._counted:
            if known == function:
                return count
        if takes_context(function):  # it reads the cache, so it can be neither foreseen nor remembered
            own = [call_count(function, micro, context(slot)) for slot, micro in enumerate(batch.micro_batches)]
            return self._summed(own, batch, ahead=math.nan, forecast=math.nan)
        own = [call_count(function, micro) for micro in batch.micro_batches]
        count = self._summed(own, batch, _count_ahead(function, batch), self._forecast(function))
        if self._world.mesh.context_size > 1:  # the test of slices sees only a few batches
            wrong = sum(miscount(function, micro) is not None for micro in batch.micro_batches)
            count.confirm = partial(_require_none, self._world.per_loss.start_sum([wrong]), function)
        self._counted.append((function, count))
        return count

    def _summed(self, own: list[float | dict[str, float]], batch: LocalBatch, ahead: float, forecast: float) -> Count:
        numbers = [_number_or(0.0, count) for count in own]
        by_term = sum(isinstance(count, dict) for count in own)
        plain = sum(not micro.filler for micro in batch.micro_batches) - by_term
        message = self._world.per_loss.start_sum([sum(numbers), ahead, by_term, plain])
        if plain and not by_term:
            return Count(numbers, _Totals(message), forecast)

        *_, by_term_anywhere, plain_anywhere = message.result()  # a rank with only fillers learns the kind here
        if not by_term_anywhere:
            return Count(numbers, message, forecast)
        if plain_anywhere:
            raise mixed_counts()
        count = self._count_examples(batch)
        count.terms = TermCounts.summed(own, self._world)
        return count

    def _count_examples(self, batch: LocalBatch) -> Count:
        """Unless bad examples may be left out, a step either has all of its own or is taken back."""
        own = [micro.weight for micro in batch.micro_batches]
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


def _require_none(miscounted_slices: Message, function: CountFunction) -> None:
    if miscounted_slices.result()[0]:
        raise miscounted(function)


def _code(function: Any) -> Any:
    if isinstance(function, partial):
        return _code(function.func)
    return getattr(function, "__code__", function)


def _count_ahead(function: CountFunction, batch: LocalBatch) -> float:
    if batch.upcoming is None:
        return math.nan
    try:
        counts = [call_count(function, micro) for micro in batch.upcoming]
    except Exception:  # if the fault is real, that batch's own step raises it
        return math.nan
    return sum(_number_or(math.nan, count) for count in counts)


def _number_or(otherwise: float, count: float | dict[str, float]) -> float:
    if isinstance(count, dict):
        return otherwise
    return count
