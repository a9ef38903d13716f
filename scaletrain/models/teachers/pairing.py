"""Checks `follows` and `momentum`, and finds the source of each of a teacher's tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real

import torch
from torch import nn

from scaletrain.errors import UsageError, abridge, suggest
from scaletrain.models.buffers import Home, persistent_buffers
from scaletrain.task import Model


@dataclass(frozen=True)
class Pairing:
    """A teacher and what it follows."""

    name: str
    source: str  # the model that it follows, in whole or in part
    momentum: float | Callable[[int, int], float]
    parameters: dict[str, str]  # each one's source, both as "<model>/<parameter>"
    moving: list[str]  # the parameters whose source is trainable
    buffers: dict[str, tuple[Home, Home]]  # those that the source has too, each with the source's

    def momentum_at(self, step: int, total_steps: int | None) -> float:
        """`step` counts the steps before the one that has just ended."""
        if not callable(self.momentum):
            return float(self.momentum)
        try:
            momentum = float(self.momentum(step, total_steps))  # type: ignore[arg-type]
        except TypeError as error:
            advice = ""
            if total_steps is None:
                advice = " A stream's epochs give no total_steps, so set `steps` instead."
            raise UsageError(
                f"momentum of the model {self.name!r} should be a function (step, total_steps) -> number: {error}."
                + advice
            ) from error
        if not 0 <= momentum <= 1:
            raise UsageError(
                f"momentum of the model {self.name!r} returned {momentum} at step {step}. It should be from 0 to 1."
            )
        return momentum


def check_following(specs: Mapping[str, Model]) -> None:
    """What can be checked before any model is built."""
    for name, spec in specs.items():
        if spec.follows is None:
            if spec.momentum is not None:
                raise UsageError(f"The model {name!r} has a momentum, but follows no other. Add follows='<model>'.")
            continue
        if spec.parts:
            raise UsageError(f"The model {name!r} follows another and has no optimizer, so it can't have parts.")
        is_fraction = isinstance(spec.momentum, Real) and 0 <= float(spec.momentum) <= 1
        if not callable(spec.momentum) and (isinstance(spec.momentum, bool) or not is_fraction):
            raise UsageError(
                f"momentum of the model {name!r} should be a number from 0 to 1, such as 0.99, or a function "
                f"(step, total_steps) that returns one, not {spec.momentum!r}."
            )
        source, _ = _split_source(name, specs)
        if specs[source].frozen or specs[source].follows is not None:
            raise UsageError(
                f"The model {name!r} follows {source!r}, which has no optimizer, so it would never move. "
                "Name a trained model."
            )


def pair(name: str, specs: Mapping[str, Model], modules: Mapping[str, nn.Module]) -> Pairing:
    """Tensors are matched by name. The source may have more, such as a predictor."""
    spec = specs[name]
    assert spec.momentum is not None
    source, path = _split_source(name, specs)
    submodules = dict(modules[source].named_modules(remove_duplicate=False))
    if path not in submodules:
        hint = suggest(path, [known for known in submodules if known])
        raise UsageError(f"The model {name!r} follows {spec.follows!r}, but {source!r} has no {path!r}. {hint}")
    followed = submodules[path]

    # A tied parameter is known to the engines under its first name.
    full_names = {id(parameter): f"{source}/{key}" for key, parameter in modules[source].named_parameters()}
    offered = dict(followed.named_parameters(remove_duplicate=False))
    own = dict(modules[name].named_parameters())
    missing = [key for key in own if key not in offered]
    if missing:
        raise UsageError(
            f"The model {name!r} has {abridge(missing, 3)}, which {spec.follows!r} lacks: its parameters are "
            f"{abridge(list(offered), 3)}. Build the two with the same names, or follow a submodule, as in "
            f"follows='{source}.encoder'."
        )
    parameters = {}
    for key, parameter in own.items():
        _require_same_shape(name, spec, key, parameter, offered[key])
        parameters[f"{name}/{key}"] = full_names[id(offered[key])]
    moving = [f"{name}/{key}" for key in own if offered[key].requires_grad]
    if not moving:
        raise UsageError(
            f"The model {name!r} follows no trainable parameter of {spec.follows!r}, so it would never move. "
            "Declare it as st.Model(..., frozen=True)."
        )

    offered_buffers = dict(persistent_buffers(followed))
    buffers: dict[str, tuple[Home, Home]] = {}
    seen = set()
    for key, home in persistent_buffers(modules[name]):
        if key in offered_buffers and home not in seen:
            seen.add(home)
            _require_same_shape(name, spec, key, getattr(*home), getattr(*offered_buffers[key]))
            buffers[f"{name}/{key}"] = home, offered_buffers[key]
    return Pairing(name, source, spec.momentum, parameters, moving, buffers)


def _split_source(name: str, specs: Mapping[str, Model]) -> tuple[str, str]:
    """The model that `follows` names, and the path in it. A model's own name may have dots too."""
    follows = specs[name].follows
    if not isinstance(follows, str):
        raise UsageError(f"follows of the model {name!r} should be a model's name, not a {type(follows).__name__}.")
    others = [other for other in specs if other != name]
    matches = [other for other in others if f"{follows}.".startswith(f"{other}.")]
    if not matches:
        hint = suggest(follows.partition(".")[0], others)
        raise UsageError(f"The model {name!r} follows {follows!r}, but there is no such other model. {hint}")
    source = max(matches, key=len)
    return source, follows[len(source) + 1 :]


def _require_same_shape(name: str, spec: Model, key: str, own: torch.Tensor | None, other: torch.Tensor | None) -> None:
    if own is not None and other is not None and own.shape != other.shape:
        raise UsageError(
            f"{name}/{key} has the shape {tuple(own.shape)}, but in {spec.follows!r}, which it follows, the shape "
            f"{tuple(other.shape)}. Build the two alike."
        )
