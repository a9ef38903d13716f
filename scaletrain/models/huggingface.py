"""What transformers, diffusers and peft models need, done without importing a library that the model isn't from."""

import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

from torch import nn

from scaletrain.checkpoint.weights.adapters import ADAPTER_CONFIG, plan_adapters
from scaletrain.checkpoint.weights.export_plan import PLAN_FILE, ExportPlan, MergePlan
from scaletrain.checkpoint.weights.libraries import adapter_configs, base_model, is_diffusers, is_peft, is_transformers
from scaletrain.checkpoint.weights.merging import plan_merge

log = logging.getLogger("scaletrain")

_OPTIONAL_TOWERS = ("vision_config", "audio_config")
_DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"


def pretrained_files(module: Any) -> dict[Any, str]:
    """What `from_pretrained` needs beside the weights, so that an export needs neither the task nor transformers."""
    # Beside an adapter, a config.json would tell transformers that the folder holds the plain base model.
    if not is_transformers(module) or adapter_configs(module):
        return {}
    return _transformers_configs(module)


def _transformers_configs(module: Any) -> dict[str, str]:
    config, _ = _config_and_code(module)
    settings = json.loads(config.to_json_string()) | {"architectures": [type(module).__name__]}
    files = {"config.json": json.dumps(settings, indent=2)}
    if module.can_generate() and module.generation_config is not None:
        files["generation_config.json"] = module.generation_config.to_json_string()
    return files


def adapter_files(module: Any) -> dict[str, bytes]:
    """The plan by which an export writes adapters, a diffusers model or a model's own code as its library does."""
    plan = ExportPlan()
    if adapter_configs(module) and (is_peft(module) or is_transformers(module) or is_diffusers(module)):
        try:
            plan.adapters = plan_adapters(module)
        except Exception as error:  # a model that peft can't save can still be trained
            return _without_a_plan(module, error)
        for adapter in plan.adapters:
            for name in _running_statistics(module):
                adapter.tensors[adapter.prefix + name] = name
        plan.merge = _merge_plan(module)
    elif is_diffusers(module):
        plan.texts = _diffusers_config(module)
        plan.weights_name = _DIFFUSERS_WEIGHTS
    elif is_transformers(module):
        _, plan.texts = _config_and_code(module)

    if plan == ExportPlan():
        return {}
    return {PLAN_FILE: plan.model_dump_json(exclude_defaults=True).encode()}


def _diffusers_config(module: Any) -> dict[str, str]:
    try:
        return {module.config_name or "config.json": module.to_json_string()}
    except (TypeError, ValueError) as error:
        log.warning("An export will lack the config of %s: %s", type(module).__name__, error)
        return {}


def _merge_plan(module: Any) -> MergePlan:
    """With the files by which the base model's library opens the result."""
    base = base_model(module)
    try:
        plan = plan_merge(module)
        if is_transformers(base) and not plan.obstacle:
            plan.texts = _transformers_configs(base) | _config_and_code(base)[1]
    except Exception as error:  # a model that can't be merged can still be trained
        return MergePlan(obstacle=f"{type(error).__name__}: {error}")
    if is_diffusers(base):
        plan.texts = _diffusers_config(base)
        plan.weights_name = _DIFFUSERS_WEIGHTS
    return plan


def _without_a_plan(module: Any, error: Exception) -> dict[str, bytes]:
    """The files for a model with adapters that peft can't save."""
    can_guess = is_peft(module) and set(module.peft_config) == {"default"}
    if can_guess:
        outcome = "an adapter file whose names are guessed"
    else:
        outcome = "no adapter file"
    log.warning(
        "peft can't say what it would save of this model (%s: %s). An export will hold all its weights, and %s.",
        type(error).__name__,
        error,
        outcome,
    )
    if not can_guess:
        return {}
    settings = module.peft_config["default"].to_dict() | {"inference_mode": True}
    return {ADAPTER_CONFIG: json.dumps(settings, indent=2, default=sorted).encode()}


def _running_statistics(model: nn.Module) -> list[str]:
    """Training moves BatchNorm's statistics even in a frozen base model. peft leaves them out, but loads them."""
    names = []
    for path, module in model.named_modules():
        if not (module.training and getattr(module, "track_running_stats", False)):
            continue
        steps = path.split(".")
        if "original_module" in steps or "modules_to_save" in steps:
            continue
        for key, _ in module.named_buffers(recurse=False):
            names.append(f"{path}.{key}")
    return names


def _config_and_code(module: Any) -> tuple[Any, dict[str, str]]:
    """A model with code of its own, as `trust_remote_code` loads it, is saved with that code. Its config names it."""
    owners = [owner for owner in (module, module.config) if getattr(owner, "_auto_class", None)]
    if not owners:
        return module.config, {}
    from transformers.dynamic_module_utils import custom_object_save

    config = deepcopy(module.config)
    with tempfile.TemporaryDirectory() as folder:
        try:
            for owner in owners:
                custom_object_save(owner, folder, config)
            paths = sorted(Path(folder).iterdir())
            code = {path.name: path.read_text("utf-8") for path in paths}
            return config, code
        except (OSError, ValueError, KeyError, AttributeError) as error:
            log.warning("An export will lack the code of %s: %s", type(module).__name__, error)
            return module.config, {}


def known_to_branch(model: nn.Module) -> bool:
    """Whether a batch decides which modules run, as in a mixture of experts or a model that takes images or not."""
    for outer in _transformers_models(model):
        if any(getattr(outer.config, key, None) is not None for key in _OPTIONAL_TOWERS):
            return True
        if any(path.rpartition(".")[2] == "experts" for path, _ in outer.named_modules()):
            return True
    return False


def turn_off_attention_cache(model: nn.Module) -> None:
    """A recomputed block would append to the cache a second time. `generate` has a switch of its own."""
    for module in _transformers_models(model):
        if getattr(module.config, "use_cache", False):
            module.config.use_cache = False


def compile_own_loss(model: nn.Module, compiler: Callable[[Any], Any]) -> None:
    """Compile the loss that a model computes when it is given `labels`."""
    for module in _transformers_models(model):
        if _has_loss_function(module):
            module.loss_function = compiler(module.loss_function)


def _has_loss_function(module: Any) -> bool:
    if getattr(module, "loss_type", None):
        return True
    # The default is for causal models, and asking any other model for it prints a warning.
    return hasattr(type(module), "loss_function") and module.can_generate()


def _transformers_models(model: nn.Module) -> Iterator[Any]:
    """Those anywhere inside `model`, itself included."""
    return (module for module in model.modules() if is_transformers(module))
