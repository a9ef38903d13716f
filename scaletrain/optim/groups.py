"""Forms an optimizer's parameter groups from the config's patterns, and checks that it can step them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch

from scaletrain.backends import Create
from scaletrain.backends.parts import OptimizerPlan, Part
from scaletrain.config.schema import GroupConfig, OptimizerConfig
from scaletrain.errors import UsageError, abridge
from scaletrain.importing import keywords
from scaletrain.optim.arguments import checked_arguments

_SCALE = "lr_scale"
_TRIAL_SIZES = (48, 96, 3, 3, 3, 3, 3, 3)  # by dimension


@dataclass(frozen=True)
class Group:
    """One parameter group of an optimizer."""

    names: list[str]  # of its parameters
    settings: dict[str, Any]  # the arguments in which it differs from the optimizer's
    lr_scale: float | None  # a factor on its rate, unless it has none or the optimizer applies it


def check_patterns(where: str, section: OptimizerConfig, parts: Sequence[Part]) -> None:
    """Each pattern of the section's groups must match a trainable parameter in one of the parts."""
    keys = []
    for part in parts:
        keys += [_without_model(name) for name in _trainable(part)]
    for group in section.groups:
        for pattern in group.match:
            if not any(fnmatchcase(key, pattern) for key in keys):
                raise UsageError(
                    f"{where}.groups: {pattern!r} matches no trainable parameter. Patterns match whole names, "
                    f"with * for any text. The names are {abridge(keys)}."
                )


def form_groups(
    part: Part, section: OptimizerConfig, kind: Any, create: Create, device: torch.device, where: str
) -> list[Group]:
    """The groups that aren't empty: first that of the unmatched parameters, and then the section's in their order."""
    unmatched = []
    matched: list[list[str]] = [[] for _ in section.groups]
    for name in _trainable(part):
        index = _first_match(name, section.groups)
        if index is None:
            unmatched.append(name)
        else:
            matched[index].append(name)

    declared: list[tuple[list[str], dict[str, Any]]] = [(unmatched, {})]
    for names, group_config in zip(matched, section.groups, strict=True):
        declared.append((names, group_config.arguments()))

    groups = []
    for names, given in declared:
        # An empty group's keys are checked too.
        lr_scale, others = _split_scale(given, kind, create, device, where)
        settings = checked_arguments(kind, others, where)
        if names:
            groups.append(Group(names, settings, lr_scale))
    return groups


def _trainable(part: Part) -> list[str]:
    return [name for name, parameter in part.parameters().items() if parameter.requires_grad]


def _without_model(name: str) -> str:
    """The module's own name for the parameter "<model>/<name>"."""
    _, _, key = name.partition("/")
    return key


def _first_match(name: str, groups: Sequence[GroupConfig]) -> int | None:
    key = _without_model(name)
    for index, group in enumerate(groups):
        if any(fnmatchcase(key, pattern) for pattern in group.match):
            return index
    return None


def _split_scale(
    given: Mapping[str, Any], kind: Any, create: Create, device: torch.device, where: str
) -> tuple[float | None, dict[str, Any]]:
    """A group's `lr_scale` and its other settings. It stays among those if the optimizer applies it itself."""
    others = {key: value for key, value in given.items() if key.lower() != _SCALE}
    scales = [value for key, value in given.items() if key.lower() == _SCALE]
    if not scales or _applies_scale(kind, create, others, device):
        return None, dict(given)
    if len(scales) > 1:
        raise UsageError(f"duplicate key '{where}.{_SCALE}': it is also there in another spelling. Keep one.")
    scale = scales[0]
    if type(scale) not in (int, float) or not 0 <= scale < math.inf:
        raise UsageError(f"{where}.{_SCALE}: should be a number from 0 up, not {scale!r}.")
    return scale, others


def _applies_scale(kind: Any, create: Create, settings: dict[str, Any], device: torch.device) -> bool:
    named, takes_others = keywords(kind, skip=1)
    if _SCALE in named:
        return True
    if not takes_others:
        return False
    # A class with **kwargs may read the key or not, and only a trial shows which.
    try:
        halved = _trial_step(create, settings | {"lr": 0.1, _SCALE: 0.5}, ndim=2, device=device)
        unscaled = _trial_step(create, settings | {"lr": 0.1, _SCALE: 1.0}, ndim=2, device=device)
    except Exception:  # the probe explains an optimizer that can't step
        return False
    return not torch.equal(halved, unscaled)


def check_shapes(part: Part, plan: OptimizerPlan, device: torch.device) -> None:
    """Name the parameters that the optimizer would refuse, as Muon does all but matrices."""
    if plan.elementwise:
        return
    parameters = part.parameters()
    for names, settings in plan.groups:
        ndims = {parameters[name].ndim for name in names}
        ndims.discard(2)  # the probe has stepped a matrix
        for ndim in sorted(ndims):
            try:
                _trial_step(plan.create, settings, ndim, device)
            except Exception as error:
                refused = [_without_model(name) for name in names if parameters[name].ndim == ndim]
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
    gpus = []
    if device.type == "cuda":
        gpus.append(device)
    with torch.random.fork_rng(gpus):  # the same noise in every trial
        optimizer.step()
    return parameter.detach()
