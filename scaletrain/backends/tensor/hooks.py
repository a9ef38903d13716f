"""Refuses a hook that changes the gradient of an activation inside a region, where a rank has only a part of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from scaletrain.errors import UsageError
from scaletrain.torch_internals import version_of

PASSES_CALLS_ON = True  # so `called_by_task` looks at whoever called this module

Hook = Callable[[torch.Tensor], torch.Tensor | None]


def package_of(hook: Any) -> str:
    """The full name of the module that defines a hook."""
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def is_an_engines(hook: Any) -> bool:
    return package_of(hook).startswith(("torch.distributed.", "scaletrain.backends."))


@contextmanager
def guarding_hooks(region_around: Callable[[torch.Tensor], str | None]) -> Iterator[None]:
    """`region_around` gives the title of the region in which an activation was made, if there is one."""
    register = torch.Tensor.register_hook

    def register_hook(tensor: torch.Tensor, hook: Hook) -> Any:
        if not is_an_engines(hook) and (title := region_around(tensor)):
            hook = partial(_only_looking, hook, title)
        return register(tensor, hook)

    with patch.object(torch.Tensor, "register_hook", register_hook):
        yield


def _only_looking(hook: Hook, title: str, gradient: torch.Tensor | None) -> None:
    if gradient is None:
        return
    version = version_of(gradient)
    result = hook(gradient)
    if (result is not None and result is not gradient) or version_of(gradient) != version:
        raise UsageError(
            f"parallel.tensor: a hook changes the gradient of an activation inside {title}, where a rank has only a "
            "part of it. Put the hook on that module's input or output, or leave its layers out of the tensor_plan."
        )
