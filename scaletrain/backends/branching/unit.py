"""What an engine offers, so that its collectives can be made in an order that the ranks agree on."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import torch


class Unit(ABC):
    """Parameters that are all-gathered together, and whose gradients are reduced together.

    It is a block, or the rest of a model. `start_gather` and `reduce` are collectives.
    """

    elements: int
    sharded = True  # if not, its weights are always there
    stays_for_backward = False  # whether it stays gathered after its forward
    reduces_last = False  # whether its gradients wait for the end of the backward

    @abstractmethod
    def leaves(self) -> Iterable[torch.Tensor]:
        """The trainable tensors that the forward computes with."""

    @abstractmethod
    def start_gather(self) -> None:
        """Start the all-gather of the released weights, without waiting for it."""

    @abstractmethod
    def finish_gather(self) -> None:
        """Wait for the all-gather, and put the weights into the modules."""

    @abstractmethod
    def release(self) -> None:
        """Free the gathered weights. What the backward has saved of them is valid again after the next gather."""

    @abstractmethod
    def reduce(self) -> None:
        """Reduce the gradients of all `leaves`, with zeros for those that this rank has none for."""
