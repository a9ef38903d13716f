"""Every config key, with its type and default."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    field_serializer,
    field_validator,
    model_validator,
)

from scaletrain.errors import suggest

BackendName = Literal[
    "ddp", "ddp-zero1", "fsdp", "hsdp", "fsdp-offload", "zero1", "zero2", "zero3", "zero2-offload", "zero3-offload"
]
Precision = Literal["fp32", "bf16", "fp16", "auto"]

# The tuning keys that each backend and schedule understands.
BACKEND_KEYS = {
    "ddp": {"bucket_mb"},
    "ddp-zero1": {"bucket_mb"},
    "fsdp": {"half_weights", "reshard_after_forward"},
    "hsdp": {"half_weights", "reshard_after_forward", "group_size"},
    "fsdp-offload": {"half_weights", "reshard_after_forward"},
    "zero1": {"half_weights", "bucket_mb"},
    "zero2": {"half_weights", "bucket_mb"},
    "zero3": {"half_weights", "bucket_mb"},
    "zero2-offload": {"half_weights", "bucket_mb", "cpu_adam"},
    "zero3-offload": {"half_weights", "bucket_mb", "cpu_adam", "offload_parameters"},
}
SCHEDULE_KEYS = {
    "constant": set(),
    "linear": {"min_factor"},
    "cosine": {"min_factor"},
    "step": {"step_size", "gamma"},
    "multi-step": {"milestones", "gamma"},
    "warmup-stable-decay": {"decay_steps", "min_factor"},
}


def whole_number(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def is_due(count: int, every: int | None) -> bool:
    return every is not None and count % every == 0


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else list(value) if isinstance(value, tuple) else value


def bare_name(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


def _choice(value: Any, choices: tuple[str, ...]) -> Any:
    """The choice that `value` spells, whatever its letter case and hyphens."""
    if not isinstance(value, str):
        return value
    for choice in choices:
        if bare_name(choice) == bare_name(value):
            return choice
    raise ValueError(f"{value!r} is unknown. {suggest(value, choices)}")


Natural = Annotated[int, Field(ge=0), BeforeValidator(whole_number)]
Positive = Annotated[int, Field(ge=1), BeforeValidator(whole_number)]
PathText = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$"), BeforeValidator(_path)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    shorthand: ClassVar[str | None] = None  # the key that a bare value stands for, as in "backend": "fsdp"

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        bare = isinstance(value, str | os.PathLike) or callable(value)
        return {cls.shorthand: value} if cls.shorthand and bare else value

    def _only(self, allowed: set[str], owner: str) -> None:
        for key, spec in type(self).model_fields.items():
            if key not in allowed and getattr(self, key) != spec.default:
                raise ValueError(f"{key!r} does not apply to {owner}. Remove it.")


class BackendConfig(Section):
    shorthand = "name"

    name: BackendName = "ddp"
    bucket_mb: float | None = Field(default=None, gt=0)
    half_weights: bool | None = None
    reshard_after_forward: bool = True
    group_size: Positive | None = None
    cpu_adam: bool = True
    offload_parameters: bool = True
    deepspeed_config: Annotated[str | dict[str, Any], BeforeValidator(_path)] | None = None

    @field_validator("name", mode="before")
    @classmethod
    def _spell(cls, value: Any) -> Any:
        return _choice(value, get_args(BackendName))

    @model_validator(mode="after")
    def _check(self) -> BackendConfig:
        self._only({"name", "deepspeed_config", *BACKEND_KEYS[self.name]}, f"the backend {self.name}")
        return self


class ScheduleConfig(Section):
    shorthand = "type"

    type: str | Callable[[int, int], float] = "constant"
    warmup_steps: Natural = 0
    warmup_shape: Literal["linear", "log"] = "linear"
    warmup_from: float = Field(default=0.0, ge=0, le=1)
    min_factor: float = Field(default=0.0, ge=0, le=1)
    step_size: Positive | None = None
    milestones: Annotated[list[Natural], BeforeValidator(_listed)] | None = None
    gamma: float = Field(default=0.1, gt=0)
    decay_steps: Positive | None = None

    @field_validator("type", mode="before")
    @classmethod
    def _spell(cls, value: Any) -> Any:
        if callable(value) or (isinstance(value, str) and re.search("[:.]", value)):
            return value
        if not isinstance(value, str):
            raise ValueError(f"should be a schedule's name or 'file.py:function', not {value!r}.")
        return "warmup-stable-decay" if value.lower() == "wsd" else _choice(value, tuple(SCHEDULE_KEYS))

    @field_serializer("type")
    def _name(self, value: Any) -> str:
        return value if isinstance(value, str) else f"{value.__module__}:{getattr(value, '__qualname__', 'callable')}"

    @model_validator(mode="after")
    def _check(self) -> ScheduleConfig:
        keys = SCHEDULE_KEYS.get(self.type, set()) if isinstance(self.type, str) else set()
        self._only(
            {"type", "warmup_steps", "warmup_shape", "warmup_from", *keys}, f"the schedule {self._name(self.type)}"
        )
        for key in keys:
            if getattr(self, key) is None:
                raise ValueError(f"the schedule {self.type} needs {key!r}.")
        return self


class OpenSection(Section):
    """Keys that are not listed go to the optimizer's constructor."""

    model_config = ConfigDict(extra="allow")

    lr: float | None = Field(default=None, ge=0)

    def arguments(self) -> dict[str, Any]:
        return ({} if self.lr is None else {"lr": self.lr}) | (self.model_extra or {})


class GroupConfig(OpenSection):
    match: Annotated[list[str], Field(min_length=1), BeforeValidator(_listed)]


class OptimizerConfig(OpenSection):
    type: str = "AdamW"
    clip_norm: float | None = Field(default=None, gt=0)
    clip_norm_type: float | Literal["inf"] = 2.0
    schedule: ScheduleConfig = ScheduleConfig()
    groups: list[GroupConfig] = []

    @field_validator("clip_norm_type", mode="before")
    @classmethod
    def _norm(cls, value: Any) -> Any:
        if str(value).lower() == "inf":
            return "inf"
        if isinstance(value, bool) or not isinstance(value, int | float) or value < 1:
            raise ValueError(f'should be a number from 1 up, or "inf", not {value!r}.')
        return value


class WeightsConfig(Section):
    shorthand = "path"

    path: PathText
    model: str | None = None
    prefix: str = ""
    strict: bool = True


class CheckpointConfig(Section):
    every_steps: Positive | None = None
    every_minutes: float | None = Field(default=30.0, gt=0)
    every_epochs: Positive | None = None
    keep: Positive | None = 3
    milestones: Annotated[list[Positive], BeforeValidator(_listed)] = []
    milestone_every_steps: Positive | None = None
    background: bool = True
    mirror: PathText | None = None

    def is_milestone(self, step: int) -> bool:
        return step in self.milestones or is_due(step, self.milestone_every_steps)


class EvalConfig(Section):
    every_steps: Positive | None = None


class LogConfig(Section):
    every_steps: Positive = 10


class LoaderConfig(Section):
    workers: Natural | None = None
    prefetch_steps: Positive = 2


class LossScaleConfig(Section):
    initial: float = Field(default=2.0**16, gt=0)
    dynamic: bool = True
    window: Positive = 2000
    hysteresis: Positive = 1
    minimum: float = Field(default=1.0, gt=0)


class WatchdogConfig(Section):
    seconds: float | None = Field(default=600.0, gt=0)
    startup_seconds: float = Field(default=3600.0, gt=0)
    save_seconds: float | None = Field(default=None, gt=0)


class Config(Section):
    """A whole run's settings. docs/config.md describes each key."""

    task: str | None = None
    task_args: dict[str, Any] = {}
    output_dir: PathText
    backend: BackendConfig = BackendConfig()
    precision: Precision = "fp32"
    activation_checkpointing: bool = False
    compile: bool = False
    blocks: Annotated[list[str], BeforeValidator(_listed)] | None = None
    seed: Annotated[Natural, Field(lt=2**63)] = 0
    steps: Positive | None = None
    epochs: Positive | None = None
    stop_at_step: Positive | None = None
    max_minutes: float | None = Field(default=None, gt=0)
    batch_size: Positive
    micro_batch_size: Positive | None = None
    nonfinite_limit: Positive = 10
    optimizer: OptimizerConfig = OptimizerConfig()
    optimizers: dict[str, OptimizerConfig] = {}
    weights: dict[str, WeightsConfig] = {}
    resume_from: PathText | None = None
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    log: LogConfig = LogConfig()
    loader: LoaderConfig = LoaderConfig()
    loss_scale: LossScaleConfig = LossScaleConfig()
    watchdog: WatchdogConfig = WatchdogConfig()

    _adopted: list[str] | None = PrivateAttr(default=None)  # what other tools' settings added; None until it is loaded

    @field_validator("precision", mode="before")
    @classmethod
    def _spell(cls, value: Any) -> Any:
        return _choice(value, get_args(Precision))

    @model_validator(mode="before")
    @classmethod
    def _inherit_schedules(cls, value: Any) -> Any:
        """Complete a partial `optimizers.<name>.schedule` from `optimizer.schedule`, so that it is checked whole."""
        if not isinstance(value, dict) or not all(isinstance(value.get(k), dict) for k in ("optimizer", "optimizers")):
            return value
        shared = value["optimizer"].get("schedule", {})
        shared = shared if isinstance(shared, dict) else {"type": shared}
        optimizers = dict(value["optimizers"])
        for name, own in optimizers.items():
            schedule = own.get("schedule") if isinstance(own, dict) else None
            if isinstance(schedule, dict) and "type" not in schedule:
                optimizers[name] = own | {"schedule": shared | schedule}
        return value | {"optimizers": optimizers}

    @model_validator(mode="after")
    def _check(self) -> Config:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("set exactly one of 'steps' and 'epochs'.")
        return self

    @field_serializer("optimizers")
    def _overrides_only(self, optimizers: dict[str, OptimizerConfig]) -> dict[str, Any]:
        # Defaults written out here would override `optimizer` when the file is read back.
        return {name: own.model_dump(mode="json", exclude_unset=True) for name, own in optimizers.items()}
