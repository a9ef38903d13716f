"""Tells which library a model is from without importing any, and copies a model for that library's code to run on."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import nn


def is_transformers(module: nn.Module) -> bool:
    return _descends_from(module, "PreTrainedModel", "transformers")


def is_diffusers(module: nn.Module) -> bool:
    return _descends_from(module, "ModelMixin", "diffusers") and _descends_from(module, "ConfigMixin", "diffusers")


def is_peft(module: nn.Module) -> bool:
    return _descends_from(module, "PeftModel", "peft")


def adapter_configs(module: Any) -> dict[str, Any]:
    """By adapter name, for a peft model, and for a model that `add_adapter` has changed in place."""
    if is_peft(module):
        return module.peft_config
    # Some versions of peft leave the attribute behind when they merge the adapters away.
    if "peft_config" in vars(module) and _has_adapter_layers(module):
        return module.peft_config
    return {}


def stand_in(module: nn.Module, device_of: Callable[[str], str]) -> Any:
    """A copy whose tensors have no values, each on the device that `device_of` gives for its name."""
    # weight_norm leaves tensors with a history, which deepcopy refuses.
    copies: dict[int, Any] = {}
    for submodule in module.modules():
        for value in vars(submodule).values():
            if torch.is_tensor(value) and value.grad_fn:
                copies[id(value)] = value.detach()
    for name, parameter in module.named_parameters():
        empty = torch.empty(parameter.shape, dtype=parameter.dtype, device=device_of(name))
        copies[id(parameter)] = nn.Parameter(empty, parameter.requires_grad)
    for name, buffer in module.named_buffers():
        copies[id(buffer)] = torch.empty(buffer.shape, dtype=buffer.dtype, device=device_of(name))
    return deepcopy(module, copies)


def base_model(module: Any) -> Any:
    """The model that peft has wrapped, or else `module` itself."""
    if is_peft(module):
        return module.get_base_model()
    return module


def _has_adapter_layers(module: nn.Module) -> bool:
    return any(_descends_from(submodule, "BaseTunerLayer", "peft") for submodule in module.modules())


def _descends_from(module: nn.Module, name: str, package: str) -> bool:
    return any(kind.__name__ == name and kind.__module__.startswith(f"{package}.") for kind in type(module).__mro__)
