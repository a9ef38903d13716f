"""Keeps our wrappers around a module's `forward` out of its copies, and removes them when the run ends."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

from torch import nn


@contextmanager
def temporary_forwards(models: Iterable[nn.Module], cleanup: ExitStack) -> Iterator[None]:
    """For code that replaces `forward` on some of the modules."""
    before = {module: vars(module).get("forward") for model in models for module in model.modules()}
    yield
    for module, own in before.items():
        if vars(module).get("forward") is not own:
            module.forward = _bound(module, module.forward, own)
            cleanup.callback(_restore, module, own)


def _bound(module: nn.Module, wrapper: Callable[..., Any], own: Any) -> MethodType:
    """`deepcopy` binds a method to the copy, where a closure would go on computing with the original's weights."""

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self is module:
            return wrapper(*args, **kwargs)
        return _unwrapped(self, module, own)(*args, **kwargs)

    signature = inspect.signature(_unwrapped(module, module, own))  # transformers reads it
    receiver = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
    forward.__signature__ = signature.replace(parameters=[receiver, *signature.parameters.values()])  # type: ignore[attr-defined]
    return MethodType(forward, module)


def _unwrapped(module: nn.Module, original: nn.Module, own: Any) -> Callable[..., Any]:
    if own is None:
        return MethodType(type(module).forward, module)
    if isinstance(own, MethodType) and own.__self__ is original:
        return MethodType(own.__func__, module)
    return own


def _restore(module: nn.Module, own: Any) -> None:
    vars(module).pop("_compiled_call_impl", None)
    if own is None:
        del module.forward
    else:
        module.forward = own
