"""The forward of a linear layer of which each rank of a tensor group computes a slice."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from scaletrain.backends.tensor.axis import TensorAxis
from scaletrain.backends.tensor.leaks import mark_slice
from scaletrain.backends.tensor.plan import Style

PASSES_CALLS_ON = True  # so `called_by_task` looks at whoever called this module


class SplitLayer:
    """One planned `nn.Linear`. The module keeps its class and its attributes.

    Attributes:
        slices: Its parameters, if the engine gathers only this rank's slices of them. Otherwise they are whole.
        joined: Its whole parameters by attribute, while every rank runs it whole. Otherwise None.
        stands_alone: Whether no other split layer's slices are around it, as for a head.
    """

    def __init__(self, title: str, module: nn.Linear, style: Style, axis: TensorAxis) -> None:
        self.title = title
        self.module = module
        self.style = style
        self.slices: list[torch.Tensor] = []
        self.joined: dict[str, torch.Tensor] | None = None
        self.stands_alone = False
        self.outputs = module.weight.shape[0]
        self._axis = axis

    def cut_dims(self) -> dict[str, int]:
        """By attribute, the dimension along which a parameter may be stored in equal slices."""
        if self.style.dim == 1:
            return {"weight": 1}
        if self.outputs % self._axis.size:
            return {}
        if self.module.bias is None:
            return {"weight": 0}
        return {"weight": 0, "bias": 0}

    def plain(self, input: torch.Tensor) -> torch.Tensor:
        """The whole layer. Whole parameters are lent to it, as they are to the task's code."""
        joined = self.joined or {}
        return F.linear(input, joined.get("weight", self.module.weight), joined.get("bias", self.module.bias))

    def join(self) -> None:
        """All-gather the slices, which the engine must have gathered, and run whole from now on."""
        self.joined = {}
        if self.slices:
            self.joined = {key: self._axis.join(getattr(self.module, key), dim) for key, dim in self.cut_dims().items()}

    def split(self, input: torch.Tensor) -> torch.Tensor:
        if self.style.dim == 0:
            return self._colwise(input)
        return self._rowwise(input)

    def _colwise(self, input: torch.Tensor) -> torch.Tensor:
        weight: torch.Tensor = self.module.weight
        bias: torch.Tensor | None = self.module.bias
        width = math.ceil(self.outputs / self._axis.size)
        if not self.slices:
            own = slice(self._axis.rank * width, (self._axis.rank + 1) * width)
            weight = weight[own]
            if bias is not None:
                bias = bias[own]
        output = F.linear(input, weight, bias)
        if not self.style.whole:
            if not torch.compiler.is_compiling():
                mark_slice(output, self.title)
            return output
        if self.outputs % self._axis.size == 0:
            return self._axis.join(output, -1, self.stands_alone)
        padded = F.pad(output, (0, width - output.shape[-1]))
        return self._axis.join(padded, -1, self.stands_alone)[..., : self.outputs].contiguous()

    def _rowwise(self, input: torch.Tensor) -> torch.Tensor:
        weight: torch.Tensor = self.module.weight
        if not self.slices:
            weight = self._axis.own(weight, 1)
        if self.style.whole:
            input = self._axis.own(input, -1)
        output = self._axis.sum(F.linear(input, weight))
        if self.module.bias is None:
            return output
        return output + self.module.bias.to(output.dtype)
