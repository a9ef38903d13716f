"""Trains a few steps of the user's own task in several ways, and says where they differ and why."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from scaletrain.config.environment import launched_ranks, launcher_flag
from scaletrain.config.loading import Source, given_values, load_config
from scaletrain.config.schema import BackendConfig
from scaletrain.errors import ScaletrainError, UsageError
from scaletrain.launch.subprocesses import run_in_subprocesses
from scaletrain.task import Task
from scaletrain.tools.trials import Trials

_TOLERANCES = {"fp32": 1e-3}  # 16 bits get _LOOSE
_LOOSE = 0.2
_FIGURES = ("weights", "grad_norm")
_ABOVE_ROUNDING = 3  # how many times the effect of rounding a difference may be
_AMPLIFIES = (
    "The optimizer amplifies rounding, as Muon and 8-bit optimizers do, so the limits are {weights:.2g} for the "
    "weights and {grad_norm:.2g} for the gradient norms. For a sharper check of the task, verify it with AdamW too."
)
_ONE_GPU = (
    "This machine has one GPU, so each backend ran on one rank, and differences between ranks can't show. "
    "For two ranks on the CPU, set CUDA_VISIBLE_DEVICES= (empty)."
)
_CAUSES = {
    "randomness": "unseeded randomness: two identical runs differ. Draw from torch, NumPy or `random`, not from a "
    "generator of your own, the clock or the order of a set. On a GPU, a kernel may also be nondeterministic.",
    "BatchNorm": "BatchNorm, which sees one micro-batch at a time. Use GroupNorm or LayerNorm, or set sync_batchnorm.",
    "count": "a missing `count`: if the loss is a mean over tokens, or anything but examples, return their number from "
    "count(batch). Otherwise the loss is a sum, or compares examples with each other, which takes a batch_loss.",
    "coupling": "a loss that is not a mean over what `count` counts, or that compares examples with each other. "
    "Give each term its own count, or compare examples in a batch_loss.",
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

    With synchronised BatchNorm, the differences are from ddp on `nproc` ranks.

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

    with tempfile.TemporaryDirectory(prefix="scaletrain-verify-") as scratch, config._origins.located():
        trials = Trials(config, task, Path(scratch), steps, nproc)
        trials.save_first_weights()
        reference, notes = trials.run_reference()
        runs = [trials.compare(reference, reference), trials.compare(f"{reference}, again", reference)]
        rounded = None
        if tolerance is None:
            tolerance = _TOLERANCES.get(trials.precision(reference), _LOOSE)
            if _is_within(dict.fromkeys(_FIGURES, tolerance), runs[1]):
                rounded = trials.round_differently(reference)
        limits = _limits(tolerance, rounded)
        if rounded and max(limits.values()) > tolerance:
            runs.append(rounded)
            remarks.append(_AMPLIFIES.format(**limits))
        for layout in layouts:
            runs.append(_try_backend(trials, layout, nproc, reference))
        split = trials.split_differently()
        if split:
            runs.append(split)
        else:
            remarks.append("Another micro-batch size was not tried, because the loss draws noise that depends on it.")

    for run in runs:
        run["passed"] = _is_within(limits, run)
    causes = _causes(runs, split, set(notes))
    passed = not causes and all(run["passed"] for run in runs)
    return {"passed": passed, "tolerance": tolerance, "runs": runs, "causes": causes, "remarks": remarks}


def default_ranks() -> int:
    """Two, unless they would have to share a GPU."""
    if launcher_flag("ACCELERATE_USE_CPU"):
        return 2
    # Counted in a child: where NVML has no answer, torch starts the CUDA driver to count.
    gpus = run_in_subprocesses(lambda _: torch.cuda.device_count(), nproc=1).result()
    if gpus == 1:
        return 1
    return 2


def _try_backend(trials: Trials, backend: BackendConfig, nproc: int, reference: str) -> dict[str, Any]:
    name = f"{backend.name} on {nproc}, resumed"
    try:
        trials.run(name, nproc, resumed=True, backend=given_values(backend))
        return trials.compare(name, reference)
    except ScaletrainError as error:
        return {"name": name, "error": str(error)}


def _limits(tolerance: float, rounded: dict[str, Any] | None) -> dict[str, float]:
    """For each figure. No backend can come closer than a run that differs by rounding alone."""
    limits = dict.fromkeys(_FIGURES, tolerance)
    if rounded:
        for key in _FIGURES:
            limits[key] = max(tolerance, min(_LOOSE, _ABOVE_ROUNDING * (rounded[key] or 0)))
    return limits


def _is_within(limits: dict[str, float], run: dict[str, Any]) -> bool:
    if "error" in run:
        return False
    return all(run[key] is not None and run[key] <= limit for key, limit in limits.items())


def _causes(runs: list[dict[str, Any]], split: dict[str, Any] | None, notes: set[str]) -> list[str]:
    """Why runs differ. `split` is the one with another micro-batch size, if that was tried."""
    repeated = runs[1]
    if not repeated["passed"]:
        return [_CAUSES["randomness"]]
    failed = [run for run in runs if not run["passed"]]
    if "BatchNorm" in notes and (split is None or failed):
        return [_CAUSES["BatchNorm"]]
    causes = []
    if split and not split["passed"]:
        if "count" in notes:
            causes.append(_CAUSES["coupling"])
        else:
            causes.append(_CAUSES["count"])
    if any(run is not split and "error" not in run for run in failed):
        causes.append(_CAUSES["state"])
    return causes
