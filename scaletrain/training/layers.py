"""Warns of a task that rearranges its model during the run. A resume and an export have the builder's layers."""

import logging
from collections.abc import Mapping
from inspect import isroutine

from torch import nn

from scaletrain.errors import abridge

log = logging.getLogger("scaletrain")


class Layers:
    """Each module's children, parameters, `forward` and other functions, beside those that it was built with."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._names = {module: name for name, module in modules.items()}
        self._keys = {name: list(module._modules) for name, module in modules.items()}
        self._functions = {name: _functions(module) for name, module in modules.items()}
        self._built = {name: self._outline(name) for name in modules}
        self._expected: dict[str, str] = {}
        self._warned = False

    def state_dict(self) -> dict[str, str]:
        outlines = {name: self._outline(name) for name in self._modules}
        changed = {name: outline for name, outline in outlines.items() if outline != self._built[name]}
        if changed and not self._warned:
            self._warned = True
            log.warning(
                "The task has changed the layers, parameters or functions of %s during the run. A resume and an "
                "export have the builder's, so build them all there, and choose between them by the step.",
                abridge(list(changed), 3),
            )
        return changed

    def load_state_dict(self, state: Mapping[str, str]) -> None:
        self._expected = {name: outline for name, outline in state.items() if name in self._modules}

    def check_resume(self) -> None:
        """After a resume's first step, by when the task should have repeated its changes."""
        differing = [name for name, outline in self._expected.items() if self._outline(name) != outline]
        self._expected = {}
        if differing:
            log.warning(
                "The layers of %s are not those from before the save, so this resume is not exact. Build them all in "
                "the builder, and choose between them by the step.",
                abridge(differing, 3),
            )

    def _outline(self, name: str) -> str:
        module = self._modules[name]
        is_sequence = isinstance(module, nn.Sequential | nn.ModuleList)
        children = [
            self._title(child)
            for key, child in module._modules.items()
            # Any other is a helper that the forward makes for itself.
            if is_sequence or key in self._keys[name] or (child is not None and list(child.parameters()))
        ]
        # Backends add functions of their own, so those that are unchanged must leave no trace.
        replaced = {
            key: _function_name(vars(module).get(key))
            for key, built in self._functions[name].items()
            if _function_name(vars(module).get(key)) != built
        }
        return repr([children, sorted(module._parameters), replaced])

    def _title(self, child: nn.Module | None) -> str:
        if child in self._names:
            return self._names[child]
        return f"a new {type(child).__name__}"


def _functions(module: nn.Module) -> dict[str, str]:
    keys = ["forward", *(key for key, value in vars(module).items() if isroutine(value))]
    return {key: _function_name(vars(module).get(key)) for key in keys}


def _function_name(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__name__)
