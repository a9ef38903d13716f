"""What `accelerate launch` was told, in flags or in YAML. It hands that on in environment variables."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scaletrain.config.adoption.draft import UNSET, Draft, backend_kind
from scaletrain.config.backends import BACKENDS, BackendKind, backend_name
from scaletrain.config.environment import accelerate_option, launcher_flag
from scaletrain.config.files.reading import read_config
from scaletrain.errors import UsageError

# FSDP1's strategies, in the order of their numbers: our backend, and whether blocks are resharded after their forward.
_STRATEGIES = {
    "FULL_SHARD": ("fsdp", True),
    "SHARD_GRAD_OP": ("fsdp", False),
    "NO_SHARD": ("ddp", True),
    "HYBRID_SHARD": ("hsdp", True),
    "HYBRID_SHARD_ZERO2": ("hsdp", False),
}
_WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
_REFUSED = {
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "FSDP_IGNORED_MODULES": "fsdp_ignored_modules",
    "ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES": "deepspeed_moe_layer_cls_names",
}


def adopt_launcher(draft: Draft) -> None:
    """Take the launcher's settings into `draft`, and refuse those that can't be honoured."""
    for variable, title in _REFUSED.items():
        if _setting(variable):
            raise UsageError(f"The launcher asks for {title}, which scaletrain can't honour. Remove it.")
    _adopt_precision(draft)
    _adopt_compile(draft)
    _adopt_accumulation(draft)
    _adopt_clipping(draft)
    _adopt_parallelism(draft)
    if launcher_flag("ACCELERATE_USE_FSDP"):
        _adopt_fsdp_strategy(draft)
        _adopt_fsdp_blocks(draft)
    if launcher_flag("ACCELERATE_USE_DEEPSPEED"):
        _adopt_deepspeed_file(draft)
        _adopt_zero_stage(draft)


def zero_backend(stage: int, optimizer: str, parameters: str, source: str) -> str:
    """The backend for a ZeRO stage and the devices that the optimizer and the parameters are offloaded to."""
    if "nvme" in (optimizer, parameters):
        raise UsageError(
            f'{source}: offload to "nvme" is not supported, because checkpoints read all state from memory. '
            'Offload to "cpu", or shard over more ranks.'
        )
    if stage not in range(4) or not {optimizer, parameters} <= {"none", "cpu"}:
        raise UsageError(f'{source}: the ZeRO stage should be 0 to 3, and an offload device "cpu" or "none".')
    if optimizer == "cpu" and stage < 2:
        raise UsageError(f"{source}: offload_optimizer needs stage 2 or 3, not {stage}.")
    if stage == 3 and parameters == "cpu" and optimizer != "cpu":
        raise UsageError(f'{source}: offload_param needs offload_optimizer on the "cpu" as well.')
    if stage == 0:
        return "ddp"
    name = backend_name("zero", stage, offload=optimizer == "cpu")
    assert name is not None
    return name


def _adopt_precision(draft: Draft) -> None:
    precision = _setting("ACCELERATE_MIXED_PRECISION")
    if not precision:
        return
    origin = _says("mixed_precision", precision)
    if precision not in ("bf16", "fp16"):
        raise UsageError(f"{origin}, but scaletrain has only bf16 and fp16.")
    draft.require("precision", precision, origin)


def _adopt_compile(draft: Draft) -> None:
    compiler = _setting("ACCELERATE_DYNAMO_BACKEND")
    if not compiler:
        return
    origin = _says("dynamo_backend", compiler)
    if compiler.lower() != "inductor":
        raise UsageError(f"{origin}, but scaletrain compiles with inductor only.")
    draft.require("compile", True, origin)

    mode = _setting("ACCELERATE_DYNAMO_MODE") or "default"
    if mode != "default":
        origin = _says("dynamo_mode", mode)
        if mode in _WITHOUT_CUDA_GRAPHS:
            origin += ", and CUDA graphs can't be used"
        draft.require("compile_options.mode", _WITHOUT_CUDA_GRAPHS.get(mode, mode), origin)
    for option in ("fullgraph", "dynamic"):
        if launcher_flag(f"ACCELERATE_DYNAMO_USE_{option.upper()}"):
            draft.require(f"compile_options.{option}", True, _says(f"dynamo_use_{option}", "true"))


def _adopt_accumulation(draft: Draft) -> None:
    # Outside DeepSpeed, Accelerate accepts this flag and then drops it.
    steps = _setting("ACCELERATE_GRADIENT_ACCUMULATION_STEPS") or accelerate_option("gradient_accumulation_steps")
    if steps:
        origin = _says("gradient_accumulation_steps", steps)
        draft.require_accumulation(int(_number(steps, origin)), origin)


def _adopt_clipping(draft: Draft) -> None:
    limit = _setting("ACCELERATE_GRADIENT_CLIPPING")
    if limit:
        origin = _says("gradient_clipping", limit)
        draft.require("optimizer.clip_norm", _number(limit, origin) or None, origin)


def _adopt_parallelism(draft: Draft) -> None:
    """Accelerate has two ways to cut sequences, `cp` and `sp`, and ours stands for both."""
    sizes = {axis: _axis_size(axis) for axis in ("dp_replicate", "dp_shard", "cp", "sp", "tp")}
    for axis, key in (("cp", "context"), ("sp", "context"), ("tp", "tensor")):
        if sizes[axis] > 1:
            draft.require(f"parallel.{key}", sizes[axis], _says(f"parallelism_config_{axis}_size", str(sizes[axis])))
    copies = sizes["dp_replicate"]
    if copies == 1 or not launcher_flag("ACCELERATE_USE_FSDP"):  # elsewhere it only counts the data-parallel ranks
        return
    origin = _says("parallelism_config_dp_replicate_size", str(copies))
    draft.require("backend.name", "hsdp", origin)
    draft.require("backend.group_size", math.prod(sizes.values()) // copies, origin)


def _axis_size(axis: str) -> int:
    # Without --use_parallelism_config, Accelerate accepts these flags and then drops them.
    option = f"parallelism_config_{axis}_size"
    size = _setting(option.upper()) or accelerate_option(option) or "1"
    return int(_number(size, _says(option, size)))


def _adopt_fsdp_strategy(draft: Draft) -> None:
    resharding = os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "true").upper()  # FSDP1 keeps its strategy here too
    strategy = _setting("FSDP_SHARDING_STRATEGY") or "FULL_SHARD"
    if resharding not in ("TRUE", "FALSE", "NONE"):
        strategy = resharding
    by_number = {str(number): name for number, name in enumerate(_STRATEGIES, 1)}
    strategy = by_number.get(strategy, strategy.upper())
    origin = _says("fsdp_sharding_strategy", strategy)
    if strategy not in _STRATEGIES:
        raise UsageError(f"{origin}, which is none of {', '.join(_STRATEGIES)}.")

    name, reshards = _STRATEGIES[strategy]
    kind = BACKENDS[name]
    shards_over_all_ranks = kind.shards_parameters and not kind.hybrid
    if launcher_flag("FSDP_OFFLOAD_PARAMS"):
        if not shards_over_all_ranks:
            raise UsageError(f"{origin}, but fsdp_offload_params works with FULL_SHARD and SHARD_GRAD_OP only.")
        draft.require("backend.name", "fsdp-offload", "the launcher asks for FSDP with fsdp_offload_params")
    elif shards_over_all_ranks:  # also what the launcher says when it was told nothing, so any of the family fits
        _require_backend(draft, name, "the launcher asks for FSDP", lambda ours: ours.engine == "fsdp")
    else:
        draft.require("backend.name", name, origin)

    if not kind.shards_parameters:
        return
    if not reshards:
        draft.require("backend.reshard_after_forward", False, origin)
    elif resharding == "FALSE":
        draft.require("backend.reshard_after_forward", False, _says("fsdp_reshard_after_forward", "false"))


def _adopt_fsdp_blocks(draft: Draft) -> None:
    if launcher_flag("FSDP_ACTIVATION_CHECKPOINTING"):
        draft.require("activation_checkpointing", True, _says("fsdp_activation_checkpointing", "true"), fits=bool)
    if launcher_flag("FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD"):
        draft.require("activation_offload", True, _says("fsdp_activation_checkpointing_offload", "true"))
    classes = _setting("FSDP_TRANSFORMER_CLS_TO_WRAP")
    if classes:
        names = [name.strip() for name in classes.split(",")]
        draft.require("blocks", names, _says("fsdp_transformer_layer_cls_to_wrap", classes))
    policy = _setting("FSDP_AUTO_WRAP_POLICY")
    if policy and policy.upper() != "TRANSFORMER_BASED_WRAP":
        draft.notes.append(f"{_says('fsdp_auto_wrap_policy', policy)}, but models are sharded block by block")


def _adopt_deepspeed_file(draft: Draft) -> None:
    path = _setting("ACCELERATE_DEEPSPEED_CONFIG_FILE")
    if not path:
        return
    origin = _says("deepspeed_config_file", path)
    theirs = read_config(Path(path)).values
    ours = draft.get("backend.deepspeed_config")
    if isinstance(ours, str):
        ours = read_config(Path(ours)).values
    if ours is not UNSET and theirs != ours:
        raise draft.conflict(origin, "backend.deepspeed_config")
    draft.set_default("backend.deepspeed_config", path, origin)


def _adopt_zero_stage(draft: Draft) -> None:
    stage = _setting("ACCELERATE_DEEPSPEED_ZERO_STAGE")
    optimizer_device = os.environ.get("ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE")
    parameter_device = os.environ.get("ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE")
    if stage is None and not optimizer_device and not parameter_device:
        if draft.get("backend.deepspeed_config") is UNSET:
            _require_backend(draft, "zero2", "the launcher asks for DeepSpeed", lambda ours: ours.engine == "zero")
        return

    stage = stage or "2"
    origin = _says("zero_stage", stage)
    if optimizer_device:
        origin += f" with offload_optimizer_device {optimizer_device}"
    number = int(_number(stage, origin))
    name = zero_backend(number, optimizer_device or "none", parameter_device or "none", "The launcher")
    if optimizer_device:
        draft.require("backend.name", name, origin)
    else:  # offloading was left open
        _require_backend(draft, name, origin, lambda ours: ours.engine == "zero" and ours.stage == number)

    if "offload_parameters" in BACKENDS[name].keys:
        origin = _says("offload_param_device", parameter_device or "none")
        if parameter_device:
            draft.require("backend.offload_parameters", parameter_device == "cpu", origin)
        else:
            draft.set_default("backend.offload_parameters", False, origin)


def _require_backend(draft: Draft, name: str, origin: str, also_fits: Callable[[BackendKind], bool]) -> None:
    """Require the backend `name`, unless the config has one that `also_fits`."""

    def fits(written: Any) -> bool:
        kind = backend_kind(written)
        return kind is None or also_fits(kind)  # the schema refuses an unknown name, and suggests a known one

    draft.require("backend.name", name, origin, fits)


def _setting(variable: str) -> str | None:
    """None where the launcher was told nothing, which it has several words for."""
    value = os.environ.get(variable, "")
    if value.lower() in ("", "no", "none", "false", "auto"):
        return None
    return value


def _says(key: str, value: str) -> str:
    return f"the launcher's {key} is {value}"


def _number(text: str, origin: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise UsageError(f"{origin}, but it should be a number.") from None
