"""Checks a DeepSpeed JSON file: each key is understood, passed on, without effect here, or refused by name."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from scaletrain.config.sections.base import whole_number
from scaletrain.errors import UsageError, suggest

ZERO = "zero_optimization"


def _under(section: str, kind: Any, names: str) -> dict[str, Any]:
    """A table's entries for the space-separated `names` in `section`, each with the same type or value."""
    return {f"{section}.{name}".lstrip("."): kind for name in names.split()}


# Handed to DeepSpeed as they are.
_TUNING = {
    **_under(ZERO, bool, "contiguous_gradients reduce_scatter allgather_partitions overlap_comm round_robin_gradients"),
    **_under(ZERO, bool, "use_multi_rank_bucket_allreduce memory_efficient_linear"),
    **_under(ZERO, bool, "offload_optimizer.pin_memory offload_param.pin_memory"),
    **_under(ZERO, int, "reduce_bucket_size allgather_bucket_size sub_group_size stage3_prefetch_bucket_size"),
    **_under(ZERO, int, "stage3_param_persistence_threshold stage3_model_persistence_threshold"),
    **_under(ZERO, int, "stage3_max_live_parameters stage3_max_reuse_distance"),
    "communication_data_type": str,
}
# They become keys of our own config.
_TRANSLATED = {
    **_under("", int, "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps"),
    "gradient_clipping": float,
    "activation_checkpointing.cpu_checkpointing": bool,
    **_under("", bool, "fp16.enabled bf16.enabled"),
    **_under("fp16", float, "loss_scale min_loss_scale"),
    **_under("fp16", int, "loss_scale_window initial_scale_power hysteresis"),
    f"{ZERO}.stage": int,
    **_under(ZERO, str, "offload_optimizer.device offload_param.device"),
    **_under("", str, "optimizer.type scheduler.type scheduler.params.warmup_type"),
    **_under("optimizer.params", bool, "torch_adam adam_w_mode bias_correction amsgrad nesterov"),
    **_under("optimizer.params", float, "lr eps weight_decay momentum dampening lr_decay"),
    "optimizer.params.betas": list,
    **_under("scheduler.params", float, "warmup_min_lr warmup_max_lr warmup_min_ratio cos_min_ratio"),
    **_under("scheduler.params", int, "warmup_num_steps total_num_steps"),
}
# They steer DeepSpeed's own checkpoints, NVMe buffers and checks, none of which run.
_IDLE = {
    **_under("", bool, "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer fp16.auto_cast"),
    **_under(ZERO, bool, "stage3_gather_16bit_weights_on_model_save ignore_unused_parameters elastic_checkpoint"),
    **_under(ZERO, bool, "load_from_fp32_weights offload_optimizer.fast_init"),
    **_under(ZERO, bool, "offload_optimizer.pipeline_read offload_optimizer.pipeline_write"),
    **_under(ZERO, int, "offload_optimizer.buffer_count offload_param.buffer_count offload_param.buffer_size"),
    f"{ZERO}.offload_param.max_in_cpu": int,
    **_under(ZERO, str, "offload_optimizer.nvme_path offload_param.nvme_path"),
}
_IDLE_SECTIONS = ("aio", "checkpoint")
# Whole sections and keys that only say what DeepSpeed logs. They change no result, and get a note.
_LOGGING = {
    "comms_config",
    "comms_logger",
    "monitor_config",
    "tensorboard",
    "wandb",
    "csv_monitor",
    "comet",
    "flops_profiler",
    "timers",
    "steps_per_print",
    "wall_clock_breakdown",
    "memory_breakdown",
    "dump_state",
    "log_level",
    f"{ZERO}.log_trace_cache_warnings",
    "activation_checkpointing.profile",
}
# Refused unless they have this value, with which they do nothing.
_NEUTRAL = {
    **_under("", False, "prescale_gradients sparse_gradients"),
    **_under("", False, "disable_allgather fp16.consecutive_hysteresis fp16.fp16_master_weights_and_grads"),
    **_under(ZERO, False, "zero_quantized_weights zero_quantized_gradients zero_quantized_nontrainable_weights"),
    **_under(ZERO, False, "legacy_stage1"),
    **_under("", 1, f"gradient_predivide_factor {ZERO}.zero_hpz_partition_size {ZERO}.offload_optimizer.ratio"),
    **_under("activation_checkpointing", False, "partition_activations"),
    **_under("activation_checkpointing", False, "contiguous_memory_optimization synchronize_checkpoint_boundary"),
    "data_types.grad_accum_dtype": "fp32",
    "scheduler.params.last_batch_iteration": -1,
}
# Sections that are refused unless they are switched off.
_FEATURES = {
    "amp",
    "autotuning",
    "compression_training",
    "curriculum_learning",
    "data_efficiency",
    "elasticity",
    "hybrid_engine",
    "pipeline",
    "progressive_layer_drop",
    "sparse_attention",
    "tensor_parallel",
    "torch_autocast",
    "activation_checkpointing",
}
# Other spellings that DeepSpeed accepts.
_RENAMED = {
    "bfloat16.enabled": "bf16.enabled",
    f"{ZERO}.gather_16bit_weights_on_model_save": f"{ZERO}.stage3_gather_16bit_weights_on_model_save",
    f"{ZERO}.stage3_gather_fp16_weights_on_model_save": f"{ZERO}.stage3_gather_16bit_weights_on_model_save",
    f"{ZERO}.cpu_offload_use_pin_memory": f"{ZERO}.offload_optimizer.pin_memory",
    **{key.replace("stage3_", ""): key for key in _TUNING if "stage3_" in key},
}
_OFFLOAD_SWITCHES = {
    f"{ZERO}.cpu_offload": f"{ZERO}.offload_optimizer.device",
    f"{ZERO}.cpu_offload_param": f"{ZERO}.offload_param.device",
    f"{ZERO}.cpu_offload_params": f"{ZERO}.offload_param.device",
}
_KINDS = _TUNING | _TRANSLATED | _IDLE
_WANTED = {bool: "true or false", int: "a whole number from 0 up", float: "a number from 0 up", str: "text"}


def checked_settings(content: Mapping[str, Any], source: str) -> dict[str, Any]:
    """The file's values by dotted key, in today's spelling. "auto" stays as it is."""
    settings: dict[str, Any] = {}
    for written, value in _leaves(content, ""):
        key = _RENAMED.get(written.lower(), written.lower())
        where = f"{source}: {written}"
        if key in _LOGGING:
            continue
        if key == ZERO and isinstance(value, bool):  # the oldest form
            key = f"{ZERO}.stage"
            value = int(value)
        elif key in _OFFLOAD_SWITCHES:
            if _typed(value, bool, where) is not True:
                continue
            key = _OFFLOAD_SWITCHES[key]
            value = "cpu"

        section = key.partition(".")[0]
        if key in _KINDS:
            value = _typed(value, _KINDS[key], where)
            first_value = settings.setdefault(key, value)
            if first_value != value and key not in _IDLE:
                raise UsageError(f"{where} contradicts another spelling of {key}. Keep one.")
        elif any(known.startswith(f"{key}.") for known in _KINDS):
            raise UsageError(f"{where} should be an object, not {json.dumps(value):.80}.")
        elif key in _NEUTRAL or section in _FEATURES:
            if value not in (_NEUTRAL.get(key, "auto"), "auto"):
                raise UsageError(f"{where} is {json.dumps(value):.80}, which scaletrain can't honour. Remove it.")
        elif section in _IDLE_SECTIONS or key.startswith(("optimizer.par", "scheduler.par")):
            settings[key] = value
        else:
            raise _unknown_key(key, where)
    return settings


def tuning(content: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted keys that go to DeepSpeed unchanged."""
    settings = checked_settings(content, "deepspeed_config")
    return {key: value for key, value in settings.items() if key in _TUNING and value != "auto"}


def logging_keys(content: Mapping[str, Any]) -> list[str]:
    """The keys and sections that ask DeepSpeed to log something."""
    keys = []
    for written, value in _leaves(content, ""):
        switched_off = isinstance(value, Mapping) and not value.get("enabled", True)
        if written.lower() in _LOGGING and value and not switched_off:
            keys.append(written)
    return keys


def without_credentials(content: Mapping[str, Any]) -> dict[str, Any]:
    """A monitor's section may hold an `api_key`, which has no place in a run's files."""
    kept = {}
    for name, value in content.items():
        if name == "api_key":
            continue
        if isinstance(value, Mapping):
            value = without_credentials(value)
        kept[name] = value
    return kept


def _unknown_key(key: str, where: str) -> UsageError:
    hint = suggest(key, [*_KINDS, *_NEUTRAL, *sorted(_LOGGING)])
    if "mean" not in hint:
        hint = "Remove it."
    return UsageError(f"{where} is unknown, or not supported. {hint}")


def _leaves(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Each dotted key and its value. A logging section counts as one value, and a disabled feature as none."""
    for name, value in section.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in _KINDS and key.lower() not in _LOGGING:
            disabled = name in _FEATURES and value.get("enabled") is False
            if not disabled:
                yield from _leaves(value, f"{key}.")
        elif value is not None and not str(name).startswith("_"):  # "_comment" is a common stand-in for one
            yield key, value


def _typed(value: Any, kind: Any, where: str) -> Any:
    """`value` as the type `kind`, or "auto"."""
    if isinstance(value, str) and (kind is str or value.lower() == "auto"):
        if value.lower() in ("auto", "cpu", "none", "nvme"):
            return value.lower()
        return value
    if kind is int:
        value = whole_number(value)
    if kind is list:
        fits = isinstance(value, list) and len(value) == 2 and all(type(item) in (int, float) for item in value)
    elif kind is float:
        fits = type(value) in (int, float) and value >= 0
    else:
        fits = type(value) is kind and value >= 0
    if not fits:
        wanted = _WANTED.get(kind, "a list of two numbers")
        raise UsageError(f'{where} has the wrong type: it should be {wanted} or "auto", not {json.dumps(value):.80}.')
    return value
