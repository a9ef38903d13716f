"""Learning-rate schedules: factors on the configured rate, as functions of the step."""

import math
from collections.abc import Callable

from scaletrain.config.schema import ScheduleConfig
from scaletrain.errors import UsageError
from scaletrain.importing import import_object
from scaletrain.optim.schedulers.recipes import scheduler_recipe

Schedule = Callable[[int, int], float]  # from the completed steps and the run's total steps to a factor
NEEDS_TOTAL = ("linear", "cosine", "warmup-stable-decay")  # the types that depend on the run's length


def build_schedule(config: ScheduleConfig) -> Schedule:
    """The configured schedule, with its warm-up. For a scheduler class it is the warm-up alone."""
    if scheduler_recipe(config):
        return _custom_schedule(config, lambda step, total: 1.0)
    if not isinstance(config.type, str):
        return _custom_schedule(config, config.type)
    if config.type not in _SHAPES:
        return _custom_schedule(config, import_object(config.type, "schedule.type"))
    shape = _SHAPES[config.type]

    def schedule(step: int, total: int) -> float:
        if step < config.warmup_steps:
            return _warmup_factor(config, step)
        return shape(config, step, total)

    return schedule


def _custom_schedule(config: ScheduleConfig, function: Schedule) -> Schedule:
    """A user's function applies from the first step, and the warm-up is a factor on it."""

    def schedule(step: int, total: int) -> float:
        factor = _checked_factor(function, step, total)
        if step < config.warmup_steps:
            return factor * _warmup_factor(config, step)
        return factor

    return schedule


def _checked_factor(function: Schedule, step: int, total: int) -> float:
    try:
        factor = float(function(step, total))
    except TypeError as error:
        raise UsageError(f"A schedule should be a function (step, total_steps) -> factor: {error}.") from error
    if not 0 <= factor < math.inf:
        raise UsageError(f"The schedule returned {factor} at step {step}. It should be a factor from 0 up.")
    return factor


def _warmup_factor(config: ScheduleConfig, step: int) -> float:
    # It counts from one, so that the first step is not wasted on a rate of zero. The logarithm is DeepSpeed's.
    length = config.warmup_steps
    if config.warmup_shape == "log" and length > 1:
        height = math.log(step + 1, length)
    else:
        height = (step + 1) / length
    return config.warmup_from + (1 - config.warmup_from) * height


def _progress(step: int, first: int, total: int) -> float:
    """From 0 at the step `first` to 1 at `total`, and constant outside them."""
    length = max(1, total - first)
    return min(1.0, max(0.0, (step - first) / length))


def _down_to_floor(config: ScheduleConfig, height: float) -> float:
    """Map a height from 0 to 1 onto a factor from `min_factor` to 1."""
    return config.min_factor + (1 - config.min_factor) * height


def _constant(config: ScheduleConfig, step: int, total: int) -> float:
    return 1.0


def _linear(config: ScheduleConfig, step: int, total: int) -> float:
    progress = _progress(step, config.warmup_steps, total)
    return _down_to_floor(config, 1 - progress)


def _cosine(config: ScheduleConfig, step: int, total: int) -> float:
    progress = _progress(step, config.warmup_steps, total)
    return _down_to_floor(config, (1 + math.cos(math.pi * progress)) / 2)


def _step(config: ScheduleConfig, step: int, total: int) -> float:
    cuts = step // (config.step_size or 1)
    return config.gamma**cuts


def _multi_step(config: ScheduleConfig, step: int, total: int) -> float:
    passed = [milestone for milestone in config.milestones or () if step >= milestone]
    return config.gamma ** len(passed)


def _stable_decay(config: ScheduleConfig, step: int, total: int) -> float:
    decay_start = max(config.warmup_steps, total - (config.decay_steps or 0))
    progress = _progress(step, decay_start, total)
    return _down_to_floor(config, 1 - progress)


# The factor after the warm-up, by schedule type. A type's config keys are in `SCHEDULE_KEYS`, in config/schema.py.
_SHAPES: dict[str, Callable[[ScheduleConfig, int, int], float]] = {
    "constant": _constant,
    "linear": _linear,
    "cosine": _cosine,
    "step": _step,
    "multi-step": _multi_step,
    "warmup-stable-decay": _stable_decay,
    "plateau": _constant,  # its cuts come from the evaluations
}
