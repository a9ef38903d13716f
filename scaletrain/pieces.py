"""What a rank holds of a tensor, on any backend: one contiguous range of the flattened whole."""

from dataclasses import dataclass

import torch

VALUE = ""  # the slot of a parameter or buffer itself, beside optimizer slots such as "exp_avg"
EMA = ":ema"  # the slot of its moving average, under a name that no optimizer uses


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

    @classmethod
    def whole(cls, name: str, tensor: torch.Tensor, rank: int, ranks: int) -> "Piece":
        """A tensor that every rank holds in full."""
        return cls(name, VALUE, 0, tensor, tuple(tensor.shape), rank, ranks)

    @property
    def key(self) -> str:
        return tensor_key(self.name, self.slot)

    def range_of(self, whole: torch.Tensor) -> torch.Tensor:
        """The elements of `whole` that correspond to this piece, in its shape."""
        flat = whole.detach().reshape(-1)
        stop = self.start + self.view.numel()
        return flat[self.start : stop].view(self.view.shape)

    def fill_from(self, whole: torch.Tensor) -> None:
        """Copy this piece's range of `whole` into the live memory."""
        self.view.detach().copy_(self.range_of(whole))


def tensor_key(name: str, slot: str) -> str:
    """The name under which a checkpoint stores a tensor, such as "net/weight@exp_avg"."""
    if slot:
        return f"{name}@{slot}"
    return name
