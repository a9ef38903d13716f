"""Notes a traced step's calls of attention, whose heads the axes have to divide."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from scaletrain.tools.metering.meter import Meter


class AttentionCall(NamedTuple):
    """One call of `scaled_dot_product_attention`."""

    heads: int
    sliced: bool  # tensor parallelism would leave each rank some of the heads
    bytes: int  # of its queries, keys, values and output


class AttentionCalls(TorchFunctionMode):
    """Appends to `calls` while it is active."""

    def __init__(self, calls: list[AttentionCall], meter: Meter) -> None:
        super().__init__()
        self._calls = calls
        self._meter = meter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        out = func(*args, **kwargs)
        if func is F.scaled_dot_product_attention:
            inputs = [*args[:3], *(kwargs[name] for name in ("query", "key", "value") if name in kwargs)]
            values = sum(tensor.numel() for tensor in [*inputs, out])
            heads = out.shape[1] if out.ndim == 4 else 1
            self._calls.append(AttentionCall(heads, self._meter.is_sliced(out), values * out.itemsize))
        return out
