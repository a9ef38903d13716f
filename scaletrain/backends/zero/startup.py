"""What comes before `deepspeed.initialize`: importing DeepSpeed, and sparing it a whole copy of the model."""

import logging
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from accelerate.utils import patch_environment
from torch import nn

from scaletrain.backends.zero.internals import allow_fp16, skip_shared_memory_build
from scaletrain.distributed.device import pins_memory
from scaletrain.distributed.world import World
from scaletrain.errors import UsageError


def import_deepspeed(world: World) -> Any:
    """The `deepspeed` module, set up for this rank's kind of device."""
    try:
        with patch_environment(DS_ACCELERATOR=world.device.type):
            import deepspeed
    except Exception as error:
        raise UsageError(
            f"The ZeRO backends need DeepSpeed, which can't be imported: {type(error).__name__}: {error}. "
            "On Linux, run pip install 'deepspeed>=0.20.3,<0.21'. The backend fsdp shards without it."
        ) from error
    skip_shared_memory_build(deepspeed)
    if world.device.type == "cpu":
        allow_fp16(deepspeed)
    # It warns of an untested optimizer and of skipped steps. The first is our relay; we report the second.
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # DeepSpeed calls collectives that newer torch releases rename, and each call would print a warning.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    return deepspeed


def cast_on_device(parameters: Iterable[torch.Tensor], device: torch.device, dtype: torch.dtype) -> None:
    """One parameter at a time. DeepSpeed would first make a 16-bit copy of the whole model on the host."""
    for parameter in parameters:
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(device).to(dtype)


def partition_first(
    deepspeed: Any, shell: nn.Module, config: dict[str, Any], device: torch.device, dtype: torch.dtype
) -> None:
    """One parameter at a time. `initialize` would move and broadcast the whole model before it partitions any."""
    remote_device = None
    pin_memory = False
    if "offload_param" in config["zero_optimization"]:
        remote_device = "cpu"
        pin_memory = pins_memory(device)
    deepspeed.init_distributed()
    deepspeed.zero.Init(
        module=shell, config_dict_or_path=config, dtype=dtype, remote_device=remote_device, pin_memory=pin_memory
    )
