"""The learning-rate range test of Smith (arXiv 1506.01186): raise the rate step by step, and watch the loss."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from scaletrain.config.loading import Source, by_name, load_config
from scaletrain.config.schema import Config
from scaletrain.errors import UsageError
from scaletrain.launch.subprocesses import run_in_subprocesses
from scaletrain.task import Task
from scaletrain.tools.batch_finder import find_batch_size
from scaletrain.tools.planner import with_backend
from scaletrain.train_module.state import UNKNOWN
from scaletrain.trainer.assembly import Assembly, assemble
from scaletrain.trainer.supervision import prepared_task, supervised

_SMOOTHING = 0.9
_SETTLING = 10  # points in which the smoothed loss is still mostly noise
_REACH = 3  # points on each side of a slope
_IDLE_STEPS = 20  # without an update of the optimizer, after which the test moves to the end of the run


def find_lr(
    config: Source | Sequence[Source],
    task: Task | type[Task] | None = None,
    *,
    optimizer: str | None = None,
    min_lr: float = 1e-6,
    max_lr: float = 10.0,
    steps: int = 100,
    nproc: int | None = None,
) -> dict[str, Any]:
    """The `suggestion`, or None and a `reason`; the rate at the `minimum`; and the `curve`.

    Args:
        optimizer: Whose rate rises. Any others train at their configured rates.
        nproc: Start so many ranks on this machine. Under a launcher, every rank calls this instead.
    """
    if not 0 < min_lr < max_lr < math.inf or steps < 2:
        raise UsageError("The range test needs 0 < min_lr < max_lr, and 2 or more steps.")
    config = with_backend(load_config(config, ranks=nproc), task, nproc)
    if config.micro_batch_size == "auto":
        config = config.model_copy(
            update={"micro_batch_size": find_batch_size(config, task, nproc=nproc)["micro_batch_size"]}
        )
    rates = np.geomspace(min_lr, max_lr, steps).tolist()
    name, curve = run_in_subprocesses(lambda _: _sweep(config, task, optimizer, rates), nproc).result()
    return {"optimizer": name, **read_curve(curve), "diverged": len(curve) < steps, "curve": curve}


def _sweep(config: Config, task: Any, name: str | None, rates: list[float]) -> tuple[str, list[dict[str, float]]]:
    config = config.model_copy(update={"nonfinite_limit": 10**9})
    with supervised(config, reports=False) as (world, _, cleanup):
        built = assemble(config, prepared_task(config, task, world), world, None, cleanup)
        updaters = built.module.updaters
        if name is None and len(updaters) > 1:
            raise UsageError(f"The task has the optimizers {', '.join(updaters)}. Name the one to test.")
        (name,) = by_name({name or next(iter(updaters)): None}, list(updaters), "--optimizer", "optimizer")
        for updater in updaters.values():
            updater.spec = replace(updater.spec, schedule=lambda step, total: 1.0)
            updater.scheduler = None
        curve = _trace_curve(built, name, rates)
    return name, curve


def _trace_curve(built: Assembly, name: str, rates: list[float]) -> list[dict[str, float]]:
    """Make one update of `name` at each of `rates`, until the loss diverges."""
    state = built.state
    tested = built.module.updaters[name]
    shares = _shares_of_first(tested.base_rates)
    last_step = min(state.total_steps, UNKNOWN // 2) - 1
    curve: list[dict[str, float]] = []
    mean = 0.0
    idle_steps = 0
    with closing(built.feeds["train"].batches(state.position, state.place, UNKNOWN)) as batches:
        while len(curve) < len(rates):
            rate = rates[len(curve)]
            tested.base_rates = [rate * share for share in shares]
            overflows = tested.overflows
            built.steps.train_on(next(batches))
            built.teachers.move()
            loss = built.metrics_log.take_loss(name)
            if loss is None:
                idle_steps += 1
                if idle_steps == _IDLE_STEPS and not curve:
                    state.step = max(state.step, last_step)
                elif idle_steps > _IDLE_STEPS * (2 + len(curve)):
                    raise UsageError(f"train_step hardly ever updates {name}, so its rate can't be tested.")
                continue
            if tested.overflows > overflows and math.isfinite(loss):
                continue  # fp16 skipped it, and will try again with a lower scale
            mean = _SMOOTHING * mean + (1 - _SMOOTHING) * loss
            smoothed = mean / (1 - _SMOOTHING ** (len(curve) + 1))
            if not math.isfinite(loss) or tested.skips_in_a_row or _diverged(curve, smoothed):
                break
            curve.append({"lr": rate, "loss": loss, "smoothed": smoothed})
    return curve


def _shares_of_first(rates: list[float]) -> list[float]:
    """The parameter groups keep their ratios."""
    if not rates[0]:
        return [1.0] * len(rates)
    return [rate / rates[0] for rate in rates]


def _diverged(curve: list[dict[str, float]], smoothed: float) -> bool:
    if len(curve) < _SETTLING:
        return False
    best = min(point["smoothed"] for point in curve)
    first = curve[_SETTLING - 1]["smoothed"]
    return smoothed > max(first, best + 3 * max(abs(best), (first - best) / 2))


def read_curve(curve: list[dict[str, float]]) -> dict[str, Any]:
    """Suggest the rate at which the smoothed loss falls fastest, or say why there is none."""
    if len(curve) <= _SETTLING + 2 * _REACH:
        return _nothing(f"The curve has only {len(curve)} points. Lower min_lr, or take more steps.", None)
    rates, losses, smoothed = (np.array([point[key] for point in curve]) for key in ("lr", "loss", "smoothed"))
    lowest = _SETTLING + int(smoothed[_SETTLING:].argmin())
    minimum = float(rates[lowest])
    # From batch to batch, the loss moves by its noise far more than by its trend.
    noise = np.median(np.abs(np.diff(losses[: max(lowest, len(curve) // 2)]))) * math.sqrt(
        (1 - _SMOOTHING) / (1 + _SMOOTHING)
    )
    fall = losses[:_SETTLING].mean() - smoothed[lowest]
    if fall <= max(7 * noise, 1e-4 * abs(smoothed[lowest])) or lowest <= _SETTLING + _REACH:
        return _nothing("The loss never falls by more than its noise. Widen the range, or use a larger batch.", minimum)
    places = np.arange(_SETTLING, min(lowest, len(curve) - _REACH))
    steepest = int(places[(smoothed[places + _REACH] - smoothed[places - _REACH]).argmin()])
    if steepest == _SETTLING:
        return _nothing("The loss falls fastest at the start of the range. Widen it.", minimum)
    if steepest == len(curve) - _REACH - 1:
        return _nothing("The loss falls fastest at the end of the range. Widen it.", minimum)
    return {"suggestion": float(rates[steepest]), "minimum": minimum, "reason": None}


def _nothing(reason: str, minimum: float | None) -> dict[str, Any]:
    return {"suggestion": None, "minimum": minimum, "reason": reason}
