"""Translates a DeepSpeed JSON file into our own keys, so that its run can move to any other backend."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scaletrain.config.adoption.deepspeed_keys import ZERO, checked_settings, logging_keys, without_credentials
from scaletrain.config.adoption.draft import UNSET, Draft
from scaletrain.config.adoption.launcher import zero_backend
from scaletrain.config.jsonfile import read_json
from scaletrain.errors import UsageError

_OPTIMIZERS = {"adam": "AdamW", "adamw": "AdamW", "sgd": "SGD", "adagrad": "Adagrad", "rmsprop": "RMSprop"}
_SCHEDULES = {"warmuplr": "constant", "warmupdecaylr": "linear", "warmupcosinelr": "cosine"}
_SCHEDULE_KEYS = {"warmup_num_steps", "warmup_type", "total_num_steps"}
_DECAY_PEAK = 0.001  # WarmupDecayLR's default. The other schedulers rise to the optimizer's own rate.


def adopt_deepspeed_file(draft: Draft) -> None:
    given = draft.get("backend.deepspeed_config")
    if not isinstance(given, str | os.PathLike | dict):
        return
    content = given if isinstance(given, dict) else read_json(Path(given).expanduser())
    file = _File(draft, content, "deepspeed_config" if isinstance(given, dict) else str(given))
    for section in (file.backend, file.precision, file.batch, file.scheduler, file.optimizer):
        section()
    unused = logging_keys(content)
    if unused:
        draft.notes.append(
            f"nothing from {', '.join(unused)} in {file.name}, as DeepSpeed's own logging doesn't run. "
            "See log.every_steps, log.trackers and profile"
        )
    # The run keeps the content: the file may change or vanish before a resume, or differ between nodes.
    draft.put("backend.deepspeed_config", without_credentials(content), file.name)


class _File:
    def __init__(self, draft: Draft, content: dict[str, Any], name: str) -> None:
        self.draft, self.name = draft, name
        self.written = checked_settings(content, name)
        self.values = {key: value for key, value in self.written.items() if value != "auto"}

    def says(self, key: str) -> str:
        return f"{key} in {self.name} is {json.dumps(self.written[key]) if key in self.written else 'left out'}"

    def claim(self, ours: str, theirs: str, convert: Callable[[Any], Any] = lambda v: v, default: Any = UNSET) -> None:
        """`default` is what DeepSpeed does without the key."""
        if theirs in self.values:
            self.draft.claim(ours, convert(self.values[theirs]), self.says(theirs))
        elif theirs not in self.written and default is not UNSET:
            self.draft.offer(ours, convert(default), self.says(theirs))

    def backend(self) -> None:
        ours = str(self.draft.get("backend.name")).lower().replace("_", "-")
        keys = [f"{ZERO}.stage", f"{ZERO}.offload_optimizer.device", f"{ZERO}.offload_param.device"]
        offloads = "cpu" if ours.endswith("offload") else "none"
        inherited = [next((stage for stage in (1, 2, 3) if ours.startswith(f"zero{stage}")), 2), offloads, offloads]
        stage, optimizer, parameters = (
            self.values.get(key, own if key in self.written else default)
            for key, own, default in zip(keys, inherited, (0, "none", "none"), strict=True)
        )
        name = zero_backend(stage, optimizer, parameters, self.name)
        origin = self.says(keys[0]) + f" and {self.says(keys[1])}" * (optimizer == "cpu" or offloads == "cpu")
        self.draft.claim("backend.name", name, origin)
        if name == "zero3-offload":
            self.draft.claim("backend.offload_parameters", parameters == "cpu", self.says(keys[2]))

    def precision(self) -> None:
        switches = {name: self.values.get(f"{name}.enabled") for name in ("fp16", "bf16")}
        for name in filter(switches.get, switches):
            self.draft.claim("precision", name, self.says(f"{name}.enabled"))
        ours = str(self.draft.get("precision")).lower()
        disabled = [name for name, enabled in switches.items() if enabled is False]
        if ours in disabled:
            raise self.draft.conflict(self.says(f"{ours}.enabled"), "precision")
        if ours == "auto" and disabled:
            self.draft.put("precision", "fp32", self.says(f"{disabled[0]}.enabled"))
        elif ours in ("fp16", "auto"):
            self._loss_scale()

    def _loss_scale(self) -> None:
        if self.values.get("fp16.loss_scale"):
            self.claim("loss_scale.initial", "fp16.loss_scale")
            self.draft.claim("loss_scale.dynamic", False, self.says("fp16.loss_scale"))
            return
        self.claim("loss_scale.initial", "fp16.initial_scale_power", lambda power: 2 ** min(power, 100))
        # A file that says nothing of fp16 leaves it to us, with our own defaults.
        window, hysteresis = (1000, 2) if "fp16.enabled" in self.written else (UNSET, UNSET)
        self.claim("loss_scale.window", "fp16.loss_scale_window", default=window)
        self.claim("loss_scale.hysteresis", "fp16.hysteresis", lambda overflows: max(1, overflows), default=hysteresis)
        self.claim("loss_scale.minimum", "fp16.min_loss_scale", lambda scale: scale or 1)

    def batch(self) -> None:
        self.claim("batch_size", "train_batch_size")
        self.claim("micro_batch_size", "train_micro_batch_size_per_gpu")
        if (key := "gradient_accumulation_steps") in self.values:
            self.draft.claim_accumulation(self.values[key], self.says(key))
        self.claim("optimizer.clip_norm", "gradient_clipping", lambda limit: limit or None)
        if "gradient_clipping" not in self.written and self.draft.get("optimizer.clip_norm") is UNSET:
            self.draft.notes.append(
                f"no optimizer.clip_norm, as {self.says('gradient_clipping')}. "
                "DeepSpeed itself would clip at 1.0; for that, set optimizer.clip_norm to 1"
            )

    def optimizer(self) -> None:
        arguments = self._parameters("optimizer")
        if "optimizer.type" in self.values:
            kind = self._choice("optimizer.type", _OPTIMIZERS)
            # DeepSpeed's "Adam" decouples the weight decay unless it is told not to.
            adam = self.values["optimizer.type"].lower() == "adam"
            kind = "Adam" if adam and arguments.get("adam_w_mode") is False else kind
            decays = arguments.get("weight_decay") or self.draft.get("optimizer.weight_decay") not in (UNSET, 0)
            origin = self.says("optimizer.type") + ", which DeepSpeed runs as AdamW" * (adam and kind == "AdamW")
            self.draft.claim("optimizer.type", kind, origin, lambda ours: adam and not decays and ours == "Adam")
            if kind == "AdamW" and not arguments.get("torch_adam"):
                self.claim("optimizer.weight_decay", "optimizer.params.weight_decay", default=0.0)
        if arguments.get("bias_correction") is False:
            raise UsageError(f"{self.says('optimizer.params.bias_correction')}, which torch's Adam can't honour.")
        if "scheduler.params.warmup_max_lr" in self.values or self._has_default_peak():
            arguments.pop("lr", None)  # the scheduler overrides it in DeepSpeed too
        for name in sorted(arguments.keys() - {"torch_adam", "adam_w_mode", "bias_correction"}):
            self.claim(f"optimizer.{name}", f"optimizer.params.{name}")

    def scheduler(self) -> None:
        if "scheduler.type" not in self.values:
            return
        kind, arguments = self._choice("scheduler.type", _SCHEDULES), self._parameters("scheduler")
        own = {"warmup_min_ratio", "cos_min_ratio"} if kind == "cosine" else {"warmup_min_lr", "warmup_max_lr"}
        if foreign := arguments.keys() - _SCHEDULE_KEYS - own:
            raise UsageError(f"{self.name}: scheduler.params.{min(foreign)} doesn't apply to that scheduler.")
        schedule = "optimizer.schedule"
        self.draft.claim(f"{schedule}.type", kind, self.says("scheduler.type"))
        self.claim(f"{schedule}.warmup_steps", "scheduler.params.warmup_num_steps", default=1000)
        if self.draft.get(f"{schedule}.warmup_steps") not in (UNSET, 0):
            self.claim(f"{schedule}.warmup_shape", "scheduler.params.warmup_type", default="log")
        if "total_num_steps" in arguments and self.draft.get("epochs") not in (UNSET, None):
            raise self.draft.conflict(self.says("scheduler.params.total_num_steps"), "epochs")
        self.claim("steps", "scheduler.params.total_num_steps")
        self.claim("optimizer.lr", "scheduler.params.warmup_max_lr")
        if self._has_default_peak() and self.draft.get("optimizer.lr") in (UNSET, None):
            origin = f"{self.says('scheduler.params.warmup_max_lr')}, and WarmupDecayLR ignores the optimizer's lr"
            self.draft.put("optimizer.lr", _DECAY_PEAK, origin)
        if kind == "cosine":
            self.claim(f"{schedule}.warmup_from", "scheduler.params.warmup_min_ratio")
            self.claim(f"{schedule}.min_factor", "scheduler.params.cos_min_ratio", default=1e-4)
        elif arguments.get("warmup_min_lr"):
            peak = self.draft.get("optimizer.lr")
            peak = self.values.get("optimizer.params.lr") if peak is UNSET else peak
            if type(peak) not in (int, float) or not peak:
                raise UsageError(f"{self.says('scheduler.params.warmup_min_lr')}, which needs optimizer.lr. Set that.")
            for key in ("warmup_from", "min_factor")[: 1 + (kind == "linear")]:
                self.claim(f"{schedule}.{key}", "scheduler.params.warmup_min_lr", lambda rate: rate / peak)

    def _has_default_peak(self) -> bool:
        decays = self.values.get("scheduler.type", "").lower() == "warmupdecaylr"
        return decays and "scheduler.params.warmup_max_lr" not in self.written

    def _parameters(self, section: str) -> dict[str, Any]:
        prefix = f"{section}.params."
        return {key.removeprefix(prefix): value for key, value in self.values.items() if key.startswith(prefix)}

    def _choice(self, key: str, known: dict[str, str]) -> str:
        if (found := known.get(self.values[key].lower())) is None:
            section = key.partition(".")[0]
            raise UsageError(
                f"{self.says(key)}, which scaletrain can't honour. It knows {', '.join(known)}. "
                f"Remove the {section} section, and set the config's own `optimizer`."
            )
        return found
