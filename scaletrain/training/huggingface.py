"""What transformers models need, done without importing transformers."""

import json
from collections.abc import Callable
from typing import Any

from torch import nn


def pretrained_files(module: Any) -> dict[Any, str]:
    """What `from_pretrained` needs beside the weights, so that an export needs neither the task nor transformers."""
    if not _is_pretrained(module):
        return {}
    config = json.loads(module.config.to_json_string()) | {"architectures": [type(module).__name__]}
    files = {"config.json": json.dumps(config, indent=2)}
    if module.can_generate() and module.generation_config is not None:
        files["generation_config.json"] = module.generation_config.to_json_string()
    return files


def adapter_files(module: Any) -> dict[str, bytes]:
    """For a peft model with one adapter, what makes an export write that adapter as peft does."""
    if not any(kind.__name__ == "PeftModel" for kind in type(module).__mro__) or set(module.peft_config) != {"default"}:
        return {}
    settings = module.peft_config["default"].to_dict() | {"inference_mode": True}
    return {"adapter_config.json": json.dumps(settings, indent=2, default=sorted).encode()}


def turn_off_attention_cache(model: nn.Module) -> None:
    """A recomputed block would append to the cache a second time. `generate` has a switch of its own."""
    inner: Any
    for inner in filter(_is_pretrained, model.modules()):
        if getattr(inner.config, "use_cache", False):
            inner.config.use_cache = False


def compile_own_loss(model: nn.Module, compiler: Callable[[Any], Any]) -> None:
    """Compile the loss that a model computes when it is given `labels`."""
    inner: Any
    for inner in filter(_is_pretrained, model.modules()):
        # The default is for causal models, and asking any other model for it prints a warning.
        if getattr(inner, "loss_type", None) or (hasattr(type(inner), "loss_function") and inner.can_generate()):
            inner.loss_function = compiler(inner.loss_function)


def _is_pretrained(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)
