"""Cheap checksums of tensors, computed on their own device."""

import torch

_WIDTH = 1021  # a prime, so that a tensor's own rows don't line up with these
_CHUNK = _WIDTH * 4096  # elements; a sum may first widen what it adds up


def checksum(tensor: torch.Tensor) -> int:
    """It changes with any element's bits, and with their order. The host waits for it."""
    flat = tensor.detach().reshape(-1).contiguous()
    if len(flat) == 0:
        return 0
    # A tensor of one element counts as contiguous with any stride, but viewing it as another dtype needs a stride of 1.
    flat = flat.as_strided((len(flat),), (1,))
    if flat.itemsize % 4 == 0:
        words = flat.view(torch.int32)
    else:
        words = flat.view(torch.uint8)
    chunk_checksums = torch.stack([_chunk_checksum(chunk) for chunk in words.split(_CHUNK)])
    return hash(tuple(chunk_checksums.tolist()))


def _chunk_checksum(words: torch.Tensor) -> torch.Tensor:
    """Two elements that trade places differ in their row or their column, and each of those has its own weight."""
    rows = len(words) // _WIDTH
    table = words[: rows * _WIDTH].view(rows, _WIDTH)
    remainder = words[rows * _WIDTH :]
    sums = torch.cat([remainder.long(), table.sum(0), table.sum(1)])

    positions = torch.arange(1, len(sums) + 1, device=words.device)
    scrambled = positions**4 % (2**31 - 1)
    odd_weights = scrambled * 2 + 1
    return (sums * odd_weights).sum()
