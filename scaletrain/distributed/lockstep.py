"""Stops ranks whose code takes different paths, before they start collectives that don't match.

Sharded engines communicate as each module runs. If one rank skips a module, the job hangs or, when sizes happen to
agree, adds up gradients of different parameters without a word.

Each rank reports every such event here first. The ranks compare notes the first time they reach a point in a pass,
and wherever paths have forked before. On a path that they have all taken before, nothing is sent.
"""

import threading
import time
import zlib
from collections.abc import Callable

import torch
import torch.distributed as dist

from scaletrain.distributed.world import World
from scaletrain.errors import UsageError

STACK_ACTIVITY = "waiting"  # for hang reports

_FORK = ""  # stands for the next event where more than one has been seen
_MAX_POINTS = 1_000_000
_BEAT_SECONDS = 2.0


class Lockstep:
    """Checks that all ranks come to the same collectives in the same order. `advice` ends its error message."""

    def __init__(self, world: World, advice: str) -> None:
        self._world = world
        self.advice = advice
        self._group = world.side_group("lockstep")
        self._next: dict[int, str] = {}  # from a point in a pass to the event that followed it
        self.paused = False
        # Where ranks may take different paths, this waits for all, and says whether they came with the same event.
        self.meet: Callable[[str], bool] | None = None
        self._point = 0  # a hash of the events so far in this pass
        self._passed = 0  # events in all passes
        self._closed = threading.Event()
        if world.size > 1:
            self._store = world.store(f"lockstep/{world.on_main(time.time_ns)}")
            self._publisher = threading.Thread(target=self._publish, name="scaletrain-lockstep", daemon=True)
            self._publisher.start()

    def start_pass(self, kind: str) -> None:
        """Begin a new sequence of events. It is expected to go like earlier passes of the same `kind`."""
        if len(self._next) > _MAX_POINTS:
            self._next.clear()
        self._point = hash(kind)

    def reach(self, event: str, advice: str | None = None) -> None:
        """Return once it is safe to assume that every rank does `event` next."""
        if self._world.size == 1 or self.paused:
            return
        if self.meet:
            if not self.meet(event):
                self._compare(event, advice or self.advice, others_may_not_ask=False)
            return
        usual = self._next.get(self._point)
        if usual != event:
            self._compare(event, advice or self.advice, others_may_not_ask=bool(usual))
            if usual is None:
                self._next[self._point] = event
            else:
                self._next[self._point] = _FORK
        self._point = hash((self._point, event))
        self._passed += 1

    def close(self) -> None:
        self._closed.set()
        if self._world.size > 1:
            self._publisher.join(_BEAT_SECONDS)

    def _compare(self, event: str, advice: str, others_may_not_ask: bool) -> None:
        code = zlib.crc32(f"{self._passed} {event}".encode())
        extremes = torch.tensor([code, -code])  # one all-reduce then finds both the largest code and the smallest
        work = dist.all_reduce(extremes, dist.ReduceOp.MAX, group=self._group, async_op=True)
        look_again = time.monotonic() + _BEAT_SECONDS
        while others_may_not_ask and not work.is_completed():
            time.sleep(0.001)
            if time.monotonic() > look_again:
                look_again += _BEAT_SECONDS
                # A rank on the usual path sends nothing, but its count of events shows that it went on.
                ahead = self._rank_ahead()
                if ahead is not None and not work.is_completed():
                    raise _diverged({self._world.rank: event, ahead: self._next[self._point]}, advice)
        work.wait()
        if extremes[0] != -extremes[1]:
            events: list[str] = [""] * self._world.size
            dist.all_gather_object(events, event, group=self._group)
            differing = [rank for rank, theirs in enumerate(events) if theirs != events[0]]
            other = min(differing, default=1)
            raise _diverged({0: events[0], other: events[other]}, advice)

    def _rank_ahead(self) -> int | None:
        for rank in range(self._world.size):
            if self._store.check([str(rank)]) and int(self._store.get(str(rank))) > self._passed:
                return rank
        return None

    def _publish(self) -> None:
        """Keep this rank's count of events in the store, for `_rank_ahead` on the others."""
        published = 0
        while not self._closed.wait(_BEAT_SECONDS):
            passed = self._passed
            if passed != published:
                try:
                    self._store.set(str(self._world.rank), str(passed))
                except dist.DistError:
                    return  # the job is going down, and the training thread reports why
                published = passed


def _diverged(events: dict[int, str], advice: str) -> UsageError:
    paths = ", while ".join(f"rank {rank} {event}" for rank, event in sorted(events.items()))
    return UsageError(f"The ranks took different paths: {paths}. {advice}")
