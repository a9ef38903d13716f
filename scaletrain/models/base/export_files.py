"""The files that checkpoints carry for a model's export, kept true to what the task does to its adapters."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from scaletrain.checkpoint.weights.export_plan import PLAN_FILE, ExportPlan, MergePlan
from scaletrain.checkpoint.weights.merging import switches


class ExportFiles:
    """`files` describe `module` as it was built."""

    def __init__(self, files: Mapping[str, bytes], module: nn.Module) -> None:
        self._files = {name: _as_tensor(content) for name, content in files.items()}
        self._plan = files.get(PLAN_FILE)
        self._module = module
        self._first_switches = switches(module)

    def present(self) -> dict[str, torch.Tensor]:
        """For a checkpoint of the module as it is now, as tensors of bytes."""
        if self._plan is None or switches(self._module) == self._first_switches:
            return self._files
        plan = ExportPlan.model_validate_json(self._plan)
        plan.merge = MergePlan(obstacle="the task has changed which of them are active, or their scale")
        return self._files | {PLAN_FILE: _as_tensor(plan.model_dump_json(exclude_defaults=True).encode())}


def _as_tensor(content: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(content, np.uint8).copy())
