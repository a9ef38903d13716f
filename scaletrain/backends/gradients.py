"""Arithmetic on the gradients that one rank holds: their norm, and scaling and clipping them for a step."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist

from scaletrain.distributed.world import World
from scaletrain.torch_internals import foreach_mul_, foreach_norm


def local_norm(tensors: Sequence[torch.Tensor], norm_type: float, device: torch.device) -> torch.Tensor:
    """The norm of `tensors` taken together, as one element on `device`."""
    dense = []
    for tensor in tensors:
        if tensor.is_sparse:
            tensor = tensor.coalesce().values()
        if tensor.numel():
            dense.append(tensor)
    if not dense:
        return torch.zeros(1, device=device)
    norms = torch.stack(foreach_norm(dense, norm_type))
    norm = torch.linalg.vector_norm(norms, norm_type, keepdim=True)
    return norm.to(device, non_blocking=True)


def sharded_norm(pieces: Iterable[torch.Tensor], norm_type: float, world: World) -> torch.Tensor:
    """The norm of all ranks' `pieces` taken together, as one element. Those in 16 bits are summed in 32."""
    exact = []
    for piece in pieces:
        if piece.itemsize < 4 and piece.numel():
            piece = torch.linalg.vector_norm(piece, norm_type, dtype=torch.float32)
        exact.append(piece)
    norm = local_norm(exact, norm_type, world.device)
    if world.size == 1:
        return norm
    norms = norm.new_zeros(world.size)
    norms[world.rank] = norm[0]
    dist.all_reduce(norms)
    return torch.linalg.vector_norm(norms, norm_type, keepdim=True)


def step_scaled(
    optimizer: torch.optim.Optimizer, tensors: Sequence[torch.Tensor], factor: float, clip_value: float | None
) -> None:
    """Multiply the gradients of `tensors` by `factor`, clamp their elements to `clip_value`, and step."""
    scale_gradients(tensors, factor, clip_value)
    optimizer.step()


def scale_gradients(tensors: Sequence[torch.Tensor], factor: float, clip_value: float | None) -> None:
    if factor != 1:
        gradients = [tensor.grad for tensor in tensors if tensor.grad is not None]
        if gradients:
            foreach_mul_(gradients, factor)
    if clip_value is not None:
        _clamp_gradients(tensors, clip_value)


def _clamp_gradients(tensors: Sequence[torch.Tensor], limit: float) -> None:
    for tensor in tensors:
        if tensor.grad is None:
            continue
        if tensor.grad.is_sparse:
            tensor.grad = tensor.grad.coalesce()
            tensor.grad.values().clamp_(-limit, limit)
        else:
            tensor.grad.clamp_(-limit, limit)
