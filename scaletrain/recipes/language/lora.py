"""Puts peft's LoRA adapters on a language model."""

import logging
from typing import Any

log = logging.getLogger("scaletrain")


def add_lora(model: Any, settings: dict[str, Any]) -> Any:
    """`model` inside a PeftModel. `settings` are LoraConfig's."""
    from peft import LoraConfig, get_peft_model

    defaults = {"task_type": "CAUSAL_LM", "lora_alpha": 2 * settings["r"]}
    if "target_modules" not in settings:
        defaults["target_modules"] = lora_targets(model)
    return get_peft_model(model, LoraConfig(**defaults | settings))


def lora_targets(model: Any) -> list[str] | str | None:
    """None takes peft's choice. For a family that it doesn't list, we make its usual one."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING

    if model.config.model_type in TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING:
        return None
    names = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    targets: list[str] | str = "all-linear"
    if {"q_proj", "v_proj"} <= names:
        targets = ["q_proj", "v_proj"]
    log.info("peft lists no LoRA targets for %s, so they are: %s.", model.config.model_type, targets)
    return targets
