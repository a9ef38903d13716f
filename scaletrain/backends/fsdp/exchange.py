"""The one collective that an FSDP update needs beside FSDP's own."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from scaletrain.distributed.world import World


def exchange(
    used: torch.Tensor, norm: torch.Tensor, unsharded_gradients: list[torch.Tensor], world: World
) -> tuple[torch.Tensor, torch.Tensor]:
    """In one all-reduce: sum `used`, all-gather every rank's `norm`, and average `unsharded_gradients` in place."""
    ranks_after = world.size - world.rank - 1
    parts = [used, F.pad(norm, (world.rank, ranks_after))]
    parts += [gradient.flatten() / world.size for gradient in unsharded_gradients]
    message = torch.cat(parts)
    dist.all_reduce(message)
    used, norms, *means = message.split([len(part) for part in parts])
    for gradient, mean in zip(unsharded_gradients, means, strict=True):
        gradient.copy_(mean.view(gradient.shape))
    return used, norms
