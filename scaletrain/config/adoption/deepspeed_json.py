"""Translates a DeepSpeed JSON file into our own keys, so that its run can move to any other backend."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scaletrain.config.adoption.deepspeed_keys import ZERO, checked_settings, logging_keys, without_credentials
from scaletrain.config.adoption.draft import UNSET, Draft, backend_kind
from scaletrain.config.adoption.launcher import zero_backend
from scaletrain.config.backends import BACKENDS
from scaletrain.config.files.reading import read_config
from scaletrain.errors import UsageError

_OPTIMIZERS = {"adam": "AdamW", "adamw": "AdamW", "sgd": "SGD", "adagrad": "Adagrad", "rmsprop": "RMSprop"}
_SCHEDULES = {"warmuplr": "constant", "warmupdecaylr": "linear", "warmupcosinelr": "cosine"}
_SCHEDULE_KEYS = {"warmup_num_steps", "warmup_type", "total_num_steps"}
_RATE_KEYS = {
    "constant": {"warmup_min_lr", "warmup_max_lr"},
    "linear": {"warmup_min_lr", "warmup_max_lr"},
    "cosine": {"warmup_min_ratio", "cos_min_ratio"},
}
_DECAY_PEAK = 0.001  # WarmupDecayLR's default. The other schedulers rise to the optimizer's own rate.


def adopt_deepspeed_file(draft: Draft) -> None:
    """Take the settings of `backend.deepspeed_config` into `draft`, if it has that key."""
    given = draft.get("backend.deepspeed_config")
    if isinstance(given, dict):
        content = given
        name = "deepspeed_config"
    elif isinstance(given, str | os.PathLike):
        content = read_config(Path(given).expanduser()).values
        name = str(given)
    else:
        return

    file = _DeepSpeedFile(draft, content, name)
    file.adopt_backend()
    file.adopt_precision()
    file.adopt_batch_sizes()
    file.adopt_clipping()
    file.adopt_activation_offload()
    file.adopt_scheduler()
    file.adopt_optimizer()

    unused = logging_keys(content)
    if unused:
        draft.notes.append(
            f"nothing from {', '.join(unused)} in {name}, as DeepSpeed's own logging doesn't run. "
            "See log.every_steps, log.trackers and profile"
        )
    # The run keeps the content: the file may change or vanish before a resume, or differ between nodes.
    draft.put("backend.deepspeed_config", without_credentials(content), name)


class _DeepSpeedFile:
    """One file's settings by dotted key: `written` holds them all, and `values` those that are not "auto"."""

    def __init__(self, draft: Draft, content: dict[str, Any], name: str) -> None:
        self.draft = draft
        self.name = name
        self.written = checked_settings(content, name)
        self.values = {key: value for key, value in self.written.items() if value != "auto"}

    def adopt_backend(self) -> None:
        stage_key = f"{ZERO}.stage"
        optimizer_key = f"{ZERO}.offload_optimizer.device"
        parameters_key = f"{ZERO}.offload_param.device"

        # "auto" in the file follows the config's own backend.
        ours = backend_kind(self.draft.get("backend.name"))
        our_stage = 2
        our_device = "none"
        if ours and ours.engine == "zero":
            our_stage = ours.stage
        if ours and ours.offload:
            our_device = "cpu"
        stage = self._value(stage_key, if_auto=our_stage, if_left_out=0)
        optimizer_device = self._value(optimizer_key, if_auto=our_device, if_left_out="none")
        parameter_device = self._value(parameters_key, if_auto=our_device, if_left_out="none")

        name = zero_backend(stage, optimizer_device, parameter_device, self.name)
        origin = self._says(stage_key)
        if "cpu" in (optimizer_device, our_device):
            origin += f" and {self._says(optimizer_key)}"
        self.draft.require("backend.name", name, origin)
        if "offload_parameters" in BACKENDS[name].keys:
            self.draft.require("backend.offload_parameters", parameter_device == "cpu", self._says(parameters_key))

    def adopt_precision(self) -> None:
        disabled = []
        for name in ("fp16", "bf16"):
            enabled = self.values.get(f"{name}.enabled")
            if enabled:
                self.draft.require("precision", name, self._says(f"{name}.enabled"))
            elif enabled is False:
                disabled.append(name)
        ours = str(self.draft.get("precision")).lower()
        if ours in disabled:
            raise self.draft.conflict(self._says(f"{ours}.enabled"), "precision")
        if ours == "auto" and disabled:
            self.draft.put("precision", "fp32", self._says(f"{disabled[0]}.enabled"))
        elif ours in ("fp16", "auto"):
            self._adopt_loss_scale()

    def _adopt_loss_scale(self) -> None:
        if self.values.get("fp16.loss_scale"):
            self._adopt("loss_scale.initial", "fp16.loss_scale")
            self.draft.require("loss_scale.dynamic", False, self._says("fp16.loss_scale"))
            return
        self._adopt("loss_scale.initial", "fp16.initial_scale_power", lambda power: 2 ** min(power, 100))
        # A file that says nothing of fp16 leaves it to us, with our own defaults.
        window = hysteresis = UNSET
        if "fp16.enabled" in self.written:
            window = 1000
            hysteresis = 2
        self._adopt("loss_scale.window", "fp16.loss_scale_window", default=window)
        self._adopt("loss_scale.hysteresis", "fp16.hysteresis", lambda overflows: max(1, overflows), default=hysteresis)
        self._adopt("loss_scale.minimum", "fp16.min_loss_scale", lambda scale: scale or 1)

    def adopt_batch_sizes(self) -> None:
        self._adopt("batch_size", "train_batch_size")
        self._adopt("micro_batch_size", "train_micro_batch_size_per_gpu")
        key = "gradient_accumulation_steps"
        if key in self.values:
            self.draft.require_accumulation(self.values[key], self._says(key))

    def adopt_clipping(self) -> None:
        self._adopt("optimizer.clip_norm", "gradient_clipping", lambda limit: limit or None)
        unclipped = all(self.draft.get(key) is UNSET for key in ("clip_norm", "optimizer.clip_norm"))
        if "gradient_clipping" not in self.written and unclipped:
            self.draft.notes.append(
                f"no optimizer.clip_norm, as {self._says('gradient_clipping')}. "
                "DeepSpeed itself would clip at 1.0; for that, set optimizer.clip_norm to 1"
            )

    def adopt_activation_offload(self) -> None:
        key = "activation_checkpointing.cpu_checkpointing"
        if self.values.get(key):
            self.draft.require("activation_checkpointing", True, self._says(key), fits=bool)
            self.draft.require("activation_offload", True, self._says(key))

    def adopt_optimizer(self) -> None:
        arguments = self._parameters("optimizer")
        if "optimizer.type" in self.values:
            self._adopt_optimizer_type(arguments)
        if arguments.get("bias_correction") is False:
            raise UsageError(f"{self._says('optimizer.params.bias_correction')}, which torch's Adam can't honour.")
        if "scheduler.params.warmup_max_lr" in self.values or self._has_default_peak():
            arguments.pop("lr", None)  # the scheduler overrides it in DeepSpeed too
        for name in sorted(arguments.keys() - {"torch_adam", "adam_w_mode", "bias_correction"}):
            self._adopt(f"optimizer.{name}", f"optimizer.params.{name}")

    def _adopt_optimizer_type(self, arguments: dict[str, Any]) -> None:
        kind = self._choice("optimizer.type", _OPTIMIZERS)
        origin = self._says("optimizer.type")
        # DeepSpeed's "Adam" decouples the weight decay unless it is told not to.
        says_adam = self.values["optimizer.type"].lower() == "adam"
        if says_adam and arguments.get("adam_w_mode") is False:
            kind = "Adam"
        elif says_adam:
            origin += ", which DeepSpeed runs as AdamW"
        decays = arguments.get("weight_decay") or self.draft.get("optimizer.weight_decay") not in (UNSET, 0)
        self.draft.require("optimizer.type", kind, origin, lambda ours: says_adam and not decays and ours == "Adam")
        if kind == "AdamW" and not arguments.get("torch_adam"):
            self._adopt("optimizer.weight_decay", "optimizer.params.weight_decay", default=0.0)

    def adopt_scheduler(self) -> None:
        if "scheduler.type" not in self.values:
            return
        kind = self._choice("scheduler.type", _SCHEDULES)
        arguments = self._parameters("scheduler")
        foreign = arguments.keys() - _SCHEDULE_KEYS - _RATE_KEYS[kind]
        if foreign:
            raise UsageError(f"{self.name}: scheduler.params.{min(foreign)} doesn't apply to that scheduler.")

        self.draft.require("optimizer.schedule.type", kind, self._says("scheduler.type"))
        self._adopt("optimizer.schedule.warmup_steps", "scheduler.params.warmup_num_steps", default=1000)
        if self.draft.get("optimizer.schedule.warmup_steps") not in (UNSET, 0):
            self._adopt("optimizer.schedule.warmup_shape", "scheduler.params.warmup_type", default="log")
        if "total_num_steps" in arguments and self.draft.get("epochs") not in (UNSET, None):
            raise self.draft.conflict(self._says("scheduler.params.total_num_steps"), "epochs")
        self._adopt("steps", "scheduler.params.total_num_steps")

        self._adopt_peak_rate()
        if kind == "cosine":
            self._adopt("optimizer.schedule.warmup_from", "scheduler.params.warmup_min_ratio")
            self._adopt("optimizer.schedule.min_factor", "scheduler.params.cos_min_ratio", default=1e-4)
        elif arguments.get("warmup_min_lr"):
            self._adopt_lowest_rate(kind)

    def _adopt_peak_rate(self) -> None:
        key = "scheduler.params.warmup_max_lr"
        self._adopt("optimizer.lr", key)
        if self._has_default_peak() and self.draft.get("optimizer.lr") in (UNSET, None):
            origin = f"{self._says(key)}, and WarmupDecayLR ignores the optimizer's lr"
            self.draft.put("optimizer.lr", _DECAY_PEAK, origin)

    def _adopt_lowest_rate(self, kind: str) -> None:
        """DeepSpeed gives a rate, where our schedules take a factor of the peak."""
        key = "scheduler.params.warmup_min_lr"
        peak = self.draft.get("optimizer.lr")
        if peak is UNSET:
            peak = self.values.get("optimizer.params.lr")
        if type(peak) not in (int, float) or not peak:
            raise UsageError(f"{self._says(key)}, which needs optimizer.lr. Set that.")
        self._adopt("optimizer.schedule.warmup_from", key, lambda rate: rate / peak)
        if kind == "linear":
            self._adopt("optimizer.schedule.min_factor", key, lambda rate: rate / peak)

    def _adopt(
        self, ours: str, theirs: str, convert: Callable[[Any], Any] = lambda value: value, default: Any = UNSET
    ) -> None:
        """Take our key `ours` from the file's key `theirs`. `default` is what DeepSpeed does without that key."""
        if theirs in self.values:
            self.draft.require(ours, convert(self.values[theirs]), self._says(theirs))
        elif theirs not in self.written and default is not UNSET:
            self.draft.set_default(ours, convert(default), self._says(theirs))

    def _says(self, key: str) -> str:
        if key in self.written:
            return f"{key} in {self.name} is {json.dumps(self.written[key])}"
        return f"{key} in {self.name} is left out"

    def _value(self, key: str, if_auto: Any, if_left_out: Any) -> Any:
        if key not in self.written:
            return if_left_out
        return self.values.get(key, if_auto)

    def _has_default_peak(self) -> bool:
        decays = self.values.get("scheduler.type", "").lower() == "warmupdecaylr"
        return decays and "scheduler.params.warmup_max_lr" not in self.written

    def _parameters(self, section: str) -> dict[str, Any]:
        prefix = f"{section}.params."
        return {key.removeprefix(prefix): value for key, value in self.values.items() if key.startswith(prefix)}

    def _choice(self, key: str, known: dict[str, str]) -> str:
        """Our name for the optimizer or scheduler at `key`."""
        found = known.get(self.values[key].lower())
        if found is None:
            section = key.partition(".")[0]
            raise UsageError(
                f"{self._says(key)}, which scaletrain can't honour. It knows {', '.join(known)}. "
                f"Remove the {section} section, and set the config's own `optimizer`."
            )
        return found
