"""Builds the config that DeepSpeed is initialized with."""

from typing import Any

import torch

from scaletrain.backends.footprint import deepspeed_tuning, zero_bucket
from scaletrain.backends.parts import Part, Setting
from scaletrain.distributed.device import pins_memory

_BUCKET_MULTIPLE = 1024  # elements


def deepspeed_config(part: Part, setting: Setting, stage: int, offload: bool, half_weights: bool) -> dict[str, Any]:
    """Call it while the part's parameters are still whole, since the buckets are sized by them."""
    zero = _zero_section(part, setting, stage)
    if offload:
        zero |= _offload_sections(setting, stage)
    # Batch sizes, clipping and loss scaling are ours, so DeepSpeed's are set to do nothing.
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "timers": {"throughput": {"enabled": False}},  # they wait for the device at every forward
    }
    if half_weights:
        config |= _mixed_precision_sections(setting.dtype, stage)
    _apply_users_tuning(config, setting)
    return config


def _zero_section(part: Part, setting: Setting, stage: int) -> dict[str, Any]:
    # DeepSpeed's own sizes suit a billion parameters, and would keep a smaller model gathered whole.
    total = sum(parameter.numel() for parameter in part.parameters().values())
    largest_block = max((_elements(block) for block in part.blocks), default=total)
    bucket = _bucket_elements(total, largest_block, setting.config.bucket_mb)
    zero: dict[str, Any] = {
        "stage": stage,
        "reduce_bucket_size": bucket,
        "overlap_comm": setting.world.device.type == "cuda" and stage > 1,
    }
    if stage < 3:
        zero["parameter_alignment"] = True  # fast kernels want every weight at a multiple of 16 bytes
    else:
        zero |= {
            "stage3_prefetch_bucket_size": bucket,
            "stage3_max_live_parameters": 2 * max(largest_block, bucket),
            "stage3_max_reuse_distance": 2 * bucket,
            "stage3_param_persistence_threshold": min(100_000, total // 1000),
            "sub_group_size": 4 * bucket,
        }
    return zero


def _elements(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _bucket_elements(total: int, largest_block: int, bucket_mb: float | None) -> int:
    """The wanted size, raised to the next multiple that is strictly larger."""
    wanted = zero_bucket(total, largest_block)
    if bucket_mb:
        wanted = int(bucket_mb * 2**20 / 4)
    return (wanted // _BUCKET_MULTIPLE + 1) * _BUCKET_MULTIPLE


def _offload_sections(setting: Setting, stage: int) -> dict[str, Any]:
    host = {"device": "cpu", "pin_memory": pins_memory(setting.world.device)}
    sections = {"offload_optimizer": host}
    if stage == 3 and setting.config.offload_parameters:
        sections["offload_param"] = dict(host)
    return sections


def _mixed_precision_sections(dtype: torch.dtype, stage: int) -> dict[str, Any]:
    sections: dict[str, Any] = {}
    if dtype == torch.bfloat16:
        sections["bf16"] = {"enabled": True}
    else:
        sections["fp16"] = {"enabled": True, "loss_scale": 1.0}
    sections["communication_data_type"] = "fp32"
    if stage > 1:
        sections["data_types"] = {"grad_accum_dtype": "fp32"}
    return sections


def _apply_users_tuning(config: dict[str, Any], setting: Setting) -> None:
    """Copy in the tuning keys of the user's own DeepSpeed file."""
    for key, value in deepspeed_tuning(setting.config).items():
        *path, name = key.split(".")
        if name == "pin_memory" and not pins_memory(setting.world.device):  # nothing is pinned without a GPU
            continue
        section = config
        for inner in path:
            section = section.get(inner, {})  # a section that this engine lacks stays away
        section[name] = value
