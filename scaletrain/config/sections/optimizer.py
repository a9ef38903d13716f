"""The config's sections for an optimizer: its class and clipping, its parameter groups, and its schedule."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    field_serializer,
    field_validator,
    model_serializer,
    model_validator,
)

from scaletrain.config.sections.base import (
    Amount,
    Direction,
    Fraction,
    Names,
    Natural,
    Positive,
    Section,
    bare_name,
    choice,
    listed,
    spelled,
)

# Our own schedules, and the keys that each understands.
SCHEDULE_KEYS = {
    "constant": set(),
    "linear": {"min_factor"},
    "cosine": {"min_factor"},
    "step": {"step_size", "gamma"},
    "multi-step": {"milestones", "gamma"},
    "warmup-stable-decay": {"decay_steps", "min_factor"},
    "plateau": {"metric", "mode", "min_delta", "patience", "gamma", "min_factor"},
}
_ALIASES = {"wsd": "warmup-stable-decay", "reduce-on-plateau": "plateau"}
OWN_SCHEDULES = (*SCHEDULE_KEYS, *_ALIASES)
_COMMON_KEYS = {"type", "warmup_steps", "warmup_shape", "warmup_from"}
KEYS_BESIDE_A_CLASS = {*_COMMON_KEYS, "metric", "arguments"}  # any other goes to a scheduler's constructor

Steps = Annotated[list[Natural], BeforeValidator(listed)]
_NormType = Annotated[float, Field(ge=1)] | Literal["inf"]


def torch_schedulers() -> dict[str, type]:
    """The classes of `torch.optim.lr_scheduler`, by name."""
    from torch.optim import lr_scheduler

    return {name: getattr(lr_scheduler, name) for name in lr_scheduler.__all__ if name != "LRScheduler"}


def is_import_path(value: Any) -> bool:
    return isinstance(value, str) and bool(re.search("[:.]", value))


def is_own_schedule(kind: Any) -> bool:
    """Whether a schedule's `type`, in any spelling, is one of ours. These take no keys but the listed ones."""
    return isinstance(kind, str) and bare_name(kind) in map(bare_name, OWN_SCHEDULES)


class ScheduleConfig(Section):
    """An optimizer's `schedule`: the learning rate's warm-up and decay, by a factor or by a torch scheduler."""

    shorthand = "type"

    type: str | Callable[..., Any] = "constant"
    """See the table below."""
    warmup_steps: Natural = 0
    """With W of them, steps 1 to W use 1/W to 1 of the rate."""
    warmup_shape: Annotated[Literal["linear", "log"], spelled("linear", "log")] = "linear"
    """`log` rises as log(step) / log(W), as DeepSpeed's schedulers do."""
    warmup_from: Fraction = 0.0
    """The factor that warm-up rises from."""
    min_factor: Fraction = 0.0
    """The factor that the rate falls to."""
    step_size: Positive | None = None
    """Steps between cuts."""
    milestones: Steps | None = None
    """The steps after which the rate is cut."""
    gamma: Amount = 0.1
    """The factor of each cut."""
    decay_steps: Positive | None = None
    """The length of the final fall."""
    metric: str = "val/loss"
    """What `plateau` or `ReduceLROnPlateau` [watches](evaluation.md#early-stopping-and-the-best-checkpoint)."""
    mode: Direction = "min"
    """Whether that metric should fall (`min`) or rise (`max`)."""
    min_delta: Annotated[float, Field(ge=0)] = 0.0
    """A smaller change is no improvement."""
    patience: Natural = 10
    """Checks without improvement that are let pass."""
    arguments: dict[str, Any] | None = None
    """Those of a [scheduler class](#torch-schedulers). They may also stand beside `type`."""

    @model_validator(mode="before")
    @classmethod
    def _collect_arguments(cls, value: Any) -> Any:
        """A class has its own meanings and defaults for keys such as `mode` and `gamma`."""
        if not isinstance(value, dict) or is_own_schedule(value.get("type", "constant")):
            return value
        nested = value.get("arguments") or {}
        if not isinstance(nested, dict):
            return value
        beside = {key: item for key, item in value.items() if key not in KEYS_BESIDE_A_CLASS}
        defaults = {key: field.default for key, field in cls.model_fields.items() if key not in KEYS_BESIDE_A_CLASS}
        if defaults.keys() <= beside.keys():  # a stored config, which has every key whether it was set or not
            beside = {key: item for key, item in beside.items() if (key, item) not in defaults.items()}
        ours = {key: item for key, item in value.items() if key in KEYS_BESIDE_A_CLASS}
        return ours | {"arguments": (nested | beside) or None}

    @field_validator("type", mode="before")
    @classmethod
    def _spell(cls, value: Any) -> Any:
        if callable(value) or is_import_path(value):
            return value
        if not isinstance(value, str):
            raise ValueError(f"should be a schedule's name or 'file.py:function', not {value!r}.")
        choices = list(OWN_SCHEDULES)
        if not is_own_schedule(value):
            choices += torch_schedulers()
        try:
            name = choice(value, tuple(choices))
        except ValueError as error:
            advice = "For your own, name a function (step, total_steps) -> factor, as 'file.py:function'."
            raise ValueError(f"{error} {advice}") from None
        return _ALIASES.get(name, name)

    @model_serializer(mode="wrap")
    def _without_unused_keys(self, serialize: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        stored = serialize(self)
        if self.arguments:
            return {key: item for key, item in stored.items() if key in KEYS_BESIDE_A_CLASS}
        return stored

    @field_serializer("type")
    def _name(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        name = getattr(value, "__qualname__", "callable")
        return f"{value.__module__}:{name}"

    @model_validator(mode="after")
    def _check(self) -> ScheduleConfig:
        if not isinstance(self.type, str) or self.type not in SCHEDULE_KEYS:
            return self  # its keys are checked once it is imported
        keys = SCHEDULE_KEYS[self.type]
        self._only(_COMMON_KEYS | keys, f"the schedule {self.type}")
        for key in keys:
            if getattr(self, key) is None:
                raise ValueError(f"the schedule {self.type} needs {key!r}.")
        return self


class OpenSection(Section):
    """Keys that are not listed go to the optimizer's constructor."""

    model_config = ConfigDict(extra="allow")

    lr: Annotated[float, Field(ge=0)] | None = None
    """This and any key not listed here go to the constructor, with the class's own defaults."""

    def arguments(self) -> dict[str, Any]:
        """What this section passes to the optimizer's constructor."""
        arguments: dict[str, Any] = {}
        if self.lr is not None:
            arguments["lr"] = self.lr
        arguments.update(self.model_extra or {})
        return arguments


class GroupConfig(OpenSection):
    """A parameter group: what chooses its parameters, and the optimizer's class or arguments that it overrides."""

    match: Names = Field(default=["*"])
    """Shell patterns over the module's parameter names."""
    ndim: Annotated[list[Natural], BeforeValidator(listed), Field(min_length=1)] | None = None
    """Only parameters with this many dimensions, or with one of several such numbers."""
    type: str | None = None
    """An optimizer class for this group alone, as for [Muon beside AdamW](optimizers.md)."""


class OptimizerConfig(OpenSection):
    """The `optimizer` section, or one of `optimizers`: class, arguments, gradient clipping, schedule and groups."""

    type: str = "AdamW"
    """A `torch.optim` name or an import path. Adam and AdamW are fused unless `fused` or `foreach` is set."""
    clip_norm: Amount | None = None
    """The limit on this optimizer's gradient norm. The norm before clipping is always logged."""
    clip_norm_type: float | Literal["inf"] = 2.0
    """Any number from 1 up, or `"inf"`. The top-level `clip_norm` uses it too."""
    clip_value: Amount | None = None
    """Clamp each element of the gradient to plus or minus this, after any `clip_norm`. A class that takes a
    `clip_value` itself gets it instead."""
    schedule: ScheduleConfig = ScheduleConfig()
    """A type, or [an object](#schedule)."""
    groups: list[GroupConfig] = Field(default=[])
    """`[{"match": ["*.bias", "*norm*"], "weight_decay": 0}]`, where `match` holds shell patterns over the module's
    parameter names. A [group](#groups) may also select by `ndim`, and name its own `type`. The first matching group
    wins, and a pattern that matches nothing is an error. A group's `lr_scale` is a factor on the rate that it would
    have had, unless the class takes an `lr_scale` itself."""

    @field_validator("clip_norm_type", mode="before", json_schema_input_type=_NormType)
    @classmethod
    def _norm(cls, value: Any) -> Any:
        if str(value).lower() == "inf":
            return "inf"
        if isinstance(value, bool) or not isinstance(value, int | float) or value < 1:
            raise ValueError(f'should be a number from 1 up, or "inf", not {value!r}.')
        return value
