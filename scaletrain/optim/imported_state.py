"""Gives the optimizers the state that another trainer's have saved, and compares their hyperparameters."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from scaletrain.checkpoint.imported.eight_bit import as_torch_moments
from scaletrain.checkpoint.imported.source import Entry, Stored
from scaletrain.checkpoint.imported.trees import with_tensors
from scaletrain.errors import abridge
from scaletrain.optim.optimizer_state import traits_by_parameter
from scaletrain.optim.probe import GroupTraits
from scaletrain.optim.updater import Updater
from scaletrain.pieces import Piece

# Entries of a group that say how it is computed, or that only a scheduler reads.
_IMMATERIAL = {"params", "foreach", "fused", "capturable", "differentiable", "step"}
_TITLES = {"lr": "the learning rate at this step", "initial_lr": "the peak learning rate"}


def state_misfit(updater: Updater, entries: Mapping[str, Entry]) -> str | None:
    """Why this optimizer can't go on from the stored `entries`, which are by parameter, if it can't."""
    for (names, _), traits in zip(updater.spec.plan.groups, updater.spec.traits.groups, strict=True):
        lacking = []
        for name in filter(entries.__contains__, names):
            slots = _stored_state(entries[name], traits).keys()
            is_matrix = len(updater.engine.shapes[name]) > 1  # as the trial's tensors were
            if not traits.needed_slots <= slots or (is_matrix and not traits.slots & (slots - {"step"})):
                lacking.append(slots)
        if lacking:
            return (
                f"its optimizer is of another kind: it kept {abridge(sorted(lacking[0]))}, and the "
                f"{traits.method.title} of {updater.name!r} keeps {abridge(sorted(traits.slots)) or 'nothing'}"
            )
    return None


def import_state(updater: Updater, entries: Mapping[str, Entry]) -> None:
    """Read this rank's ranges, one tensor at a time."""
    engine = updater.engine
    traits = traits_by_parameter(updater)
    for value in engine.stateful():
        if value.name in entries:
            engine.state[engine.values[value.name].view] = _state(value, traits[value.name], entries[value.name])
    for (names, _), group in zip(updater.spec.plan.groups, engine.optimizer.param_groups, strict=True):
        settings = next((entries[name].settings for name in names if name in entries), {})
        group.update({key: settings[key] for key in updater.spec.traits.running_keys & settings.keys()})


def _stored_state(entry: Entry, traits: GroupTraits) -> dict[str, Any]:
    state = dict(entry.state)
    if entry.step is not None:
        state["step"] = entry.step
    if "exp_avg_sq" in traits.slots:
        return as_torch_moments(state)
    return state


def _state(value: Piece, traits: GroupTraits, entry: Entry) -> dict[str, Any]:
    device = value.view.device
    stored = _stored_state(entry, traits)
    if traits.method.elementwise:
        stored = {slot: stored[slot] for slot in traits.needed_slots}
    state: dict[str, Any] = {}
    for slot, content in stored.items():
        if slot in traits.counters:
            state[slot] = traits.counters[slot].make(float(with_tensors(content)), device)
        elif isinstance(content, Stored) and content.shape == value.shape:
            values = content.range_of(value)
            state[slot] = torch.empty_like(value.view, dtype=_kept_as(values, value)).copy_(values)
        elif isinstance(content, Stored):  # such state, as Adafactor's, occurs only where tensors are stepped whole
            values = content()
            state[slot] = values.to(device, _kept_as(values, value), copy=True)
        else:
            state[slot] = with_tensors(content)
    return state


def _kept_as(values: torch.Tensor, value: Piece) -> torch.dtype:
    """Moments that were kept in 16 bits go on in the precision of our master weights."""
    if values.is_floating_point():
        return value.view.dtype
    return values.dtype


def changed_settings(updater: Updater, entries: Mapping[str, Entry], step: int, total_steps: int) -> list[str]:
    """How the hyperparameters of the coming step differ from the stored ones."""
    factor = updater.spec.schedule(step, total_steps)
    scheduled: list[dict[str, Any]] = [{} for _ in updater.base_rates]
    if updater.scheduler:
        scheduled = updater.scheduler.settings_at(step, total_steps)
    changes: dict[str, list[str]] = {}
    for (names, _), traits, now in zip(updater.spec.plan.groups, updater.spec.traits.groups, scheduled, strict=True):
        ours = traits.settings | now
        ours["lr"] = float(ours["lr"]) * factor
        if not updater.scheduler:  # a class may have its own idea of the first rate
            ours["initial_lr"] = traits.settings["lr"]
        compared = ours.keys() - _IMMATERIAL - updater.spec.traits.running_keys
        for name in entries.keys() & set(names):
            theirs = entries[name].settings
            found = [_change(key, theirs, ours) for key in compared & theirs.keys()]
            for change in filter(None, [*found, _change_of_kind(entries[name], traits)]):
                changes.setdefault(change, []).append(name)
    return [f"{change}, for {abridge(sorted(names), 2)}" for change, names in sorted(changes.items())]


def _change_of_kind(entry: Entry, traits: GroupTraits) -> str | None:
    """Files don't name the optimizer's class, but its state and settings may give it away."""
    title = traits.method.title
    unused = _stored_state(entry, traits).keys() - traits.slots - {"step"}
    if unused and traits.method.elementwise:
        return f"the optimizer there also kept {abridge(sorted(unused))}, and {title} here doesn't"
    both = (entry.settings, traits.settings)
    is_adam = ["amsgrad" in settings for settings in both]  # RAdam has the same state, and not this setting
    if all("decoupled_weight_decay" in settings for settings in both) and is_adam[0] != is_adam[1]:
        return f"the optimizer there was of another kind than {title}"
    return None


def _change(key: str, theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> str | None:
    if _is_same(theirs[key], ours[key]):
        return None
    if key == "initial_lr" and theirs[key] == theirs.get("lr") and ours[key] == ours["lr"]:
        return None  # the present rate says the same
    if key != "decoupled_weight_decay":
        return f"{_TITLES.get(key, key)} was {_shown(theirs[key])} there and is {_shown(ours[key])} here"
    if not theirs.get("weight_decay") and not ours.get("weight_decay"):
        return None
    if theirs[key]:
        return "weight decay was decoupled there, as in AdamW, and is not here"
    return "weight decay was added to the gradient there, as in Adam, and is decoupled here"


def _is_same(theirs: Any, ours: Any) -> bool:
    if isinstance(theirs, list | tuple) and isinstance(ours, list | tuple):
        return len(theirs) == len(ours) and all(map(_is_same, theirs, ours))
    if isinstance(theirs, int | float | torch.Tensor) and isinstance(ours, int | float | torch.Tensor):
        return math.isclose(float(theirs), float(ours), rel_tol=1e-6)
    return bool(theirs == ours)


def _shown(value: Any) -> str:
    if isinstance(value, float | torch.Tensor):
        return f"{float(value):.6g}"
    return str(value)
