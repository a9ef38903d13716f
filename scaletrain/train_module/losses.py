"""Calls the user's loss and count functions on one micro-batch, and checks what they return."""

import math
from collections import UserDict
from typing import Any

import torch

from scaletrain.data.dealing import MicroBatch
from scaletrain.errors import UsageError
from scaletrain.task import Context, CountFunction, LossFunction, describe
from scaletrain.torch_internals import tree_map_only


class Cache(UserDict[str, Any]):
    """Holds values without their graph, which belongs to an update that is over by the time they are read."""

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):  # the usual case, and much quicker
            self.data[key] = value.detach()
        else:
            self.data[key] = tree_map_only(torch.Tensor, torch.Tensor.detach, value)


def call_loss(function: LossFunction, batch: Any, ctx: Context) -> torch.Tensor:
    """The micro-batch's loss, as an fp32 scalar."""
    loss = function(batch, ctx)
    is_one_number = isinstance(loss, torch.Tensor) and loss.numel() == 1
    if not (is_one_number and loss.is_floating_point()):
        found = describe(loss)
        if is_one_number:
            found = f"a {loss.dtype} tensor"
        raise UsageError(
            f"{_name(function)} should return a scalar tensor, the mean over the micro-batch, but it returned {found}."
        )
    if loss.ndim:
        loss = loss.reshape(())
    return loss.float()


def call_count(function: CountFunction | None, micro: MicroBatch) -> float:
    """How much of the global batch `micro` stands for."""
    if micro.filler:
        return 0.0
    if function is None:
        return len(micro.indices)
    count = function(micro.content)
    if count is None:
        return len(micro.indices)
    try:
        number = float(count)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"{_name(function)} should return one number, but it returned {describe(count)}.") from None
    if not 0 <= number < math.inf:
        raise UsageError(f"{_name(function)} should return a count from 0 up, but it returned {number}.")
    return number


def _name(function: Any) -> str:
    return f"{getattr(function, '__qualname__', 'The function')}()"
