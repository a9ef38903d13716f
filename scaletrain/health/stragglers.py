"""Reports a rank that the others steadily wait for."""

import logging
import time

import numpy as np

from scaletrain.distributed.world import World

log = logging.getLogger("scaletrain")

_WINDOW = 10  # steps that are compared at a time
_PERIOD = 100  # steps, of which one window is timed
_SLOWER = 1.5  # than the median of the other ranks
# A smaller delay isn't worth a word.
_LEAST_SECONDS = 0.01
_LEAST_SHARE = 0.1  # of a step


class Stragglers:
    """Times a few steps now and then on every rank. Rank 0 compares them, and warns once of each slow rank."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._steps = 0
        self._window_start = time.monotonic()
        self._window: list[tuple[float, float, float]] = []
        self._reported: set[int] = set()

    def after_step(self, data_seconds: float, work: float) -> None:
        """`work` is the size of what this rank was dealt."""
        world = self._world
        stopwatch = world.stopwatch
        if stopwatch.enabled:
            self._window.append((data_seconds, stopwatch.read(), max(1.0, work)))
        if len(self._window) == _WINDOW:
            windows = world.gather_on_main(self._window)
            if windows:
                self._report_slow_ranks(np.array(windows), (time.monotonic() - self._window_start) / _WINDOW)
            self._window = []
        if not self._window:
            self._window_start = time.monotonic()
        stopwatch.enabled = world.size > 1 and self._steps % _PERIOD < _WINDOW
        self._steps += 1

    def _report_slow_ranks(self, windows: np.ndarray, step_seconds: float) -> None:
        """`windows` has a row for each rank, with each step's time loading, time computing and work."""
        seconds = windows[..., :2]
        work = windows[..., 2]
        busy = seconds.sum(axis=2)  # by rank and step

        steps = np.arange(_WINDOW)
        median_ranks = np.argsort(busy, axis=0)[(len(busy) - 1) // 2]
        usual = busy[median_ranks, steps]
        extra_work = np.maximum(1, work / work[median_ranks, steps])
        expected = usual * extra_work**2  # attention's time grows with the square of the length
        least_delay = max(_LEAST_SECONDS, _LEAST_SHARE * step_seconds)
        slow = (busy > _SLOWER * expected) & (busy - expected > least_delay)
        steadily_slow = np.flatnonzero(slow.sum(axis=1) >= _WINDOW - 1)

        for rank in set(steadily_slow.tolist()) - self._reported:
            self._reported.add(rank)
            loading, computing = 1000 * np.median(seconds[rank], axis=0)
            log.warning(
                "rank %d on %s is steadily slow, and the others wait for it: each step it waits %.0f ms for data and "
                "takes %.0f ms in forwards, where the others take %.0f ms for both.",
                rank,
                self._world.members[rank].host,
                loading,
                computing,
                1000 * np.median(usual),
            )
