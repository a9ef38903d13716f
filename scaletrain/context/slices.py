"""Cuts a micro-batch's sequences into one slice for each rank of a context group."""

from collections.abc import Mapping, MutableMapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch

from scaletrain.errors import UsageError, suggest
from scaletrain.task import Data

SHORTEST = 2  # positions in a slice. Models take a single one for a step of generation.


@dataclass(frozen=True)
class Slices:
    """How `length` positions are divided among `ranks`, and which slice is this rank's. The first may be one longer."""

    length: int
    rank: int
    ranks: int
    keys: tuple[str, ...] = ()  # of the micro-batch, those that are cut
    rows: int = 1

    @property
    def sizes(self) -> list[int]:
        size, longer = divmod(self.length, self.ranks)
        return [size + 1] * longer + [size] * (self.ranks - longer)

    @property
    def size(self) -> int:
        return self.sizes[self.rank]

    @property
    def start(self) -> int:
        return sum(self.sizes[: self.rank])

    def own(self, tensor: torch.Tensor, dim: int = 1) -> torch.Tensor:
        """This rank's slice of a whole sequence."""
        return tensor.narrow(dim, self.start, self.size)


def require_sequences(sets: Mapping[str, Data]) -> None:
    for name, data in sets.items():
        if not data.sequence:
            raise UsageError(
                f"parallel.context cuts sequences, but the set {name!r} names none. Name its micro-batches' keys: "
                'st.Data(..., sequence=["input_ids", "labels"]). A task without sequences needs parallel.context 1.'
            )
        if isinstance(data.sequence, str) or not all(isinstance(key, str) for key in data.sequence):
            raise UsageError(f'sequence of the set {name!r} should be a list of keys, such as ["input_ids", "labels"].')


def sequence_length(content: Any, keys: Sequence[str], set_name: str) -> int:
    """The length that all of `keys` have in a micro-batch."""
    where = f"The sequence of the set {set_name!r}"
    if not isinstance(content, MutableMapping):
        raise UsageError(
            f"{where} names keys, but its micro-batches are of the type {type(content).__name__}. "
            "For parallel.context, have the examples or collate give a dict."
        )
    for key in keys:
        if key not in content:
            raise UsageError(f"{where} names {key!r}, but a micro-batch has no such key. {suggest(key, content)}")
        if not isinstance(content[key], torch.Tensor) or content[key].ndim < 2:
            raise UsageError(f"{where} names {key!r}, which is no tensor of the shape (rows, positions, ...).")
    lengths = {key: content[key].shape[1] for key in keys}
    if len(set(lengths.values())) > 1:
        raise UsageError(
            f"{where} names keys of different lengths along dimension 1: {lengths}. Name only those that have an "
            "entry for each position, and give them one length in collate."
        )
    return lengths[keys[0]]


def cut(content: Mapping[str, Any], keys: Sequence[str], start: int, size: int) -> Any:
    """The micro-batch with `size` positions of `keys`, in memory of their own."""
    part: Any = copy(content)
    for key in keys:
        view = content[key].narrow(1, start, size)
        # Pinned memory stays so, or the upload would make the host wait.
        memory = torch.empty(view.shape, dtype=view.dtype, device=view.device, pin_memory=view.is_pinned())
        part[key] = memory.copy_(view)
    return part
