"""Finds out what works on these ranks by trying it."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any, get_args

import psutil
import torch
import torch.distributed as dist
from torch import nn

from scaletrain.checkpoint.folder.run_lock import check_shared
from scaletrain.config.schema import BackendName, Config, WatchdogConfig
from scaletrain.distributed.device import device_name, resolve_precision, synchronize, usable_cores
from scaletrain.distributed.world import World
from scaletrain.errors import ScaletrainError, explained
from scaletrain.health.stack_summary import name_ranks
from scaletrain.health.watchdog import Watchdog
from scaletrain.reporting.console import console, human_bytes, table
from scaletrain.task import Context, Task
from scaletrain.trainer.run import Run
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
        if fault := _folder_fault(folder, world):
            problems.append(fault)
        findings: dict[str, Any] = {
            "ranks": ranks,
            "folder": {"path": str(folder.absolute()), "usable": not fault},
            "all_reduce": _bandwidth(world),
            "backends": {name: _try_backend(name, world) for name in get_args(BackendName)},
        }
        world.heartbeat.enter("done")
    if not any(outcome == "ok" for outcome in findings["backends"].values()):
        problems.append("no backend runs")
    return findings | {"problems": problems}, world.is_main


def describe(findings: dict[str, Any]) -> str:
    ranks, folder = findings["ranks"], findings["folder"]
    rows = [("versions", ", ".join(f"{name} {version}" for name, version in ranks[0]["versions"].items()))]
    for rank, own in enumerate(ranks):
        device = f"{own['device']} with {human_bytes(own['memory_bytes'])}, best precision {own['precision']}"
        rows.append((f"rank {rank}", f"{own['host']}: {device}, {own['cores']} core(s)"))
    for compiler in dict.fromkeys(own["compiler"] for own in ranks):
        rows.append(("compiler", compiler or "none: install g++ for `compile` and DeepSpeed's CPU Adam"))
    usable = "writable, and shared by all ranks" if len(ranks) > 1 else "writable"
    rows.append(("folder", f"{folder['path']}: {usable if folder['usable'] else 'not usable'}"))
    if speed := findings["all_reduce"]:
        bandwidth = f"{human_bytes(speed['bus_bytes_per_second'])}/s bus bandwidth"
        rows.append(("all-reduce", f"{bandwidth} over {speed['backend']}, latency {speed['latency_ms']:.2f} ms"))
    else:
        rows.append(("all-reduce", "one rank; add --nproc, or use a launcher, to measure it"))
    rows += findings["backends"].items()
    return table([*rows, *(("PROBLEM", problem) for problem in findings["problems"])])


def _this_rank(world: World) -> dict[str, Any]:
    device, cuda = world.device, world.device.type == "cuda"
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    version = compiler and subprocess.run([compiler, "--version"], capture_output=True, text=True).stdout
    return {
        "host": world.host,
        "versions": libraries() | ({"cuda": str(torch.version.cuda)} if cuda else {}),
        "device": f"{device_name(device)} ({device})" if cuda else "CPU",
        "memory_bytes": torch.cuda.get_device_properties(device).total_memory
        if cuda
        else psutil.virtual_memory().total,
        "precision": resolve_precision("auto", device),
        "cores": usable_cores(),
        "compiler": version.partition("\n")[0] if version else None,
    }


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
        values, times = torch.zeros(elements, device=world.device), []
        for _ in range(6):
            start = time.perf_counter()
            dist.all_reduce(values)
            synchronize(world.device)
            times.append(time.perf_counter() - start)
        return sorted(times)[2]

    elements = 2**26 if world.device.type == "cuda" else 2**22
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
            run = Run(config, _Trial(), world, None, cleanup)
            run.train_step(next(run.batches()))
    except Exception as error:
        fault = str(error) if isinstance(error, ScaletrainError) else f"{type(error).__name__}: {error}"
    return next((f"can't run: {fault}" for fault in world.all_gather(fault) if fault), "ok")
