"""Keeps our wrappers around a module's `forward` out of its copies, and removes them when the run ends."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

from torch import nn

from scaletrain.torch_internals import unwrap_module_call


@contextmanager
def temporary_forwards(models: Iterable[nn.Module], cleanup: ExitStack) -> Iterator[None]:
    """For code that replaces `forward` on some of the modules. `cleanup` puts the previous ones back."""
    # A module's previous `forward` is None unless it had one as an instance attribute.
    before = {}
    for model in models:
        for module in model.modules():
            before[module] = vars(module).get("forward")

    yield

    for module, previous in before.items():
        if vars(module).get("forward") is not previous:
            module.forward = _bound(module, module.forward, previous)
            cleanup.callback(_restore, module, previous)


def _bound(module: nn.Module, wrapper: Callable[..., Any], previous: Any) -> MethodType:
    """`deepcopy` binds a method to the copy, where a closure would go on computing with the original's weights."""

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self is module:
            return wrapper(*args, **kwargs)
        return _unwrapped(self, module, previous)(*args, **kwargs)

    signature = inspect.signature(_unwrapped(module, module, previous))  # transformers reads it
    receiver = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
    parameters = [receiver, *signature.parameters.values()]
    forward.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return MethodType(forward, module)


def _unwrapped(module: nn.Module, original: nn.Module, previous: Any) -> Callable[..., Any]:
    """The `forward` that `original` had before it was wrapped, for `module`, which is `original` or a copy of it."""
    if previous is None:
        return MethodType(type(module).forward, module)
    if isinstance(previous, MethodType) and previous.__self__ is original:
        return MethodType(previous.__func__, module)
    return previous


def _restore(module: nn.Module, previous: Any) -> None:
    unwrap_module_call(module)
    if previous is None:
        del module.forward
    else:
        module.forward = previous
