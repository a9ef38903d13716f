"""A stand-in for `st.Step` that measures the memory and the operations of what a task's `train_step` asks for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from scaletrain.backends.graph import leaves_of
from scaletrain.data.copies import to_device
from scaletrain.distributed.device import autocast
from scaletrain.models.activation_offload import ActivationOffload
from scaletrain.models.building import Models
from scaletrain.task import Context, CountFunction, LossFunction, Update
from scaletrain.tools.metering.attention import AttentionCall, AttentionCalls
from scaletrain.tools.metering.meter import Meter
from scaletrain.torch_internals import tree_leaves
from scaletrain.train_module.batch_loss.outputs import (
    Columns,
    as_outputs,
    call_outputs,
    is_differentiable,
    refuse_count,
)
from scaletrain.train_module.losses import Cache, call_loss
from scaletrain.train_module.passes import keep_results
from scaletrain.train_module.terms import add_up

_CPU = torch.device("cpu")
_TABLE_COPIES = 2  # of a batch_loss's outputs beside the one that it is given: the gathered ones, and their gradient


@dataclass(frozen=True)
class Trace:
    """The cost of one update or inference on the sample."""

    meter: Meter
    flops: float
    batch_loss_bytes: float = 0  # for the whole global batch


@dataclass(frozen=True)
class Sample:
    """The micro-batch that is traced."""

    content: Any
    size: int
    batch_size: int  # of the global batch that it stands for


class TracedStep:
    """Stands in for st.Step. The steps of one measurement share their `traces`."""

    def __init__(
        self,
        index: int,
        total_steps: int | None,
        models: Models,
        sample: Sample,
        dtype: torch.dtype,
        traces: dict[Any, Trace],
        offload: ActivationOffload,
        planned: Sequence[torch.Tensor],
    ) -> None:
        self.index = index
        self.epoch = 0
        self.total_steps = total_steps or index + 1
        self.models = models.modules
        self.optimizers = [part.name for part in models.parts]
        self.cache = Cache()
        self.batch_cache = Cache()
        self.flops = 0.0
        self.peak = 0.0
        self.updates: dict[str, int] = {}
        self.gathers_weights = False
        self.penalised: set[str] = set()
        self.attention_calls: list[AttentionCall] = []
        self._planned = planned
        self._models = models
        self._sample = sample
        self._dtype = dtype
        self._traces = traces
        self._offload = offload
        self._first_of_its_kind = not traces or len(models.parts) > 1  # with one optimizer, one trace stands for all

    def constrain(self, name: str, fn: Any) -> None:
        pass

    def log(self, **values: Any) -> None:
        pass

    def update(
        self,
        name: str | Sequence[str],
        fn: LossFunction,
        count: CountFunction | None = None,
        *,
        batch_loss: LossFunction | None = None,
    ) -> Update:
        refuse_count(count, batch_loss)
        if isinstance(name, str):
            name = [name]
        names = tuple(name)
        step = 0
        if self._first_of_its_kind:
            step = self.index
        key = (names, step, sum(self.updates.values()), batch_loss is None)
        if key not in self._traces or self._first_of_its_kind:
            with self._training_only(names):
                if batch_loss is None:
                    self._traces[key] = self._trace_loss(fn)
                else:
                    self._traces[key] = self._trace_batch_loss(fn, batch_loss)
        self.flops += self._traces[key].flops
        self.peak = max(self.peak, self._traces[key].meter.peak)
        self.updates |= {optimizer: self.updates.get(optimizer, 0) + 1 for optimizer in names}
        return Update(lambda: 1.0, grad_norm=1.0, stepped=True)  # there are no values, so these are harmless ones

    def infer(self, fn: Callable[[Any, Context], Any], *, whole_weights: bool = True) -> None:
        """It is traced every time, since the step's updates may read what it caches."""
        ctx = self._context(self.cache)
        with self._meter() as meter, torch.no_grad():
            keep_results(fn, self._forward(fn, ctx), ctx)
        self._traces["infer", len(self._traces)] = Trace(meter, meter.flops)
        self.flops += meter.flops
        self.peak = max(self.peak, meter.peak)
        self.gathers_weights |= whole_weights

    def _trace_loss(self, fn: LossFunction) -> Trace:
        with self._meter() as meter:
            loss = self._forward(partial(call_loss, fn), self._context(self.cache))
            _backward([add_up(loss, _CPU)])
        return Trace(meter, meter.flops)

    def _trace_batch_loss(self, fn: LossFunction, batch_loss: LossFunction) -> Trace:
        """The loss runs on as many rows as a real batch has, since its memory may grow with their square."""
        sample = self._sample
        with self._meter() as meter:
            columns = self._forward(partial(call_outputs, fn, sample.size, _CPU), self._context(self.cache))
            _backward(list(columns.values()))

        repeated = torch.arange(sample.batch_size) % sample.size
        table = {name: column.detach()[repeated] for name, column in columns.items()}
        table_bytes = sum(column.numel() * column.itemsize for column in table.values())
        weight_shapes = {shape for shape in self._weight_shapes() if sample.batch_size not in shape}
        with Meter(weight_shapes, self._offload) as loss_meter:
            with autocast(_CPU, self._dtype):
                loss = call_loss(batch_loss, as_outputs(_with_graph(table)), self._context(self.batch_cache))
            _backward([add_up(loss, _CPU)])
        flops = meter.flops + loss_meter.flops * sample.size / sample.batch_size
        return Trace(meter, flops, loss_meter.peak + _TABLE_COPIES * table_bytes)

    @contextmanager
    def _meter(self) -> Iterator[Meter]:
        meter = Meter(self._weight_shapes(), self._offload, self._planned)
        with meter, AttentionCalls(self.attention_calls, meter):
            yield meter

    def _forward(self, function: Callable[[Any, Context], Any], ctx: Context) -> Any:
        with (
            autocast(_CPU, self._dtype),
            patch.object(torch.autograd, "grad", partial(self._grad, torch.autograd.grad)),
        ):
            return function(to_device(self._sample.content, _CPU), ctx)

    def _grad(self, usual: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Notes which parts a gradient penalty passes through."""
        roots = [root for root in tree_leaves(outputs) if getattr(root, "grad_fn", None)]
        reached = {id(leaf) for root in roots for leaf in leaves_of(root)}
        for part in self._models.parts:
            if any(id(parameter) in reached for parameter in part.parameters().values()):
                self.penalised.add(part.name)
        return usual(outputs, *args, **kwargs)

    def _context(self, cache: Cache) -> Context:
        return Context(self.models, self.index, _CPU, cache, total_steps=self.total_steps)

    def _parameters(self) -> Iterator[torch.Tensor]:
        for module in self.models.values():
            yield from module.parameters()

    def _weight_shapes(self) -> set[tuple[int, ...]]:
        return {tuple(sorted(parameter.shape)) for parameter in self._parameters()}

    @contextmanager
    def _training_only(self, names: Sequence[str]) -> Iterator[None]:
        others = []  # trainable, but not in this update
        for part in self._models.parts:
            if part.name not in names:
                others += [parameter for parameter in part.parameters().values() if parameter.requires_grad]
        for parameter in others:
            parameter.requires_grad = False
        yield
        for parameter in others:
            parameter.requires_grad = True
        for tensor in self._parameters():
            tensor.grad = None


def _with_graph(table: Columns) -> Columns:
    return {name: column.requires_grad_(is_differentiable(column)).clone() for name, column in table.items()}


def _backward(outputs: Sequence[torch.Tensor]) -> None:
    roots = [output for output in outputs if output.requires_grad]
    if roots:
        torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
