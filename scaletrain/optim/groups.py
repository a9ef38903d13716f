"""What an optimizer makes of its parameter groups: a factor on the rate, and shapes that it can't take."""

from collections.abc import Mapping
from typing import Any

import torch

from scaletrain.backends import Create, OptimizerPlan, Part
from scaletrain.errors import UsageError, abridge
from scaletrain.importing import keywords

_SCALE = "lr_scale"
_TRIAL_SIZES = (48, 96, 3, 3, 3, 3, 3, 3)  # by dimension


def split_scale(
    given: Mapping[str, Any], kind: Any, create: Create, device: torch.device, where: str
) -> tuple[float | None, dict[str, Any]]:
    """A group's `lr_scale` and its other settings. It stays among those if the optimizer applies it itself."""
    rest = {key: value for key, value in given.items() if key.lower() != _SCALE}
    scales = [value for key, value in given.items() if key not in rest]
    if not scales or _applies_scale(kind, create, rest, device):
        return None, dict(given)
    if len(scales) > 1:
        raise UsageError(f"duplicate key '{where}.{_SCALE}': it is also there in another spelling. Keep one.")
    (scale,) = scales
    if type(scale) not in (int, float) or not 0 <= scale < float("inf"):
        raise UsageError(f"{where}.{_SCALE}: should be a number from 0 up, not {scale!r}.")
    return scale, rest


def _applies_scale(kind: Any, create: Create, settings: dict[str, Any], device: torch.device) -> bool:
    named, takes_others = keywords(kind, skip=1)
    if _SCALE in named or not takes_others:
        return _SCALE in named
    # A class with **kwargs may read the key or not, and only a trial shows which.
    try:
        steps = [_trial_step(create, settings | {"lr": 0.1, _SCALE: scale}, 2, device) for scale in (0.5, 1.0)]
    except Exception:  # the probe explains an optimizer that can't step
        return False
    return not torch.equal(*steps)


def check_shapes(part: Part, plan: OptimizerPlan, device: torch.device) -> None:
    """Name the parameters that the optimizer would refuse, as Muon does all but matrices."""
    if plan.elementwise:
        return
    parameters = part.parameters()
    for names, settings in plan.groups:
        for ndim in sorted({parameters[name].ndim for name in names} - {2}):  # the probe has stepped a matrix
            try:
                _trial_step(plan.create, settings, ndim, device)
            except Exception as error:
                refused = [name.partition("/")[2] for name in names if parameters[name].ndim == ndim]
                raise UsageError(
                    f"The optimizer {plan.title} of {part.name!r} can't step the {ndim}-D parameters "
                    f"{abridge(refused)}. Give them an optimizer of their own: name them in "
                    'st.Model(..., parts={...}), and set optimizers.<part>.type to one such as "AdamW". '
                    f"(A trial said {type(error).__name__}: {error})"
                ) from error


def _trial_step(create: Create, settings: dict[str, Any], ndim: int, device: torch.device) -> torch.Tensor:
    """A small parameter after one step."""
    generator = torch.Generator().manual_seed(0)
    weight, gradient = torch.randn(2, *_TRIAL_SIZES[:ndim], generator=generator).to(device)
    parameter = weight.clone().requires_grad_()
    optimizer = create([{"params": [parameter], **settings}])
    parameter.grad = gradient.clone()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):  # the same noise in every trial
        optimizer.step()
    return parameter.detach()
