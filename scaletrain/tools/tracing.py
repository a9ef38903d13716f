"""Measures a task's models and activations without allocating them, by running its step on tensors without values."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import psutil
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from scaletrain.backends import OptimizerPlan, Part
from scaletrain.backends.footprint import Sizes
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
from scaletrain.task import Context, Model, Task
from scaletrain.tools.samples import Demanding
from scaletrain.train_module.losses import Cache, call_loss

_CPU = torch.device("cpu")
_EXAMPLES = 7  # odd, so that no activation is likely to have a weight's shape


@dataclass(frozen=True)
class Survey:
    sizes: dict[str, Sizes]
    activations: dict[bool, float]  # bytes for an example, without checkpointing and, if there are blocks, with it
    flops: float = 0.0  # for an example in a step
    kept: float = 0.0  # bytes for an example in ctx.cache
    updates: dict[str, int] | None = None  # of each optimizer in a step
    optimizers: Sequence[tuple[Part, OptimizerPlan]] = ()
    longest: float | None = None  # example, where lengths are known
    allocated: bool = False  # the step needs values, so the models were built after all


def survey(task: Task, config: Config, dtype: torch.dtype) -> Survey:
    """It runs the task's step, which may change the task, so it belongs in a process of its own."""
    examples = Demanding(checked_sets(task.data(), config, config.seed)["train"], _EXAMPLES)
    specs = {name: own if isinstance(own, Model) else Model(own) for name, own in task.models().items()}
    size = 0
    try:
        models = _models(task, specs, config, dtype, hollow=True)
        size = sum(total for total, _ in models.sizes.values())
        return _measure(task, models, config, dtype, examples, FakeTensorMode(allow_non_fake_inputs=True))
    except ScaletrainError:
        raise
    except Exception as error:
        if 16 * size > psutil.virtual_memory().available:
            raise UsageError(
                f"The task's step needs real values ({type(error).__name__}: {error}), and its models are too large to "
                f"build here. Plan from their size alone: scaletrain plan --params {size}"
            ) from error
    return replace(
        _measure(task, _models(task, specs, config, dtype, False), config, dtype, examples, None), allocated=True
    )


def _models(task: Task, specs: dict[str, Model], config: Config, dtype: torch.dtype, hollow: bool) -> Models:
    plain = {
        name: replace(own, build=partial(_own_copy, own.build, hollow), weights=None, init=None, meta=hollow)
        for name, own in specs.items()
    }
    (stand_in := copy(task)).models = lambda: plain  # type: ignore[method-assign]
    return Models(
        stand_in, config.model_copy(update={"weights": {}, "activation_checkpointing": False}), dtype, True, fills=False
    )


def _own_copy(build: Any, hollow: bool) -> Any:
    """Tracing changes a module, and a builder may return one that was built before."""
    module = build if isinstance(build, nn.Module) or not callable(build) else build()
    if not isinstance(module, nn.Module):
        return module  # Models names the mistake
    if module is not build and (not hollow or all(p.is_meta for p in module.parameters())):
        return module
    return deepcopy(module, {id(p): like(p, "meta") for p in module.parameters()} if hollow else {})


def _measure(task: Task, models: Models, config: Config, dtype: torch.dtype, examples: Demanding, fake: Any) -> Survey:
    batch = examples.micro_batch(_EXAMPLES)
    anywhere = config.model_copy(update={"backend": config.backend.model_copy(update={"name": "ddp"})})
    specs = plan_optimizers(task, anywhere, models, _CPU)
    averaged = (config.ema.optimizers or list(specs)) if config.ema else []
    sizes = {
        part.name: _sizes(part, specs[part.name].traits.slot_bytes, part.name in averaged) for part in models.parts
    }
    sharded = {part.name for part in models.frozen_parts(True)}
    for name in models.modules.keys() - models.trained.keys():
        part = whole_part(name, models.modules[name], models.blocks[name], False)
        sizes[name] = replace(_sizes(part, 0, False), shard=name in sharded)
    activations, first = {}, None
    with fake or nullcontext():
        for module in models.modules.values() if fake else ():
            swap_tensors(list(module.modules()), lambda tensor: like(tensor, "cpu"))
        for recompute in (False, True)[: 1 + any(models.blocks.values())]:
            for name, module in models.modules.items() if recompute else ():
                turn_off_attention_cache(module)
                for block in models.blocks[name][:: int(config.activation_checkpointing or 1)]:
                    checkpoint_in_place(block, _CPU)
            traced: dict[Any, tuple[int, float]] = {}
            steps = [
                _Step(index, config.steps, models, batch, dtype, traced) for index in examples.telling_steps(config)
            ]
            for step in steps:
                task.train_step(step)  # type: ignore[arg-type]
            activations[recompute] = max((peak for peak, _ in traced.values()), default=0) / _EXAMPLES
            first = first or max(steps, key=lambda step: step.flops)
    assert first is not None
    kept = sum(t.numel() * t.itemsize for t in tree_leaves(dict(first.cache)) if isinstance(t, torch.Tensor))
    plans = [(part, specs[part.name].plan) for part in models.parts]
    return Survey(sizes, activations, first.flops / _EXAMPLES, kept / _EXAMPLES, first.updates, plans, examples.longest)


def _sizes(part: Part, slot_bytes: float, ema: bool) -> Sizes:
    parameters = list(part.parameters().values())
    blocks = [sum(p.numel() for p in block.parameters()) for block in part.blocks]
    total, trainable = sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)
    largest = max((p.numel() for p in parameters), default=0)
    outside = max(0, total - sum(blocks))
    width = sum(p.numel() * p.itemsize for p in parameters) / total if total else 4
    block = max(blocks, default=0)
    return Sizes(total, trainable, block, outside, largest, slot_bytes, ema, part.shard, part.needs_fp32, width)


class _Step:
    """Stands in for st.Step."""

    def __init__(
        self,
        index: int,
        total_steps: int | None,
        models: Models,
        batch: Any,
        dtype: torch.dtype,
        traced: dict[Any, Any],
    ) -> None:
        self.epoch, self.total_steps, self.models = 0, total_steps or index + 1, models.modules
        self.index, self.optimizers = index, [part.name for part in models.parts]
        self.cache, self.flops, self.updates = Cache(), 0.0, dict[str, int]()
        self._models, self._batch, self._dtype, self._traced = models, batch, dtype, traced
        self._first_of_its_kind = not traced or len(models.parts) > 1  # with one optimizer, one trace stands for all

    def constrain(self, name: str, fn: Any) -> None:
        pass

    def log(self, **values: Any) -> None:
        pass

    def update(self, name: str | Sequence[str], fn: Callable[..., Any], count: Any = None) -> None:
        names = (name,) if isinstance(name, str) else tuple(name)
        key = names, self.index if self._first_of_its_kind else 0, sum(self.updates.values())
        if key not in self._traced or self._first_of_its_kind:
            self._traced[key] = self._trace(names, fn)
        self.flops += self._traced[key][1]
        self.updates |= {one: self.updates.get(one, 0) + 1 for one in names}

    def _trace(self, names: tuple[str, ...], fn: Callable[..., Any]) -> tuple[int, float]:
        models = self._models
        others = [
            p for part in models.parts if part.name not in names for p in part.parameters().values() if p.requires_grad
        ]
        parameters = [p for module in models.modules.values() for p in module.parameters()]
        for parameter in others:
            parameter.requires_grad = False
        with _Meter({tuple(sorted(p.shape)) for p in parameters}) as meter:
            with autocast(_CPU, self._dtype):
                ctx = Context(models.modules, self.index, _CPU, self.cache, total_steps=self.total_steps)
                loss = call_loss(fn, to_device(self._batch, _CPU), ctx)
            if loss.requires_grad:
                loss.backward()
        for parameter in others:
            parameter.requires_grad = True
        for parameter in parameters:
            parameter.grad = None
        return meter.peak, meter.flops


class _Meter(TorchDispatchMode):
    """Follows the bytes of the tensors that operations make, other than weights' gradients and copies."""

    def __init__(self, weight_shapes: set[tuple[int, ...]]) -> None:
        super().__init__()
        self.peak, self.flops = 0, 0.0
        self._weight_shapes, self._live = weight_shapes, dict[int, int]()
        self._now = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if func._overloadpacket in flop_registry:
            self.flops += flop_registry[func._overloadpacket](*args, **(kwargs or {}), out_val=out)
        if func.is_view or func._schema.is_mutable:
            return out
        for tensor in out if isinstance(out, tuple | list) else [out]:
            if isinstance(tensor, torch.Tensor) and not tensor.is_sparse:
                self._add(tensor)
        return out

    def _add(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._live and tuple(sorted(tensor.shape)) not in self._weight_shapes:
            self._live[key] = storage.nbytes()
            self._now += self._live[key]
            self.peak = max(self.peak, self._now)
            weakref.finalize(storage, self._release, key)

    def _release(self, key: int) -> None:
        self._now -= self._live.pop(key)
