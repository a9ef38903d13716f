"""What a task changes on its modules beside their tensors: modes, `requires_grad`, plain attributes and hooks.

A resume builds the modules anew, so a checkpoint holds whatever differs from the modules as they were built.
"""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from scaletrain.backends import Backend, belongs_to_task
from scaletrain.cluster.world import World
from scaletrain.errors import abridge

log = logging.getLogger("scaletrain")

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_TORCHS = vars(nn.Module()).keys()


class Flags:
    """Create it before a backend adds attributes of its own, and call `start` afterwards."""

    def __init__(self, models: Mapping[str, nn.Module], world: World) -> None:
        self._world = world
        self._modules = {
            f"{name}/{path}": module for name, model in models.items() for path, module in model.named_modules()
        }
        self._keys = {
            name: [key for key, value in vars(module).items() if _is_plain(value) and _is_setting(key)]
            for name, module in self._modules.items()
        }
        self._expected_hooks: dict[str, int] = {}
        self._expected_attributes: dict[tuple[str, str], Any] = {}
        self._warned = False

    def start(self, backend: Backend) -> None:
        self._backend = backend
        self._built = self.settings()
        self._built_objects = {name: _objects(module) for name, module in self._modules.items()}
        self._built_hooks = self._hooks()

    def settings(self) -> dict[str, dict[str, Any]]:
        """Each module's plain attributes, as they are now."""
        return {name: self._settings(name) for name in self._modules}

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this."""
        hooks = self._hooks()
        hooks = {name: count for name, count in hooks.items() if count != self._built_hooks[name]}
        if hooks and not self._warned:
            self._warned = True
            log.warning(
                "The task has added or removed hooks on %s during the run. A checkpoint can't hold that, so do it in "
                "the builder, or in a way that a resume repeats.",
                abridge(list(hooks), 3),
            )
        own = {
            (name, key): value
            for name, settings in self.settings().items()
            for key, value in settings.items()
            if _is_plain(value) and value != self._built[name][key]
        }
        # One that differs between ranks records something, such as the last batch's size, and sets nothing.
        everyone = self._world.collect(own)
        agreed = {key: value for key, value in own.items() if all(key in o and o[key] == value for o in everyone)}
        caching = self._caching_modules() if agreed else set()
        attributes, left_to_task = {}, {}
        for (name, key), value in agreed.items():
            # A switch or a length may stand for a cache or a hook, which the module makes again only if it is reset.
            is_switch = key != "training" and not isinstance(value, float | np.floating)
            if is_switch and (hooks or not caching.isdisjoint(self._modules[name].modules())):
                left_to_task[name, key] = value
            else:
                attributes[name, key] = value
        frozen = [name for name, parameter in self._trainable().items() if not parameter.requires_grad]
        return {"attributes": attributes, "left_to_task": left_to_task, "frozen": frozen, "hooks": hooks}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        restored = []
        for (name, key), value in state.get("attributes", {}).items():
            if key in self._keys.get(name, ()):
                vars(self._modules[name])[key] = value
                restored.append(_assignment(name, key, value))
        trainable = self._trainable()
        for name in trainable.keys() & state.get("frozen", ()):
            trainable[name].requires_grad = False
            restored.append(f"{name}.requires_grad = False")
        if restored:
            log.info("As the task had set them before the save: %s.", abridge(sorted(restored), 4))
        self._expected_hooks = dict(state.get("hooks", {}))
        self._expected_attributes = dict(state.get("left_to_task", {}))

    def check_resume(self) -> None:
        """After a resume's first step, by when the task should have repeated what no checkpoint restores."""
        if self._expected_hooks:
            self._check_hooks()
        if self._expected_attributes:
            self._check_attributes()

    def _check_attributes(self) -> None:
        now, expected, self._expected_attributes = self.settings(), self._expected_attributes, {}
        lost = [
            _assignment(name, key, value)
            for (name, key), value in expected.items()
            if key in self._keys.get(name, ()) and now[name][key] == self._built[name][key]
        ]
        if lost:
            log.warning(
                "%s from before the save is not restored, because it may stand for a cache or a hook. If it is a "
                "setting, keep it with get_extra_state, or set it in every step.",
                abridge(lost, 3),
            )

    def _check_hooks(self) -> None:
        hooks = self._hooks()
        differing = [name for name, count in self._expected_hooks.items() if hooks.get(name, count) != count]
        self._expected_hooks = {}
        if differing:
            log.warning(
                "The hooks on %s are not those from before the save, so this resume is not exact if they change "
                "anything. Add them in the builder, and let them look at the step.",
                abridge(differing, 3),
            )

    def _caching_modules(self) -> set[nn.Module]:
        return {module for name, module in self._modules.items() if _objects(module) != self._built_objects[name]}

    def _settings(self, name: str) -> dict[str, Any]:
        attributes = vars(self._modules[name])
        return {key: attributes.get(key, attributes) for key in self._keys[name]}  # a deleted one isn't plain

    def _trainable(self) -> dict[str, Any]:
        engines = self._backend.engines.values()
        return {name: engine.parameters[name] for engine in engines for name in engine.trainable}

    def _hooks(self) -> dict[str, int]:
        counts = dict.fromkeys(self._trainable(), 0)
        for hooks in self._backend.hooks.values():
            counts |= hooks.counts()
        for name, module in self._modules.items():
            tables = [getattr(module, table) for table in _HOOK_TABLES]
            counts[name] = sum(belongs_to_task(hook) for table in tables for hook in table.values())
        return counts


def _is_plain(value: Any) -> bool:
    return (
        value is None
        or type(value) in (bool, int, float, str)
        or isinstance(value, np.floating | np.integer | np.bool_)
    )


def _assignment(module: str, key: str, value: Any) -> str:
    return f"{module}.{key} = {value!r}".replace("/.", "/")


def _is_setting(key: str) -> bool:
    """A device's name would be wrong on other hardware."""
    return key == "training" or (key not in _TORCHS and "device" not in key)


def _objects(module: nn.Module) -> dict[str, Any]:
    """Enough to tell whether the module's other attributes have changed, without keeping them alive."""
    marks: dict[str, Any] = {}
    for key, value in vars(module).items():
        if isinstance(value, torch.Tensor):
            marks[key] = value.shape  # one that keeps its shape is saved
        elif key not in _TORCHS and not _is_plain(value):
            marks[key] = id(value), len(value) if isinstance(value, list | dict | set) else None
    for key in module._non_persistent_buffers_set:
        marks[key] = getattr(module._buffers.get(key), "shape", None)
    return marks
