"""Trains a few steps of the user's own task in several ways, and says where they differ and why."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from scaletrain.config.backends import BACKENDS
from scaletrain.config.environment import launched_ranks, launcher_flag
from scaletrain.config.loading import Source, given_values, load_config
from scaletrain.config.schema import BackendConfig, Config
from scaletrain.config.sections.parallel import ParallelConfig
from scaletrain.distributed.mesh import data_ranks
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
_NO_DROPOUT = "The runs with `parallel` had dropout off, because a slice draws other masks than the whole does."
_CAUSES = {
    "randomness": "unseeded randomness: two identical runs differ. Draw from torch, NumPy or `random`, not from a "
    "generator of your own, the clock or the order of a set. On a GPU, a kernel may also be nondeterministic.",
    "BatchNorm": "BatchNorm, which sees one micro-batch at a time. Use GroupNorm or LayerNorm, or set sync_batchnorm.",
    "count": "a missing `count`: if the loss is a mean over tokens, or anything but examples, return their number from "
    "count(batch). Otherwise the loss is a sum, or compares examples with each other, which takes a batch_loss.",
    "coupling": "a loss that is not a mean over what `count` counts, or that compares examples with each other. "
    "Give each term its own count, or compare examples in a batch_loss.",
    "state": "state that a resume loses or that differs between ranks. Keep it in buffers or in state_dict().",
    "context": "a loss that isn't a mean over the positions of its slice, since it passes without `parallel`. Shift "
    "the labels in collate, return the number of tokens from count(batch), name all keys that run along the sequence "
    "in st.Data(..., sequence=), and draw noise for each position in the dataset or in collate.",
    "tensor": "a tensor_plan that doesn't fit what the model does between the planned layers, since it passes without "
    "`parallel`. Between a colwise layer and its rowwise one, each rank has only its own heads or features.",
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

    With synchronised BatchNorm, the differences are from ddp on `nproc` ranks. Only the backends run with the
    config's `parallel`.

    Args:
        nproc: The ranks that each backend runs on. Default: 2, or 1 on a machine with one GPU, or as many as
            `parallel` takes.
        tolerance: For the weights' difference as a share of their movement, and for the gradient norms' as a share.
            Default: by the precision that the runs used.
    """
    if launched_ranks() > 1:
        raise UsageError("verify starts its own ranks. Run it in one plain process, with --nproc.")
    remarks = []
    if nproc is None:
        nproc = default_ranks()
        config = load_config(config, ranks=nproc)
        if config.parallel.group_size > 1:
            nproc = _ranks_of_one_group(config.parallel)
        if nproc == 1:
            remarks.append(_ONE_GPU)
    if steps < 2 or nproc < 1 or not (tolerance is None or tolerance >= 0):
        raise UsageError("verify needs 2 or more steps, 1 or more ranks, and a tolerance from 0 up.")
    config = load_config(config, ranks=nproc)
    parallel = config.parallel
    shares = data_ranks(parallel, nproc)
    layouts = _fitting_backends(config, backends, shares, remarks)

    with tempfile.TemporaryDirectory(prefix="scaletrain-verify-") as scratch, config._origins.located():
        trials = Trials(config, task, Path(scratch), steps, shares)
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
        no_dropout = parallel.group_size > 1 and "noise" in notes
        if no_dropout:
            reference = trials.run_without_dropout(reference)
            remarks.append(_NO_DROPOUT)
        try_backend = partial(_try_backend, trials, reference, no_dropout)
        tried = [try_backend(layout, nproc, parallel) for layout in layouts]
        runs += tried
        differing = [layout for layout, run in zip(layouts, tried, strict=True) if _differs(limits, run)]
        suspects = ["state"]
        if differing and parallel.group_size > 1:
            runs.append(try_backend(differing[0], shares, ParallelConfig()))
            if _is_within(limits, runs[-1]):
                suspects = [axis for axis, size in parallel if size > 1]
        split = trials.split_differently()
        if split:
            runs.append(split)
        else:
            remarks.append("Another micro-batch size was not tried, because the loss draws noise that depends on it.")

    for run in runs:
        run["passed"] = _is_within(limits, run)
    causes = _causes(runs, split, set(notes), suspects)
    passed = not causes and all(run["passed"] for run in runs)
    return {"passed": passed, "tolerance": tolerance, "runs": runs, "causes": causes, "remarks": remarks}


def default_ranks() -> int:
    """Two, unless they would have to share a GPU."""
    if _gpus() == 1:
        return 1
    return 2


def _ranks_of_one_group(parallel: ParallelConfig) -> int:
    gpus = _gpus()
    if 0 < gpus < parallel.group_size:
        raise UsageError(
            f"`parallel` takes {parallel.group_size} ranks, and this machine has {gpus} GPU(s). To verify on the CPU, "
            "set CUDA_VISIBLE_DEVICES= (empty)."
        )
    return parallel.group_size


def _gpus() -> int:
    if launcher_flag("ACCELERATE_USE_CPU"):
        return 0
    # Counted in a child: where NVML has no answer, torch starts the CUDA driver to count.
    return run_in_subprocesses(lambda _: torch.cuda.device_count(), nproc=1).result()


def _fitting_backends(config: Config, names: Sequence[str], shares: int, remarks: list[str]) -> list[BackendConfig]:
    """Those of `names` that can run the config's `parallel`. The others get a remark."""
    undivided = ParallelConfig().model_dump()
    named = [load_config([config, {"backend": name, "parallel": undivided}], ranks=shares).backend for name in names]
    if config.parallel.tensor == 1:
        return named
    able = [name for name, kind in BACKENDS.items() if kind.engine == "fsdp"]
    left_out = [backend.name for backend in named if backend.name not in able]
    if len(left_out) == len(named):
        raise UsageError(f"parallel.tensor runs on none of those backends. Verify some of {', '.join(able)}.")
    if left_out:
        remarks.append(f"Left out, because parallel.tensor needs an FSDP backend: {', '.join(left_out)}.")
    return [backend for backend in named if backend.name in able]


def _try_backend(
    trials: Trials, reference: str, no_dropout: bool, backend: BackendConfig, nproc: int, parallel: ParallelConfig
) -> dict[str, Any]:
    axes = [f"{axis} {size}" for axis, size in parallel if size > 1]
    name = ", ".join([f"{backend.name} on {nproc}", *axes, "resumed"])
    layout = {"backend": given_values(backend), "parallel": given_values(parallel)}
    try:
        trials.run(name, nproc, resumed=True, no_dropout=no_dropout, **layout)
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


def _differs(limits: dict[str, float], run: dict[str, Any]) -> bool:
    return "error" not in run and not _is_within(limits, run)


def _causes(
    runs: list[dict[str, Any]], split: dict[str, Any] | None, notes: set[str], suspects: list[str]
) -> list[str]:
    """Why runs differ. `split` is the one with another micro-batch size, if that was tried.

    `suspects` are the causes of a backend's difference.
    """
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
        causes += [_CAUSES[suspect] for suspect in suspects]
    return causes
