"""Tells the task's use of a parameter from an engine's own."""

import sys
from functools import partial
from types import FrameType
from typing import Any

_ENGINES = ("deepspeed.", "torch.distributed.", "scaletrain.backends.")
_ZERO3_LINEAR = "deepspeed.runtime.zero.linear"  # stands in for torch's function, and acts for whoever called it


def called_by_task() -> bool:
    """Whether the function that asks was called by the task's code, directly or through torch."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        passes_on = module == _ZERO3_LINEAR or "PASSES_CALLS_ON" in frame.f_globals
        if not passes_on and not _is_in_a_mode(frame):
            if module.startswith(_ENGINES):
                return False
            if module != "torch" and not module.startswith("torch."):
                return True
        frame = frame.f_back
    return False


def _is_in_a_mode(frame: FrameType) -> bool:
    """A TorchFunctionMode, or its helper, passes on the calls of engines too."""
    if frame.f_code.co_name == "__torch_function__":
        return True
    caller = frame.f_back
    return caller is not None and caller.f_code.co_name == "__torch_function__"


def belongs_to_task(hook: Any) -> bool:
    """Whether a hook was defined outside the engines."""
    while isinstance(hook, partial):
        hook = hook.func
    module = getattr(hook, "__module__", None) or ""
    return not module.startswith(_ENGINES)


def is_engine_attribute(key: str) -> bool:
    """ZeRO-3 keeps counters on the task's modules."""
    return key.startswith(("ds_", "_ds_", "applied_pre_backward"))
