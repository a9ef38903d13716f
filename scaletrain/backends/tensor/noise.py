"""Gives the dropout between a column-wise layer and its row-wise partner other random numbers on each rank."""

from collections.abc import Callable

import torch

from scaletrain.backends.tensor.axis import TensorAxis
from scaletrain.seeds import derive, draw_seed, seed_torch, torch_generators


class SliceNoise:
    """The ranks of a group share a seed, as whole activations need. On slices, that would repeat one mask.

    The generator's own seed says whether it is on a slice, so a recomputation that restores it restores that too.
    """

    def __init__(self, axis: TensorAxis) -> None:
        self._rank = axis.rank
        self._device = axis.device
        self._own_seed: int | None = None
        self._shared_seed = 0  # for afterwards

    def state(self) -> torch.Tensor:
        """It changes with every draw."""
        return torch.cat([generator.get_state() for generator in torch_generators(self._device)])

    @torch.compiler.disable
    def enter_slice(self) -> None:
        if torch.initial_seed() == self._own_seed:
            return
        self._shared_seed = draw_seed()
        self._own_seed = derive(self._shared_seed, "slice", self._rank)
        seed_torch(self._own_seed, self._device)

    @torch.compiler.disable
    def leave_slice(self) -> None:
        if torch.initial_seed() == self._own_seed:
            seed_torch(self._shared_seed, self._device)

    @torch.compiler.disable
    def call(
        self, dropout: Callable[[torch.Tensor], torch.Tensor], input: torch.Tensor, is_slice: bool
    ) -> torch.Tensor:
        """Run `dropout` with the numbers that suit its input, wherever the forward is."""
        was_on_slice = torch.initial_seed() == self._own_seed
        self._move(is_slice)
        output = dropout(input)
        self._move(was_on_slice)
        return output

    def _move(self, onto_slice: bool) -> None:
        if onto_slice:
            self.enter_slice()
        else:
            self.leave_slice()
