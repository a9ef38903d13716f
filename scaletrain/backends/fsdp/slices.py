"""Under tensor parallelism, FSDP shards and gathers only this rank's slice of each split layer in a block."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from scaletrain.backends.fsdp.sharding import mesh_for, shard_piece
from scaletrain.backends.parts import Part, Setting
from scaletrain.pieces import Columns, Piece
from scaletrain.torch_internals import DisableTorchFunctionSubclass, foreach_mul_, parameter_table


class Slices:
    """Making one replaces the parameters of the split layers in `blocks` with this rank's slices.

    Any other split layer, such as a head or a tied one, keeps its whole parameters, and takes its slice when it runs.

    Attributes:
        dims: By parameter name, the dimension that is cut.
        blocks: Those with a slice. They are sharded among the ranks that run the same slice, along `mesh`.
    """

    def __init__(
        self, part: Part, blocks: Sequence[nn.Module], sharded: Mapping[str, torch.Tensor], setting: Setting
    ) -> None:
        self.mesh = mesh_for(setting)
        self.dims: dict[str, int] = {}
        self.blocks: list[Any] = []
        self._part = part
        self._split = setting.split
        self._world = setting.world
        self._repeated: list[str] = []  # the other parameters of `blocks`, which each rank of a tensor group has
        names = {id(parameter): name for name, parameter in sharded.items()}
        for block in blocks:
            in_block = [names[id(parameter)] for parameter in block.parameters() if id(parameter) in names]
            dims = self._dims_in(block, names)
            repeated = [name for name in in_block if name not in dims]
            # Where little of a block is split, as beside experts, holding the rest on each rank would cost too much.
            if _elements(sharded, dims) > self.mesh.tensor_size * _elements(sharded, repeated):
                self.dims |= dims
                self.blocks.append(block)
                self._repeated += repeated
        for name, dim in self.dims.items():
            module, key = part.homes[name]
            parameter_table(module)[key] = self._cut(sharded[name], dim)

    def _dims_in(self, block: nn.Module, names: Mapping[int, str]) -> dict[str, int]:
        holders: Counter[int] = Counter()  # by parameter, how many layers have it
        for module in block.modules():
            holders.update(map(id, module.parameters(recurse=False)))
        dims: dict[str, int] = {}
        for module in block.modules():
            if module not in self._split.layers:
                continue
            cut = {id(getattr(module, key)): dim for key, dim in self._split.layers[module].cut_dims().items()}
            if all(identity in names and holders[identity] == 1 for identity in cut):
                dims |= {names[identity]: dim for identity, dim in cut.items()}
        return dims

    def _cut(self, whole: torch.Tensor, dim: int) -> nn.Parameter:
        own = whole.detach().chunk(self.mesh.tensor_size, dim)[self.mesh.tensor_rank]
        values = torch.empty(own.shape, dtype=own.dtype, device=own.device)
        if not self._part.meta:  # untouched memory costs nothing
            values.copy_(own)
        return nn.Parameter(values, whole.requires_grad)

    def hand_over(self, gathered: Mapping[str, torch.Tensor]) -> None:
        """Tell the layers which tensors FSDP gathers their slices into."""
        for name in self.dims:
            module, _ = self._part.homes[name]
            self._split.layers[module].slices.append(gathered[name])

    def piece(self, name: str, sharded: torch.Tensor, shape: tuple[int, ...]) -> Piece:
        """This rank's piece of a parameter in `blocks`, whose whole has this `shape`."""
        rank = self.mesh.tensor_rank
        size = self.mesh.tensor_size
        if name not in self.dims:
            piece = shard_piece(name, sharded, shape, self.mesh)
            return replace(piece, replica=piece.replica * size + rank, replicas=piece.replicas * size)
        if self.dims[name] == 1:
            piece = shard_piece(name, sharded, shape, self.mesh)
            return replace(piece, columns=Columns(rank, size, shape[1] // size))
        piece = shard_piece(name, sharded, tuple(sharded.shape), self.mesh)
        return replace(piece, start=piece.start + rank * sharded.numel(), shape=shape)

    def join(self, name: str, gathered: torch.Tensor) -> torch.Tensor:
        """The whole parameter, from the group's slices. Gradients reach them through it."""
        module, key = self._part.homes[name]
        joined = self._split.layers[module].joined
        if joined:
            return joined[key]
        with DisableTorchFunctionSubclass():
            return self._split.axis.join(gathered, self.dims[name])

    def finish_gradients(self, shards: Mapping[str, torch.Tensor]) -> None:
        """Take the mean over the tensor group, which FSDP leaves out in these blocks.

        A slice's gradient is on one rank alone. Averaging the others also gives every rank the same bits.
        """
        size = self.mesh.tensor_size
        of_slices = _gradients(shards, list(self.dims))
        if of_slices:
            foreach_mul_(of_slices, 1 / size)
        repeated = _gradients(shards, self._repeated)
        if not repeated:
            return
        message = torch.cat(repeated).to(self._world.device) / size
        dist.all_reduce(message, group=self._world.tensor_group)
        means = message.to(repeated[0].device).split([len(gradient) for gradient in repeated])
        for gradient, mean in zip(repeated, means, strict=True):
            gradient.copy_(mean)


def _elements(parameters: Mapping[str, torch.Tensor], names: Iterable[str]) -> int:
    return sum(parameters[name].numel() for name in names)


def _gradients(shards: Mapping[str, torch.Tensor], names: Sequence[str]) -> list[torch.Tensor]:
    gradients = [shards[name].grad for name in names if name in shards]
    return [gradient for gradient in gradients if gradient is not None and gradient.numel()]
