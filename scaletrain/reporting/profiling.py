"""A torch profiler trace of chosen steps, and a table of where their time went."""

import logging
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from scaletrain.distributed.device import synchronize
from scaletrain.errors import explained
from scaletrain.reporting.console import table

log = logging.getLogger("scaletrain")

_PREFIX = "scaletrain: "
_OPERATIONS_SHOWN = 8
RECOMPUTATION = _PREFIX + "recomputation"


def phase(name: str) -> AbstractContextManager[Any]:
    return record_function(_PREFIX + name) if torch.autograd._profiler_enabled() else nullcontext()


@contextmanager
def profiled(folder: Path, step: int, device: torch.device) -> Iterator[None]:
    cuda = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * cuda]) as profiler:
        start = time.perf_counter()
        yield
        synchronize(device)
        whole = 1e6 * (time.perf_counter() - start)
    events = profiler.key_averages()
    phases = {
        e.key.removeprefix(_PREFIX): e.cpu_time_total for e in events if e.key.startswith(_PREFIX) and e.cpu_time_total
    }
    phases["backward"] = phases.pop("micro-batch", 0.0) - phases.get("forward", 0.0)
    phases = {name: phases.get(name, 0.0) for name in ("data", "forward", "backward", "optimizer")}
    phases["other"] = whole - sum(phases.values())
    own = {e.key: e.self_device_time_total if cuda else e.self_cpu_time_total for e in events if _PREFIX not in e.key}
    operations = sorted(own.items(), key=lambda item: -item[1])[:_OPERATIONS_SHOWN]
    rows = [("ms", "share", f"step {step} on rank 0, by the host's clock"), *_rows([*phases.items()], whole)]
    rows += [("", "", f"the longest operations, on the {'GPU' if cuda else 'CPU'}"), *_rows(operations, whole)]
    with explained(f"write to {folder}"):
        folder.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(trace := folder / f"step-{step:08d}.json"))
        trace.with_suffix(".txt").write_text(table(rows) + "\n")
    log.info("%s\nTrace: %s", table(rows), trace)


def _rows(times: list[tuple[str, float]], whole: float) -> list[tuple[str, str, str]]:
    return [(f"{micros / 1000:8.1f}", f"{micros / whole:5.0%}", f"  {name:.80}") for name, micros in times]
