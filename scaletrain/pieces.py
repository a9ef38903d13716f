"""What a rank holds of a tensor, on any backend: one contiguous range of the flattened whole.

Tensor parallelism adds one case: of a row-wise layer's weight, a rank holds only some columns of its range's rows.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

VALUE = ""  # the slot of a parameter or buffer itself, beside optimizer slots such as "exp_avg"
EMA = ":ema"  # the slot of its moving average, under a name that no optimizer uses


class Columns(NamedTuple):
    """One of the equal slices into which a matrix's columns are cut."""

    slice: int
    slices: int
    width: int  # of one slice

    def of(self, rows: torch.Tensor) -> torch.Tensor:
        """A view of these columns in whole `rows`, which are flat."""
        return rows.view(-1, self.slices, self.width)[:, self.slice]


@dataclass(frozen=True)
class Piece:
    """One rank's shard of a parameter, a buffer or an optimizer state. It may be the whole tensor.

    Backends describe their memory in pieces, and checkpoints are written from them and read into them.
    """

    name: str  # "<model>/<the module's own name for the tensor>"
    slot: str  # VALUE, EMA, or the key of an optimizer state
    start: int  # the offset of `view` in the flattened whole
    view: torch.Tensor  # the live memory: writing to it changes the training
    shape: tuple[int, ...]  # of the whole tensor
    replica: int = 0  # this rank's place among the `replicas` ranks that hold this very range
    replicas: int = 1
    columns: Columns | None = None  # if set, `start` is the offset of the first whole row

    @classmethod
    def whole(cls, name: str, tensor: torch.Tensor, rank: int, ranks: int) -> "Piece":
        """A tensor that every rank holds in full."""
        return cls(name, VALUE, 0, tensor, tuple(tensor.shape), rank, ranks)

    @property
    def key(self) -> str:
        return tensor_key(self.name, self.slot)

    @property
    def stop(self) -> int:
        """Where the piece's range ends in the flattened whole."""
        if self.columns:
            return self.start + self.view.numel() * self.columns.slices
        return self.start + self.view.numel()

    def within(self, own_range: torch.Tensor) -> torch.Tensor:
        """A view of this piece's elements among the flat ones from `start` to `stop`."""
        if self.columns:
            return self.columns.of(own_range)
        return own_range

    def pick(self, own_range: torch.Tensor) -> torch.Tensor:
        """The same elements, in the piece's shape."""
        return self.within(own_range).reshape(self.view.shape)

    def range_of(self, whole: torch.Tensor) -> torch.Tensor:
        """The elements of `whole` that correspond to this piece, in its shape."""
        return self.pick(whole.detach().reshape(-1)[self.start : self.stop])

    def fill_from(self, whole: torch.Tensor) -> None:
        """Copy this piece's range of `whole` into the live memory."""
        self.view.detach().copy_(self.range_of(whole))


def tensor_key(name: str, slot: str) -> str:
    """The name under which a checkpoint stores a tensor, such as "net/weight@exp_avg"."""
    if slot:
        return f"{name}@{slot}"
    return name
