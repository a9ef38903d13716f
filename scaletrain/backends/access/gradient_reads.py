"""Warns a task that looks for gradients in `.grad`, where it finds none: they exist only inside an update."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

PASSES_CALLS_ON = True  # so `called_by_task` looks at whoever called this module

log = logging.getLogger("scaletrain")

_GRAD: Any = torch.Tensor.grad
_LIBRARIES = ("torch.", "deepspeed.", "scaletrain.")


class GradProperty(property):
    """Stands in for `torch.Tensor.grad`."""

    __name__ = "grad"  # a tensor subclass's __torch_function__ tells properties apart by this


@contextmanager
def warning_of_gradient_reads(task_is_running: Callable[[], bool]) -> Iterator[None]:
    """It slows every use of `.grad` down, so it is for a start's first steps."""
    warned = False

    def get(tensor: torch.Tensor) -> torch.Tensor | None:
        nonlocal warned
        gradient = _GRAD.__get__(tensor)
        if gradient is None and not warned and task_is_running() and isinstance(tensor, nn.Parameter):
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if caller == "torch.nn.utils.clip_grad" or not caller.startswith(_LIBRARIES):
                warned = True
                log.warning(
                    "The task reads a parameter's .grad, which is None outside step.update, so clipping or logging it "
                    "there does nothing. Use the optimizer's clip_norm or clip_value, parameter.register_hook, or a "
                    "callback's before_optimizer_step."
                )
        return gradient

    with patch.object(torch.Tensor, "grad", GradProperty(get, _GRAD.__set__, _GRAD.__delete__)):
        yield
