"""Refuses a backward of the task's own that is not linear in its gradient, inside a region.

Only the mean of the ranks' gradients is the true one there, and the mean of clipped gradients is not the clipped mean.
The backward is watched and not tried out, since it may overwrite what it has saved.
"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from scaletrain.errors import UsageError
from scaletrain.torch_internals import TorchDispatchMode, function_of, tree_leaves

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


def require_linear(node: Any, region: str) -> None:
    """Make the next backward through `node` raise if what it passes on is not linear in what it gets."""
    culprit = _describe(function_of(node))  # now, since a hook that held its node would keep the graph alive
    watch = _Watch()
    watching = ExitStack()

    def before(gradients: Sequence[torch.Tensor | None]) -> None:
        watch.linear = _memories(gradients)
        watching.enter_context(watch)

    def after(results: Sequence[torch.Tensor | None], _: Any) -> None:
        watching.close()
        operator = watch.cause_in(_memories(results))
        if operator:
            raise UsageError(
                f"parallel.tensor: inside {region}, {culprit} applies `{operator}` to a gradient of which a rank has "
                "only a part. Apply it to that module's input or output, or leave its layers out of the tensor_plan."
            )

    node.register_prehook(before)
    node.register_hook(after)  # a module's hooks were registered earlier, so they run before it


def _describe(function: Any) -> str:
    if function.__name__ == _MODULE_HOOK:
        return "a module's backward hook"
    return f"the backward of {function.__name__}"


class _Watch(TorchDispatchMode):
    """Follows a gradient through operators. It goes by memory, which views and in-place results share."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.linear: set[Any] = set()  # the memory of values that depend on the gradient linearly
        self._causes: dict[Any, str] = {}  # for those that depend on it otherwise, the first operator to blame

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or else torch would run compiled code uncompiled meanwhile, and a recomputation would differ."""
        return True

    def cause_in(self, memories: set[Any]) -> str | None:
        for memory in memories:
            if memory in self._causes:
                return self._causes[memory]
        return None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        name = operator.__name__.partition(".")[0].removesuffix("_")  # from "clamp_.Tensor", "clamp"
        if name.endswith("_like") or name.startswith("new_"):  # they read only a shape
            return result
        inputs = _memories((args, kwargs))
        cause = self.cause_in(inputs)
        has_gradient = bool(self.linear & inputs)
        if not cause and has_gradient and name in _NOT_LINEAR:
            cause = name
        if cause:
            self._causes |= dict.fromkeys(_memories(result), cause)
        elif has_gradient:
            self.linear |= _memories(result)
        return result


def _memories(values: Iterable[Any]) -> set[Any]:
    """Weak references, so that the watch holds no memory and a reused address is not mistaken."""
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors if tensor.layout == torch.strided}
