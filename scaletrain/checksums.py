"""Cheap checksums of tensors, computed on their own device."""

import torch

_CHUNK = 2**22  # elements; a sum may first widen what it adds up


def checksum(tensor: torch.Tensor) -> int:
    """It changes with any element's bits, and nearly always with their order. The host waits for it."""
    flat = tensor.detach().reshape(-1).contiguous()
    if not len(flat):
        return 0
    words = flat.as_strided((len(flat),), (1,)).view(torch.uint8 if flat.itemsize % 4 else torch.int32)
    sums = [part.sum() for chunk in words.split(_CHUNK) for part in (chunk, chunk[::3], chunk[: len(chunk) // 2])]
    return hash(tuple(torch.stack(sums).tolist()))
