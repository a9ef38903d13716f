"""Shows the task's hooks on activations and modules the gradient that one plain process would have.

Engines average over the ranks, so each rank's loss is multiplied by their number. A hook that clamps would see that.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from scaletrain.backends.callers import belongs_to_task, called_by_task


class ActivationHooks:
    """Wraps those hooks. In one process it does nothing."""

    def __init__(self, models: Iterable[nn.Module], ranks: int, cleanup: ExitStack) -> None:
        self._ranks = ranks
        self._in_loss = self._in_backward = False
        self._tables: list[dict[int, Any]] = []
        if ranks == 1:
            return
        for module in (module for model in models for module in model.modules()):
            self._tables += [module._backward_hooks, module._backward_pre_hooks]
        cleanup.callback(self._unwrap)
        register_hook = torch.Tensor.register_hook

        def register(tensor: torch.Tensor, hook: Callable[..., Any]) -> Any:
            if self._in_loss and not isinstance(tensor, nn.Parameter) and called_by_task():
                hook = Rescaled(hook, self)
            return register_hook(tensor, hook)

        cleanup.enter_context(patch.object(torch.Tensor, "register_hook", register))

    @contextmanager
    def loss(self) -> Iterator[None]:
        for table in filter(None, self._tables):
            for number, hook in table.items():
                if belongs_to_task(hook) and not isinstance(hook, Rescaled):
                    table[number] = Rescaled(hook, self)
        self._in_loss = True
        try:
            yield
        finally:
            self._in_loss = False

    def backward(self, loss: torch.Tensor) -> None:
        self._in_backward = self._in_loss = True  # a recomputed forward adds its hooks again
        try:
            loss.backward()
        finally:
            self._in_backward = self._in_loss = False

    def call(self, hook: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        if not self._in_backward:  # the loss calls autograd.grad itself
            return hook(*arguments)
        result = hook(*tree_map_only(torch.Tensor, lambda gradient: gradient / self._ranks, arguments))
        return tree_map_only(torch.Tensor, lambda gradient: gradient * self._ranks, result)

    def _unwrap(self) -> None:
        for table in self._tables:
            table.update({number: own.hook for number, own in table.items() if isinstance(own, Rescaled)})


class Rescaled:
    """One hook of the task's."""

    def __init__(self, hook: Callable[..., Any], owner: ActivationHooks) -> None:
        self.hook, self._owner = hook, owner
        self.__module__ = getattr(hook, "__module__", None) or ""  # so that it still counts as the task's

    def __call__(self, *arguments: Any) -> Any:
        return self._owner.call(self.hook, arguments)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.hook
