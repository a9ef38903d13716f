"""Measures a task's models and activations without allocating them, by running its step on tensors without values."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import psutil
import torch
from torch import nn

from scaletrain.backends.footprint import Sizes
from scaletrain.backends.parts import OptimizerPlan, Part
from scaletrain.config.schema import Config
from scaletrain.data.sets import checked_sets
from scaletrain.errors import ScaletrainError, UsageError
from scaletrain.models.activation_offload import ActivationOffload
from scaletrain.models.blocks import checkpoint_in_place
from scaletrain.models.building import Models
from scaletrain.models.forwards import temporary_forwards
from scaletrain.models.huggingface import turn_off_attention_cache
from scaletrain.models.meta_device import like, swap_tensors
from scaletrain.models.parts import whole_part
from scaletrain.optim.optimizers import plan_optimizers
from scaletrain.task import Model, Task
from scaletrain.tools.samples import Demanding
from scaletrain.tools.traced_step import Sample, Trace, TracedStep
from scaletrain.torch_internals import (
    FakeTensorMode,
    tree_leaves,
)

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
    batch_loss_bytes: int = 0  # on every rank, however the batch is cut
    gathers_weights: bool = False  # whether `step.infer` has every model whole for a time
    offloaded: dict[bool, float] = field(default_factory=dict)  # like `activations`, on the host, if any go there
    extra_cuts: int = 0  # the micro-batches that a mixture may add to a global batch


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
    sample = Sample(examples.micro_batch(_EXAMPLES), _EXAMPLES, config.batch_size)
    ddp = config.backend.model_copy(update={"name": "ddp"})  # which refuses no optimizer
    optimizers = plan_optimizers(task, config.model_copy(update={"backend": ddp}), models, _CPU)
    sizes = _all_sizes(models, optimizers, config)

    def trace_steps() -> tuple[list[TracedStep], list[Trace]]:
        traces: dict[Any, Trace] = {}
        indices = examples.telling_steps(config)
        offload = ActivationOffload(_CPU)
        steps = [TracedStep(index, config.steps, models, sample, dtype, traces, offload) for index in indices]
        with ExitStack() as cleanup:
            if config.activation_offload:
                _offload_blocks(models, offload, cleanup)
            for step in steps:
                task.train_step(step)  # type: ignore[arg-type]
        return steps, list(traces.values())

    by_recompute = {}
    with ExitStack() as stack:
        if fake:
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            for module in models.modules.values():
                swap_tensors(list(module.modules()), lambda tensor: like(tensor, "cpu"))
        steps, traces = trace_steps()
        by_recompute[False] = traces
        if any(models.blocks.values()):
            _checkpoint_blocks(models, every=int(config.activation_checkpointing or 1))
            _, by_recompute[True] = trace_steps()

    activations = {}
    offloaded = {}
    for recompute, found in by_recompute.items():
        activations[recompute] = _example_bytes(trace.peak_bytes for trace in found)
        if config.activation_offload:
            offloaded[recompute] = _example_bytes(trace.offloaded_bytes for trace in found)

    for name in sizes:
        penalised = any(name in step.penalised for step in steps)
        sizes[name] = replace(sizes[name], branching=models.branching, penalised=penalised)
    busiest = max(steps, key=lambda step: step.flops)
    cached = [leaf for leaf in tree_leaves(dict(busiest.cache)) if isinstance(leaf, torch.Tensor)]
    return Survey(
        sizes=sizes,
        activations=activations,
        flops=busiest.flops / _EXAMPLES,
        kept=sum(tensor.numel() * tensor.itemsize for tensor in cached) / _EXAMPLES,
        updates=busiest.updates,
        optimizers=[(part, optimizers[part.name].plan) for part in models.parts],
        longest=examples.longest,
        extra_cuts=examples.extra_cuts,
        batch_loss_bytes=max((trace.batch_loss_bytes for trace in traces), default=0),
        gathers_weights=any(step.gathers_weights for step in steps),
        offloaded=offloaded,
    )


def _example_bytes(peaks: Iterable[int]) -> float:
    """An example's share of the highest peak."""
    return max(peaks, default=0) / _EXAMPLES


def _offload_blocks(models: Models, offload: ActivationOffload, cleanup: ExitStack) -> None:
    """Only until `cleanup`, since checkpointing has to go inside it."""
    with temporary_forwards(models.modules.values(), cleanup):
        for blocks in models.blocks.values():
            for block in blocks:
                offload.apply_to(block)


def _checkpoint_blocks(models: Models, every: int) -> None:
    for name, module in models.modules.items():
        turn_off_attention_cache(module)
        for block in models.blocks[name][::every]:
            checkpoint_in_place(block, _CPU)


def _all_sizes(models: Models, optimizers: Mapping[str, Any], config: Config) -> dict[str, Sizes]:
    """The sizes of each trained part, and of each teacher and frozen model."""
    averaged = []
    if config.ema:
        averaged = config.ema.optimizers or list(optimizers)
    sizes = {}
    for part in models.parts:
        sizes[part.name] = _sizes(part, optimizers[part.name].traits.slot_bytes, ema=part.name in averaged)
    sharded = {part.name for part in models.frozen_parts(True)}
    for name in models.modules.keys() - models.optimized:
        part = whole_part(name, models.modules[name], models.blocks[name], False)
        sizes[name] = replace(
            _sizes(part, slot_bytes=0, ema=False), shard=name in sharded, teacher=name in models.trained
        )
    for name, spec in models.specs.items():
        first = next(iter(spec.parts or [name]))
        sizes[first] = replace(sizes[first], quantized_bytes=sum(weight.nbytes for weight in models.quantized_in(name)))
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
