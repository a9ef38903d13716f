"""What a task changes on its modules beside their tensors: modes, `requires_grad`, plain attributes and hooks.

A resume builds the modules anew, so a checkpoint holds whatever differs from the modules as they were built.
"""

import logging
from collections.abc import Mapping
from copy import copy
from typing import Any

import numpy as np
from torch import nn

from scaletrain.backends import Backend, belongs_to_task
from scaletrain.distributed.world import World
from scaletrain.errors import abridge
from scaletrain.models.changes.attributes import Place, find_places, other_objects
from scaletrain.models.changes.layers import Layers
from scaletrain.models.changes.unrestorable import Unrestorable
from scaletrain.torch_internals import MODULE_HOOK_TABLES

log = logging.getLogger("scaletrain")

Settings = dict[tuple[str, str], Any]  # plain attributes, by their module's name and their path from it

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
    """Saves and restores the modules' changed settings, and warns of the changes that it can't restore.

    Create it before a backend adds attributes of its own, and call `start` afterwards.
    """

    def __init__(self, models: Mapping[str, nn.Module], world: World) -> None:
        self._world = world
        self._modules: dict[str, nn.Module] = {}
        for name, model in models.items():
            for path, module in model.named_modules():
                self._modules[f"{name}/{path}"] = module
        self._paths = set(find_places(self._modules))
        self._expected_attributes: Settings = {}

    def start(self, backend: Backend) -> None:
        """Record the modules as they were built, which is what later changes are measured from."""
        self._backend = backend
        self._built_keys = {name: set(vars(module)) for name, module in self._modules.items()}
        self._built = self.settings()
        self._built_objects = {name: other_objects(module) for name, module in self._modules.items()}
        self._hooks = Unrestorable(self._count_hooks, _HOOKS_AT_SAVE, _HOOKS_AT_RESUME)
        self._layers = Unrestorable(Layers(self._modules).outlines, _LAYERS_AT_SAVE, _LAYERS_AT_RESUME)

    def settings(self) -> Settings:
        """The plain attributes as they are at present."""
        settings = {}
        for (name, path), place in find_places(self._modules).items():
            if (name, path) in self._paths or self._is_new(name, path):
                settings[name, path] = place.read()
        return settings

    def frozen(self) -> list[str]:
        """The optimizers' parameters whose `requires_grad` is off at present."""
        return [name for name, parameter in self._trainable().items() if not parameter.requires_grad]

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this."""
        hooks = self._hooks.state_dict()
        attributes, left_to_task = self._split_by_restorable(self._agreed_changes(), hooks_changed=bool(hooks))
        return {
            "attributes": attributes,
            "left_to_task": left_to_task,
            "frozen": self.frozen(),
            "hooks": hooks,
            "layers": self._layers.state_dict(),
        }

    def _changes(self) -> Settings:
        """The settings that differ from the build."""
        changes = {}
        for key, value in self.settings().items():
            if _differ(value, self._built.get(key, _ABSENT)):
                changes[key] = value
        return changes

    def _agreed_changes(self) -> Settings:
        """Rank 0 gets only those that are the same on every rank."""
        changes = self._changes()
        # One that differs between ranks records something, such as the last batch's size, and sets nothing.
        changes_by_rank = self._world.gather_on_main(changes)
        agreed = {}
        for key, value in changes.items():
            if not any(_differ(theirs.get(key, _ABSENT), value) for theirs in changes_by_rank):
                agreed[key] = value
        return agreed

    def _split_by_restorable(self, changes: Settings, hooks_changed: bool) -> tuple[Settings, Settings]:
        """The changes that a resume restores, and those that it leaves to the task.

        A switch or a length may stand for a cache or a hook, which the module makes again only if it is reset.
        """
        if not changes:
            return {}, {}
        caching = self._caching_modules()
        restorable = {}
        left_to_task = {}
        for (name, path), value in changes.items():
            is_built_float = isinstance(value, float | np.floating) and path in self._built_keys[name]
            is_switch = path != "training" and not is_built_float
            if is_switch and (hooks_changed or not caching.isdisjoint(self._modules[name].modules())):
                left_to_task[name, path] = value
            else:
                restorable[name, path] = value
        return restorable, left_to_task

    def reset(self, state: Mapping[str, Any]) -> list[str]:
        """Go back to the settings of the build, for `state` to be loaded. Returns the changes that can't be undone."""
        hooks_changed = bool(self._hooks.changed_since({}))
        restorable, left_to_task = self._split_by_restorable(self._changes(), hooks_changed)
        self._warn_of_later_values(left_to_task, state.get("left_to_task", {}))
        places = find_places(self._modules)
        for key in restorable:
            if key in self._built:
                places[key].write(copy(self._built[key]))
            else:
                del places[key].holder[places[key].key]
        for parameter in self._trainable().values():
            parameter.requires_grad = True

        if not self._world.is_main:  # the checkpoint describes rank 0's hooks, and others may have different ones
            return []
        hooks = [f"the hooks on {name}" for name in self._hooks.changed_since(state.get("hooks", {}))]
        layers = [f"the layers of {name}" for name in self._layers.changed_since(state.get("layers", {}))]
        return hooks + layers

    def _warn_of_later_values(self, present: Settings, saved: Settings) -> None:
        later = [_assignment(*key, value) for key, value in present.items() if _differ(value, saved.get(key, _ABSENT))]
        if later:
            log.warning(
                "%s is not rolled back, because it may stand for a cache or a hook. If it is a setting, keep it with "
                "get_extra_state, or set it in every step.",
                abridge(later, 3),
            )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        restored = []
        places = find_places(self._modules)
        for (name, path), value in state.get("attributes", {}).items():
            if self._is_new(name, path):
                places[name, path] = Place(vars(self._modules[name]), path)
            if (name, path) in places:
                places[name, path].write(value)
                restored.append(_assignment(name, path, value))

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
        """Warn of the settings that were left to the task, and are still as they were built."""
        current = self.settings()
        expected = self._expected_attributes
        self._expected_attributes = {}

        lost = []
        for key, value in expected.items():
            name, path = key
            if name in self._modules and not _differ(current.get(key, _ABSENT), self._built.get(key, _ABSENT)):
                lost.append(_assignment(name, path, value))
        if lost:
            log.warning(
                "%s from before the save is not restored, because it may stand for a cache or a hook. If it is a "
                "setting, keep it with get_extra_state, or set it in every step.",
                abridge(lost, 3),
            )

    def _caching_modules(self) -> set[nn.Module]:
        """Those that hold other objects than they were built with."""
        return {module for name, module in self._modules.items() if other_objects(module) != self._built_objects[name]}

    def _is_new(self, name: str, path: str) -> bool:
        """Whether it is an attribute that the module was built without. A dict's new entries are a cache."""
        return name in self._modules and path.isidentifier() and path not in self._built_keys[name]

    def _trainable(self) -> dict[str, Any]:
        parameters = {}
        for engine in self._backend.engines.values():
            for name in engine.trainable:
                parameters[name] = engine.parameters[name]
        return parameters

    def _count_hooks(self) -> dict[str, int]:
        """How many hooks the task has on each trainable parameter and on each module."""
        counts = dict.fromkeys(self._trainable(), 0)
        for hooks in self._backend.hooks.values():
            counts.update(hooks.counts())
        for name, module in self._modules.items():
            counts[name] = _count_module_hooks(module)
        return counts


def _count_module_hooks(module: nn.Module) -> int:
    count = 0
    for table in MODULE_HOOK_TABLES:
        for hook in getattr(module, table).values():
            if belongs_to_task(hook):
                count += 1
    return count


def _differ(first: Any, second: Any) -> bool:
    return not np.all(first == second)  # a NumPy number compares with each item of a list


def _assignment(module_name: str, path: str, value: Any) -> str:
    """For messages, such as "net/dropout.p = 0.2". A root module's name ends in "/", and needs no dot."""
    return f"{module_name}.{path} = {value!r}".replace("/.", "/")
