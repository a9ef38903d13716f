"""What an engine is told about its optimizer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from scaletrain.backends.optimizers.methods import Method
from scaletrain.backends.optimizers.model_use import Create, ModelUse


@dataclass(frozen=True)
class OptimizerPlan:
    """How to create an optimizer over whichever tensors an engine steps, and what is known of how it steps them."""

    title: str
    groups: list[tuple[list[str], dict[str, Any]]]  # parameter names, and the group's own settings
    create: Create
    methods: list[Method]  # for each group
    norm_type: float
    model_use: ModelUse | None = None  # what its trials have shown
    from_config: bool = False  # the task didn't create it, and so expects nothing of its state

    def not_elementwise(self) -> list[int]:
        """The places of the groups that need whole tensors."""
        return [index for index, method in enumerate(self.methods) if not method.elementwise]

    def worth_spreading(self, spread_state: bool) -> list[int]:
        """The groups whose tensors get owners although every rank has them whole. `spread_state` is ddp-zero1."""
        if spread_state and self.not_elementwise():
            return list(range(len(self.groups)))
        if spread_state or not self.from_config:
            return []
        # Sending the result costs far less than these steps do.
        return [index for index, method in enumerate(self.methods) if method.familiar and method.multiplies_matrices]

    def groups_over(self, tensors: Mapping[str, torch.Tensor]) -> list[dict[str, Any]]:
        """torch's parameter groups, with these tensors in place of the names."""
        groups = []
        for names, settings in self.groups:
            members = [tensors[name] for name in names]
            groups.append({"params": members, **settings})
        return groups
