"""Lets any torch optimizer step DeepSpeed's flat partitions, one tensor for each parameter."""

from collections.abc import Callable
from typing import Any

import torch


class Relay(torch.optim.Optimizer):
    """The optimizer that DeepSpeed sees. It passes each flat partition on, to be stepped parameter by parameter."""

    def __init__(self, parameters: list[torch.Tensor], step_partition: Callable[[torch.Tensor], None]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self._step_partition = step_partition

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for flat in group["params"]:
                self._step_partition(flat)
