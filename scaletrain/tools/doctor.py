"""Finds out what works on these ranks by trying it."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn

from scaletrain.checkpoint.folder.run_lock import check_shared
from scaletrain.config.backends import BACKENDS
from scaletrain.config.schema import Config, WatchdogConfig
from scaletrain.distributed.device import device_name, resolve_precision, synchronize, usable_cores
from scaletrain.distributed.world import World
from scaletrain.errors import ScaletrainError, explained
from scaletrain.health.stack_summary import name_ranks
from scaletrain.health.watchdog import Watchdog
from scaletrain.reporting.console import console, human_bytes, table
from scaletrain.task import Context, Task
from scaletrain.trainer.assembly import assemble
from scaletrain.version import libraries


class _Trial(Task):
    def models(self) -> dict[str, Any]:
        return {"net": lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))}

    def data(self) -> dict[str, Any]:
        return {"train": torch.randn(64, 8)}

    def loss(self, batch: torch.Tensor, ctx: Context) -> torch.Tensor:
        return ctx.models["net"](batch).square().mean()


def examine(folder: Path) -> tuple[dict[str, Any], bool]:
    """The findings, and whether this is the rank that shows them."""
    limits = WatchdogConfig(seconds=120.0, startup_seconds=600.0)
    world = World(limits)
    with console(speaks=False), Watchdog(limits, world) as watchdog, watchdog.reporting(), redirect_stdout(sys.stderr):
        ranks = world.all_gather(_this_rank(world))
        problems = [
            f"{name_ranks([rank], world.members)} has other versions than rank 0: {own['versions']}"
            for rank, own in enumerate(ranks)
            if own["versions"] != ranks[0]["versions"]
        ]
        fault = _folder_fault(folder, world)
        if fault:
            problems.append(fault)
        findings: dict[str, Any] = {
            "ranks": ranks,
            "folder": {"path": str(folder.absolute()), "usable": not fault},
            "all_reduce": _bandwidth(world),
            "backends": {name: _try_backend(name, world) for name in BACKENDS},
        }
        world.heartbeat.enter("done")
    if not any(outcome == "ok" for outcome in findings["backends"].values()):
        problems.append("no backend runs")
    return findings | {"problems": problems}, world.is_main


def describe(findings: dict[str, Any]) -> str:
    """The findings as a table."""
    ranks = findings["ranks"]
    folder = findings["folder"]
    rows = [("versions", ", ".join(f"{name} {version}" for name, version in ranks[0]["versions"].items()))]
    for rank, own in enumerate(ranks):
        device = f"{own['device']} with {human_bytes(own['memory_bytes'])}, best precision {own['precision']}"
        rows.append((f"rank {rank}", f"{own['host']}: {device}, {own['cores']} core(s)"))
    for compiler in dict.fromkeys(own["compiler"] for own in ranks):
        rows.append(("compiler", compiler or "none: install g++ for `compile` and DeepSpeed's CPU Adam"))
    if not folder["usable"]:
        usable = "not usable"
    elif len(ranks) > 1:
        usable = "writable, and shared by all ranks"
    else:
        usable = "writable"
    rows.append(("folder", f"{folder['path']}: {usable}"))
    speed = findings["all_reduce"]
    if speed:
        bandwidth = f"{human_bytes(speed['bus_bytes_per_second'])}/s bus bandwidth"
        rows.append(("all-reduce", f"{bandwidth} over {speed['backend']}, latency {speed['latency_ms']:.2f} ms"))
    else:
        rows.append(("all-reduce", "one rank; add --nproc, or use a launcher, to measure it"))
    rows += findings["backends"].items()
    return table([*rows, *(("PROBLEM", problem) for problem in findings["problems"])])


def _this_rank(world: World) -> dict[str, Any]:
    device = world.device
    versions = dict(libraries())
    name = "CPU"
    memory = psutil.virtual_memory().total
    if device.type == "cuda":
        versions["cuda"] = str(torch.version.cuda)
        name = f"{device_name(device)} ({device})"
        memory = torch.cuda.get_device_properties(device).total_memory
    return {
        "host": world.host,
        "versions": versions,
        "device": name,
        "memory_bytes": memory,
        "precision": resolve_precision("auto", device),
        "cores": usable_cores(),
        "compiler": _compiler_version(),
    }


def _compiler_version() -> str | None:
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    if not compiler:
        return None
    printed = subprocess.run([compiler, "--version"], capture_output=True, text=True).stdout
    return printed.partition("\n")[0] or None


def _folder_fault(folder: Path, world: World) -> str | None:
    def write() -> None:
        with explained(f"write to {folder}"), tempfile.TemporaryFile(dir=folder):
            pass

    try:
        world.on_main(write)
        check_shared(folder, world)
    except ScaletrainError as error:
        return str(error)
    return None


def _bandwidth(world: World) -> dict[str, Any] | None:
    if world.size == 1:
        return None

    def seconds(elements: int) -> float:
        values = torch.zeros(elements, device=world.device)
        times = []
        for _ in range(6):
            start = time.perf_counter()
            dist.all_reduce(values)
            synchronize(world.device)
            times.append(time.perf_counter() - start)
        return sorted(times)[2]

    elements = 2**22
    if world.device.type == "cuda":
        elements = 2**26
    moved = 2 * 4 * elements * (world.size - 1) / world.size  # over each link of a ring, as in NCCL's own tests
    return {
        "backend": dist.get_backend(),
        "latency_ms": 1000 * seconds(1),
        "bus_bytes_per_second": moved / seconds(elements),
    }


def _try_backend(name: str, world: World) -> str:
    settings = {"output_dir": ".", "backend": name, "steps": 1, "batch_size": world.size, "loader": {"workers": 0}}
    config = Config.model_validate(settings | {"optimizer": {"type": "SGD"}})
    fault = None
    try:
        with ExitStack() as cleanup:
            built = assemble(config, _Trial(), world, None, cleanup)
            built.steps.train_on(next(built.batches()))
    except ScaletrainError as error:
        fault = str(error)
    except Exception as error:
        fault = f"{type(error).__name__}: {error}"
    return next((f"can't run: {fault}" for fault in world.all_gather(fault) if fault), "ok")
