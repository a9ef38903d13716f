"""The state of bitsandbytes' Adam, such as HF Trainer's `paged_adamw_8bit`, as torch's Adam keeps it."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from scaletrain.checkpoint.imported.source import Stored

WRAPPER = "__bnb_optimizer_quant_state__"  # its state_dict puts the tensors under this key


def as_torch_moments(state: Mapping[str, Any]) -> dict[str, Any]:
    """Any other optimizer's state comes back as it is."""
    if not {"state1", "state2"} <= state.keys():
        return dict(state)
    moments = {"step": state["step"]}
    for number, slot in ((1, "exp_avg"), (2, "exp_avg_sq")):
        stored = moments[slot] = state[f"state{number}"]
        if f"absmax{number}" in state:
            read = partial(_dequantized, stored, state[f"qmap{number}"], state[f"absmax{number}"])
            moments[slot] = Stored(stored.shape, read)
        elif f"qmap{number}" in state:  # scaled as a whole, as early versions could
            return dict(state)
    return moments


def _dequantized(codes: Stored, table: Stored, scales: Stored, start: int, stop: int) -> torch.Tensor:
    """Each block of codes has one scale. The block's size is a power of two, and has changed between versions."""
    block = 2 ** math.ceil(math.log2(math.prod(codes.shape) / scales.shape[0]))
    blocks = torch.arange(start, stop) // block
    return table()[codes.read_range(start, stop).long()] * scales()[blocks]
