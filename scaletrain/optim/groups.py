"""Forms an optimizer's parameter groups from the config's conditions, and checks that it can step them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch

from scaletrain.backends import Create
from scaletrain.backends.optimizers.methods import TRIAL_SHAPE, forked_generators
from scaletrain.backends.parts import Part
from scaletrain.config.schema import GroupConfig
from scaletrain.errors import UsageError, abridge
from scaletrain.importing import keywords
from scaletrain.optim.arguments import checked_arguments

_SCALE = "lr_scale"


@dataclass(frozen=True)
class Group:
    """One parameter group of an optimizer."""

    names: list[str]  # of its parameters
    settings: dict[str, Any]  # the arguments in which it differs from the optimizer's
    lr_scale: float | None  # a factor on its rate, unless it has none or the optimizer applies it


def as_read_by(kind: Any, groups: Sequence[GroupConfig]) -> list[GroupConfig]:
    """A class with an argument named `type` or `ndim` gets that key, which then means nothing to us."""
    named, _ = keywords(kind, skip=1)
    read = []
    for group in groups:
        passed_on: dict[str, Any] = {}
        if "type" in named and group.type is not None:
            passed_on["type"] = group.type
        if "ndim" in named and group.ndim is not None and len(group.ndim) == 1:
            passed_on["ndim"] = group.ndim[0]
        if passed_on:
            group = group.model_copy(update=dict.fromkeys(passed_on), deep=True)
            assert group.model_extra is not None
            group.model_extra.update(passed_on)
        read.append(group)
    return read


def check_conditions(where: str, groups: Sequence[GroupConfig], parts: Sequence[Part]) -> None:
    """Each pattern and each `ndim` of the groups must match a trainable parameter in one of the parts."""
    parameters: list[tuple[str, int]] = []
    for part in parts:
        parameters += [(_without_model(name), ndim) for name, ndim in _trainable(part).items()]
    keys = [key for key, _ in parameters]
    for index, group in enumerate(groups):
        for pattern in group.match:
            if not any(fnmatchcase(key, pattern) for key in keys):
                raise UsageError(
                    f"{where}.groups: {pattern!r} matches no trainable parameter. Patterns match whole names, "
                    f"with * for any text. The names are {abridge(keys)}."
                )
        matched = [(key, ndim) for key, ndim in parameters if _fits(group, key, ndim)]
        if not matched:
            ndims = sorted({ndim for key, ndim in parameters if _has_name(group, key)})
            raise UsageError(
                f"{where}.groups[{index}] matches no trainable parameter: it asks for ndim {group.ndim}, and those "
                f"that match {group.match} have ndim {ndims}. Change one of the two, or remove the group."
            )
        # A group of patterns alone may be overshadowed, as released configs could rely on that.
        only_patterns = group.ndim is None and group.type is None and "match" in group.model_fields_set
        if not only_patterns and all(_first_match(groups, key, ndim) != index for key, ndim in matched):
            raise UsageError(
                f"{where}.groups[{index}] gets no parameter: the first matching group wins, and earlier ones take "
                f"{abridge([key for key, _ in matched])}. Move it before them, or remove it."
            )


def members_by_group(part: Part, groups: Sequence[GroupConfig]) -> list[list[str]]:
    """The names of the parameters that no group matches, and then those of each group."""
    unmatched = []
    matched: list[list[str]] = [[] for _ in groups]
    for name, ndim in _trainable(part).items():
        index = _first_match(groups, _without_model(name), ndim)
        if index is None:
            unmatched.append(name)
        else:
            matched[index].append(name)
    return [unmatched, *matched]


def form_group(
    names: list[str], given: Mapping[str, Any], kind: Any, create: Create, device: torch.device, where: str
) -> Group:
    """The group with the `given` keys, which are checked against the class `kind`."""
    lr_scale, others = _split_scale(given, kind, create, device, where)
    return Group(names, checked_arguments(kind, others, where), lr_scale)


def _trainable(part: Part) -> dict[str, int]:
    """Each trainable parameter's ndim."""
    return {name: parameter.ndim for name, parameter in part.parameters().items() if parameter.requires_grad}


def _without_model(name: str) -> str:
    """The module's own name for the parameter "<model>/<name>"."""
    _, _, key = name.partition("/")
    return key


def _first_match(groups: Sequence[GroupConfig], key: str, ndim: int) -> int | None:
    for index, group in enumerate(groups):
        if _fits(group, key, ndim):
            return index
    return None


def _fits(group: GroupConfig, key: str, ndim: int) -> bool:
    return _has_name(group, key) and (group.ndim is None or ndim in group.ndim)


def _has_name(group: GroupConfig, key: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in group.match)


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


def check_shapes(part: Part, group: Group, title: str, create: Create, device: torch.device) -> None:
    """Name the parameters that the class `title` would refuse, as Muon does all but matrices."""
    ndims = _trainable(part)
    for ndim in sorted({ndims[name] for name in group.names} - {2}):  # the probe has stepped a matrix
        try:
            _trial_step(create, group.settings, ndim, device)
        except Exception as error:
            refused = [_without_model(name) for name in group.names if ndims[name] == ndim]
            raise UsageError(
                f"The optimizer {title} of {part.name!r} can't step the {ndim}-D parameters {abridge(refused)}. "
                f'Add "ndim": 2 to its group, as in "groups": [{{"ndim": 2, "type": "{title}"}}], and let the '
                'optimizer\'s own `type`, such as "AdamW", take the rest. Or give them an optimizer of their own, with '
                f"st.Model(..., parts={{...}}). (A trial said {type(error).__name__}: {error})"
            ) from error


def _trial_step(create: Create, settings: dict[str, Any], ndim: int, device: torch.device) -> torch.Tensor:
    """A small parameter after one step."""
    generator = torch.Generator().manual_seed(0)
    weight, gradient = torch.randn(2, *TRIAL_SHAPE[:ndim], generator=generator).to(device)
    parameter = weight.clone().requires_grad_()
    optimizer = create([{"params": [parameter], **settings}])
    parameter.grad = gradient.clone()
    with forked_generators(device):  # the same noise in every trial
        optimizer.step()
    return parameter.detach()
