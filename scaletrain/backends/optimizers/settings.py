"""What an optimizer holds beside its state for each parameter: its groups' entries and its plain attributes."""

from typing import Any

import torch

from scaletrain.torch_internals import OPTIMIZER_STEPPED_MARK

Settings = list[dict[str, Any]]  # one for each group, and then the attributes


def read_settings(optimizer: torch.optim.Optimizer) -> Settings:
    """A copy, which later changes leave alone."""
    groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    attributes = {key: value for key, value in vars(optimizer).items() if isinstance(value, int | float | torch.Tensor)}
    attributes.pop(OPTIMIZER_STEPPED_MARK, None)  # a scheduler's mark, which must stay set
    return [{key: _copy(value) for key, value in own.items()} for own in (*groups, attributes)]


def write_settings(optimizer: torch.optim.Optimizer, settings: Settings) -> None:
    for live, own in zip((*optimizer.param_groups, vars(optimizer)), settings, strict=True):
        for key, value in own.items():
            present = live.get(key)
            if torch.is_tensor(present) and torch.is_tensor(value) and present.shape == value.shape:
                present.detach().copy_(value)  # others may refer to it
            else:
                live[key] = _copy(value)


def _copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return list(value) if isinstance(value, list) else value
