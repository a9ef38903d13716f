"""What a task changes on its modules beside their tensors: modes, `requires_grad`, plain attributes and hooks.

A resume builds the modules anew, so a checkpoint holds whatever differs from the modules as they were built.
"""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from scaletrain.backends import Backend, belongs_to_task
from scaletrain.distributed.world import World
from scaletrain.errors import abridge
from scaletrain.models.changes.attributes import Place, find_places, other_objects
from scaletrain.models.changes.layers import Layers
from scaletrain.models.changes.unrestorable import Unrestorable

log = logging.getLogger("scaletrain")

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_ABSENT = object()
_HOOKS_AT_SAVE = (
    "The task has added or removed hooks on %s during the run. A checkpoint can't hold that, so do it in "
    "the builder, or in a way that a resume repeats."
)
_HOOKS_AT_RESUME = (
    "The hooks on %s are not those from before the save, so this resume is not exact if they change "
    "anything. Add them in the builder, and let them look at the step."
)
_LAYERS_AT_SAVE = (
    "The task has changed the layers, parameters or functions of %s during the run. A resume and an "
    "export have the builder's, so build them all there, and choose between them by the step."
)
_LAYERS_AT_RESUME = (
    "The layers of %s are not those from before the save, so this resume is not exact. Build them all in "
    "the builder, and choose between them by the step."
)


class Flags:
    """Create it before a backend adds attributes of its own, and call `start` afterwards."""

    def __init__(self, models: Mapping[str, nn.Module], world: World) -> None:
        self._world = world
        self._modules = {
            f"{name}/{path}": module for name, model in models.items() for path, module in model.named_modules()
        }
        self._paths = set(find_places(self._modules))
        self._expected_attributes: dict[tuple[str, str], Any] = {}

    def start(self, backend: Backend) -> None:
        self._backend = backend
        self._built_keys = {name: set(vars(module)) for name, module in self._modules.items()}
        self._built = self.settings()
        self._built_objects = {name: other_objects(module) for name, module in self._modules.items()}
        self._hooks = Unrestorable(self._count_hooks, _HOOKS_AT_SAVE, _HOOKS_AT_RESUME)
        self._layers = Unrestorable(Layers(self._modules).outlines, _LAYERS_AT_SAVE, _LAYERS_AT_RESUME)

    def settings(self) -> dict[tuple[str, str], Any]:
        """The plain attributes as they are now, by their module's name and their path from it."""
        places = find_places(self._modules)
        return {key: place.read() for key, place in places.items() if key in self._paths or self._is_new(*key)}

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this."""
        hooks = self._hooks.state_dict()
        own = {key: value for key, value in self.settings().items() if _differ(value, self._built.get(key, _ABSENT))}
        # One that differs between ranks records something, such as the last batch's size, and sets nothing.
        everyone = self._world.gather_on_main(own)
        agreed = {
            key: value for key, value in own.items() if not any(_differ(o.get(key, _ABSENT), value) for o in everyone)
        }
        caching = self._caching_modules() if agreed else set()
        attributes, left_to_task = {}, {}
        for (name, key), value in agreed.items():
            # A switch or a length may stand for a cache or a hook, which the module makes again only if it is reset.
            is_own_float = isinstance(value, float | np.floating) and key in self._built_keys[name]
            is_switch = key != "training" and not is_own_float
            if is_switch and (hooks or not caching.isdisjoint(self._modules[name].modules())):
                left_to_task[name, key] = value
            else:
                attributes[name, key] = value
        frozen = [name for name, parameter in self._trainable().items() if not parameter.requires_grad]
        return {
            "attributes": attributes,
            "left_to_task": left_to_task,
            "frozen": frozen,
            "hooks": hooks,
            "layers": self._layers.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        restored = []
        places = find_places(self._modules)
        for (name, key), value in state.get("attributes", {}).items():
            if self._is_new(name, key):
                places[name, key] = Place(vars(self._modules[name]), key)
            if (name, key) in places:
                places[name, key].write(value)
                restored.append(_assignment(name, key, value))
        trainable = self._trainable()
        for name in trainable.keys() & state.get("frozen", ()):
            trainable[name].requires_grad = False
            restored.append(f"{name}.requires_grad = False")
        if restored:
            log.info("As the task had set them before the save: %s.", abridge(sorted(restored), 4))
        self._hooks.load_state_dict(state.get("hooks", {}))
        self._expected_attributes = dict(state.get("left_to_task", {}))
        self._layers.load_state_dict(state.get("layers", {}))

    def check_resume(self) -> None:
        """After a resume's first step, by when the task should have repeated what no checkpoint restores."""
        self._layers.check_resume()
        self._hooks.check_resume()
        if self._expected_attributes:
            self._check_attributes()

    def _check_attributes(self) -> None:
        now, expected, self._expected_attributes = self.settings(), self._expected_attributes, {}
        lost = [
            _assignment(name, key, value)
            for (name, key), value in expected.items()
            if name in self._modules
            and not _differ(now.get((name, key), _ABSENT), self._built.get((name, key), _ABSENT))
        ]
        if lost:
            log.warning(
                "%s from before the save is not restored, because it may stand for a cache or a hook. If it is a "
                "setting, keep it with get_extra_state, or set it in every step.",
                abridge(lost, 3),
            )

    def _caching_modules(self) -> set[nn.Module]:
        return {module for name, module in self._modules.items() if other_objects(module) != self._built_objects[name]}

    def _is_new(self, name: str, path: str) -> bool:
        """Whether it is an attribute that the module was built without. A dict's new entries are a cache."""
        return name in self._modules and path.isidentifier() and path not in self._built_keys[name]

    def _trainable(self) -> dict[str, Any]:
        engines = self._backend.engines.values()
        return {name: engine.parameters[name] for engine in engines for name in engine.trainable}

    def _count_hooks(self) -> dict[str, int]:
        counts = dict.fromkeys(self._trainable(), 0)
        for hooks in self._backend.hooks.values():
            counts |= hooks.counts()
        for name, module in self._modules.items():
            tables = [getattr(module, table) for table in _HOOK_TABLES]
            counts[name] = sum(belongs_to_task(hook) for table in tables for hook in table.values())
        return counts


def _differ(first: Any, second: Any) -> bool:
    return not np.all(first == second)  # a NumPy number compares with each item of a list


def _assignment(module: str, key: str, value: Any) -> str:
    return f"{module}.{key} = {value!r}".replace("/.", "/")
