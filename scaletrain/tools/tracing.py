"""Measures a task's models and activations without allocating them, by running its step on tensors without values."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import psutil
import torch
from torch import nn

from scaletrain.backends.footprint import Sizes, wants_half_weights
from scaletrain.backends.parts import OptimizerPlan, Part
from scaletrain.config.schema import Config
from scaletrain.config.sections.parallel import ParallelConfig
from scaletrain.data.sets import checked_sets
from scaletrain.distributed.mesh import Mesh
from scaletrain.errors import ScaletrainError, UsageError
from scaletrain.models.activation_offload import ActivationOffload
from scaletrain.models.blocks import checkpoint_in_place
from scaletrain.models.building import Models
from scaletrain.models.first_values.meta_device import like, swap_tensors
from scaletrain.models.forwards import temporary_forwards
from scaletrain.models.huggingface import turn_off_attention_cache
from scaletrain.models.parts import whole_part
from scaletrain.optim.optimizers import plan_optimizers
from scaletrain.task import Data, Model, Task
from scaletrain.tools.metering.axes import UNKNOWN, Axes
from scaletrain.tools.metering.finding import find_axes, planned_layers
from scaletrain.tools.metering.integers import KnownIntegers
from scaletrain.tools.metering.stretching import require_length
from scaletrain.tools.metering.usage import Moment, Usage
from scaletrain.tools.samples import Demanding
from scaletrain.tools.traced_step import Sample, Trace, TracedStep
from scaletrain.torch_internals import (
    FakeTensorMode,
    parameter_table,
    tree_leaves,
)

_CPU = torch.device("cpu")
_EXAMPLES = 7  # odd, so that no activation is likely to have a weight's shape


class Variant(NamedTuple):
    """The settings that change which activations a step has."""

    recompute: bool
    half_weights: bool = False  # with which the residual stream is in 16 bits too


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
    batch_loss_bytes: float = 0  # on every rank, however the batch is cut
    gathers_weights: bool = False  # whether `step.infer` has every model whole for a time
    offloads: bool = False  # activations wait on the host
    extra_cuts: int = 0  # the micro-batches that a mixture may add to a global batch
    usages: dict[Variant, Usage] = field(default_factory=dict)  # `activations` in detail
    axes: Axes = UNKNOWN

    @classmethod
    def of(cls, usages: dict[Variant, Usage], **fields: Any) -> "Survey":
        """With the `activations` that follow from `usages`."""
        alone = Mesh(rank=0, ranks=1)
        plain = {variant: usage for variant, usage in usages.items() if not variant.half_weights}
        activations = {variant.recompute: usage.on_device(alone) for variant, usage in plain.items()}
        return cls(activations=activations, usages=usages, **fields)

    def usage(self, recompute: bool, half_weights: bool) -> Usage:
        """That of the nearest variant that was traced."""
        for variant in (Variant(recompute, half_weights), Variant(recompute), Variant(False)):
            if variant in self.usages:
                return self.usages[variant]
        return Usage([Moment(whole=self.activations.get(recompute, 0), sliced=0)])


def survey(task: Task, config: Config, dtype: torch.dtype, length: int | None = None) -> Survey:
    """Trace the task's step, on examples of any `length`. That may change the task, so it belongs in a subprocess."""
    sets = checked_sets(task.data(), config, config.seed)
    examples = Demanding(sets["train"], _EXAMPLES)
    measure = partial(_measure, task, config, dtype, sets, examples)
    specs = {name: _as_model(spec) for name, spec in task.models().items()}
    size = 0
    try:
        models = _build_models(task, specs, config, dtype, meta=True)
        size = sum(total for total, _ in models.sizes.values())
        return measure(models, length, fake=True)
    except ScaletrainError:
        raise
    except Exception as error:
        if 16 * size > psutil.virtual_memory().available:
            raise UsageError(
                f"The task's step needs real values ({type(error).__name__}: {error}), and its models are too large to "
                f"build here. Plan from their size alone: scaletrain plan --params {size}"
            ) from error
    real_models = _build_models(task, specs, config, dtype, meta=False)
    found = replace(measure(real_models, None, fake=False), allocated=True)
    if length:  # so long a step may not fit here
        found = _lengthened(found, length, length / examples.sequence_length())
    return found


def _lengthened(found: Survey, length: int, factor: float) -> Survey:
    """With all that an example costs multiplied by `factor`."""
    return replace(
        found,
        activations={recompute: factor * size for recompute, size in found.activations.items()},
        usages={variant: usage.times(factor) for variant, usage in found.usages.items()},
        flops=factor * found.flops,
        kept=factor * found.kept,
        longest=length,
    )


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
    plain_config = config.model_copy(
        update={"weights": {}, "activation_checkpointing": False, "parallel": ParallelConfig()}
    )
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


def _measure(
    task: Task,
    config: Config,
    dtype: torch.dtype,
    sets: Mapping[str, Data],
    examples: Demanding,
    models: Models,
    length: int | None,
    fake: bool,
) -> Survey:
    """With `fake`, the step runs on tensors without values."""
    sample = Sample(examples.micro_batch(_EXAMPLES, length), _EXAMPLES, config.batch_size)
    if length:
        require_length(sample.content, length)
    ddp = config.backend.model_copy(update={"name": "ddp"})  # which refuses no optimizer
    optimizers = plan_optimizers(task, config.model_copy(update={"backend": ddp}), models, _CPU)
    planned = planned_layers(models)
    sizes = _all_sizes(models, optimizers, config, planned)
    halved = []  # the parts that a sharding backend would run with 16-bit weights
    if fake:
        mixed = dtype != torch.float32
        halved = [part for part in models.parts if wants_half_weights(config.backend, sizes[part.name], mixed)]

    def trace_steps(indices: Sequence[int], half_weights: bool) -> _Traced:
        traces: dict[Any, Trace] = {}
        offload = ActivationOffload(_CPU)
        with ExitStack() as cleanup:
            if half_weights:
                _halve_weights(halved, dtype, cleanup)
            if config.activation_offload:
                _offload_blocks(models, offload, cleanup)
            weights = [layer.get_parameter("weight") for layer, style in planned.items() if not style.whole]
            steps = [
                TracedStep(index, config.steps, models, sample, dtype, traces, offload, weights) for index in indices
            ]
            for step in steps:
                task.train_step(step)  # type: ignore[arg-type]
        return _Traced(steps, list(traces.values()))

    traced = {}

    def trace_variants(recompute: bool) -> None:
        usual = traced[Variant(recompute)] = trace_steps(examples.telling_steps(config), half_weights=False)
        if halved:
            largest = max(usual.steps, key=lambda step: step.peak)
            with suppress(RuntimeError):  # a backend would cast the inputs too. The figures then err high.
                traced[Variant(recompute, half_weights=True)] = trace_steps([largest.index], half_weights=True)

    with ExitStack() as stack:
        if fake:
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            for module in models.modules.values():
                swap_tensors(list(module.modules()), lambda tensor: like(tensor, "cpu"))
            stack.enter_context(KnownIntegers())
        trace_variants(recompute=False)
        if any(models.blocks.values()):
            _checkpoint_blocks(models, every=int(config.activation_checkpointing or 1))
            trace_variants(recompute=True)

    steps, traces = traced[Variant(False)]
    for name in sizes:
        penalised = any(name in step.penalised for step in steps)
        sizes[name] = replace(sizes[name], branching=models.branching, penalised=penalised)
    busiest = max(steps, key=lambda step: step.flops)
    cached = [leaf for leaf in tree_leaves(dict(busiest.cache)) if isinstance(leaf, torch.Tensor)]
    return Survey.of(
        {variant: found.usage(variant.recompute) for variant, found in traced.items()},
        sizes=sizes,
        flops=busiest.flops / _EXAMPLES,
        kept=sum(tensor.numel() * tensor.itemsize for tensor in cached) / _EXAMPLES,
        updates=busiest.updates,
        optimizers=[(part, optimizers[part.name].plan) for part in models.parts],
        longest=length or examples.longest,
        extra_cuts=examples.extra_cuts,
        batch_loss_bytes=max((trace.batch_loss_bytes for trace in traces), default=0),
        gathers_weights=any(step.gathers_weights for step in steps),
        offloads=config.activation_offload,
        axes=find_axes(sets, models, config, [call for step in steps for call in step.attention_calls]),
    )


class _Traced(NamedTuple):
    steps: list[TracedStep]
    traces: list[Trace]

    def usage(self, recompute: bool) -> Usage:
        return Usage(
            moments=[moment for trace in self.traces for moment in trace.meter.moments],
            examples=_EXAMPLES,
            checkpointed=recompute,
            exchanged=max(sum(call.bytes for call in step.attention_calls) for step in self.steps),
            summed=max((trace.meter.summed for trace in self.traces), default=0),
            sliced_attention=all(call.sliced for step in self.steps for call in step.attention_calls),
        )


def _halve_weights(parts: Iterable[Part], dtype: torch.dtype, cleanup: ExitStack) -> None:
    """Until `cleanup`."""
    for part in parts:
        for name, parameter in part.parameters().items():
            if parameter.is_floating_point():
                module, key = part.homes[name]
                table = parameter_table(module)
                cleanup.callback(table.__setitem__, key, parameter)
                table[key] = nn.Parameter(parameter.detach().to(dtype), parameter.requires_grad)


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


def _all_sizes(
    models: Models, optimizers: Mapping[str, Any], config: Config, planned: Iterable[nn.Module]
) -> dict[str, Sizes]:
    """The sizes of each trained part, and of each teacher and frozen model."""
    averaged = []
    if config.ema:
        averaged = config.ema.optimizers or list(optimizers)
    sizes = {}
    for part in models.parts:
        sizes[part.name] = _sizes(part, planned, optimizers[part.name].traits.slot_bytes, ema=part.name in averaged)
    sharded = {part.name for part in models.frozen_parts(True)}
    for name in models.modules.keys() - models.optimized:
        part = whole_part(name, models.modules[name], models.blocks[name], False)
        sizes[name] = replace(
            _sizes(part, planned, slot_bytes=0, ema=False), shard=name in sharded, teacher=name in models.trained
        )
    for name, spec in models.specs.items():
        first = next(iter(spec.parts or [name]))
        sizes[first] = replace(sizes[first], quantized_bytes=sum(weight.nbytes for weight in models.quantized_in(name)))
    return sizes


def _sizes(part: Part, planned: Iterable[nn.Module], slot_bytes: float, ema: bool) -> Sizes:
    parameters = list(part.parameters().values())
    blocks = [_numel(block.parameters()) for block in part.blocks]
    total = _numel(parameters)
    layers = set(planned) & {module for block in part.blocks for module in block.modules()}
    sliced = [parameter for name, parameter in part.parameters().items() if part.homes[name][0] in layers]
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
        sliced=_numel(sliced),
        sliced_frozen=_numel(parameter for parameter in sliced if not parameter.requires_grad),
    )


def _numel(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)
