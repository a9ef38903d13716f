"""Compiles a task in regions: each block, the head, and the loss. The backends' hooks stay between them."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from scaletrain.config.schema import CompileConfig
from scaletrain.models.huggingface import compile_own_loss
from scaletrain.task import Context, Loss, LossFunction
from scaletrain.torch_internals import (
    compile_mode_options,
    inductor_backend,
    numpy_untraced,
    tree_leaves,
    wrap_module_call,
)

_TORCHS_RECOMPILE_LIMIT = 8


class Compiler:
    """Applies `torch.compile` to a task's models and its loss, a region at a time.

    Args:
        with_loss: Compile what follows the blocks too, which is the head and the loss. A language model spends much of
            its time on its logits.
    """

    def __init__(self, settings: CompileConfig, with_loss: bool) -> None:
        # Eager random numbers keep dropout the same wherever a backend breaks the graph.
        options = compile_mode_options(settings.mode) | {"fallback_random": True}
        compiler: Any = partial(torch.compile, dynamic=settings.dynamic)
        self._compile_block = partial(compiler, options=options, fullgraph=settings.fullgraph)
        self._compile = partial(compiler, backend=partial(_compile_if_exact, options))
        self._with_loss = with_loss
        self._call = self._compile(_call)

    def compile_model(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        """Compile the blocks and the head, or a whole model without blocks. In place, so that no name changes."""
        for unit in blocks or [model]:
            unit.forward = self._compile_block(unit.forward)
        if self._with_loss and blocks:
            for unit in _head(model, blocks):
                unit.forward = self._compile(unit.forward)
            compile_own_loss(model, self._compile)

    def fence_off(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        """Keep the loss's graph out of the model, which it would swallow whole, hooks included. This comes last."""
        if not self._with_loss:
            return
        if blocks:
            units = [*blocks, *_head(model, blocks)]
        else:
            units = [model]
        inside_units: set[nn.Module] = set()
        for unit in units:
            inside_units.update(unit.modules())
        inside_units -= set(units)

        for module in model.modules():
            if module not in inside_units:
                module.forward = _untraced(module.forward)
                wrap_module_call(module, _untraced)

    def loss(self, function: LossFunction) -> LossFunction:
        """`function`, compiled if the loss is to be."""
        if not self._with_loss:
            return function

        def compiled(batch: Any, ctx: Context) -> Loss:
            with numpy_untraced():  # NumPy's random numbers would become torch's
                return self._call(function, batch, ctx)

        compiled.__qualname__ = getattr(function, "__qualname__", "The function")  # for error messages
        return compiled


def allow_passes_without_gradients() -> None:
    """Each graph is then compiled twice. Past torch's limit a rank would run eagerly, and out of step with the rest."""
    if torch.compiler.config.recompile_limit == _TORCHS_RECOMPILE_LIMIT:
        torch.compiler.config.recompile_limit = 2 * _TORCHS_RECOMPILE_LIMIT


def _call(function: LossFunction, batch: Any, ctx: Context) -> Loss:
    return function(batch, ctx)


def _compile_if_exact(options: dict[str, Any], graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """A backend for `torch.compile` that leaves a graph as it is wherever compiling could change a gradient."""
    reason = getattr(graph, "compile_subgraph_reason", None)
    if reason is None or reason.graph_break:  # what follows may be autograd.grad, as in a gradient penalty
        return graph.forward
    if not _has_one_path_for_gradients(graph.graph):
        return graph.forward
    inductor = inductor_backend()
    return inductor(graph, inputs, config_patches=options)


def _has_one_path_for_gradients(graph: torch.fx.Graph) -> bool:
    """Whether there is one differentiable output, and it depends on every differentiable input.

    A compiled backward takes zeros for a gradient that never comes. Unused weights would decay, and 0 times inf is NaN.
    """
    pending = [node for node in graph.output_node().all_input_nodes if _is_differentiable(node)]
    if len(pending) > 1:
        return False
    reached = set(pending)
    while pending:
        current = pending.pop()
        sources = {node for node in current.all_input_nodes if _is_differentiable(node)}
        pending.extend(sources - reached)
        reached.update(sources)
    inputs = graph.find_nodes(op="placeholder")
    return all(node in reached for node in inputs if _is_differentiable(node))


def _is_differentiable(node: torch.fx.Node) -> bool:
    values = tree_leaves(node.meta.get("example_value"))
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)


def _head(model: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """The modules with parameters that are registered after the last block."""
    units = list(_units(model, set(blocks)))
    last_block = max(index for index, unit in enumerate(units) if unit in blocks)
    earlier = units[:last_block]
    later = units[last_block + 1 :]
    return [unit for unit in later if list(unit.parameters()) and unit not in earlier]


def _units(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    """The blocks, and the largest callable modules beside them."""
    for child in module.children():
        callable_child = type(child).forward is not nn.Module.forward
        if child in blocks or (callable_child and blocks.isdisjoint(child.modules())):
            yield child
        else:
            yield from _units(child, blocks)


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, behind a graph break."""

    # Applied to a compiled function directly, `disable` would undo the compiling.
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]  # transformers reads it
    return torch.compiler.disable(call)
