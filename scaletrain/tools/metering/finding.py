"""Reads from a traced task which axes it can use. A run also tests the models themselves, which takes values."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial

from torch import nn

from scaletrain.backends.tensor.plan import Style, plan_model, plan_models
from scaletrain.config.schema import Config
from scaletrain.errors import UsageError
from scaletrain.models.building import Models
from scaletrain.models.checks import training_batch_norms
from scaletrain.task import Data
from scaletrain.tools.metering.attention import AttentionCall
from scaletrain.tools.metering.axes import Axes


def planned_layers(models: Models) -> dict[nn.Module, Style]:
    """The layers that tensor parallelism would split. There are none if the plan is missing or faulty."""
    layers: dict[nn.Module, Style] = {}
    for name, spec in models.specs.items():
        model = models.modules[name]
        given = spec.tensor_plan
        if given is None and spec.follows in models.specs:  # and not a part of a model
            given = models.specs[str(spec.follows)].tensor_plan
        with suppress(UsageError):
            plan = plan_model(name, model, given, size=1, quantized=models.quantized)
            layers |= {model.get_submodule(path): style for path, style in plan.items()}
    return layers


def find_axes(sets: Mapping[str, Data], models: Models, config: Config, calls: Sequence[AttentionCall]) -> Axes:
    """`calls` are those of the traced step."""
    problems = {}
    context_problem = _context_problem(sets, models, config, calls)
    if context_problem:
        problems["context"] = f"parallel.context {context_problem}."
    tensor_refusal = cache(partial(_tensor_refusal, models))
    in_blocks = {module for blocks in models.blocks.values() for block in blocks for module in block.modules()}
    if not any(
        layer in in_blocks or not style.whole for layer, style in planned_layers(models).items()
    ):  # a head alone
        problems["tensor"] = (
            "parallel.tensor needs a plan of plain, unquantized linear layers to split, as in "
            'st.Model(..., tensor_plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}).'
        )
    return Axes(problems, frozenset((call.heads, call.sliced) for call in calls), tensor_refusal)


def _tensor_refusal(models: Models, size: int) -> str | None:
    try:
        plan_models(models.specs, models.modules, models.quantized, size)
    except UsageError as error:
        return str(error)
    return None


def _context_problem(
    sets: Mapping[str, Data], models: Models, config: Config, calls: Sequence[AttentionCall]
) -> str | None:
    for name, model in models.modules.items():
        for path, module in model.named_modules():
            if _runs_along_sequence(module):
                return f"can't split {name}/{path}, a {type(module).__name__}, which mixes positions"
        if training_batch_norms(model) and not config.sync_batchnorm:
            return f"needs sync_batchnorm for the BatchNorm of {name!r}"
    if not calls:
        return "needs a model whose attention calls scaled_dot_product_attention"
    for name, data in sets.items():
        if not data.sequence:
            return f'needs the keys to cut in the set {name!r}, as in st.Data(..., sequence=["input_ids", "labels"])'
    if config.compile and config.compile_options.fullgraph:
        return "needs compile_options.fullgraph off"
    return None


def _runs_along_sequence(module: nn.Module) -> bool:
    if isinstance(module, nn.Conv1d):
        return module.kernel_size[0] > 1
    return isinstance(module, nn.RNNBase)
