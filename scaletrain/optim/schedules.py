"""Learning-rate schedules: factors on the configured rate, as functions of the step."""

import math
from collections.abc import Callable

from scaletrain.config.schema import ScheduleConfig
from scaletrain.errors import UsageError
from scaletrain.importing import import_object

Schedule = Callable[[int, int], float]  # from the completed steps and the run's total steps to a factor
NEEDS_TOTAL = ("linear", "cosine", "warmup-stable-decay")


def build_schedule(config: ScheduleConfig) -> Schedule:
    warmup = config.warmup_steps
    shape = _SHAPES.get(config.type) if isinstance(config.type, str) else None
    if shape is None:
        own = _checked(import_object(config.type, "schedule.type") if isinstance(config.type, str) else config.type)
        return lambda step, total: own(step, total) * (_warming(config, step) if step < warmup else 1.0)
    return lambda step, total: _warming(config, step) if step < warmup else shape(config, step, total)


def _warming(config: ScheduleConfig, step: int) -> float:
    # It counts from one, so that the first step is not wasted on a rate of zero. The logarithm is DeepSpeed's.
    length = config.warmup_steps
    height = math.log(step + 1, length) if config.warmup_shape == "log" and length > 1 else (step + 1) / length
    return config.warmup_from + (1 - config.warmup_from) * height


def _checked(function: Schedule) -> Schedule:
    def schedule(step: int, total: int) -> float:
        try:
            factor = float(function(step, total))
        except TypeError as error:
            raise UsageError(f"A schedule should be a function (step, total_steps) -> factor: {error}.") from error
        if not 0 <= factor < math.inf:
            raise UsageError(f"The schedule returned {factor} at step {step}. It should be a factor from 0 up.")
        return factor

    return schedule


def _fraction(step: int, first: int, total: int) -> float:
    return min(1.0, max(0.0, (step - first) / max(1, total - first)))


def _down_to_floor(config: ScheduleConfig, height: float) -> float:
    return config.min_factor + (1 - config.min_factor) * height


def _stable_decay(config: ScheduleConfig, step: int, total: int) -> float:
    first = max(config.warmup_steps, total - (config.decay_steps or 0))
    return _down_to_floor(config, 1 - _fraction(step, first, total))


_SHAPES: dict[str, Callable[[ScheduleConfig, int, int], float]] = {
    "constant": lambda c, step, total: 1.0,
    "linear": lambda c, step, total: _down_to_floor(c, 1 - _fraction(step, c.warmup_steps, total)),
    "cosine": lambda c, step, total: _down_to_floor(
        c, (1 + math.cos(math.pi * _fraction(step, c.warmup_steps, total))) / 2
    ),
    "step": lambda c, step, total: c.gamma ** (step // (c.step_size or 1)),
    "multi-step": lambda c, step, total: c.gamma ** sum(step >= milestone for milestone in c.milestones or ()),
    "warmup-stable-decay": _stable_decay,
    "plateau": lambda c, step, total: 1.0,  # its cuts come from the evaluations
}
