"""Refuses a backward of the task's own that is not linear in its gradient, inside a region.

Only the mean of the ranks' gradients is the true one there, and the mean of clipped gradients is not the clipped mean.
The backward is watched and not tried out, since it may overwrite what it has saved.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

from scaletrain.backends.graph import dense_tensors
from scaletrain.backends.tensor.marks import Marks
from scaletrain.errors import UsageError
from scaletrain.torch_internals import TorchDispatchMode, function_of, has_old_backward_hook

_LINEAR = "linear"  # the mark of what depends on the gradient linearly. Any other says what has been done to it.
_OVERWRITING = {"copy", "fill", "zero"}  # operators that don't read their first argument
_CASTS = {"_to_copy", "copy"}
_MODULE_HOOK = "BackwardHookFunction"  # torch runs a module's backward hooks at a node of this function

# What a backward may use to clip, normalise, round or thin out a gradient, as names of torch's operators.
_NOT_LINEAR = {
    *("clamp", "clamp_min", "clamp_max", "hardtanh", "relu", "threshold", "hardshrink", "softshrink", "renorm"),
    *("minimum", "maximum", "min", "max", "amin", "amax", "median", "kthvalue", "topk", "sort"),
    *("gt", "ge", "lt", "le", "sign", "sgn", "abs", "round", "floor", "ceil", "trunc"),
    *("linalg_vector_norm", "std", "var", "pow", "sqrt", "rsqrt", "reciprocal", "exp", "log", "log1p"),
    *("tanh", "sigmoid", "softplus"),
}


def runs_tasks_code(node: Any) -> bool:
    """Whether an autograd node is that of a custom `autograd.Function`, or of a module's backward hooks."""
    function = function_of(node)
    if function is None:
        return False
    return function.__name__ == _MODULE_HOOK or not function.__module__.startswith(("torch.", "scaletrain."))


def may_recompute(node: Any) -> bool:
    """Whether a node's backward may run a part of the forward again, and a backward through that."""
    return function_of(node) is CheckpointFunction or runs_tasks_code(node)


def require_linear(node: Any, region: str) -> None:
    """Make the next backward through `node` raise if what it passes on is not linear in what it gets."""
    culprit = _describe(function_of(node))  # now, since a hook that held its node would keep the graph alive
    watch = _Watch()
    watching = ExitStack()

    def before(gradients: Sequence[torch.Tensor | None]) -> None:
        watch.follow(gradients)
        watching.enter_context(watch)

    def after(results: Sequence[torch.Tensor | None], _: Any) -> None:
        watching.close()
        deed = watch.deed_in(results)
        if deed:
            raise UsageError(
                f"parallel.tensor: inside {region}, {culprit} {deed}, and a rank has only a part of that gradient. "
                "Do that at the module's input or output, or leave its layers out of the tensor_plan."
            )

    node.register_prehook(before)
    node.register_hook(after)  # a module's hooks were registered earlier, so they run before it


def refuse_old_hooks(region: nn.Module, title: str) -> None:
    """They run at a node of torch's own, where nothing shows that they are there."""
    for path, module in region.named_modules():
        if path and has_old_backward_hook(module):
            raise UsageError(
                f"parallel.tensor: {title}.{path} has a hook from the deprecated register_backward_hook, which would "
                "get only a part of the gradient. Use register_full_backward_hook, which is checked."
            )


def _describe(function: Any) -> str:
    if function.__name__ == _MODULE_HOOK:
        return "a module's backward hook"
    return f"the backward of {function.__name__}"


class _Watch(TorchDispatchMode):
    """Follows a gradient through operators. It goes by memory, which views and in-place results share."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._marks = Marks()
        self._has_read_a_number = False  # from the gradient, as `item()` does. The trail ends in a Python number.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or else torch would run compiled code uncompiled meanwhile, and a recomputation would differ."""
        return True

    def follow(self, gradients: Any) -> None:
        for gradient in dense_tensors(gradients):
            self._marks.put(gradient, _LINEAR)

    def deed_in(self, values: Any) -> str | None:
        """What has made any of `values` depend on the gradient other than linearly."""
        mark = self._mark_of(values)
        return None if mark == _LINEAR else mark

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        name = operator.__name__.partition(".")[0].removesuffix("_")  # from "clamp_.Tensor", "clamp"
        if name.endswith("_like") or name.startswith("new_") or getattr(operator, "is_view", False):
            return result  # they read no values

        read = [*args, *(value for key, value in kwargs.items() if key != "out")]
        if name in _OVERWRITING:
            read = read[1:]
        mark = self._mark_of(read)
        if mark and isinstance(result, float):
            self._has_read_a_number = True
        for tensor in dense_tensors(result):
            if mark == _LINEAR:
                self._marks.put(tensor, self._deed(name, read, tensor) or _LINEAR)
            else:
                self._marks.put(tensor, mark)
        return result

    def _mark_of(self, values: Any) -> str | None:
        """A deed's comes before that of a linear dependence."""
        marks = [mark for tensor in dense_tensors(values) for mark in self._marks.on(tensor)]
        return min(marks, key=lambda mark: mark == _LINEAR, default=None)

    def _deed(self, name: str, arguments: Sequence[Any], result: torch.Tensor) -> str | None:
        """What an operator does to a gradient, unless that is linear."""
        if name in _NOT_LINEAR:
            return f"applies `{name}` to a gradient"
        is_fine_grained = (result.is_floating_point() or result.is_complex()) and result.itemsize > 1
        if name in _CASTS and not is_fine_grained:
            return f"rounds a gradient to {result.dtype}"
        if self._has_read_a_number and any(isinstance(argument, float) for argument in arguments):
            return "scales a gradient by a number after it has read one from it, as with item()"
        return None
