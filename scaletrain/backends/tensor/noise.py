"""Gives the dropout between a column-wise layer and its row-wise partner other random numbers on each rank."""

import torch

from scaletrain.backends.tensor.axis import TensorAxis
from scaletrain.seeds import derive


class SliceNoise:
    """The ranks of a group share a seed, as whole activations need. On slices, that would repeat one mask.

    The generator's own seed says whether it is on a slice, so a recomputation that restores it restores that too.
    """

    def __init__(self, axis: TensorAxis) -> None:
        self._rank = axis.rank
        self.generator = torch.default_generator
        if axis.device.type == "cuda":
            self.generator = torch.cuda.default_generators[axis.device.index]
        self._own_seed: int | None = None
        self._shared_seed = 0  # for afterwards

    @torch.compiler.disable
    def enter_slice(self) -> None:
        if self.generator.initial_seed() == self._own_seed:
            return
        self._shared_seed = int(torch.randint(2**62, (), device="cpu"))
        self._own_seed = derive(self._shared_seed, "slice", self._rank)
        self.generator.manual_seed(self._own_seed)

    @torch.compiler.disable
    def leave_slice(self) -> None:
        if self.generator.initial_seed() == self._own_seed:
            self.generator.manual_seed(self._shared_seed)
