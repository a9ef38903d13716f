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


def sharder(
    setting: Setting, mesh: Mesh, half_weights: bool, offloaded: bool, kept_whole: set[nn.Parameter]
) -> Callable[..., Any]:
    """`fully_shard`, with the arguments that all units of an engine have in common."""
    precision = MixedPrecisionPolicy()
    if half_weights:
        precision = MixedPrecisionPolicy(setting.dtype, torch.float32, cast_forward_inputs=False)
    offload = OffloadPolicy()
    if offloaded:
        offload = CPUOffloadPolicy(pins_memory(setting.world.device))
    return partial(
        fully_shard,
        mesh=_device_mesh(mesh, setting.world),
        mp_policy=precision,
        offload_policy=offload,
        ignored_params=kept_whole,
    )


def _device_mesh(mesh: Mesh, world: World) -> DeviceMesh:
    axes = mesh.parameter_axes()
    shape = tuple(axes.values())
    create = partial(init_device_mesh, world.device.type, shape, mesh_dim_names=tuple(axes))
    return world.shared(("mesh", shape), create)


def shard_piece(name: str, sharded: torch.Tensor, shape: tuple[int, ...], mesh: Mesh) -> Piece:
    """FSDP gives each rank the same number of rows, until they run out."""
    rows = shape[0]
    rows_per_rank = math.ceil(rows / mesh.shard_size)
    first_row = min(mesh.shard_rank * rows_per_rank, rows)
    start = first_row * math.prod(shape[1:])
    view = local_shard(sharded).detach().view(-1)
    return Piece(name, VALUE, start, view, shape, mesh.replicate_rank, mesh.replicate_size)
