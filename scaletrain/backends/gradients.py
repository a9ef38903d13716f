"""Arithmetic on the gradients that one rank holds: their norm, and scaling and clipping them for a step."""

from collections.abc import Sequence

import torch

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


def step_scaled(
    optimizer: torch.optim.Optimizer, tensors: Sequence[torch.Tensor], factor: float, clip_value: float | None
) -> None:
    """Multiply the gradients of `tensors` by `factor`, clamp their elements to `clip_value`, and step."""
    if factor != 1:
        gradients = [tensor.grad for tensor in tensors if tensor.grad is not None]
        if gradients:
            foreach_mul_(gradients, factor)
    if clip_value is not None:
        _clamp_gradients(tensors, clip_value)
    optimizer.step()


def _clamp_gradients(tensors: Sequence[torch.Tensor], limit: float) -> None:
    for tensor in tensors:
        if tensor.grad is None:
            continue
        if tensor.grad.is_sparse:
            tensor.grad = tensor.grad.coalesce()
            tensor.grad.values().clamp_(-limit, limit)
        else:
            tensor.grad.clamp_(-limit, limit)
