"""`F.batch_norm` with the statistics of all ranks' inputs, differentiable to any order."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from scaletrain.errors import UsageError


@dataclass(frozen=True)
class Peers:
    """The ranks that make one call of a layer together."""

    title: str  # of the layer
    group: Any
    announce: Callable[[str], None]  # precedes each collective
    filler: bool  # whether this rank's micro-batch is one

    def sum(self, values: torch.Tensor, purpose: str) -> torch.Tensor:
        """Over the ranks that don't run a filler."""
        self.announce(f"sums the {purpose} of {self.title}")
        total = values.clone()
        if self.filler:
            total.zero_()
        dist.all_reduce(total, group=self.group)
        return total

    def received(self, gradient: torch.Tensor) -> torch.Tensor:
        """A filler has no part in the statistics, so it gets no gradient through them."""
        if self.filler:
            return gradient * 0  # which keeps its graph, and so its collectives, the same as the others'
        return gradient


def batch_norm(
    peers: Peers,
    input: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    """The arguments after `peers` are torch's, names included."""
    if not training:
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    count, mean, variance = _statistics(input.detach(), peers)
    if _values_per_channel(input) <= 1:  # otherwise there are enough, and the host need not wait to see that
        total = int(count)
        if total == 1:
            raise UsageError(
                f"{peers.title} gets one value for each channel from all ranks together, and BatchNorm needs more. "
                "Choose sizes that leave no example alone in a round of micro-batches, or st.Data(..., drop_last=True)."
            )
        if total == 0:
            return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)

    if running_mean is not None and running_var is not None:
        # Through `.data`, since torch's own update doesn't count as a write to what an earlier call has saved.
        running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.data.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)

    dtype = _statistics_dtype(input)
    weight, bias = (_cast(tensor, dtype) for tensor in (weight, bias))
    return _Normalize.apply(input, weight, bias, count.to(dtype), mean.to(dtype), variance.to(dtype), eps, peers)


def _statistics(input: torch.Tensor, peers: Peers) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The number of values in a channel, and each channel's mean and biased variance, over all ranks."""
    own_count = _values_per_channel(input)
    # In float64, the mean square less the squared mean keeps all of float32's digits.
    sums = torch.zeros(3, input.shape[1], dtype=torch.float64, device=input.device)
    if own_count:
        variance, mean = torch.var_mean(input.to(_statistics_dtype(input)), _other_dims(input), correction=0)
        sums[0] = own_count
        sums[1] = own_count * mean.double()
        sums[2] = own_count * (variance.double() + mean.double().square())
    counts, total, squares = peers.sum(sums, "statistics")
    mean = total / counts
    return counts[0], mean, (squares / counts - mean.square()).clamp(min=0)


class _Normalize(torch.autograd.Function):
    """Saves only its input, as torch's kernel does. Its backward includes the paths through the statistics."""

    @staticmethod
    def forward(
        ctx: Any,
        input: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        count: torch.Tensor,
        mean: torch.Tensor,
        variance: torch.Tensor,
        eps: float,
        peers: Peers,
    ) -> torch.Tensor:
        ctx.save_for_backward(input, weight, count, mean, variance)
        ctx.eps = eps
        ctx.peers = None
        if input.requires_grad:
            ctx.peers = peers
        return F.batch_norm(input, mean, variance, weight, bias, training=False, eps=eps)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        input, weight, count, mean, variance = ctx.saved_tensors
        peers = ctx.peers
        dims = _other_dims(input)
        values = input.to(mean.dtype)
        gradient = gradient.to(mean.dtype)

        centred = values - _by_channel(mean, input)
        if peers and torch.is_grad_enabled():  # a gradient penalty, which differentiates the statistics once more
            moments = _Sum.apply(torch.stack([centred.sum(dims), centred.square().sum(dims)]), peers, "moments") / count
            centred = centred - _by_channel(moments[0], input)
            variance = moments[1] - moments[0].square()
        scale = torch.rsqrt(variance + ctx.eps)
        of_bias = gradient.sum(dims)
        of_weight = (gradient * centred).sum(dims) * scale

        of_input = None
        if peers:
            means = peers.received(_Sum.apply(torch.stack([of_bias, of_weight]), peers, "gradients")) / count
            of_input = torch.addcmul(gradient, centred, _by_channel(-means[1] * scale, input))
            if weight is not None:
                scale = scale * weight
            of_input = ((of_input - _by_channel(means[0], input)) * _by_channel(scale, input)).to(input.dtype)

        gradients: list[torch.Tensor | None] = [None] * len(ctx.needs_input_grad)
        for place, result in enumerate((of_input, of_weight, of_bias)):
            if ctx.needs_input_grad[place]:
                gradients[place] = result
        return tuple(gradients)


class _Sum(torch.autograd.Function):
    """An all-reduce whose backward is one too."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, peers: Peers, purpose: str) -> torch.Tensor:
        ctx.peers = peers
        ctx.purpose = purpose
        return peers.sum(values, purpose)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        total = _Sum.apply(gradient, ctx.peers, f"derivatives of the {ctx.purpose}")
        return ctx.peers.received(total), None, None


def _statistics_dtype(input: torch.Tensor) -> torch.dtype:
    return torch.promote_types(input.dtype, torch.float32)


def _cast(tensor: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor | None:
    if tensor is None:
        return None
    return tensor.to(dtype)


def _other_dims(input: torch.Tensor) -> list[int]:
    """All but the channels'."""
    return [0, *range(2, input.ndim)]


def _values_per_channel(input: torch.Tensor) -> int:
    return math.prod(input.shape[dim] for dim in _other_dims(input))


def _by_channel(values: torch.Tensor, input: torch.Tensor) -> torch.Tensor:
    """One value for each channel, shaped to broadcast over `input`."""
    return values.reshape(-1, *[1] * (input.ndim - 2))
