"""What an engine is built from: its part of the models, the plan for its optimizer, and what a run's engines share."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from scaletrain.backends.optimizers.model_use import Create, ModelUse
from scaletrain.config.schema import BackendConfig
from scaletrain.distributed.lockstep import Lockstep
from scaletrain.distributed.world import World
from scaletrain.torch_internals import parameter_table


@dataclass(frozen=True)
class Part:
    """What one optimizer owns. Parameters are found through `homes`, because FSDP replaces them."""

    name: str
    modules: list[nn.Module]
    blocks: list[nn.Module]
    titles: dict[nn.Module, str]  # every submodule's name, for messages
    homes: dict[str, tuple[nn.Module, str]]  # by parameter name: its module, and its key there
    loose: list[str]  # parameters that were named on their own, outside `modules`
    shard: bool
    meta: bool  # its parameters have no values yet, and take no memory until they are written to
    needs_fp32: bool  # it has layers that mix their weights with fp32 buffers

    def parameters(self) -> dict[str, Any]:
        """The tensors that the modules hold at this moment, by name."""
        return {name: parameter_table(module)[key] for name, (module, key) in self.homes.items()}


@dataclass(frozen=True)
class OptimizerPlan:
    """How to create an optimizer over whichever tensors an engine steps, and what is known of how it steps them."""

    title: str
    groups: list[tuple[list[str], dict[str, Any]]]  # parameter names, and the group's own settings
    create: Create
    elementwise: bool  # it steps a flat range of a parameter as it would step the whole
    independent: bool  # it steps a parameter without looking at the others
    norm_type: float
    model_use: ModelUse | None = None  # what its trials have shown

    def groups_over(self, tensors: Mapping[str, torch.Tensor]) -> list[dict[str, Any]]:
        """torch's parameter groups, with these tensors in place of the names."""
        groups = []
        for names, settings in self.groups:
            members = [tensors[name] for name in names]
            groups.append({"params": members, **settings})
        return groups


@dataclass(frozen=True)
class Setting:
    """What the engines of a run share."""

    config: BackendConfig
    world: World
    dtype: torch.dtype
    accumulates: bool  # gradient accumulation: an update has several micro-batches on a rank
    gather_once: bool  # sharded weights stay gathered between them
    branching: bool  # the ranks may take different paths through the models
    lockstep: Lockstep
    cleanup: ExitStack  # unwinds when the run ends
