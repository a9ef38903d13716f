"""Applies the plans to a run's models. Their classes, names and attributes stay."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from scaletrain.backends.graph import ancestors, is_in_backward
from scaletrain.backends.tensor.axis import TensorAxis
from scaletrain.backends.tensor.calls import Call, Calls
from scaletrain.backends.tensor.hooks import guarding_hooks
from scaletrain.backends.tensor.layers import SplitLayer
from scaletrain.backends.tensor.leaks import check_losses_agree, checked_nodes, mark_compiled_call
from scaletrain.backends.tensor.linearity import may_recompute, require_linear, runs_tasks_code
from scaletrain.backends.tensor.plan import Plan
from scaletrain.backends.tensor.regions import Forward, Region, find_regions
from scaletrain.cross_entropy import Sharing, shared_by
from scaletrain.distributed.world import World
from scaletrain.torch_internals import before_each_backward, gradient_hook_tables, parameter_table, tree_leaves

PASSES_CALLS_ON = True  # so `called_by_task` looks at whoever called this module


class SplitModels:
    """The split layers of all models, and the regions around them. Without tensor parallelism there are none.

    Inside a region only the mean of the ranks' gradients is the true one. That mean is taken where a gradient leaves
    for the task's code, so hooks and `torch.autograd.grad` there see what they would in one process.
    """

    def __init__(
        self,
        plans: Mapping[str, Plan],
        models: Mapping[str, nn.Module],
        blocks: Mapping[str, Sequence[nn.Module]],
        world: World,
        cleanup: ExitStack,
    ) -> None:
        self.axis = TensorAxis(world)
        self.layers: dict[nn.Module, SplitLayer] = {}
        self._regions: dict[nn.Module, list[Region]] = {}  # by model
        for name, plan in plans.items():
            modules: dict[str, Any] = dict(models[name].named_modules())
            layers = {path: SplitLayer(f"{name}/{path}", modules[path], plan[path], self.axis) for path in plan}
            self.layers |= {layer.module: layer for layer in layers.values()}
            self._regions[models[name]] = find_regions(name, models[name], blocks[name], layers, self.axis)
        self._in_backward = False  # of a micro-batch, and not one that the task asks for
        self._calls = Calls()
        self._compared: set[tuple[str, ...]] = set()  # the optimizers whose first update is over
        self._hooks = WeakIdKeyDictionary()  # by tensor, the handle
        cleanup.callback(self._remove_hooks)

    def wrap_layers(self) -> None:
        """Before the blocks are compiled."""
        for regions in self._regions.values():
            for region in regions:
                region.wrap_layers()

    def wrap_regions(self, model: nn.Module, testing: Callable[[], AbstractContextManager[Any]]) -> None:
        """After they are compiled, and before they are checkpointed. `testing` surrounds each region's test."""
        for region in self._regions.get(model, ()):
            region.module.forward = region.around(region.module.forward, testing)

    def watch_inputs(self, model: nn.Module, compiled: bool) -> None:
        """After they are checkpointed."""
        for region in self._regions.get(model, ()):
            has_slices = any(layer.style.gives_slice for layer in region.layers)
            region.module.forward = self._averaging(region, region.module.forward, compiled and has_slices)

    def in_step(self) -> AbstractContextManager[Any]:
        """Surrounds code that a tensor group's ranks run alike. Each takes a share of a chunked loss's tokens there."""
        stack = ExitStack()
        if self.axis.size > 1:
            stack.enter_context(patch.object(self.axis, "in_step", True))
            stack.enter_context(shared_by(Sharing(self.axis.rank, self.axis.size, self.axis.sum, self._hook)))
            stack.enter_context(patch.object(self, "_calls", Calls()))
            stack.enter_context(guarding_hooks(self._region_around))
        return stack

    def check_loss(self, loss: torch.Tensor) -> None:
        """Before a micro-batch's backward: raises if the loss uses a slice, and watches the task's own backwards."""
        if self.axis.size == 1:
            return
        self._watch(checked_nodes(loss, self.axis))

    def compare_losses(self, loss: torch.Tensor, names: Sequence[str], last: bool) -> None:
        """After a micro-batch of the optimizers' first update. Later, the metrics log compares them without a wait."""
        if self.axis.size == 1 or tuple(names) in self._compared:
            return
        check_losses_agree(loss, self.axis)
        if last:
            self._compared.add(tuple(names))

    @contextmanager
    def whole(self) -> Iterator[None]:
        """While the engines keep every block gathered: each rank runs the layers whole, so the ranks may differ."""
        try:
            for layer in self.layers.values():
                layer.join()
            yield
        finally:
            for layer in self.layers.values():
                layer.joined = None

    def slice_bytes(self) -> int:
        """At most what the slices take beside the whole weights, during `whole`."""
        return sum(4 * layer.outputs * layer.module.in_features for layer in self.layers.values()) // self.axis.size

    def backward(self) -> AbstractContextManager[Any]:
        """Surrounds a micro-batch's own backward."""
        stack = ExitStack()
        if self.axis.size > 1:
            stack.enter_context(patch.object(self, "_in_backward", True))
            stack.enter_context(patch.object(self, "_calls", Calls()))
            stack.enter_context(before_each_backward(self._watch_recomputed))
        return stack

    def _watch(self, nodes: Iterable[Any]) -> None:
        for node in filter(may_recompute, nodes):
            maker = self._calls.maker_of(node)
            if maker:
                self._take_for_a_call(node, maker)
            around = self._calls.region_around(node)
            if around and runs_tasks_code(node):
                require_linear(node, around)

    def _take_for_a_call(self, node: Any, title: str) -> None:
        """What the backward of a region's node recomputes is inside that region too."""
        calls: list[Call] = []

        def start(_: Any) -> None:
            calls.append(Call.starting(title))
            self._calls.append(calls[-1])

        node.register_prehook(start)
        node.register_hook(lambda *_: calls[-1].finish())

    def _watch_recomputed(self, roots: Sequence[Any]) -> None:
        """Reentrant checkpointing builds a graph only during the backward, and runs a backward of its own on that."""
        if is_in_backward():
            self._watch(ancestors(root.grad_fn if torch.is_tensor(root) else root.node for root in roots))

    def _averaging(self, region: Region, forward: Forward, hides_slices: bool) -> Forward:
        tables = [parameter_table(module) for module in region.module.modules() if parameter_table(module)]

        @wraps(forward, updated=())
        def averaging(*args: Any, **kwargs: Any) -> Any:
            if not (torch.is_grad_enabled() and region.runs_split):
                return forward(*args, **kwargs)
            call = self._start_call(region, tables, (args, kwargs))
            output = forward(*args, **kwargs)
            self._end_call(call, output, hides_slices)
            return output

        return averaging

    @torch.compiler.disable
    def _start_call(self, region: Region, tables: Sequence[Mapping[str, Any]], inputs: Any) -> Call:
        """A micro-batch's backward needs no mean for parameters, which engines average."""
        for tensor in _differentiable(inputs):
            self._hook(tensor, always=True)
        slices = {id(tensor) for layer in region.layers for tensor in layer.slices}
        for table in tables:
            for parameter in table.values():
                if type(parameter) is nn.Parameter and id(parameter) not in slices and parameter.requires_grad:
                    self._hook(parameter, always=False)
        call = Call.starting(region.title)
        if self.axis.in_step:
            self._calls.append(call)
        return call

    @torch.compiler.disable
    def _end_call(self, call: Call, output: Any, hides_slices: bool) -> None:
        outputs = [tensor for tensor in _differentiable(output) if tensor.grad_fn]
        call.finish(outputs)
        if hides_slices:
            mark_compiled_call(outputs, call.start, call.title)

    def _region_around(self, tensor: torch.Tensor) -> str | None:
        """The title of the region that has made `tensor`, unless it has returned it."""
        if tensor.grad_fn is None:
            return None
        return self._calls.region_around(tensor.grad_fn, tensor.output_nr)

    def _hook(self, tensor: torch.Tensor, always: bool) -> None:
        """Average the tensor's gradient: `always`, or only in a backward that the task asks for."""
        if tensor in self._hooks:
            return
        self._hooks[tensor] = tensor.register_hook(partial(self._average, always))
        table = gradient_hook_tables(tensor)[0]
        if always and table:  # the task's earlier hooks must get the mean too, so they go to the back
            for number in list(table)[:-1]:
                table[number] = table.pop(number)

    def _average(self, always: bool, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None or (self._in_backward and not always):
            return None
        return self.axis.sum(gradient) / self.axis.size

    def _remove_hooks(self) -> None:
        for handle in list(self._hooks.values()):
            handle.remove()


def _differentiable(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
