"""What a checkpoint holds of the optimizers: their tensors and counters, their settings and their loss scales."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from scaletrain.backends import Engine
from scaletrain.checkpoint.manifest import Manifest
from scaletrain.checkpoint.nested_state import flatten_state, nest_state
from scaletrain.checkpoint.tensorfile import DTYPES
from scaletrain.checkpoint.writer import Counters
from scaletrain.distributed.world import World
from scaletrain.errors import abridge
from scaletrain.optim.dormant_state import DormantState
from scaletrain.optim.probe import GroupTraits
from scaletrain.optim.updater import Updater
from scaletrain.pieces import Piece, tensor_key


class OptimizerState:
    """Saves and restores all optimizers. A slot is one of a parameter's state tensors, such as Adam's `exp_avg`."""

    def __init__(self, updaters: Mapping[str, Updater], world: World) -> None:
        self._updaters = updaters
        self._dormant = DormantState(world)

    def state_dict(self) -> dict[str, Any]:
        return {
            "updaters": {name: _with_classes(updater) for name, updater in self._updaters.items()},
            "counters": self._counters(),
            "dormant": self._dormant.optimizers,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, updater in self._updaters.items():
            if name in state["updaters"]:
                updater.load_state_dict(state["updaters"][name])

    def reset(self, manifest: Manifest, state: dict[str, Any]) -> list[str]:
        """A parameter may have had its first update since the checkpoint."""
        for updater in self._updaters.values():
            engine = updater.engine
            for value in list(engine.stateful()):
                engine.state.pop(engine.values[value.name].view, None)
            updater.reset()
        return []

    def pieces(self) -> list[Piece]:
        pieces = list(self._dormant.pieces)
        for value, slot, content, is_counter in self._entries():
            if not is_counter:
                pieces.append(_slot_piece(value, slot, content))
        return pieces

    def pieces_to_load(self, manifest: Manifest, state: dict[str, Any]) -> list[Piece]:
        slots = manifest.slots()
        pieces = []
        trained: set[str] = set()
        for updater in self._updaters.values():
            trained.update(updater.engine.trainable)
            traits = traits_by_parameter(updater)
            for value in updater.engine.stateful():
                pieces += _allocate(updater.engine, traits[value.name], value, slots.get(value.name, []), manifest)
        return pieces + self._dormant.make_room(manifest, _optimizer_classes(manifest, state), trained)

    def misfits(self, manifest: Manifest, state: dict[str, Any]) -> list[str]:
        classes = _optimizer_classes(manifest, state)
        slots = manifest.slots()
        faults = {}
        for name, updater in self._updaters.items():
            for key, traits in traits_by_parameter(updater).items():
                title = traits.method.title
                stored = {*slots.get(key, []), *manifest.counters.get(key, {})}
                missing = traits.needed_slots - stored
                if classes.get(key, title) != title:
                    faults[name] = f"the optimizer of {name} changed: {classes[key]} -> {title} for {key}"
                elif stored and missing:
                    faults[name] = f"the optimizer of {name} now needs {abridge(sorted(missing))}"
        return list(faults.values())

    def _counters(self) -> Counters:
        """Scalars such as Adam's `step`. Each is reported by the rank that holds its parameter's first element."""
        counters: Counters = dict(self._dormant.counters)
        for value, slot, content, is_counter in self._entries():
            if is_counter and not value.start and not value.replica:
                if torch.is_tensor(content):
                    content = content.item()
                counters.setdefault(value.name, {})[slot] = content
        return counters

    def _entries(self) -> Iterator[tuple[Piece, str, Any, bool]]:
        """This rank's optimizer state: the parameter's piece, the slot, its content, and whether it is a counter."""
        for updater in self._updaters.values():
            engine = updater.engine
            traits = traits_by_parameter(updater)
            for value in engine.stateful():
                group = traits[value.name]
                state = engine.state.get(engine.values[value.name].view, {})
                if group.method.familiar or group.method.elementwise:  # to these, None and no entry are the same
                    state = {slot: content for slot, content in state.items() if content is not None}
                for slot, content in flatten_state(state, f"The optimizer of {updater.name!r}").items():
                    is_counter = not torch.is_tensor(content) or (slot in group.counters and content.ndim == 0)
                    yield value, slot, content, is_counter


def traits_by_parameter(updater: Updater) -> dict[str, GroupTraits]:
    traits: dict[str, GroupTraits] = {}
    for (names, _), group in zip(updater.spec.plan.groups, updater.spec.traits.groups, strict=True):
        traits |= dict.fromkeys(names, group)
    return traits


def _with_classes(updater: Updater) -> dict[str, Any]:
    """The updater's state, with each group's class if they differ."""
    state = updater.state_dict()
    titles = [method.title for method in updater.spec.plan.methods]
    if len(set(titles)) > 1:
        state["group_types"] = titles
    return state


def _allocate(engine: Engine, traits: GroupTraits, value: Piece, slots: list[str], manifest: Manifest) -> list[Piece]:
    """Give the parameter `value` its stored counters, and empty `slots` to be filled."""
    device = value.view.device
    state: dict[str, Any] = dict(manifest.counters.get(value.name, {}))
    for slot in state.keys() & traits.counters.keys():
        state[slot] = traits.counters[slot].make(state[slot], device)
    for slot in slots:
        stored = manifest.tensors[tensor_key(value.name, slot)]
        if tuple(stored.shape) == value.shape:
            state[slot] = torch.zeros_like(value.view, dtype=DTYPES[stored.dtype])
        else:
            state[slot] = torch.zeros(stored.shape, dtype=DTYPES[stored.dtype], device=device)
    if state:
        engine.state[engine.values[value.name].view] = nest_state(state)
    return [_slot_piece(value, slot, state[slot]) for slot in slots]


def _slot_piece(value: Piece, slot: str, tensor: torch.Tensor) -> Piece:
    shape = value.shape
    if tensor.shape != value.view.shape:  # such state, as Adafactor's, occurs only where tensors are stepped whole
        shape = tuple(tensor.shape)
    return replace(value, slot=slot, view=tensor.to_dense(), shape=shape)


def _optimizer_classes(manifest: Manifest, state: dict[str, Any]) -> dict[str, str]:
    """By parameter, the class that its stored state belongs to."""
    classes = dict(state["dormant"])
    for optimizer in manifest.optimizers.values():
        classes |= optimizer.classes()
    return classes
