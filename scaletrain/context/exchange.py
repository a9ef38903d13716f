"""The exchanges between the slices of a sequence, with their gradients.

Attention follows DeepSpeed's Ulysses: the ranks trade their positions of all heads for all positions of some heads.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from scaletrain.context.slices import Slices
from scaletrain.errors import UsageError

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass
class Exchange:
    """Connects this rank with the others that run the same micro-batch.

    Attributes:
        group: The process group for tensors on `device`.
        control: One of the same ranks for the host's numbers, whose messages don't wait for the device.
        in_attention: Whether the code that runs now has whole sequences, and some of the heads.
        own_draws: How often this rank has drawn random numbers that the others don't share.
        may_recompute: Whether the backward may repeat a call that the forward has made differently for slices.
        makes_whole_masks: Whether transformers makes the masks, and so makes the same on every rank.
        has_whole_loss: Whether a model has computed the loss of the whole sequences, on every rank.
    """

    slices: Slices
    group: Any
    control: Any
    device: torch.device
    waiting: Callable[[], AbstractContextManager[None]] = nullcontext  # surrounds each wait for the other ranks
    in_attention: bool = False
    own_draws: int = 0
    may_recompute: bool = False
    makes_whole_masks: bool = False
    has_whole_loss: bool = False

    def compare(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's `numbers`."""
        own = torch.tensor([numbers] * self.slices.ranks, dtype=torch.int64, device="cpu")
        table = torch.empty_like(own)
        with self.waiting():
            dist.all_to_all_single(table, own, group=self.control)
        rows: list[list[int]] = table.tolist()
        return rows

    def sum(self, number: Tensor) -> Tensor:
        """Of every rank's, with gradients."""
        one_each = [1] * self.slices.ranks
        return self._trade(number.expand(self.slices.ranks), one_each, one_each).sum()

    def gather(self, tensor: Tensor, dim: int) -> Tensor:
        """All slices, joined along `dim`. The gradient of each is the sum of what the ranks find for it."""
        slices = self.slices
        own = tensor.movedim(dim, 0)
        copies = own.expand(slices.ranks, *own.shape).flatten(0, 1)
        return self._to_whole(copies).movedim(0, dim).contiguous()

    def attention(self, attend: Attend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """`attend` on whole sequences. All four tensors are (rows, heads, positions, width)."""
        ranks = self.slices.ranks
        heads = query.shape[1]
        if heads % ranks:
            raise UsageError(
                f"parallel.context: {ranks} ranks can't share an attention's {heads} heads. Set a size that divides "
                "the number of heads, or with parallel.tensor, the heads that it leaves each rank."
            )
        unit = math.gcd(query.shape[-1], key.shape[-1], value.shape[-1])  # where they are equal, only `cat` copies
        parts = [self._by_rank(_as_autocast_would(states), unit) for states in (query, key, value)]
        units = [part.shape[3] for part in parts]
        joined = self._to_whole(torch.cat(parts, dim=3).flatten(0, 1))  # one message for all three
        del parts

        whole = []
        for part, states in zip(joined.split(units, dim=2), (query, key, value), strict=True):
            by_head = part.reshape(*part.shape[:2], -1, states.shape[-1])
            whole.append(by_head.permute(1, 2, 0, 3))
        self.in_attention = True
        try:
            output = attend(*whole)
        finally:
            self.in_attention = False

        by_rank = self._to_slices(output.permute(2, 0, 1, 3)).unflatten(0, (ranks, -1))
        return by_rank.permute(2, 1, 0, 3, 4).flatten(2, 3).transpose(1, 2)

    def _by_rank(self, states: Tensor, unit: int) -> Tensor:
        """From (rows, heads, positions, width) to (ranks, positions, rows, pieces of a rank's heads, `unit`)."""
        ranks = self.slices.ranks
        copies = ranks // math.gcd(ranks, states.shape[1])
        if copies > 1:  # the query heads of several ranks share a key head
            states = states.repeat_interleave(copies, dim=1)
        by_rank = states.unflatten(1, (ranks, -1)).permute(1, 3, 0, 2, 4)
        return by_rank.reshape(*by_rank.shape[:3], -1, unit)

    def _to_whole(self, tensor: Tensor) -> Tensor:
        return self._trade(tensor, [self.slices.size] * self.slices.ranks, self.slices.sizes)

    def _to_slices(self, tensor: Tensor) -> Tensor:
        return self._trade(tensor, self.slices.sizes, [self.slices.size] * self.slices.ranks)

    def _trade(self, tensor: Tensor, sent: list[int], received: list[int]) -> Tensor:
        with self.waiting():
            result: Tensor = _AllToAll.apply(tensor, sent, received, self.group)
        return result


class _AllToAll(torch.autograd.Function):
    """Sends each rank some rows of a tensor. The gradient goes back the same way."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        result = tensor.new_empty(sum(received), *tensor.shape[1:])
        dist.all_to_all_single(result, tensor.contiguous(), received, sent, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(gradient, *ctx.way_back), None, None, None


def is_exchange(node: Any) -> bool:
    """Whether other slices' gradients enter this rank's graph at an autograd node."""
    return hasattr(node, "way_back")


def _as_autocast_would(states: Tensor) -> Tensor:
    """A rotary embedding leaves queries and keys in fp32, which would double the message."""
    kind = states.device.type
    if torch.is_autocast_enabled(kind) and states.dtype != torch.float64:
        return states.to(torch.get_autocast_dtype(kind))
    return states
