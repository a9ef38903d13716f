"""Measures a task's models and activations without allocating them, by running its step on tensors without values."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import psutil
import torch
from torch import nn
from torch.utils.flop_counter import flop_registry

from scaletrain.backends.footprint import Sizes
from scaletrain.backends.parts import OptimizerPlan, Part
from scaletrain.config.schema import Config
from scaletrain.data.copies import to_device
from scaletrain.data.sets import checked_sets
from scaletrain.distributed.device import autocast
from scaletrain.errors import ScaletrainError, UsageError
from scaletrain.models.blocks import checkpoint_in_place
from scaletrain.models.building import Models
from scaletrain.models.huggingface import turn_off_attention_cache
from scaletrain.models.meta_device import like, swap_tensors
from scaletrain.models.parts import whole_part
from scaletrain.optim.optimizers import plan_optimizers
from scaletrain.task import Context, Model, Task, Update
from scaletrain.tools.samples import Demanding
from scaletrain.torch_internals import (
    FakeTensorMode,
    TorchDispatchMode,
    mutates_arguments,
    overload_packet,
    tree_leaves,
)
from scaletrain.train_module.losses import Cache, call_loss

_CPU = torch.device("cpu")
_EXAMPLES = 7  # odd, so that no activation is likely to have a weight's shape


@dataclass(frozen=True)
class Survey:
    """What one trace of a task shows: the sizes of its models, and what an example costs."""

    sizes: dict[str, Sizes]
    activations: dict[bool, float]  # bytes for an example, without checkpointing and, if there are blocks, with it
    flops: float = 0.0  # for an example in a step
    kept: float = 0.0  # bytes for an example in ctx.cache
    updates: dict[str, int] | None = None  # of each optimizer in a step
    optimizers: Sequence[tuple[Part, OptimizerPlan]] = ()
    longest: float | None = None  # example, where lengths are known
    allocated: bool = False  # the step needs values, so the models were built after all


def survey(task: Task, config: Config, dtype: torch.dtype) -> Survey:
    """Trace the task's step. That may change the task, so it belongs in a subprocess."""
    examples = Demanding(checked_sets(task.data(), config, config.seed)["train"], _EXAMPLES)
    specs = {name: _as_model(spec) for name, spec in task.models().items()}
    size = 0
    try:
        models = _build_models(task, specs, config, dtype, meta=True)
        size = sum(total for total, _ in models.sizes.values())
        return _measure(task, models, config, dtype, examples, fake=True)
    except ScaletrainError:
        raise
    except Exception as error:
        if 16 * size > psutil.virtual_memory().available:
            raise UsageError(
                f"The task's step needs real values ({type(error).__name__}: {error}), and its models are too large to "
                f"build here. Plan from their size alone: scaletrain plan --params {size}"
            ) from error
    real_models = _build_models(task, specs, config, dtype, meta=False)
    return replace(_measure(task, real_models, config, dtype, examples, fake=False), allocated=True)


def _as_model(spec: Any) -> Model:
    if isinstance(spec, Model):
        return spec
    return Model(spec)


def _build_models(task: Task, specs: dict[str, Model], config: Config, dtype: torch.dtype, meta: bool) -> Models:
    """The task's models without their stored weights. With `meta`, on the meta device."""
    plain_specs = {
        name: replace(spec, build=partial(_private_copy, spec.build, meta), weights=None, init=None, meta=meta)
        for name, spec in specs.items()
    }
    stand_in = copy(task)
    stand_in.models = lambda: plain_specs  # type: ignore[method-assign]
    plain_config = config.model_copy(update={"weights": {}, "activation_checkpointing": False})
    return Models(stand_in, plain_config, dtype, True, fills=False)


def _private_copy(build: Any, meta: bool) -> Any:
    """Tracing changes a module, and a builder may return one that was built before."""
    module = build
    if callable(build) and not isinstance(build, nn.Module):
        module = build()
    if not isinstance(module, nn.Module):
        return module  # Models names the mistake
    if module is not build and (not meta or all(parameter.is_meta for parameter in module.parameters())):
        return module
    if not meta:
        return deepcopy(module)
    return deepcopy(module, {id(parameter): like(parameter, "meta") for parameter in module.parameters()})


def _measure(task: Task, models: Models, config: Config, dtype: torch.dtype, examples: Demanding, fake: bool) -> Survey:
    """With `fake`, the step runs on tensors without values."""
    batch = examples.micro_batch(_EXAMPLES)
    ddp = config.backend.model_copy(update={"name": "ddp"})  # which refuses no optimizer
    optimizers = plan_optimizers(task, config.model_copy(update={"backend": ddp}), models, _CPU)
    sizes = _all_sizes(models, optimizers, config)

    def trace_steps() -> tuple[float, _Step]:
        """The peak bytes of an example's activations, and the step with the most work."""
        traces: dict[Any, _Trace] = {}
        steps = [_Step(index, config.steps, models, batch, dtype, traces) for index in examples.telling_steps(config)]
        for step in steps:
            task.train_step(step)  # type: ignore[arg-type]
        peak_bytes = max((trace.peak_bytes for trace in traces.values()), default=0)
        return peak_bytes / _EXAMPLES, max(steps, key=lambda step: step.flops)

    activations = {}
    with ExitStack() as stack:
        if fake:
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            for module in models.modules.values():
                swap_tensors(list(module.modules()), lambda tensor: like(tensor, "cpu"))
        activations[False], busiest = trace_steps()
        if any(models.blocks.values()):
            _checkpoint_blocks(models, every=int(config.activation_checkpointing or 1))
            activations[True], _ = trace_steps()

    cached = [leaf for leaf in tree_leaves(dict(busiest.cache)) if isinstance(leaf, torch.Tensor)]
    return Survey(
        sizes=sizes,
        activations=activations,
        flops=busiest.flops / _EXAMPLES,
        kept=sum(tensor.numel() * tensor.itemsize for tensor in cached) / _EXAMPLES,
        updates=busiest.updates,
        optimizers=[(part, optimizers[part.name].plan) for part in models.parts],
        longest=examples.longest,
    )


def _checkpoint_blocks(models: Models, every: int) -> None:
    for name, module in models.modules.items():
        turn_off_attention_cache(module)
        for block in models.blocks[name][::every]:
            checkpoint_in_place(block, _CPU)


def _all_sizes(models: Models, optimizers: Mapping[str, Any], config: Config) -> dict[str, Sizes]:
    """The sizes of each trained part and of each frozen model."""
    averaged = []
    if config.ema:
        averaged = config.ema.optimizers or list(optimizers)
    sizes = {}
    for part in models.parts:
        sizes[part.name] = _sizes(part, optimizers[part.name].traits.slot_bytes, ema=part.name in averaged)
    sharded = {part.name for part in models.frozen_parts(True)}
    for name in models.modules.keys() - models.trained.keys():
        part = whole_part(name, models.modules[name], models.blocks[name], False)
        sizes[name] = replace(_sizes(part, slot_bytes=0, ema=False), shard=name in sharded)
    return sizes


def _sizes(part: Part, slot_bytes: float, ema: bool) -> Sizes:
    parameters = list(part.parameters().values())
    blocks = [_numel(block.parameters()) for block in part.blocks]
    total = _numel(parameters)
    width = 4.0
    if total:
        width = sum(parameter.numel() * parameter.itemsize for parameter in parameters) / total
    return Sizes(
        total=total,
        trainable=_numel(parameter for parameter in parameters if parameter.requires_grad),
        block=max(blocks, default=0),
        outside=max(0, total - sum(blocks)),
        tensor=max((parameter.numel() for parameter in parameters), default=0),
        slot_bytes=slot_bytes,
        ema=ema,
        shard=part.shard,
        needs_fp32=part.needs_fp32,
        width=width,
    )


def _numel(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


@dataclass(frozen=True)
class _Trace:
    """The cost of one update's forward and backward."""

    peak_bytes: int
    flops: float


class _Step:
    """Stands in for st.Step. The steps of one measurement share their `traces`."""

    def __init__(
        self,
        index: int,
        total_steps: int | None,
        models: Models,
        batch: Any,
        dtype: torch.dtype,
        traces: dict[Any, _Trace],
    ) -> None:
        self.index = index
        self.epoch = 0
        self.total_steps = total_steps or index + 1
        self.models = models.modules
        self.optimizers = [part.name for part in models.parts]
        self.cache = Cache()
        self.flops = 0.0
        self.updates: dict[str, int] = {}
        self._models = models
        self._batch = batch
        self._dtype = dtype
        self._traces = traces
        self._first_of_its_kind = not traces or len(models.parts) > 1  # with one optimizer, one trace stands for all

    def constrain(self, name: str, fn: Any) -> None:
        pass

    def log(self, **values: Any) -> None:
        pass

    def update(self, name: str | Sequence[str], fn: Callable[..., Any], count: Any = None) -> Update:
        if isinstance(name, str):
            name = [name]
        names = tuple(name)
        step = 0
        if self._first_of_its_kind:
            step = self.index
        key = (names, step, sum(self.updates.values()))
        if key not in self._traces or self._first_of_its_kind:
            self._traces[key] = self._trace(names, fn)
        self.flops += self._traces[key].flops
        self.updates |= {optimizer: self.updates.get(optimizer, 0) + 1 for optimizer in names}
        return Update(lambda: 1.0, grad_norm=1.0, stepped=True)  # there are no values, so these are harmless ones

    def _trace(self, names: tuple[str, ...], fn: Callable[..., Any]) -> _Trace:
        models = self._models
        others = []  # trainable, but not in this update
        for part in models.parts:
            if part.name not in names:
                others += [parameter for parameter in part.parameters().values() if parameter.requires_grad]
        parameters: list[nn.Parameter] = []
        for module in models.modules.values():
            parameters += module.parameters()
        weight_shapes = {tuple(sorted(parameter.shape)) for parameter in parameters}

        for parameter in others:
            parameter.requires_grad = False
        with _Meter(weight_shapes) as meter:
            with autocast(_CPU, self._dtype):
                ctx = Context(models.modules, self.index, _CPU, self.cache, total_steps=self.total_steps)
                loss = call_loss(fn, to_device(self._batch, _CPU), ctx)
            if loss.requires_grad:
                loss.backward()
        for parameter in others:
            parameter.requires_grad = True
        for parameter in parameters:
            parameter.grad = None
        return _Trace(meter.peak, meter.flops)


class _Meter(TorchDispatchMode):
    """Follows the bytes of the tensors that operations make, other than weights' gradients and copies."""

    def __init__(self, weight_shapes: set[tuple[int, ...]]) -> None:
        super().__init__()
        self.peak = 0
        self.flops = 0.0
        self._weight_shapes = weight_shapes
        self._live: dict[int, int] = {}  # bytes, by the storage's id
        self._now = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        packet = overload_packet(func)
        if packet in flop_registry:
            self.flops += flop_registry[packet](*args, **(kwargs or {}), out_val=out)
        if func.is_view or mutates_arguments(func):
            return out
        outputs = out if isinstance(out, tuple | list) else [out]
        for tensor in outputs:
            if isinstance(tensor, torch.Tensor) and not tensor.is_sparse:
                self._add(tensor)
        return out

    def _add(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        key = id(storage)
        if key not in self._live and tuple(sorted(tensor.shape)) not in self._weight_shapes:
            self._live[key] = storage.nbytes()
            self._now += self._live[key]
            self.peak = max(self.peak, self._now)
            weakref.finalize(storage, self._release, key)

    def _release(self, key: int) -> None:
        self._now -= self._live.pop(key)
