"""The recipe's LoRA settings, which are peft's: checking them, and putting the adapters on a model."""

import dataclasses
import difflib
import logging
import warnings
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

import scaletrain as st

log = logging.getLogger("scaletrain")

Rank = Annotated[int, Field(ge=1)]
Alpha = Annotated[int, Field(gt=0)] | Annotated[float, Field(gt=0, allow_inf_nan=False)]
Names = Annotated[list[str], Field(min_length=1)] | str


class Settings(BaseModel):
    """The fields of peft's LoraConfig that the recipe takes. peft itself checks few of their types."""

    model_config = ConfigDict(strict=True, extra="forbid")

    r: Rank = 8
    lora_alpha: Alpha | None = None
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    target_modules: Names | None = None
    target_parameters: list[str] | None = None
    exclude_modules: Names | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: Names | None = None
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, Alpha] = {}
    use_rslora: bool = False
    bias: Literal["none", "all", "lora_only"] = "none"
    lora_bias: bool = False
    modules_to_save: list[str] | None = None
    fan_in_fan_out: bool = False
    task_type: Literal["CAUSAL_LM"] = "CAUSAL_LM"
    init_lora_weights: bool | Literal["gaussian", "orthogonal", "pissa", "olora"] = True
    use_dora: bool = False
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    ensure_weight_tying: bool = False

    def needing_values(self) -> list[str]:
        """The settings for which peft must see the base model's weights, or can't build on the meta device."""
        names = [name for name in ("use_dora", "trainable_token_indices", "ensure_weight_tying") if getattr(self, name)]
        if self.init_lora_weights not in (True, "gaussian"):
            names.append("init_lora_weights")
        return names


def read_settings(lora_rank: int, lora: Any) -> Settings:
    """The recipe's two arguments as one."""
    if type(lora_rank) is not int or lora_rank < 0:
        raise st.UsageError(f"task_args.lora_rank must be a whole number, 0 or more, not {lora_rank!r}.")
    if lora is None:
        lora = {}
    if not isinstance(lora, Mapping):
        raise st.UsageError(f'task_args.lora should look like {{"r": 8, "lora_alpha": 16}}, not {lora!r}.')
    if lora_rank and lora.get("r", lora_rank) != lora_rank:
        raise st.UsageError(f"task_args: lora_rank is {lora_rank}, and lora.r is {lora['r']}. Set lora_rank to 0.")
    _check_keys(lora)
    try:
        return Settings.model_validate({"r": lora_rank or 8, **lora})
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        faults = dict.fromkeys(fault["msg"] for fault in error.errors() if fault["loc"][0] == key)
        raise st.UsageError(f"task_args.lora.{key} is {lora[key]!r}. {', or: '.join(faults)}.") from None


def _check_keys(lora: Mapping[str, Any]) -> None:
    for key in lora:
        if key in Settings.model_fields:
            continue
        if key in {field.name for field in dataclasses.fields(_peft().LoraConfig)}:
            raise st.UsageError(
                f"task_args.lora: the recipe doesn't take peft's {key}. Remove it, or add the adapters in a `build` of "
                "your own."
            )
        raise st.UsageError(f"task_args.lora has no setting {key!r}. {_hint(f'{key}', Settings.model_fields)}")


def add_lora(model: Any, settings: Settings) -> Any:
    """`model` inside a PeftModel."""
    peft = _peft()
    given = deepcopy(settings.model_dump(exclude_unset=True, exclude_none=True))
    defaults: dict[str, Any] = {"task_type": "CAUSAL_LM", "lora_alpha": 2 * settings.r}
    if settings.target_modules is None and not settings.target_parameters:
        defaults["target_modules"] = lora_targets(model)
    layers = [name for name, _ in model.named_modules()]
    _require_matches("modules_to_save", settings.modules_to_save, layers)
    _require_matches("target_parameters", settings.target_parameters, [name for name, _ in model.named_parameters()])
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out is set to")  # peft sets it right by itself
            adapted = peft.get_peft_model(model, peft.LoraConfig(**defaults | given))
    except (ValueError, TypeError, IndexError) as error:
        _require_matches("target_modules", settings.target_modules, layers)
        raise st.UsageError(f"task_args.lora doesn't fit the model. peft says: {error}") from None
    # peft is content if any one target matches. It has by now turned those among fused experts into parameters.
    if isinstance(settings.target_modules, list):
        _require_matches("target_modules", sorted(adapted.active_peft_config.target_modules), layers)
    for layer in adapted.modules():
        if type(layer).__name__ == "ParamWrapper":  # which an older peft doesn't have
            from scaletrain.recipes.language.experts import ShardableParamWrapper

            layer.__class__ = ShardableParamWrapper
    return adapted


def _require_matches(key: str, wanted: list[str] | str | None, names: list[str]) -> None:
    if not isinstance(wanted, list):
        return
    for ending in wanted:
        if not any(f".{name}".endswith(f".{ending}") for name in names):
            endings = {".".join(name.split(".")[-1 - ending.count(".") :]) for name in names}
            choices = sorted(choice for choice in endings if choice and not choice.isdigit())
            raise st.UsageError(f"task_args.lora.{key}: the model has no {ending!r}. {_hint(ending, choices)}")


def _hint(name: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(choices), n=1, cutoff=0.8)
    if close:
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(choices)}."


def lora_targets(model: Any) -> list[str] | str:
    """peft's choice, spelt out, since it finds none for Mixtral if left to itself. Otherwise, its usual one."""
    listed = _peft().utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model.config.model_type, ())
    layers = [(name.rpartition(".")[2], layer) for name, layer in model.named_modules()]
    if isinstance(listed, str) or any(name in listed for name, _ in layers):
        return deepcopy(listed)
    names = {name for name, layer in layers if not list(layer.children())}  # peft can't adapt a layer's wrapper
    targets: list[str] | str = "all-linear"
    if {"q_proj", "v_proj"} <= names:
        targets = ["q_proj", "v_proj"]
    elif "mamba" in model.config.model_type:  # it computes with its other layers' weights, and never calls them
        targets = sorted(names.intersection(["in_proj", "x_proj"]))
    log.info("peft lists no LoRA targets for %s, so they are: %s.", model.config.model_type, targets)
    return targets


def _peft() -> Any:
    try:
        import peft
    except ImportError:
        raise st.UsageError("LoRA needs the `recipes` extra, or: pip install peft") from None
    return peft
