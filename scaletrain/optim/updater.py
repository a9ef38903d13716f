"""Turns accumulated gradients into a step: loss scale, clipping, schedule, and skipping what is not finite."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from scaletrain.backends import Engine
from scaletrain.config.schema import LossScaleConfig
from scaletrain.errors import ScaletrainError, UsageError
from scaletrain.optim.edits import OptimizerEdits
from scaletrain.optim.optimizers import OptimizerSpec
from scaletrain.optim.schedulers.recipes import scheduler_recipe
from scaletrain.optim.schedulers.replay import Replay
from scaletrain.task import Task

log = logging.getLogger("scaletrain")

# torch's GradScaler does nothing for ZeRO, so the same rule is kept here for every backend.
_MAX_SCALE = 2.0**24


class Updater:
    """Steps one optimizer, with its learning-rate schedule, its gradient clipping and its fp16 loss scale."""

    def __init__(
        self,
        name: str,
        engine: Engine,
        spec: OptimizerSpec,
        scaling: LossScaleConfig | None,
        task: Task,
        joint_clip: "JointClip",
    ) -> None:
        self.name = name
        self.engine = engine
        self.spec = spec
        self.base_rates = [float(settings["lr"]) for settings in spec.traits.settings]
        self.scaling = scaling
        self.joint_clip = joint_clip
        self.edits = OptimizerEdits(name, engine.optimizer, task)
        self._begin()

    def reset(self) -> None:
        """Be as if newly built, so that a rollback can load a checkpoint."""
        self.edits.undo()
        self._begin()

    def _begin(self) -> None:
        """Give their first values to all attributes that the training changes."""
        self.loss_scale: float | None = None
        if self.scaling:
            self.loss_scale = self.scaling.initial
        self.updates_at_this_scale = 0
        self.overflows = 0  # since the scale last grew
        self.skips_in_a_row = 0
        self.plateau_factor = 1.0
        self.scheduler: Replay | None = None
        recipe = scheduler_recipe(self.spec.schedule_config)
        if recipe:
            self.scheduler = Replay(self.name, recipe, self.spec.traits.settings)
        self._scheduled_settings: list[dict[str, Any]] = []  # by group: what the scheduler has set beside the rate
        self._wanted_rates = list(self.base_rates)
        self._known_rates = self._rates()  # any others were set by the task

    @property
    def is_scheduled(self) -> bool:
        """Whether the config varies the rate. If not, the task may."""
        return self.spec.schedule_config.type != "constant" or self.spec.schedule_config.warmup_steps > 0

    @property
    def scheduled_keys(self) -> set[str]:
        """The entries of the groups that the config's schedule sets."""
        if self.scheduler:
            return set().union(*self.scheduler.changed_keys)
        if self.is_scheduled:
            return {"lr"}
        return set()

    def set_rates(self, step: int, total_steps: int) -> float:
        """Returns the first group's rate."""
        self.edits.check()
        if self.is_scheduled and self._rates() != self._known_rates:
            raise UsageError(
                f"The task sets the rate of {self.name}, and so does the config's schedule. Remove that schedule, "
                "warm-up included, or leave the rate to it."
            )
        rates = self.base_rates
        if self.scheduler:
            rates = self._follow_scheduler(self.scheduler.settings_at(step, total_steps))
        factor = self.spec.schedule(step, total_steps) * self.plateau_factor
        wanted = [rate * factor for rate in rates]
        if self.is_scheduled or wanted != self._wanted_rates:
            for group, rate in zip(self.engine.optimizer.param_groups, wanted, strict=True):
                group["lr"] = rate
        self._wanted_rates = wanted
        self._known_rates = self._rates()
        return self._known_rates[0]

    def _follow_scheduler(self, wanted: list[dict[str, Any]]) -> list[float]:
        """Give the groups the `wanted` settings, such as one-cycle's momentum. The rates are returned instead."""
        groups = self.engine.optimizer.param_groups
        for group, settings in zip(groups, self._scheduled_settings, strict=False):
            for key, value in settings.items():
                if group[key] != value:
                    raise UsageError(
                        f"The task sets the {key} of {self.name}, and so does the config's schedule. Leave it to one."
                    )
        rates = [float(settings.pop("lr")) for settings in wanted]
        for group, settings in zip(groups, wanted, strict=True):
            group.update(settings)
        self._scheduled_settings = wanted
        return rates

    def state_dict(self) -> dict[str, Any]:
        """All but the optimizer's state for each parameter."""
        return {
            "type": self.spec.traits.title,
            "groups": self._stored_groups(),
            "loss_scale": self.loss_scale,
            "updates_at_this_scale": self.updates_at_this_scale,
            "skips_in_a_row": self.skips_in_a_row,
            "overflows": self.overflows,
            "edits": self.edits.state_dict(self.scheduled_keys),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.edits.load_state_dict(state["edits"])
        self._known_rates = self._rates()
        self.skips_in_a_row = state["skips_in_a_row"]
        if self.scaling and self.scaling.dynamic and state["loss_scale"]:
            self.loss_scale = state["loss_scale"]
            self.updates_at_this_scale = state["updates_at_this_scale"]
            self.overflows = state["overflows"]
        for group, stored in zip(self.engine.optimizer.param_groups, state["groups"], strict=False):
            settings = stored["settings"]
            group.update({key: settings[key] for key in self.spec.traits.running_keys & settings.keys()})

    def _stored_groups(self) -> list[dict[str, Any]]:
        """Each group as plain torch would have it, whatever the backend has made of the optimizer."""
        traits = self.spec.traits
        live_groups = self.engine.optimizer.param_groups
        changing = {"lr", *traits.running_keys, *self.scheduled_keys}
        groups = []
        for (names, _), first, live in zip(self.spec.plan.groups, traits.settings, live_groups, strict=True):
            settings = first | {key: live[key] for key in changing if key in live}
            settings["initial_lr"] = first["lr"]
            if "fused" in first:
                settings["fused"] = None
            plain = {key: value for key, value in settings.items() if not callable(value)}
            groups.append({"parameters": names, "settings": plain})
        return groups

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.engine.optimizer.param_groups]

    def step(self, norm: float, scale: float, joint_factor: float) -> None:
        """The gradient is `scale` times too large, and `norm` is its true norm. The joint clip comes first."""
        clipping = joint_factor * _clip_factor(joint_factor * norm, self.spec.clip_norm)
        self.engine.step(clipping / scale, self.spec.clip_value)
        self._known_rates = self._rates()  # an optimizer may set its own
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
        self.overflows += 1
        self.updates_at_this_scale = 0
        if self.overflows >= self.scaling.hysteresis:
            self.loss_scale = max(scale / 2, self.scaling.minimum)
        return True


class JointClip:
    """The top-level `clip_norm`: one limit for the gradients of all the optimizers that an update steps.

    Attributes:
        log: Takes figures for the next row of the metrics.
    """

    def __init__(self, limit: float | None) -> None:
        self._limit = limit
        self.log: Callable[[Mapping[str, float]], None] = lambda figures: None

    def factor(self, updaters: Sequence[Updater], norms: Mapping[str, float]) -> float:
        """What it scales the gradients by, given the `norms` of those of `updaters` that have one."""
        if self._limit is None:
            return 1.0
        norm_types = {updater.name: updater.spec.plan.norm_type for updater in updaters}
        if len(set(norm_types.values())) > 1:
            listed = " and ".join(f"{norm_type:g} for {name}" for name, norm_type in norm_types.items())
            raise UsageError(
                f"The top-level clip_norm needs one kind of norm, but clip_norm_type is {listed}. "
                "Set it in `optimizer` alone."
            )
        each = torch.tensor(list(norms.values()), dtype=torch.float64, device="cpu")
        norm = torch.linalg.vector_norm(each, updaters[0].spec.plan.norm_type).item()
        if len(updaters) > 1:
            self.log({f"{'+'.join(norm_types)}/grad_norm": norm})
        return _clip_factor(norm, self._limit)


def _clip_factor(norm: float, limit: float | None) -> float:
    """As in `clip_grad_norm_`."""
    if limit is None:
        return 1.0
    return min(1.0, limit / (norm + 1e-6))


def shared_scale(updaters: Sequence[Updater]) -> float:
    """The loss scale of one backward that feeds all of `updaters`."""
    return min(updater.loss_scale or 1.0 for updater in updaters)


def finish_update(
    updaters: Sequence[Updater], norms: Mapping[str, float], excess: float, step: int, nonfinite_limit: float
) -> bool:
    """Step all of `updaters` or none, and return whether they stepped.

    The gradients are too large by the loss scale times `excess`, and `norms` are their true norms.
    """
    scale = shared_scale(updaters)
    names = " and ".join(updater.name for updater in updaters)
    if not norms:
        raise UsageError(f"The loss doesn't depend on any parameter of {names}. Is it detached, or for another model?")
    finite = all(map(math.isfinite, norms.values()))
    joint_factor = updaters[0].joint_clip.factor(updaters, norms)
    for updater in updaters:
        if finite and updater.name in norms:
            updater.step(norms[updater.name], scale * excess, joint_factor)
        else:
            updater.engine.discard()
    if finite:
        return True
    backed_off = [updater.back_off(scale) for updater in updaters]
    if any(backed_off):
        now = shared_scale(updaters)
        log.info("step %d: %s overflowed fp16 and is skipped. The loss scale is now %g.", step + 1, names, now)
        return False
    for updater in updaters:
        updater.skips_in_a_row += 1
    skips = max(updater.skips_in_a_row for updater in updaters)
    if skips >= nonfinite_limit:
        raise ScaletrainError(
            f"step {step + 1}: the gradient of {names} is non-finite (NaN or infinite), {skips} time(s) in a row. "
            "Check the data and the loss, lower the learning rate, or raise nonfinite_limit."
        )
    log.warning("step %d: the gradient of %s is non-finite, so every rank skipped this update.", step + 1, names)
    return False
