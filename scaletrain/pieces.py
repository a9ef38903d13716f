"""What a rank holds of a tensor, on any backend: one contiguous range of the flattened whole."""

from dataclasses import dataclass

import torch

VALUE = ""  # the slot of a parameter or buffer itself, beside optimizer slots such as "exp_avg"
EMA = ":ema"  # the slot of its moving average, under a name that no optimizer uses


@dataclass(frozen=True)
class Piece:
    name: str  # "<model>/<the module's own name for the tensor>"
    slot: str
    start: int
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


def tensor_key(name: str, slot: str) -> str:
    return f"{name}@{slot}" if slot else name
