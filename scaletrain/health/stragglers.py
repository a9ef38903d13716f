"""Reports a rank that the others steadily wait for."""

import logging
import time

import numpy as np

from scaletrain.distributed.world import World

log = logging.getLogger("scaletrain")

_WINDOW = 10  # steps that are compared at a time
_PERIOD = 100  # steps, of which one window is timed
_SLOWER = 1.5  # than the median of the other ranks
_LEAST_SECONDS, _LEAST_SHARE = 0.01, 0.1  # of a step; less isn't worth a word


class Stragglers:
    def __init__(self, world: World) -> None:
        self._world = world
        self._steps, self._since = 0, time.monotonic()
        self._window: list[tuple[float, float, float]] = []
        self._reported: set[int] = set()

    def after_step(self, data_seconds: float, work: float) -> None:
        """`work` is the size of what this rank was dealt."""
        world, stopwatch = self._world, self._world.stopwatch
        if stopwatch.enabled:
            self._window.append((data_seconds, stopwatch.read(), max(1.0, work)))
        if len(self._window) == _WINDOW:
            if everyone := world.gather_on_main(self._window):
                self._judge(np.array(everyone), (time.monotonic() - self._since) / _WINDOW)
            self._window = []
        if not self._window:
            self._since = time.monotonic()
        stopwatch.enabled = world.size > 1 and self._steps % _PERIOD < _WINDOW
        self._steps += 1

    def _judge(self, windows: np.ndarray, step_seconds: float) -> None:
        """`windows` has a row for each rank, with each step's time loading, time computing and work."""
        seconds, work = windows[..., :2], windows[..., 2]
        own = seconds.sum(axis=2)
        median = np.argsort(own, axis=0)[(len(own) - 1) // 2], np.arange(_WINDOW)
        usual = own[median]
        fair = usual * np.maximum(1, work / work[median]) ** 2  # attention's time grows with the square of the length
        slow = (own > _SLOWER * fair) & (own - fair > max(_LEAST_SECONDS, _LEAST_SHARE * step_seconds))
        for rank in set(np.flatnonzero(slow.sum(axis=1) >= _WINDOW - 1).tolist()) - self._reported:
            self._reported.add(rank)
            loading, computing = 1000 * np.median(seconds[rank], axis=0)
            log.warning(
                "rank %d on %s is steadily slow, and the others wait for it: each step it waits %.0f ms for data and "
                "takes %.0f ms in forwards, where the others take %.0f ms for both.",
                *(rank, self._world.members[rank].host, loading, computing, 1000 * np.median(usual)),
            )
