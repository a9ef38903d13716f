"""Describes how a model is put together, so that a task which rearranges it during the run can be warned."""

from collections.abc import Mapping
from inspect import isroutine

from torch import nn

from scaletrain.torch_internals import child_table, parameter_table


class Layers:
    """Each module's children, parameters, `forward` and other functions, beside those that it was built with."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._names = {module: name for name, module in modules.items()}
        self._built_children = {name: list(child_table(module)) for name, module in modules.items()}
        self._built_functions = {name: _functions(module) for name, module in modules.items()}

    def outlines(self) -> dict[str, str]:
        """A text for each module, which changes when the module is rearranged."""
        return {name: self._outline(name) for name in self._modules}

    def _outline(self, name: str) -> str:
        module = self._modules[name]
        is_sequence = isinstance(module, nn.Sequential | nn.ModuleList)
        children = []
        for key, child in child_table(module).items():
            # Any other is a helper that the forward makes for itself.
            if is_sequence or key in self._built_children[name] or _has_parameters(child):
                children.append(self._title(child))

        # Backends add functions of their own, so those that are unchanged must leave no trace.
        replaced = {}
        for key, built in self._built_functions[name].items():
            current = _function_name(vars(module).get(key))
            if current != built:
                replaced[key] = current
        return repr([children, sorted(parameter_table(module)), replaced])

    def _title(self, child: nn.Module | None) -> str:
        if child in self._names:
            return self._names[child]
        return f"a new {type(child).__name__}"


def _has_parameters(module: nn.Module | None) -> bool:
    return module is not None and bool(list(module.parameters()))


def _functions(module: nn.Module) -> dict[str, str]:
    """The names of the functions that are instance attributes of the module, `forward` always included."""
    keys = ["forward"]
    keys += [key for key, value in vars(module).items() if isroutine(value)]
    return {key: _function_name(vars(module).get(key)) for key in keys}


def _function_name(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__name__)
