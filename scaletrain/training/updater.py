"""Turns accumulated gradients into a step: loss scale, clipping, schedule, and skipping what is not finite."""

import logging
import math
from collections.abc import Sequence

from scaletrain.backends import Engine, gradient_norms
from scaletrain.config.schema import LossScaleConfig
from scaletrain.errors import ScaletrainError, UsageError
from scaletrain.training.optimizers import OptimizerSpec

log = logging.getLogger("scaletrain")

# torch's GradScaler does nothing for ZeRO, so the same rule is kept here for every backend.
_MAX_SCALE = 2.0**24


class Updater:
    """One optimizer."""

    def __init__(self, name: str, engine: Engine, spec: OptimizerSpec, scaling: LossScaleConfig | None) -> None:
        self.name, self.engine, self.spec = name, engine, spec
        self.base_rates = [float(settings["lr"]) for settings in spec.traits.settings]
        self.scaling = scaling
        self.loss_scale = scaling.initial if scaling else None
        self.updates_at_this_scale = 0
        self.overflows = 0  # since the scale last grew
        self.skips_in_a_row = 0
        self.plateau_factor = 1.0

    def set_rates(self, step: int, total_steps: int) -> float:
        """Returns the first group's rate."""
        factor = self.spec.schedule(step, total_steps) * self.plateau_factor
        for group, base in zip(self.engine.optimizer.param_groups, self.base_rates, strict=True):
            group["lr"] = base * factor
        return self.base_rates[0] * factor

    def step(self, norm: float, scale: float) -> None:
        limit = self.spec.clip_norm
        self.engine.step((1.0 if limit is None else min(1.0, limit / (norm + 1e-6))) / scale)
        self.skips_in_a_row = 0
        if self.loss_scale and self.scaling and self.scaling.dynamic:
            self.updates_at_this_scale += 1
            if self.updates_at_this_scale >= self.scaling.window:
                self.loss_scale = min(2 * self.loss_scale, max(_MAX_SCALE, self.scaling.initial))
                self.updates_at_this_scale = self.overflows = 0

    def back_off(self, scale: float) -> bool:
        """After an overflow at `scale`. False if no lower scale is left to try."""
        if not (self.scaling and self.scaling.dynamic and scale > self.scaling.minimum):
            return False
        self.overflows, self.updates_at_this_scale = self.overflows + 1, 0
        if self.overflows >= self.scaling.hysteresis:
            self.loss_scale = max(scale / 2, self.scaling.minimum)
        return True


def shared_scale(updaters: Sequence[Updater]) -> float:
    return min(updater.loss_scale or 1.0 for updater in updaters)


def finish_update(
    updaters: Sequence[Updater], excess: float, step: int, nonfinite_limit: int
) -> tuple[dict[str, float], bool]:
    """Step all of `updaters` or none. Returns their pre-clip gradient norms, and whether they stepped.

    The gradients are too large by the loss scale times `excess`.
    """
    scale = shared_scale(updaters)
    scaled_norms = gradient_norms([updater.engine for updater in updaters])
    norms = {name: norm / (scale * excess) for name, norm in scaled_norms.items()}
    names = " and ".join(updater.name for updater in updaters)
    if not norms:
        raise UsageError(f"The loss doesn't depend on any parameter of {names}. Is it detached, or for another model?")
    finite = all(map(math.isfinite, norms.values()))
    for updater in updaters:
        if finite and updater.name in norms:
            updater.step(norms[updater.name], scale * excess)
        else:
            updater.engine.discard()
    if finite:
        return norms, True
    if [updater for updater in updaters if updater.back_off(scale)]:
        now = shared_scale(updaters)
        log.info("step %d: %s overflowed fp16 and is skipped. The loss scale is now %g.", step + 1, names, now)
        return norms, False
    for updater in updaters:
        updater.skips_in_a_row += 1
    if (skips := max(updater.skips_in_a_row for updater in updaters)) >= nonfinite_limit:
        raise ScaletrainError(
            f"step {step + 1}: the gradient of {names} is non-finite (NaN or infinite), {skips} time(s) in a row. "
            "Check the data and the loss, lower the learning rate, or raise nonfinite_limit."
        )
    log.warning("step %d: the gradient of %s is non-finite, so every rank skipped this update.", step + 1, names)
    return norms, False
