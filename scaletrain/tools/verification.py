"""Trains a few steps of the user's own task in several ways, and says where they differ and why."""

import json
import math
import random
import statistics
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from scaletrain.checkpoint.folder.store import open_newest
from scaletrain.config.environment import launched_ranks, launcher_flag
from scaletrain.config.loading import Source, given_values, load_config
from scaletrain.config.schema import Config
from scaletrain.errors import ScaletrainError, UsageError
from scaletrain.launch.subprocesses import Note, run_in_subprocesses
from scaletrain.reporting.metrics.log import METRICS
from scaletrain.seeds import seed_all
from scaletrain.task import Context, Task, overrides
from scaletrain.tools.automatic import train
from scaletrain.trainer.tasks import build_task

_TOLERANCES = {"fp32": 1e-3}  # 16 bits get _LOOSE
_LOOSE = 0.2
_CHUNK = 2**22
_ONE_GPU = (
    "This machine has one GPU, so each backend ran on one rank, and differences between ranks can't show. "
    "For two ranks on the CPU, set CUDA_VISIBLE_DEVICES= (empty)."
)
_CAUSES = {
    "randomness": "unseeded randomness: two identical runs differ. Draw from torch, NumPy or `random`, not from a "
    "generator of your own, the clock or the order of a set. On a GPU, a kernel may also be nondeterministic.",
    "BatchNorm": "BatchNorm, which sees one micro-batch at a time. Use GroupNorm or LayerNorm.",
    "count": "a missing `count`: if the loss is a mean over tokens, or anything but examples, return their number from "
    "count(batch). Otherwise the loss is a sum, or compares examples with each other.",
    "coupling": "a loss that is not a mean over what `count` counts, or that compares examples with each other.",
    "state": "state that a resume loses or that differs between ranks. Keep it in buffers or in state_dict().",
}


def verify(
    config: Source | Sequence[Source],
    task: Task | type[Task] | None = None,
    *,
    backends: Sequence[str] = ("ddp", "fsdp", "zero3"),
    nproc: int | None = None,
    steps: int = 6,
    tolerance: float | None = None,
) -> dict[str, Any]:
    """`passed`, the `runs` with their differences from one process, and the likely `causes`.

    Args:
        nproc: The ranks that each backend runs on. Default: 2, or 1 on a machine with one GPU.
        tolerance: For the weights' difference as a share of their movement, and for the gradient norms' as a share.
            Default: by the precision that the runs used.
    """
    if launched_ranks() > 1:
        raise UsageError("verify starts its own ranks. Run it in one plain process, with --nproc.")
    remarks = []
    if nproc is None:
        nproc = default_ranks()
        if nproc == 1:
            remarks.append(_ONE_GPU)
    if steps < 2 or nproc < 1 or not (tolerance is None or tolerance >= 0):
        raise UsageError("verify needs 2 or more steps, 1 or more ranks, and a tolerance from 0 up.")
    config = load_config(config, ranks=nproc)
    layouts = [load_config([config, {"backend": name}], ranks=nproc).backend for name in backends]
    with tempfile.TemporaryDirectory(prefix="scaletrain-verify-") as scratch:
        trials = _Trials(config, task, Path(scratch), steps, nproc)
        trials.run("start", max_minutes=1e-9)
        notes = trials.run("one process")
        if tolerance is None:
            tolerance = _TOLERANCES.get(trials.precision("one process"), _LOOSE)
        runs = [trials.compare("one process", "one process")]
        trials.run("one process, again")
        runs.append(trials.compare("one process, again", "one process"))
        for layout in layouts:
            name = f"{layout.name} on {nproc}, resumed"
            try:
                trials.run(name, nproc, resumed=True, backend=given_values(layout))
                runs.append(trials.compare(name, "one process"))
            except ScaletrainError as error:
                runs.append({"name": name, "error": str(error)})
        split = trials.split_differently()
        if split:
            runs.append(split)
        else:
            remarks.append("Another micro-batch size was not tried, because the loss draws noise that depends on it.")
    for run in runs:
        run["passed"] = "error" not in run and all(
            run[key] is not None and run[key] <= tolerance for key in ("weights", "grad_norm")
        )
    causes = _causes(runs, split, set(notes))
    passed = not causes and all(run["passed"] for run in runs)
    return {"passed": passed, "tolerance": tolerance, "runs": runs, "causes": causes, "remarks": remarks}


def default_ranks() -> int:
    """Two, unless they would have to share a GPU."""
    if launcher_flag("ACCELERATE_USE_CPU"):
        return 2
    # Counted in a child: where NVML has no answer, torch starts the CUDA driver to count.
    gpus = run_in_subprocesses(lambda _: torch.cuda.device_count(), nproc=1).result()
    return 1 if gpus == 1 else 2


def _causes(runs: list[dict[str, Any]], split: dict[str, Any] | None, notes: set[str]) -> list[str]:
    if not runs[1]["passed"]:
        return [_CAUSES["randomness"]]
    if "BatchNorm" in notes and (split is None or not all(run["passed"] for run in runs)):
        return [_CAUSES["BatchNorm"]]
    causes = [_CAUSES["coupling" if "count" in notes else "count"]] if split and not split["passed"] else []
    return causes + [_CAUSES["state"]] * any(
        not run["passed"] and "error" not in run for run in runs if run is not split
    )


class _Trials:
    def __init__(self, config: Config, task: Task | type[Task] | None, folder: Path, steps: int, nproc: int) -> None:
        self.task, self.folder, self.steps = task, folder, steps
        self.micro = (
            config.micro_batch_size if isinstance(config.micro_batch_size, int) else -(-config.batch_size // nproc)
        )
        self.batch = config.batch_size
        self.base = given_values(config) | {"backend": "ddp", "micro_batch_size": self.micro, "stop_at_step": steps}
        self.base |= {"log": {"every_steps": 1}, "checkpoint": {"keep": 1}, "resume_from": None, "max_minutes": None}
        self.base |= {"early_stopping": None, "profile": []}
        self.base["eval"] = given_values(config.eval) | {"max_examples": self.micro, "at_start": False}
        self.folders: dict[str, Path] = {}

    def run(self, name: str, nproc: int = 1, resumed: bool = False, still: bool = False, **changes: Any) -> list[str]:
        self.folders[name] = self.folder / str(len(self.folders))
        config = self.base | changes | {"output_dir": self.folders[name]}

        def work(stop: int, note: Note) -> None:
            loaded = load_config(config | {"stop_at_step": stop})
            seed_all(loaded.seed)
            train(loaded, _observed(build_task(loaded, self.task), note, still))

        for stop in (self.steps // 2, self.steps)[not resumed :]:  # in fresh processes, as a real resume is
            (outcome := run_in_subprocesses(partial(work, stop), nproc)).result()
        return outcome.notes

    def split_differently(self) -> dict[str, Any] | None:
        """With dropout off. None if the loss still draws noise."""
        other = 1 if self.base.get("micro_batch_tokens") else min(self.micro, self.batch) // 2 or 2
        name = f"micro-batches of {other}, no dropout"
        if "noise" in self.run("no dropout", still=True):
            return None
        self.run(name, still=True, micro_batch_size=other)
        return self.compare(name, "no dropout")

    def compare(self, name: str, reference: str) -> dict[str, Any]:
        ours, theirs, start = (open_newest(self.folders[key]) for key in (name, reference, "start"))
        apart = moved = largest = 0.0
        for key in {key for model in theirs.manifest.models.values() for key in model.tensors.values()}:
            for first in range(0, numel := theirs.manifest.tensors[key].numel, _CHUNK):
                a, b = (own.read_range(key, first, min(first + _CHUNK, numel)).double() for own in (ours, theirs))
                known = key in start.manifest.tensors and start.manifest.tensors[key].numel == numel
                origin = start.read_range(key, first, min(first + _CHUNK, numel)).double() if known else b
                apart, largest = apart + float((a - b).square().sum()), max(largest, float((a - b).abs().max()))
                moved += float((b - origin).square().sum()) * theirs.manifest.tensors[key].dtype.startswith(("F", "BF"))
        rows, expected = self.rows(name), self.rows(reference)
        norms: list[Any] = [
            (row.get(key), plain[key])
            for row, plain in zip(rows, expected, strict=True)
            for key in plain
            if key.endswith("/grad_norm")
        ]
        gaps = [0.0 if a == b else abs(a - b) / max(a, b) if None not in (a, b) else 1.0 for a, b in norms]
        weights = math.sqrt(apart / moved) if moved else float(apart > 0)
        return {
            "name": name,
            "weights": weights if math.isfinite(weights) else None,
            "largest_weight_difference": largest,
            "grad_norm": max(gaps, default=0.0),
            "step_seconds": statistics.median(row["speed/step_seconds"] for row in rows),
            "memory_bytes": rows[-1].get("memory/device_peak_bytes") or rows[-1]["memory/process_peak_bytes"],
        }

    def precision(self, name: str) -> str:
        """What the run really used, where the config may say "auto"."""
        return open_newest(self.folders[name]).manifest.layout.precision

    def rows(self, name: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.folders[name] / METRICS).read_text().splitlines()]


def _observed(task: Task, note: Note, still: bool) -> Task:
    """Has each loss report what bears on a difference. If `still`, dropout and the like are off."""
    train_step, noted = task.train_step, set()

    def tell(fact: str, holds: bool) -> None:
        if holds and fact not in noted:
            noted.add(fact)
            note(fact)

    def loss(fn: Callable[..., Any], batch: Any, ctx: Context) -> Any:
        for module in (module for model in ctx.models.values() for module in model.modules()):
            tell("BatchNorm", isinstance(module, _BatchNorm) and module.training)
            if still and not isinstance(module, _BatchNorm | torch.nn.RNNBase):  # cuDNN has no backward in eval mode
                module.training = False
        before, value = _generators(ctx.device), fn(batch, ctx)
        tell("noise", before != _generators(ctx.device))
        return value

    def observed_step(step: Any) -> None:
        update = step.update

        def observed_update(name: Any, fn: Callable[..., Any], count: Any = None) -> None:
            tell("count", bool(count) or overrides(task, "count"))
            update(name, partial(loss, fn), count)

        step.update = observed_update
        train_step(step)

    task.train_step = observed_step  # type: ignore[method-assign]
    return task


def _generators(device: torch.device) -> tuple[Any, ...]:
    on_device = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.empty(0)
    return random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist(), on_device.tolist()  # type: ignore[index]
