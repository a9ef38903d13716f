"""Checks that a task's models, taken together, can be trained and saved."""

import logging
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from scaletrain.backends.batch_norm.layers import SyncedLayers
from scaletrain.backends.parts import Part
from scaletrain.checkpoint.manifest import NAME_PATTERN
from scaletrain.config.schema import Config
from scaletrain.errors import UsageError, suggest
from scaletrain.task import Task
from scaletrain.torch_internals import BatchNormBase

log = logging.getLogger("scaletrain")


def check_name(name: Any, kind: str) -> None:
    """Refuse a name that a checkpoint can't store. `kind` says what it names, such as "model"."""
    if not (isinstance(name, str) and re.fullmatch(NAME_PATTERN, name)):
        raise UsageError(f"{name!r} can't name a {kind}. Use letters, digits, '_', '-' and '.'.")


def check_parts(parts: Sequence[Part]) -> None:
    """There must be something to train, and each optimizer needs a name of its own."""
    if not parts:
        raise UsageError("Every model is frozen, so there is nothing to train.")
    names = [part.name for part in parts]
    for name in names:
        check_name(name, "part")
        if names.count(name) > 1:
            raise UsageError(f"Two optimizers are named {name!r}. Rename a model or a part.")


def check_no_shared_parameters(
    models: Mapping[str, nn.Module], trained: Collection[str], teachers: Collection[str]
) -> None:
    """Two models may share a parameter only if both are frozen."""
    first_owners: dict[int, str] = {}
    for name, model in models.items():
        for key, parameter in model.named_parameters():
            other = first_owners.setdefault(id(parameter), name)
            if other != name and (name in teachers or other in teachers):
                raise UsageError(
                    f"The models {other!r} and {name!r} share the parameter {key}, but one that follows another needs "
                    "its own. Pass a builder, or a copy.deepcopy."
                )
            if other != name and (name in trained or other in trained):
                raise UsageError(
                    f"The models {other!r} and {name!r} share the parameter {key}. Make them one model with parts."
                )


def check_blocks(config: Config, models: Mapping[str, nn.Module], blocks: Mapping[str, list[nn.Module]]) -> None:
    """The blocks that the config names, or needs for activation checkpointing or offload, must exist."""
    class_names: set[str] = set()
    for model in models.values():
        class_names.update(type(module).__name__ for module in model.modules())
    for missing in set(config.blocks or ()) - class_names:
        raise UsageError(f"blocks: no model contains a {missing}. {suggest(missing, class_names)}")

    for key in ("activation_checkpointing", "activation_offload"):
        if getattr(config, key) and not any(blocks.values()):
            raise UsageError(f"{key} found no blocks. Name them: st.Model(..., blocks=[Block]).")


def training_batch_norms(model: nn.Module) -> list[nn.Module]:
    """The BatchNorm layers in training mode, which take their statistics from the micro-batch."""
    return [layer for layer in model.modules() if isinstance(layer, BatchNormBase) and layer.training]


def check_batch_norm(config: Config, trained: Mapping[str, nn.Module], synced: SyncedLayers, accumulates: bool) -> None:
    """Warn once, of the first model with a BatchNorm in training mode that doesn't see the whole batch."""
    if synced.communicates and config.compile and config.compile_options.fullgraph:
        raise UsageError("Synchronised BatchNorm breaks the graph at each layer. Remove compile_options.fullgraph.")
    for name, model in trained.items():
        layers = training_batch_norms(model)
        if any(layer not in synced.titles for layer in layers):
            log.warning(
                "The model %r uses BatchNorm, which sees one micro-batch at a time: its training depends on "
                "micro_batch_size. With sync_batchnorm it sees those of all ranks together. GroupNorm and LayerNorm "
                "depend on neither.",
                name,
            )
            return
        if layers and accumulates:
            log.warning(
                "The model %r uses BatchNorm, which sees one micro-batch of each rank at a time: its training depends "
                "on micro_batch_size times the number of ranks. Without gradient accumulation it sees the whole batch.",
                name,
            )
            return


def warn_of_stray_parameters(task: Task, models: Mapping[str, nn.Module]) -> None:
    """Warn of trainable parameters that the task keeps in an attribute, outside all its models."""
    known: set[int] = set()
    for model in models.values():
        known.update(id(parameter) for parameter in model.parameters())
    for attribute, value in vars(task).items():
        if any(parameter.requires_grad and id(parameter) not in known for parameter in _parameters_in(value)):
            log.warning("self.%s is in none of the task's models, so it is not trained, moved or saved.", attribute)


def _parameters_in(value: Any) -> Iterable[nn.Parameter]:
    if isinstance(value, nn.Module):
        return value.parameters()
    if isinstance(value, nn.Parameter):
        return [value]
    return []
