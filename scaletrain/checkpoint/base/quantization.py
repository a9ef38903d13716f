"""A weight matrix in bitsandbytes' 4-bit or 8-bit form."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch

from scaletrain.errors import UsageError

Quantization = Literal["nf4", "8bit"]

_BLOCK = 64  # elements that share a scale in NF4


@dataclass(frozen=True)
class Quantized:
    """Quantizing what `values` gives changes nothing, so a checkpoint may hold those in its place."""

    kind: Quantization
    shape: torch.Size
    codes: torch.Tensor
    scales: torch.Tensor

    def values(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        functional = bitsandbytes().functional
        if self.kind == "8bit":
            return functional.int8_vectorwise_dequant(self.codes, self.scales).to(dtype)
        state = functional.QuantState(self.scales, self.shape, blocksize=_BLOCK, quant_type="nf4", dtype=dtype)
        return functional.dequantize_4bit(self.codes, state).view(self.shape)


def room_for(shape: tuple[int, ...], kind: Quantization, device: torch.device) -> Quantized:
    """Memory for what `quantize` makes of a matrix of this shape."""
    numel = math.prod(shape)
    if kind == "8bit":
        codes = torch.empty(shape, dtype=torch.int8, device=device)
        scales = shape[0]
    else:
        codes = torch.empty(math.ceil(numel / 2), 1, dtype=torch.uint8, device=device)
        scales = math.ceil(numel / _BLOCK)
    return Quantized(kind, torch.Size(shape), codes, torch.empty(scales, dtype=torch.float32, device=device))


def quantize(matrix: torch.Tensor, kind: Quantization) -> Quantized:
    """`matrix` has a row for each output, as nn.Linear's weight has."""
    functional = bitsandbytes().functional
    matrix = matrix.detach().contiguous()
    if kind == "8bit":
        codes, scales, _ = functional.int8_vectorwise_quant(matrix.to(torch.float16, copy=True))
        return Quantized(kind, matrix.shape, codes, scales)
    codes, state = functional.quantize_4bit(matrix.float(), blocksize=_BLOCK, quant_type="nf4")
    return Quantized(kind, matrix.shape, codes, state.absmax)


def rounded(weight: torch.Tensor, kind: Quantization, transposed: bool) -> torch.Tensor:
    """The values that a quantized layer computes with. A `transposed` weight has a column for each output."""
    if transposed:
        return quantize(weight.T, kind).values().T.contiguous()
    return quantize(weight, kind).values()


def bitsandbytes() -> Any:
    try:
        import bitsandbytes
    except ImportError:
        raise UsageError("A quantized model needs bitsandbytes: pip install bitsandbytes") from None
    return bitsandbytes
