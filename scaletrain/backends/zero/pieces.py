"""Finds this rank's piece of each parameter in the memory that DeepSpeed has laid out."""

from collections.abc import Mapping

import torch
from torch import nn

from scaletrain.backends.zero.internals import Partitions
from scaletrain.distributed.world import World
from scaletrain.pieces import VALUE, Piece


class ZeroPieces:
    """A trainable parameter's piece is a range of a flat fp32 partition. Frozen ones are sharded at stage 3 only.

    `originals` are the weights from before DeepSpeed rounded them to 16 bits, if it did. The pieces get those values.
    """

    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        shapes: Mapping[str, tuple[int, ...]],
        originals: Mapping[str, torch.Tensor],
        partitions: Partitions,
        stage: int,
        world: World,
    ) -> None:
        self.values: dict[str, Piece] = {}
        self.ranges: dict[int, list[tuple[str, slice]]] = {}  # by a flat partition's id: whose range lies where in it
        self._rounded: list[tuple[torch.Tensor, torch.Tensor]] = []  # a frozen weight's working shard, and its piece
        self._partitions = partitions
        for name, parameter in parameters.items():
            original = originals.get(name)
            if parameter.requires_grad:
                view, start = self._master_range(name, parameter, original)
                self.values[name] = Piece(name, VALUE, start, view, shapes[name])
            elif stage == 3:
                view, start = self._frozen_range(parameter, original)
                self.values[name] = Piece(name, VALUE, start, view, shapes[name])
            else:
                if original is not None:
                    parameter.data = original.to(world.device)
                self.values[name] = Piece.whole(name, parameter, world.rank, world.size)

    def publish(self) -> None:
        """Copy the pieces to the parameters that the forward uses."""
        self._partitions.publish()
        for working, exact in self._rounded:
            working.copy_(exact)

    def _master_range(
        self, name: str, parameter: torch.Tensor, original: torch.Tensor | None
    ) -> tuple[torch.Tensor, int]:
        flat, held, start = self._partitions.master(parameter)
        view = torch.empty(0)
        if flat is not None:
            view = flat.detach()[held]
        view = nn.Parameter(view, requires_grad=False)  # so that a write through its `.data` is noticed
        if view.numel():
            self.ranges.setdefault(id(flat), []).append((name, held))
        if original is not None:
            view.copy_(original.view(-1)[start : start + len(view)])
        return view, start

    def _frozen_range(self, parameter: torch.Tensor, original: torch.Tensor | None) -> tuple[torch.Tensor, int]:
        working, start = self._partitions.working_shard(parameter)
        if original is None or working.dtype == original.dtype:
            return working, start
        # A frozen weight has no master copy, and checkpoints must not round it.
        exact = original.view(-1)[start : start + len(working)].to("cpu", copy=True)
        self._rounded.append((working, exact))
        return exact, start
