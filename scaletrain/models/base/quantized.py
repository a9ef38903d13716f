"""Linear layers whose frozen weights are kept quantized, as QLoRA has them. Every rank holds those whole."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from scaletrain.checkpoint.base.quantization import Quantization, Quantized, bitsandbytes, quantize, room_for
from scaletrain.checksums import checksum
from scaletrain.errors import UsageError
from scaletrain.task import Model

log = logging.getLogger("scaletrain")

_KINDS: dict[str, Quantization] = {"nf4": "nf4", "4bit": "nf4", "8bit": "8bit"}
_BITS = {"nf4": 4.5, "8bit": 8}


class QuantizedWeight:
    """One layer's weight. It is neither parameter nor buffer, so that no engine casts, shards or broadcasts it."""

    def __init__(self, kind: Quantization, shape: tuple[int, ...], transposed: bool) -> None:
        self.kind = kind
        self.shape = shape
        self.transposed = transposed  # it has a column for each output, as in transformers' Conv1D
        self._outputs_first = shape[::-1] if transposed else shape
        self.matrix: Any = None  # a Quantized, once it is reserved
        self.product = torch.compiler.disable(_Product.apply)

    @property
    def numel(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def nbytes(self) -> float:
        """With the scales, but for the few of 8bit."""
        return self.numel * _BITS[self.kind] / 8

    def reserve(self, device: torch.device) -> None:
        """Ahead of all loading. Made among its large temporaries, these would keep that memory from being reused."""
        self.matrix = room_for(self._outputs_first, self.kind, device)

    def leave_blank(self) -> None:
        """For the tools that trace a step without values."""
        self.matrix = _Blank(self._outputs_first)

    def take(self, values: torch.Tensor) -> None:
        if self.transposed:
            values = values.T
        made = quantize(values.to(self.matrix.codes.device), self.kind)
        self.matrix.codes.copy_(made.codes.view_as(self.matrix.codes))
        self.matrix.scales.copy_(made.scales)

    def values(self) -> torch.Tensor:
        """What the layer computes with, in fp32 and in the shape of the parameter that it had."""
        if self.transposed:
            return self.matrix.values().T
        return self.matrix.values()

    def checksum(self) -> int:
        return hash((checksum(self.matrix.codes), checksum(self.matrix.scales)))


class QuantizedLinear(nn.Module):
    """What a frozen linear layer becomes. It keeps its bias, hooks and other attributes."""

    quantized: QuantizedWeight
    bias: nn.Parameter | None

    @property
    def weight(self) -> torch.Tensor:
        """A copy, for the models that compute with a layer's weight and don't call the layer."""
        return self.quantized.values()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if torch.is_autocast_enabled(inputs.device.type):
            inputs = inputs.to(torch.get_autocast_dtype(inputs.device.type))
        outputs = self.quantized.product(inputs, self.quantized.matrix)
        if self.bias is None:
            return outputs
        return outputs + self.bias.to(outputs.dtype)


class _Product(torch.autograd.Function):
    """Dequantizes again in the backward, so that the graph keeps no full-size weight."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, matrix: Quantized) -> torch.Tensor:
        ctx.matrix = matrix
        return F.linear(inputs, matrix.values(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient @ ctx.matrix.values(gradient.dtype), None


class _Blank:
    """Stands in for the quantized values where only shapes and memory matter."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape

    def values(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.zeros(self._shape, dtype=dtype)


def check_quantizing(specs: Mapping[str, Model]) -> None:
    """What can be checked before any model is built."""
    followed = {spec.follows for spec in specs.values()}
    for name, spec in specs.items():
        if spec.quantize is None:
            continue
        if not isinstance(spec.quantize, str) or spec.quantize not in _KINDS:
            raise UsageError(f'quantize of the model {name!r} should be "nf4", "4bit" or "8bit": {spec.quantize!r}.')
        if spec.follows or name in followed:
            raise UsageError(f"The model {name!r} is a teacher or has one, so it can't be quantized. Remove quantize.")
        bitsandbytes()


def quantize_blocks(name: str, model: nn.Module, blocks: Sequence[nn.Module], kind: str) -> dict[str, QuantizedWeight]:
    """Convert the blocks' frozen linear layers. Returns their weights by name, which have no values yet."""
    in_blocks = {module for block in blocks for module in block.modules()}
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    weights = {}
    for path, layer in model.named_modules():
        if layer in in_blocks and _is_plain_frozen_linear(layer) and uses[id(layer.weight)] == 1:
            weights[f"{path}.weight"] = _convert(layer, _KINDS[kind])
    if not weights:
        raise UsageError(
            f"The blocks of the model {name!r} have no frozen linear layer to quantize, and a quantized weight can't "
            "train. Add LoRA adapters, or remove quantize."
        )
    count = sum(weight.numel for weight in weights.values())
    others = sum(parameter.numel() for parameter in model.parameters())
    log.info("%s has %s weights in %s, whole on every rank, and %s others.", name, f"{count:,}", kind, f"{others:,}")
    return weights


def _is_plain_frozen_linear(layer: Any) -> bool:
    """A subclass may compute anything with its weight."""
    if type(layer) is not nn.Linear and not _is_conv1d(layer):
        return False
    return isinstance(layer.weight, nn.Parameter) and not layer.weight.requires_grad


def _is_conv1d(layer: nn.Module) -> bool:
    """GPT-2's linear layer."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def _convert(layer: Any, kind: Quantization) -> QuantizedWeight:
    weight = QuantizedWeight(kind, tuple(layer.weight.shape), transposed=_is_conv1d(layer))
    del layer.weight
    layer.__class__ = QuantizedLinear
    layer.quantized = weight
    return weight
