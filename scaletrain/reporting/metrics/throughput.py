"""How fast a run goes, and how much memory it takes."""

import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from scaletrain.distributed.device import peak_memory

MEASURED = ("speed/", "time/", "memory/")  # metrics that describe the machine rather than the training
FLOPS = "speed/flops_per_second"  # in a row; a rank's own reading holds its operations for a step


class Throughput:
    """Counts examples, tokens and time: since the last reading, and over all starts of the run."""

    def __init__(self) -> None:
        self.totals: dict[str, float] = {"total/examples": 0, "time/total_seconds": 0.0}
        self.restart()

    def restart(self) -> None:
        self._totals_before = dict(self.totals)
        self._steps = 0
        self._waited = 0.0
        self._aside = 0.0
        self._flops = 0.0
        self._since = self._last = time.perf_counter()

    def add(self, examples: int, tokens: float | None, waited: float, own_flops: float) -> None:
        """Count one step."""
        now = time.perf_counter()
        self._steps += 1
        self._waited += waited
        self._flops += own_flops
        self.totals["total/examples"] += examples
        self.totals["time/total_seconds"] += now - self._last
        self._last = now
        if tokens is not None:
            self.totals["total/tokens"] = self.totals.get("total/tokens", 0) + tokens

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Time that counts towards the total, but not against the speed."""
        start = time.perf_counter()
        yield
        self._aside += time.perf_counter() - start

    def read(self, steps_left: int | None) -> dict[str, float]:
        """The figures since the last reading."""
        seconds = time.perf_counter() - self._since - self._aside
        steps = max(1, self._steps)
        figures = {"speed/step_seconds": seconds / steps, "time/data_wait_seconds": self._waited / steps}
        for unit in ("examples", "tokens"):
            key = f"total/{unit}"
            if key in self.totals:
                figures[f"speed/{unit}_per_second"] = (self.totals[key] - self._totals_before.get(key, 0)) / seconds
        if self._flops:
            figures[FLOPS] = self._flops / steps
        if steps_left is not None:
            figures["time/remaining_seconds"] = steps_left * seconds / steps
        self.restart()
        return figures | self.totals


def memory_in_use(device: torch.device) -> dict[str, float]:
    """This process's memory, its host's and its device's, as metrics."""
    system = psutil.virtual_memory()
    now = psutil.Process().memory_info().rss
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform != "darwin":  # which alone counts in bytes
        peak *= 1024
    figures = {"process_rss": now, "process_peak": max(peak, now), "system_used": system.total - system.available}
    on_device = peak_memory(device)
    if on_device is not None:
        figures["device_peak"] = on_device
    return {f"memory/{name}_bytes": value for name, value in figures.items()}
