"""Makes a short micro-batch to test with."""

from copy import copy
from dataclasses import replace
from typing import NamedTuple

import torch

from scaletrain.context.slices import Slices
from scaletrain.data.dealing import MicroBatch
from scaletrain.train_module.losses import Miscount

_EDGE = 2  # positions from each end of a slice
_MOST_ROWS = 8  # the test keeps every layer's output for each, logits too
IGNORED = -100  # torch's label for none


class Sample(NamedTuple):
    """A shortened micro-batch, which all ranks test alike."""

    micro: MicroBatch
    keys: tuple[str, ...]  # those that are cut
    unnamed: list[str]  # others of the same length
    miscount: Miscount | None = None


def shortened(micro: MicroBatch) -> MicroBatch:
    """Its whole sequences, with only the positions at the ends of each slice.

    Those show what crosses between slices, and they have a prompt or padding where the slices do. One more position
    makes the sample's slices uneven. The second slice starts at the nearest position with a label, which a loss that
    shifts would lose. No value is made up, so the keys agree with each other as they do in the data.
    """
    micro = _first_rows(micro)
    assert micro.slices is not None
    slices = micro.slices
    kept = {_EDGE}
    start = 0
    for size in slices.sizes:
        kept.update(range(start, start + _EDGE), range(start + size - _EDGE, start + size))
        start += size
    positions = torch.tensor(sorted(kept))
    second = Slices(len(positions), 1, slices.ranks).start
    labelled = _labelled_positions(micro)
    if len(labelled):
        positions[second] = labelled[(labelled - positions[second]).abs().argmin()]

    content = copy(micro.uncut)
    for key in slices.keys:
        content[key] = content[key][:, positions]
    for key in unnamed_sequences(micro):
        for dim in _dims_of_positions(key, content[key], slices.length):
            content[key] = content[key].index_select(dim, positions.to(content[key].device))
    return replace(micro.unsliced(), content=content, filler=False)


def _labelled_positions(micro: MicroBatch) -> torch.Tensor:
    """Those at which each key of whole numbers has something that isn't ignored, in some row."""
    assert micro.slices is not None
    labelled = torch.ones(micro.slices.length, dtype=torch.bool)
    for key in micro.slices.keys:
        values = micro.uncut[key]
        if values.dtype == torch.long:
            by_position = (values != IGNORED).transpose(0, 1).flatten(1)
            labelled &= by_position.any(1).cpu()
    return labelled.nonzero().flatten()


def _dims_of_positions(key: str, tensor: torch.Tensor, length: int) -> list[int]:
    """Of a key that is not cut. A last dimension of floats is more likely a width, which the model depends on."""
    dims = [dim for dim in range(1, tensor.ndim) if tensor.shape[dim] == length]
    if key == "attention_mask" or not tensor.is_floating_point():
        return dims
    return [dim for dim in dims if (dim, tensor.ndim) == (1, 3)]


def unnamed_sequences(micro: MicroBatch) -> list[str]:
    """The other keys with an entry for each position, it seems. Every rank has them whole."""
    assert micro.slices is not None
    others = {key: value for key, value in micro.uncut.items() if key not in micro.slices.keys}
    tensors = {key: value for key, value in others.items() if isinstance(value, torch.Tensor)}
    return [key for key, tensor in tensors.items() if micro.slices.length in tensor.shape[1:]]


def _first_rows(micro: MicroBatch) -> MicroBatch:
    """Rows can be left out only where each is plainly one example."""
    examples = len(micro.indices)
    by_example = all(
        isinstance(value, torch.Tensor) and value.shape[:1] == (examples,) for value in micro.uncut.values()
    )
    if examples <= _MOST_ROWS or not by_example:
        return micro
    content = copy(micro.uncut)
    for key in content:
        content[key] = content[key][:_MOST_ROWS]
    return replace(micro.only(micro.keys[:_MOST_ROWS]), uncut=content)
