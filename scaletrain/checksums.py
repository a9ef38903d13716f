"""Cheap checksums of tensors, computed on their own device."""

import torch

_WIDTH = 1021  # a prime, so that a tensor's own rows don't line up with these
_CHUNK = _WIDTH * 4096  # elements; a sum may first widen what it adds up


def checksum(tensor: torch.Tensor) -> int:
    """It changes with any element's bits, and with their order. The host waits for it."""
    flat = tensor.detach().reshape(-1).contiguous()
    if not len(flat):
        return 0
    words = flat.as_strided((len(flat),), (1,)).view(torch.uint8 if flat.itemsize % 4 else torch.int32)
    return hash(tuple(torch.stack([_of_chunk(chunk) for chunk in words.split(_CHUNK)]).tolist()))


def _of_chunk(words: torch.Tensor) -> torch.Tensor:
    """Two elements that trade places differ in their row or their column, and each of those has its own weight."""
    rows = len(words) // _WIDTH
    table = words[: rows * _WIDTH].view(rows, _WIDTH)
    sums = torch.cat([words[rows * _WIDTH :].long(), table.sum(0), table.sum(1)])
    places = torch.arange(1, len(sums) + 1, device=words.device)
    weights = places**4 % (2**31 - 1) * 2 + 1
    return (sums * weights).sum()
