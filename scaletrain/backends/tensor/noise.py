"""Gives the dropout between a column-wise layer and its row-wise partner other random numbers on each rank."""

from collections.abc import Callable

import torch

from scaletrain.backends.tensor.axis import TensorAxis
from scaletrain.seeds import derive


class SliceNoise:
    """The ranks of a group share a seed, as whole activations need. On slices, that would repeat one mask.

    The generator's own seed says whether it is on a slice, so a recomputation that restores it restores that too.
    """

    def __init__(self, axis: TensorAxis) -> None:
        self._rank = axis.rank
        self._generators = [torch.default_generator]
        if axis.device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[axis.device.index])
        self._own_seed: int | None = None
        self._shared_seed = 0  # for afterwards

    def state(self) -> torch.Tensor:
        """It changes with every draw."""
        return torch.cat([generator.get_state() for generator in self._generators])

    @torch.compiler.disable
    def enter_slice(self) -> None:
        if torch.initial_seed() == self._own_seed:
            return
        self._shared_seed = int(torch.randint(2**62, (), device="cpu"))
        self._own_seed = derive(self._shared_seed, "slice", self._rank)
        self._seed(self._own_seed)

    @torch.compiler.disable
    def leave_slice(self) -> None:
        if torch.initial_seed() == self._own_seed:
            self._seed(self._shared_seed)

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

    def _seed(self, seed: int) -> None:
        for generator in self._generators:
            generator.manual_seed(seed)
