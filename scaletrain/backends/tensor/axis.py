"""The collectives of a tensor group, with their backwards.

The group minimises the mean of its ranks' losses, which are equal, and each collective's backward is its exact adjoint.
So inside a region the ranks' gradients differ, and their mean is the true one. That holds for whatever the model does
between two split layers: no parameter there, such as a norm over each head, has to be known to us.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import BackwardCFunction

from scaletrain.distributed.world import World


class TensorAxis:
    """This rank's place in its tensor group. The methods are differentiable to any order."""

    def __init__(self, world: World) -> None:
        self.rank = world.mesh.tensor_rank
        self.size = world.mesh.tensor_size
        self.group = world.tensor_group
        self.device = world.device
        self._stopwatch = world.stopwatch
        self.in_step = False  # whether the group's ranks are known to run the same code on the same inputs

    def own(self, whole: torch.Tensor, dim: int) -> torch.Tensor:
        """A view of this rank's slice."""
        width = whole.shape[dim] // self.size
        return whole.narrow(dim, self.rank * width, width)

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        with self._waiting():
            return _Sum.apply(values, self)

    def join(self, values: torch.Tensor, dim: int, same_gradient: bool = False) -> torch.Tensor:
        """All ranks' slices, end to end. With `same_gradient` on every rank, the backward needs no collective."""
        with self._waiting():
            return _Join.apply(values, dim, same_gradient, self)

    def made(self, node: Any) -> bool:
        """Whether an autograd node is that of `sum` or `join`."""
        return isinstance(node, BackwardCFunction) and getattr(node, "axis", None) is self

    def _waiting(self) -> AbstractContextManager[None]:
        """Waiting for a slower rank is not this one's work. A compiled graph can't leave that out."""
        if torch.compiler.is_compiling():
            return nullcontext()
        return self._stopwatch.paused()


class _Sum(torch.autograd.Function):
    """An all-reduce."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, axis: TensorAxis) -> torch.Tensor:
        ctx.axis = axis
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=axis.group)
        if torch.compiler.is_compiling():  # torch 2.11 drops the gradient of an output that was written in place
            return total.clone()
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.axis.sum(gradient), None


class _Join(torch.autograd.Function):
    """An all-gather."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, dim: int, same_gradient: bool, axis: TensorAxis) -> torch.Tensor:
        ctx.dim = dim
        ctx.same_gradient = same_gradient
        ctx.axis = axis
        slices = [values.new_empty(values.shape) for _ in range(axis.size)]
        dist.all_gather(slices, values.contiguous(), group=axis.group)
        return torch.cat(slices, dim)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        axis = ctx.axis
        if ctx.same_gradient:
            return axis.own(gradient, ctx.dim) * axis.size, None, None, None
        return axis.own(axis.sum(gradient), ctx.dim), None, None, None
