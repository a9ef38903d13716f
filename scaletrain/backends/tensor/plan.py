"""Finds the linear layers that tensor parallelism splits, from a model's `tensor_plan` or from transformers' own."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from scaletrain.config.backends import BACKENDS
from scaletrain.errors import UsageError, suggest
from scaletrain.task import Model, describe
from scaletrain.torch_internals import parameter_table


@dataclass(frozen=True)
class Style:
    """How a linear layer is split."""

    dim: int  # of its weight: 0 cuts the output's features, and 1 the input's
    whole: bool  # whether it takes and gives whole activations, so that it needs no partner

    @property
    def gives_slice(self) -> bool:
        return self.dim == 0 and not self.whole

    @property
    def takes_slice(self) -> bool:
        return self.dim == 1 and not self.whole


STYLES = {
    "colwise": Style(0, whole=False),
    "rowwise": Style(1, whole=False),
    "colwise_gather_output": Style(0, whole=True),
    "rowwise_split_input": Style(1, whole=True),
}
_OLDER_NAMES = {"colwise_rep": "colwise_gather_output", "rowwise_rep": "rowwise_split_input"}
# These need nothing: embeddings are sharded over all ranks, and the gradients of unsplit layers are always summed.
_UNSPLIT = {"embedding_rowwise", "embedding_colwise", "replicate", "replicated_with_grad_allreduce"}

Plan = dict[str, Style]  # by the path of an nn.Linear in its model


def check_backend(size: int, backend: str) -> None:
    """Refuse a backend that can't hold slices."""
    if size > 1 and backend in BACKENDS and BACKENDS[backend].engine != "fsdp":
        raise UsageError(
            f"parallel.tensor doesn't run on the backend {backend}. Set backend to fsdp, hsdp or fsdp-offload."
        )


def plan_models(
    specs: Mapping[str, Model], modules: Mapping[str, nn.Module], quantized: Collection[str], size: int
) -> dict[str, Plan]:
    """The plan of each model that has one. A teacher takes its source's. `quantized` has weights' full names."""
    if size == 1:
        return {}
    plans = {name: plan_model(name, modules[name], spec.tensor_plan, size, quantized) for name, spec in specs.items()}
    for name, spec in specs.items():
        if spec.follows and spec.tensor_plan is None:
            plans[name] = _teachers_plan(modules[name], spec.follows, plans)
    if not any(plans.values()):
        raise UsageError(
            f"parallel.tensor is {size}, but no model has a plan that says which layers to split. Give one, as in "
            'st.Model(..., tensor_plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}).'
        )
    return plans


def plan_model(
    name: str, model: nn.Module, given: Mapping[str, str] | None, size: int, quantized: Collection[str] = ()
) -> Plan:
    """The layers of one model that `size` ranks split, by the plan that is `given`, or else by the model's own."""
    if given is None:
        styles = _own_styles(model)
    else:
        styles = _given_styles(name, model, given)
    modules = dict(model.named_modules())
    plan: Plan = {}
    for path, style_name in styles.items():
        title = f"{name}/{path}"
        if style_name in _UNSPLIT:
            continue
        style = STYLES.get(_OLDER_NAMES.get(style_name, style_name))
        if style is None:
            raise UsageError(
                f"parallel.tensor: the plan gives {title} the style {style_name!r}, which is none of "
                f"{', '.join(STYLES)}. Give the model a tensor_plan with only those."
            )
        for layer_path, layer in _linear_layers(path, modules.get(path), style):
            if f"{name}/{layer_path}.weight" in quantized:
                raise UsageError(
                    f"parallel.tensor can't split {title}, which is quantized. Turn `quantize` off, or give the model "
                    "tensor_plan={} to leave it whole."
                )
            if _is_plain_linear(layer):
                _check_width(title, layer, modules[path.rpartition(".")[0]], style, size)
                plan[layer_path] = style
            elif given is not None or not style.whole:  # transformers' head may be wrapped, and can stay whole
                raise UsageError(
                    f"parallel.tensor splits only plain nn.Linear layers, but the plan names {title}, which is "
                    f"{_kind_of(layer)}. Give the model a tensor_plan without it."
                )
    return plan


def _teachers_plan(teacher: nn.Module, follows: str, plans: Mapping[str, Plan]) -> Plan:
    """It may follow a submodule, and lack some of that one's layers."""
    styles: dict[str, Style] = {}
    for name, plan in plans.items():
        styles |= {f"{name}.{path}": style for path, style in plan.items()}
    paths = [path for path, layer in teacher.named_modules() if _is_plain_linear(layer)]
    return {path: styles[f"{follows}.{path}"] for path in paths if f"{follows}.{path}" in styles}


def _own_styles(model: nn.Module) -> dict[str, str]:
    """transformers writes `*` for a layer's number, and lists layers that only some configs have."""
    styles = {}
    for prefix, module in model.named_modules():
        own_plan = getattr(type(module), "tp_plan", None) and module.tp_plan
        if not isinstance(own_plan, Mapping):
            continue
        for path, _ in (*module.named_modules(), *module.named_parameters()):
            style = own_plan.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", path))
            if style:
                styles[f"{prefix}.{path}".lstrip(".")] = style
    return styles


def _given_styles(name: str, model: nn.Module, given: Any) -> dict[str, str]:
    if not isinstance(given, Mapping) or not all(isinstance(pattern, str) for pattern in given):
        raise UsageError(
            f'tensor_plan of the model {name!r} should look like {{"blocks.*.up": "colwise"}}, but is '
            f"{describe(given)}."
        )
    paths = [path for path, _ in model.named_modules() if path]
    styles: dict[str, str] = {}
    for pattern, word in given.items():
        if not isinstance(word, str):
            raise UsageError(
                f"tensor_plan gives {pattern!r} a {type(word).__name__}. Write the style as text, such as 'colwise' "
                f"for ColwiseParallel(). Choose from: {', '.join(STYLES)}."
            )
        style = word.strip().lower()
        matches = [path for path in paths if fnmatchcase(path, pattern)]
        if not matches:
            hint = _hint_for(pattern, paths)
            raise UsageError(f"tensor_plan: {pattern!r} matches no layer of the model {name!r}. {hint}")
        for path in matches:
            if styles.setdefault(path, style) != style:
                raise UsageError(f"tensor_plan makes {name}/{path} both {styles[path]} and {style}. Keep one of them.")
    return styles


def _hint_for(pattern: str, paths: Collection[str]) -> str:
    """A plan that is copied from another model's often has a prefix too few or too many."""
    names = pattern.split(".")
    for first in range(len(names)):
        tail = ".".join(names[first:])
        if any(fnmatchcase(path, tail) for path in paths):
            return f"Did you mean {tail!r}?"
        if any(fnmatchcase(path, f"*.{tail}") for path in paths):
            return f"A pattern must match a layer's full name. Did you mean {'*.' + tail!r}?"
    return suggest(pattern, dict.fromkeys(re.sub(r"\b\d+\b", "*", path) for path in paths))


def _linear_layers(path: str, module: Any, style: Style) -> Iterator[tuple[str, Any]]:
    """The layer itself or, under peft's LoRA, its base and the adapters' factor that has the dimension that is cut."""
    if not hasattr(module, "lora_A") or any(module.use_dora.values()):
        yield path, module
        return
    yield f"{path}.base_layer", module.base_layer
    factor = ("lora_B", "lora_A")[style.dim]
    for adapter, layer in getattr(module, factor).items():
        yield f"{path}.{factor}.{adapter}", layer


def _is_plain_linear(layer: Any) -> bool:
    """A parametrization, such as spectral norm, needs the whole weight."""
    if not isinstance(layer, nn.Linear) or type(layer).forward is not nn.Linear.forward:
        return False
    return "weight" in parameter_table(layer) and "forward" not in vars(layer)


def _kind_of(layer: Any) -> str:
    if layer is None:
        return "a parameter"
    if hasattr(layer, "lora_A"):
        return "a layer with DoRA"
    if isinstance(layer, nn.Linear):
        return f"a {type(layer).__name__} with a forward or a weight of its own making"
    return f"a {type(layer).__name__}"


def _check_width(title: str, layer: nn.Linear, parent: nn.Module, style: Style, size: int) -> None:
    if style == STYLES["colwise_gather_output"]:  # the output is padded, for a vocabulary of any size
        return
    width = layer.weight.shape[style.dim]
    head_width = getattr(parent, "head_dim", None)
    if style.gives_slice and isinstance(head_width, int) and width % head_width == 0:
        heads = width // head_width
        if heads % size:
            raise UsageError(
                f"parallel.tensor: {size} doesn't divide the {heads} head(s) of {title}. Set a size that does."
            )
    if width % size:
        side = ("output", "input")[style.dim]
        raise UsageError(
            f"parallel.tensor: {size} doesn't divide the {width} {side} features of {title}. Set a size that does, or "
            "give the model a tensor_plan without that layer and its partners."
        )
