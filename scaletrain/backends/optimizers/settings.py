"""What an optimizer holds beside its state for each parameter: its groups' entries and its plain attributes."""

from typing import Any

import torch

from scaletrain.torch_internals import OPTIMIZER_STEPPED_MARK

Settings = list[dict[str, Any]]  # one for each group, and then the attributes


def read_settings(optimizer: torch.optim.Optimizer) -> Settings:
    """A copy, which later changes leave alone."""
    settings = []
    for group in optimizer.param_groups:
        settings.append({key: _copy(value) for key, value in group.items() if key != "params"})
    attributes = {key: value for key, value in vars(optimizer).items() if isinstance(value, int | float | torch.Tensor)}
    attributes.pop(OPTIMIZER_STEPPED_MARK, None)  # a scheduler's mark, which must stay set
    settings.append({key: _copy(value) for key, value in attributes.items()})
    return settings


def write_settings(optimizer: torch.optim.Optimizer, settings: Settings) -> None:
    """Put back what `read_settings` returned."""
    places = [*optimizer.param_groups, vars(optimizer)]
    for live, saved in zip(places, settings, strict=True):
        for key, value in saved.items():
            present = live.get(key)
            if torch.is_tensor(present) and torch.is_tensor(value) and present.shape == value.shape:
                present.detach().copy_(value)  # others may refer to it
            else:
                live[key] = _copy(value)


def _copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, list):
        return list(value)
    return value
