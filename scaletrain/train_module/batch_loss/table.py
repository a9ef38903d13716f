"""The whole global batch's outputs on every rank, and the way of their gradient back to each micro-batch."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist

from scaletrain.data.batches import LocalBatch
from scaletrain.distributed.world import World
from scaletrain.train_module.batch_loss.outputs import Columns, is_differentiable, layout_of, require_one_layout


class Table:
    """All ranks' rows in the global batch's order. Making one is a collective.

    The ranks of a group have the same rows, and its first rank's are taken.

    Args:
        own: The outputs of each of this rank's micro-batches.
    """

    def __init__(self, own: Sequence[Columns], batch: LocalBatch, world: World) -> None:
        self._world = world
        indices = [micro.keys[: micro.size] for micro in batch.micro_batches]
        layouts = [layout_of(columns) for columns in own]
        everyone = world.per_group.all_gather((indices, layouts))
        all_layouts = list(chain.from_iterable(theirs for _, theirs in everyone))
        require_one_layout(all_layouts)
        self.layout = all_layouts[0]

        places = _places([list(chain.from_iterable(theirs)) for theirs, _ in everyone], batch.whole.keys)
        own_places = torch.tensor(places[world.mesh.data_rank], dtype=torch.int64, device="cpu")
        self._places = own_places.to(world.device, non_blocking=True).split([len(some) for some in indices])
        self._shares = [micro.share for micro in batch.micro_batches]
        size = sum(map(len, places))
        self.columns = {name: self._gathered([columns[name] for columns in own], size) for name in self.layout}
        self._gradients: Columns = {}  # of the columns that the loss depends on

    def rows(self, name: Any, slot: int) -> torch.Tensor:
        return self.columns[name][self._places[slot]]

    def joined_to(self, first: Columns) -> Columns:
        """The columns for the loss. Its backward goes on into the `first` micro-batch, and leaves the others' here."""
        joined = {}
        for name, column in self.columns.items():
            if is_differentiable(column):
                # Other micro-batches may have a graph where this one has none.
                leaf = column.detach().requires_grad_()
                joined[name] = _Join.apply(leaf, first[name], partial(self._keep_gradient, name, first[name].shape))
            else:
                joined[name] = column.clone()
        return joined

    def surrogate_loss(self, columns: Columns, slot: int) -> torch.Tensor:
        """A number whose gradient for a later micro-batch's `columns` is that of the whole batch's loss."""
        total = torch.zeros((), device=self._world.device)
        for name in self._gradients:
            gradient = self._gradient(name, slot, columns[name].shape)
            total = total + (columns[name] * gradient.conj()).sum().real.float()
        return total

    def _keep_gradient(self, name: Any, shape: torch.Size, gradient: torch.Tensor) -> torch.Tensor:
        # Each rank takes an equal part of the loss, for the parameters that it uses. A row is in one group alone.
        self._gradients[name] = gradient * self._world.mesh.loss_size
        return self._gradient(name, 0, shape)

    def _gradient(self, name: Any, slot: int, shape: torch.Size) -> torch.Tensor:
        places = self._places[slot]
        if not len(places):  # a filler
            return self._gradients[name].new_zeros(shape)
        return self._gradients[name][places] * self._shares[slot]  # the slices' add up to the row's

    def _gathered(self, own: Sequence[torch.Tensor], size: int) -> torch.Tensor:
        column = own[0].new_zeros(size, *own[0].shape[1:])
        for places, rows in zip(self._places, own, strict=True):
            if len(places) and self._world.per_group.speaks:
                column[places] = rows.detach()
        if self._world.size > 1 and column.numel():
            dist.all_reduce(column.view(-1).view(torch.uint8))  # as bytes, which keeps every bit of any dtype
        return column


class _Join(torch.autograd.Function):
    """Has the values of `column`, and passes the gradient that `route` picks from its own on to `rows`."""

    @staticmethod
    def forward(ctx: Any, column: torch.Tensor, rows: torch.Tensor, route: Callable[[Any], Any]) -> torch.Tensor:
        ctx.route = route
        return column.clone()  # the loss may change it in place

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor, None]:
        return None, ctx.route(gradient), None


def _places(by_rank: Sequence[Sequence[int]], order: Sequence[int]) -> list[list[int]]:
    """Where each rank's examples lie among all that were loaded. `order` may have more, and may repeat an example."""
    holders = defaultdict(list)
    for rank, indices in enumerate(by_rank):
        for row, index in enumerate(indices):
            holders[index].append((rank, row))
    places = [[0] * len(indices) for indices in by_rank]
    filled = 0
    for index in order:
        if holders[index]:
            rank, row = holders[index].pop()
            places[rank][row] = filled
            filled += 1
    assert not any(holders.values()), "a micro-batch has an example that the global batch lacks"
    return places
