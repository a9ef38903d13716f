"""Makes the ranks' all-gathers and reductions in one order, whichever blocks each rank runs.

A rank that needs a unit starts a round, in which all ranks exchange their `Status`. From that, each works out the same
collectives, and makes them even where it has no use for the result. A rank that needs nothing more keeps joining
rounds until no other does.
"""

import zlib
from collections.abc import Iterator
from typing import Protocol

from scaletrain.backends.branching.status import Status, union
from scaletrain.backends.branching.unit import Unit
from scaletrain.distributed.world import World

EVERY_UNIT = -1  # as a set of bits
SMALL = 2**22  # elements, whose memory is cheaper than the rounds that it would take to free it
_CODE = 0xFFFFFFFF  # the bits of an event's checksum


class Needs(Protocol):
    """What this rank's own path asks of a round."""

    def in_use(self) -> int:
        """The units that must stay gathered."""

    def unfinished(self) -> int:
        """The units that may get more gradients in this micro-batch."""


class Schedule:
    """Gathers, prefetches, releases and reduces units. Sets of units are integers, with a bit for each.

    Attributes:
        with_gradient: The units of which this rank has gradients to reduce.
        reduced: Those that have been reduced since the caller last cleared this.
        prefetches: Whether weights may be gathered before they are wanted, which is so while none can change.
    """

    def __init__(self, world: World, needs: Needs) -> None:
        self.gathered = 0
        self.with_gradient = 0
        self.reduced = 0
        self.prefetches = False
        self._world = world
        self._needs = needs
        self.group = world.side_group("branching")
        self._units: dict[int, Unit] = {}  # by their bits
        self._prefetched = 0
        self._last_two = (0, 0)  # of the units that were gathered
        self._successors: dict[tuple[int, int], int] = {}  # which unit came after such a pair the last time

    def add(self, unit: Unit) -> int:
        """Returns the unit's bit. Every rank must add the same units in the same order."""
        bit = 1 << len(self._units)
        self._units[bit] = unit
        return bit

    def gather(self, bit: int, upcoming: int) -> None:
        """Return once this unit, which must be `in_use`, is gathered."""
        while not self.gathered & bit:
            self._round(busy=True, wanted=bit, upcoming=upcoming)

    def gather_together(self, bits: int) -> None:
        """Gather what every rank asks for at this very point, which takes no round."""
        for bit in _bits(bits & ~self.gathered):
            self._units[bit].start_gather()
            self._units[bit].finish_gather()
        self.gathered |= bits

    def offer_gradients(self) -> None:
        """Let the ranks reduce what this one has finished, if they have too and it is worth a round."""
        finished = self.with_gradient & ~self._needs.unfinished()
        if sum(self._units[bit].elements for bit in _bits(finished)) > SMALL:
            self._round(busy=True)

    def smallest(self) -> int:
        """The units whose all-gathers are all latency, and that take little memory together."""
        chosen = 0
        room = SMALL
        for bit, unit in sorted(self._units.items(), key=lambda entry: entry[1].elements):
            if unit.sharded and unit.elements <= room:
                room -= unit.elements
                chosen |= bit
        return chosen

    def meet(self, event: str) -> bool:
        """Make the other ranks' collectives with them, until all have called this. Returns whether for one `event`."""
        code = zlib.crc32(event.encode())
        status = self._round(event=code)
        while status.busy:
            status = self._round(event=code)
        self._drop_prefetched()
        return not status.event_ones & status.event_zeros

    def release_unused(self) -> None:
        unused = self.gathered & ~self._needs.in_use()
        for bit in _bits(unused):
            self._units[bit].release()
        self.gathered &= ~unused

    def start_pass(self) -> None:
        self.prefetches = True
        self._last_two = (0, 0)
        self.with_gradient = 0

    def end_pass(self) -> None:
        self.prefetches = False
        self._drop_prefetched()  # which an exception may have left

    def _round(self, busy: bool = False, wanted: int = 0, upcoming: int = 0, event: int = 0) -> Status:
        unfinished = self._needs.unfinished() & ((1 << len(self._units)) - 1)
        own = Status(int(busy), wanted, upcoming, self.gathered, self.with_gradient, unfinished, event, event ^ _CODE)
        self._world.stopwatch.pause()
        status = Status(*union(own, max(len(self._units), _CODE.bit_length()), self.group))
        self._reduce(status.with_gradient & ~status.unfinished)
        if status.wanted:
            chosen = _choose(status)
            self._gather(chosen)
            self._prefetch_after(chosen, status)
        self._world.stopwatch.resume()
        return status

    def _reduce(self, bits: int) -> None:
        for bit in _bits(bits):
            self._units[bit].reduce()
        self.with_gradient &= ~bits
        self.reduced |= bits

    def _gather(self, bit: int) -> None:
        unit = self._units[bit]
        if self._prefetched != bit:
            self._drop_prefetched()
            if self.gathered & bit:  # an engine would leave the collective out, and another rank waits in it
                unit.release()
            unit.start_gather()
        self._prefetched = 0
        unit.finish_gather()
        self.gathered |= bit
        self.release_unused()

    def _prefetch_after(self, chosen: int, status: Status) -> None:
        """Start on the unit that came next the last time, so that its all-gather overlaps this one's computing."""
        self._successors[self._last_two] = chosen
        self._last_two = (self._last_two[1], chosen)
        guess = self._successors.get(self._last_two, 0)
        guess &= (status.wanted | status.upcoming) & ~status.gathered & ~chosen
        if guess and self.prefetches:
            self._units[guess].start_gather()
            self._prefetched = guess

    def _drop_prefetched(self) -> None:
        if self._prefetched:
            unit = self._units[self._prefetched]
            self._prefetched = 0
            unit.finish_gather()
            unit.release()


def _choose(status: Status) -> int:
    """Any wanted unit would be correct. One that no rank is still heading for lets the paths join again."""
    candidates = status.wanted & ~status.upcoming
    return next(_bits(candidates or status.wanted))


def _bits(bits: int) -> Iterator[int]:
    """Each bit that is set, from the lowest up."""
    while bits:
        lowest = bits & -bits
        yield lowest
        bits ^= lowest
