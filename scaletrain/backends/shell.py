"""Makes a part's modules fit for DDP, FSDP or DeepSpeed to wrap."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from scaletrain.backends.parts import Part


class Shell(nn.Module):
    """What a backend wraps: its forward is the whole loss function, so users call their own modules freely."""

    def __init__(self, part: Part) -> None:
        super().__init__()
        self.members = nn.ModuleList(part.modules)
        parameters = part.parameters()
        for index, name in enumerate(part.loose):
            self.register_parameter(f"loose{index}", parameters[name])

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


def keep_recurrent_weights_in_place(part: Part) -> None:
    """On a GPU, `flatten_parameters` moves a recurrent layer's weights out of the memory that the engine updates."""
    for module in part.titles:
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters = _do_nothing  # type: ignore[method-assign]
            # cuDNN then copies them for each call, and would advise calling that method every time.
            warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


def _do_nothing() -> None:
    pass


def match_norm_inputs(shell: Shell, device: torch.device) -> None:
    """Let norm layers with 16-bit weights take fp32 inputs on a CPU, as autocast does on a GPU."""
    if device.type != "cpu":
        return
    for module in shell.modules():
        if isinstance(module, nn.LayerNorm | nn.GroupNorm) and module.weight is not None:
            module.register_forward_pre_hook(_cast_inputs_to_weight)


def _cast_inputs_to_weight(norm: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    return tuple(tensor.to(norm.weight.dtype) for tensor in inputs)
