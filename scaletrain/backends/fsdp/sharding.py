"""How FSDP lays parameters out over the mesh, and which piece of each that leaves on this rank."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from scaletrain.backends.parts import Setting
from scaletrain.config.backends import BACKENDS
from scaletrain.distributed.device import pins_memory
from scaletrain.distributed.mesh import Mesh
from scaletrain.distributed.world import World
from scaletrain.pieces import VALUE, Piece
from scaletrain.torch_internals import local_shard


def mesh_for(setting: Setting) -> Mesh:
    """The world's mesh, with a replicate axis if the backend has one."""
    world = setting.world
    if BACKENDS[setting.config.name].hybrid:
        return world.mesh.hybrid(setting.config.group_size, world.local_size)
    return world.mesh


def sharder(setting: Setting, half_weights: bool, offloaded: bool, kept_whole: set[nn.Parameter]) -> Callable[..., Any]:
    """`fully_shard`, with the arguments that all units of an engine have in common."""
    precision = MixedPrecisionPolicy()
    if half_weights:
        precision = MixedPrecisionPolicy(setting.dtype, torch.float32, cast_forward_inputs=False)
    offload = OffloadPolicy()
    if offloaded:
        offload = CPUOffloadPolicy(pins_memory(setting.world.device))
    return partial(
        fully_shard,
        mp_policy=precision,
        offload_policy=offload,
        ignored_params=kept_whole,
    )


def device_mesh(mesh: Mesh, world: World) -> DeviceMesh:
    """The ranks among which FSDP shards. With a tensor axis, they are those that run the same slice as this one."""
    axes = mesh.parameter_axes()
    names = tuple(axes)
    if mesh.tensor_size > 1:
        axes["tensor"] = mesh.tensor_size
    shape = tuple(axes.values())
    create = partial(init_device_mesh, world.device.type, shape, mesh_dim_names=tuple(axes))
    all_ranks = world.shared(("mesh", *axes.items()), create)
    if mesh.tensor_size > 1:
        return all_ranks[names]
    return all_ranks


def shard_piece(name: str, sharded: torch.Tensor, shape: tuple[int, ...], mesh: Mesh) -> Piece:
    """FSDP gives each rank the same number of rows, until they run out."""
    rows = shape[0]
    rows_per_rank = math.ceil(rows / mesh.shard_size)
    first_row = min(mesh.shard_rank * rows_per_rank, rows)
    start = first_row * math.prod(shape[1:])
    view = local_shard(sharded).detach().view(-1)
    return Piece(name, VALUE, start, view, shape, mesh.replicate_rank, mesh.replicate_size)
