"""What `accelerate launch` was told, in flags or in YAML. It hands that on in environment variables."""

import os
from pathlib import Path

from scaletrain.config.adoption.draft import UNSET, Draft
from scaletrain.config.environment import accelerate_option, launcher_flag
from scaletrain.config.jsonfile import read_json
from scaletrain.config.sections import bare_name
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
    "ACCELERATE_USE_PARALLELISM_CONFIG": "a parallelism_config",
    "FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD": "fsdp_activation_checkpointing_offload",
    "FSDP_IGNORED_MODULES": "fsdp_ignored_modules",
    "ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES": "deepspeed_moe_layer_cls_names",
}


def adopt_launcher(draft: Draft) -> None:
    for variable, title in _REFUSED.items():
        if _setting(variable):
            raise UsageError(f"The launcher asks for {title}, which scaletrain can't honour. Remove it.")
    if precision := _setting("ACCELERATE_MIXED_PRECISION"):
        if precision not in ("bf16", "fp16"):
            raise UsageError(f"{_says('mixed_precision', precision)}, but scaletrain has only bf16 and fp16.")
        draft.claim("precision", precision, _says("mixed_precision", precision))
    if compiler := _setting("ACCELERATE_DYNAMO_BACKEND"):
        if compiler.lower() != "inductor":
            raise UsageError(f"{_says('dynamo_backend', compiler)}, but scaletrain compiles with inductor only.")
        draft.claim("compile", True, _says("dynamo_backend", compiler))
        _adopt_compile_options(draft)
    # Outside DeepSpeed, Accelerate accepts this flag and then drops it.
    steps = _setting("ACCELERATE_GRADIENT_ACCUMULATION_STEPS") or accelerate_option("gradient_accumulation_steps")
    if steps:
        origin = _says("gradient_accumulation_steps", steps)
        draft.claim_accumulation(int(_number(steps, origin)), origin)
    if limit := _setting("ACCELERATE_GRADIENT_CLIPPING"):
        origin = _says("gradient_clipping", limit)
        draft.claim("optimizer.clip_norm", _number(limit, origin) or None, origin)
    if launcher_flag("ACCELERATE_USE_FSDP"):
        _adopt_fsdp(draft)
    if launcher_flag("ACCELERATE_USE_DEEPSPEED"):
        _adopt_deepspeed(draft)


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
    return f"zero{stage}" + "-offload" * (optimizer == "cpu") if stage else "ddp"


def _adopt_compile_options(draft: Draft) -> None:
    mode = _setting("ACCELERATE_DYNAMO_MODE") or "default"
    if mode != "default":
        origin = _says("dynamo_mode", mode)
        if mode in _WITHOUT_CUDA_GRAPHS:
            origin += ", and CUDA graphs can't be used"
        draft.claim("compile_options.mode", _WITHOUT_CUDA_GRAPHS.get(mode, mode), origin)
    for option in ("fullgraph", "dynamic"):
        if launcher_flag(f"ACCELERATE_DYNAMO_USE_{option.upper()}"):
            draft.claim(f"compile_options.{option}", True, _says(f"dynamo_use_{option}", "true"))


def _adopt_fsdp(draft: Draft) -> None:
    resharding = os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "true").upper()  # FSDP1 keeps its strategy here too
    strategy = _setting("FSDP_SHARDING_STRATEGY") or "FULL_SHARD"
    if resharding not in ("TRUE", "FALSE", "NONE"):
        strategy = resharding
    numbers = {str(number): name for number, name in enumerate(_STRATEGIES, 1)}
    origin = _says("fsdp_sharding_strategy", strategy := numbers.get(strategy, strategy.upper()))
    if strategy not in _STRATEGIES:
        raise UsageError(f"{origin}, which is none of {', '.join(_STRATEGIES)}.")
    name, reshards = _STRATEGIES[strategy]
    if launcher_flag("FSDP_OFFLOAD_PARAMS"):
        if name != "fsdp":
            raise UsageError(f"{origin}, but fsdp_offload_params works with FULL_SHARD and SHARD_GRAD_OP only.")
        draft.claim("backend.name", "fsdp-offload", "the launcher asks for FSDP with fsdp_offload_params")
    elif name == "fsdp":  # also what the launcher says when it was told nothing, so any of the family fits
        draft.claim("backend.name", name, "the launcher asks for FSDP", lambda ours: "sdp" in str(ours).lower())
    else:
        draft.claim("backend.name", name, origin)
    if name != "ddp" and (not reshards or resharding == "FALSE"):
        cause = _says("fsdp_reshard_after_forward", "false") if reshards else origin
        draft.claim("backend.reshard_after_forward", False, cause)
    if launcher_flag("FSDP_ACTIVATION_CHECKPOINTING"):
        draft.claim("activation_checkpointing", True, _says("fsdp_activation_checkpointing", "true"), bool)
    if classes := _setting("FSDP_TRANSFORMER_CLS_TO_WRAP"):
        names = [name.strip() for name in classes.split(",")]
        draft.claim("blocks", names, _says("fsdp_transformer_layer_cls_to_wrap", classes))
    if (policy := _setting("FSDP_AUTO_WRAP_POLICY")) and policy.upper() != "TRANSFORMER_BASED_WRAP":
        draft.notes.append(f"{_says('fsdp_auto_wrap_policy', policy)}, but models are sharded block by block")


def _adopt_deepspeed(draft: Draft) -> None:
    if path := _setting("ACCELERATE_DEEPSPEED_CONFIG_FILE"):
        content = read_json(Path(path))
        ours = draft.get("backend.deepspeed_config")
        if ours is not UNSET and content != (read_json(Path(ours)) if isinstance(ours, str) else ours):
            raise draft.conflict(_says("deepspeed_config_file", path), "backend.deepspeed_config")
        draft.offer("backend.deepspeed_config", path, _says("deepspeed_config_file", path))
    stage = _setting("ACCELERATE_DEEPSPEED_ZERO_STAGE")
    devices = [os.environ.get(f"ACCELERATE_DEEPSPEED_OFFLOAD_{what}_DEVICE") for what in ("OPTIMIZER", "PARAM")]
    if stage is None and not any(devices):
        if draft.get("backend.deepspeed_config") is UNSET:
            origin = "the launcher asks for DeepSpeed"
            draft.claim("backend.name", "zero2", origin, lambda ours: str(ours).lower().startswith("zero"))
        return
    origin = _says("zero_stage", stage or "2") + f" with offload_optimizer_device {devices[0]}" * bool(devices[0])
    name = zero_backend(int(_number(stage or "2", origin)), *(device or "none" for device in devices), "The launcher")  # type: ignore[call-arg]
    draft.claim("backend.name", name, origin, lambda ours: not devices[0] and bare_name(str(ours)) == f"{name}offload")
    if name == "zero3-offload":
        origin = _says("offload_param_device", devices[1] or "none")
        (draft.claim if devices[1] else draft.offer)("backend.offload_parameters", devices[1] == "cpu", origin)


def _setting(variable: str) -> str | None:
    """None where the launcher was told nothing, which it has several words for."""
    value = os.environ.get(variable, "")
    return None if value.lower() in ("", "no", "none", "false", "auto") else value


def _says(key: str, value: str) -> str:
    return f"the launcher's {key} is {value}"


def _number(text: str, origin: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise UsageError(f"{origin}, but it should be a number.") from None
