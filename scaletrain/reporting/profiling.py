"""A torch profiler trace of chosen steps, and a table of where their time went."""

import logging
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from scaletrain.distributed.device import synchronize
from scaletrain.errors import explained
from scaletrain.reporting.console import table
from scaletrain.torch_internals import profiler_enabled

log = logging.getLogger("scaletrain")

_PREFIX = "scaletrain: "
_OPERATIONS_SHOWN = 8
RECOMPUTATION = _PREFIX + "recomputation"


def phase(name: str) -> AbstractContextManager[Any]:
    """Labels a part of a step in the trace. It costs nothing while no profiler runs."""
    if profiler_enabled():
        return record_function(_PREFIX + name)
    return nullcontext()


class StepProfile:
    """Profiles one step, from its creation until `write` or `discard`."""

    def __init__(self, step: int, device: torch.device) -> None:
        self._step = step
        self._device = device
        activities = [ProfilerActivity.CPU]
        if device.type == "cuda":
            activities.append(ProfilerActivity.CUDA)
        self._profiler = profile(activities=activities)
        self._profiler.start()
        self._started = time.perf_counter()

    def discard(self) -> None:
        self._profiler.stop()

    def write(self, folder: Path) -> None:
        """Write the trace and the table, and print the table."""
        synchronize(self._device)
        microseconds = 1e6 * (time.perf_counter() - self._started)
        self._profiler.stop()
        summary = self._table(microseconds)
        trace = folder / f"step-{self._step:08d}.json"
        with explained(f"write to {folder}"):
            folder.mkdir(exist_ok=True)
            self._profiler.export_chrome_trace(str(trace))
            trace.with_suffix(".txt").write_text(summary + "\n")
        log.info("%s\nTrace: %s", summary, trace)

    def _table(self, whole: float) -> str:
        events = self._profiler.key_averages()
        operations = [event for event in events if _PREFIX not in event.key]
        if self._device.type == "cuda":
            where = "GPU"
            times = {event.key: event.self_device_time_total for event in operations}
        else:
            where = "CPU"
            times = {event.key: event.self_cpu_time_total for event in operations}
        longest = sorted(times.items(), key=lambda item: -item[1])[:_OPERATIONS_SHOWN]
        rows = [("ms", "share", f"step {self._step} on rank 0, by the host's clock")]
        rows += _rows(_phase_times(events, whole), whole)
        rows.append(("", "", f"the longest operations, on the {where}"))
        rows += _rows(longest, whole)
        return table(rows)


def _phase_times(events: Any, whole: float) -> list[tuple[str, float]]:
    labelled = {}
    for event in events:
        if event.key.startswith(_PREFIX) and event.cpu_time_total:
            labelled[event.key.removeprefix(_PREFIX)] = event.cpu_time_total
    labelled["backward"] = labelled.get("micro-batch", 0.0) - labelled.get("forward", 0.0)
    times = {name: labelled.get(name, 0.0) for name in ("data", "forward", "backward", "optimizer")}
    times["other"] = whole - sum(times.values())
    return list(times.items())


def _rows(times: list[tuple[str, float]], whole: float) -> list[tuple[str, str, str]]:
    return [(f"{micros / 1000:8.1f}", f"{micros / whole:5.0%}", f"  {name:.80}") for name, micros in times]
