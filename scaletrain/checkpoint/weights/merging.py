"""Merges LoRA adapters into their base model's weights, one tensor at a time.

The plan is noted while the model is at hand, so that the export needs neither peft nor transformers.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from scaletrain.checkpoint.weights.adapters import in_an_adapter, plain_name
from scaletrain.checkpoint.weights.export_plan import Addition, Merged, MergePlan
from scaletrain.checkpoint.weights.libraries import adapter_configs, base_model, is_transformers


class _Unmergeable(Exception):
    pass


def plan_merge(module: Any) -> MergePlan:
    """Which of the module's tensors make each of the base model's, with the adapters that are active."""
    state = {name: value for name, value in module.state_dict(keep_vars=True).items() if torch.is_tensor(value)}
    names = {id(tensor): name for name, tensor in reversed(state.items())}  # a tied tensor gets its first name
    base = base_model(module)
    tensors: dict[str, Merged] = {}
    for name, tensor in base.state_dict(keep_vars=True).items():
        if id(tensor) in names and not in_an_adapter(module, name):
            tensors[plain_name(name)] = Merged(source=names[id(tensor)])
    try:
        _require_lora(module)
        for path, layer in reversed(list(base.named_modules(remove_duplicate=False))):  # inner wrappers first
            prefix = plain_name(f"{path}.").removesuffix("token_adapter.")
            for key, tensor in _replacements(layer):
                tensors[prefix + key] = Merged(source=names[id(tensor)])
            for key, addition in _additions(path, layer, names):
                if prefix + key not in tensors:
                    raise _Unmergeable(f"the adapter of {path} adds to a {key}, which the layer doesn't have")
                tensors[prefix + key].additions.append(addition)
    except _Unmergeable as reason:
        return MergePlan(obstacle=str(reason))
    return _with_head_tied_or_not(base, tensors)


def switches(module: Any) -> list[tuple[Any, ...]]:
    """What a plan depends on and a task may change: each layer's active adapters, and their scales."""
    if not adapter_configs(module):
        return []
    layers = [layer for layer in module.modules() if hasattr(layer, "lora_embedding_A")]
    return [(list(layer.active_adapters), dict(layer.scaling), _is_bypassed(layer)) for layer in layers]


def _is_bypassed(layer: Any) -> bool:
    return bool(layer.merged or layer.disable_adapters)


def _require_lora(module: Any) -> None:
    for name, config in adapter_configs(module).items():
        if config.peft_type != "LORA":
            raise _Unmergeable(f"the adapter {name!r} is not LoRA")


def _replacements(layer: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """`modules_to_save` trains a copy of a layer in its place."""
    if type(layer).__name__ != "ModulesToSaveWrapper":
        return
    for adapter in layer.active_adapters[:1]:
        if adapter in layer.modules_to_save:
            yield from layer.modules_to_save[adapter].state_dict(keep_vars=True).items()


def _additions(path: str, layer: Any, names: dict[int, str]) -> Iterator[tuple[str, Addition]]:
    """What a layer's adapters add, each with the name of the layer's tensor that gets it."""
    if type(layer).__name__ == "TrainableTokensLayer":
        for adapter in layer.active_adapters:
            rows = names[id(layer.trainable_tokens_delta[adapter])]
            yield "weight", Addition(kind="rows", b=rows, rows=layer.token_indices[adapter])
    if not hasattr(layer, "lora_embedding_A"):
        return
    if _is_bypassed(layer):
        raise _Unmergeable(f"the adapters of {path} are turned off, or merged already")
    for adapter in layer.active_adapters:
        if adapter not in layer.scaling:
            continue
        kind = _kind(path, layer, adapter)
        if adapter in layer.lora_embedding_A:
            a, b = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
        else:
            a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        addition = Addition(kind=kind, a=names[id(a)], b=names[id(b)], scaling=layer.scaling[adapter])
        if layer.use_dora.get(adapter):
            addition.magnitude = names[id(layer.lora_magnitude_vector[adapter].weight)]
        yield getattr(layer, "parameter_name", "weight"), addition
        if layer.lora_bias.get(adapter):
            yield "bias", Addition(kind="bias", b=names[id(layer.lora_B[adapter].bias)], scaling=addition.scaling)


def _kind(path: str, layer: Any, adapter: str) -> Any:
    """How the product of an adapter's two matrices lies in its layer's weight."""
    variant = type(getattr(layer, "lora_variant", {}).get(adapter)).__name__
    if variant != "NoneType" and not variant.startswith("Dora"):
        raise _Unmergeable(f"{path} has peft's {variant}")
    if layer.use_dora.get(adapter) and len(layer.active_adapters) > 1:
        raise _Unmergeable(f"{path} has DoRA among several active adapters")
    title = type(layer).__name__
    wraps_parameter = hasattr(layer, "parameter_name")
    if wraps_parameter and layer.num_experts > 1:
        if getattr(layer, "_did_swap_in_out_features", False):
            return "experts"
        return "transposed experts"
    if title == "Embedding":
        return "transposed"
    is_convolution = title in ("Conv1d", "Conv2d", "Conv3d") and layer.get_base_layer().groups == 1
    if not (title == "Linear" or wraps_parameter or is_convolution):
        raise _Unmergeable(f"{path} is a {type(layer.get_base_layer()).__name__} with an adapter")
    if getattr(layer, "fan_in_fan_out", False):
        return "transposed"
    return "plain"


def _with_head_tied_or_not(base: Any, tensors: dict[str, Merged]) -> MergePlan:
    """`from_pretrained` wants a tied head once. An adapter on the head or on the embedding alone unties the two."""
    if not is_transformers(base) or not getattr(base.config.get_text_config(), "tie_word_embeddings", False):
        return MergePlan(tensors=tensors)
    paths = {layer: plain_name(f"{path}.weight") for path, layer in base.named_modules()}
    head = paths.get(base.get_output_embeddings())
    if head is None:
        return MergePlan(tensors=tensors)
    embedding = paths.get(base.get_input_embeddings(), "")
    if tensors.get(head) != tensors.get(embedding):
        return MergePlan(tensors=tensors, unties=True)
    return MergePlan(tensors={name: tensor for name, tensor in tensors.items() if name != head})


def merge(tensor: Merged, read: Callable[[str], torch.Tensor]) -> torch.Tensor:
    """The merged values, in fp32. `read` gives a tensor of the module."""
    values = read(tensor.source).float()
    for addition in tensor.additions:
        b = read(addition.b).float()
        if addition.kind == "rows":
            values = values.index_copy(0, torch.tensor(addition.rows), b)
        elif addition.kind == "bias":
            values = values + addition.scaling * b
        else:
            values = values + addition.scaling * _product(addition.kind, read(addition.a).float(), b, values.shape)
        if addition.magnitude:
            values = _with_magnitude(values, read(addition.magnitude).float(), addition.kind == "transposed")
    return values.contiguous()


def _product(kind: str, a: torch.Tensor, b: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    if kind == "plain":
        return (b.flatten(1) @ a.flatten(1)).view(shape)
    if kind == "transposed":
        return (b @ a).T
    experts = shape[0]
    product = torch.einsum("ore,eri->eoi", b.view(len(b), -1, experts), a.view(experts, -1, a.shape[-1]))
    if kind == "experts":
        return product
    return product.mT


def _with_magnitude(values: torch.Tensor, magnitude: torch.Tensor, transposed: bool) -> torch.Tensor:
    """DoRA keeps the direction of each output's weights, and learns their norm."""
    if transposed:
        return _with_magnitude(values.T, magnitude, transposed=False).T
    rows = values.flatten(1)
    return (rows * (magnitude.view(-1, 1) / rows.norm(dim=1, keepdim=True))).view(values.shape)
