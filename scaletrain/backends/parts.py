"""What an engine is built from: its part of the models, the plan for its optimizer, and what a run's engines share."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from scaletrain.backends.branching.paths import Paths
from scaletrain.backends.optimizers.plan import OptimizerPlan
from scaletrain.backends.tensor.models import SplitModels
from scaletrain.config.schema import BackendConfig
from scaletrain.distributed.lockstep import Lockstep
from scaletrain.distributed.world import World
from scaletrain.torch_internals import parameter_table

__all__ = ["OptimizerPlan", "Part", "Setting"]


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
class Setting:
    """What the engines of a run share."""

    config: BackendConfig
    world: World
    dtype: torch.dtype
    accumulates: bool  # gradient accumulation: an update has several micro-batches on a rank
    gather_once: bool  # sharded weights stay gathered between them
    paths: Paths | None  # orders the engines' collectives, if the ranks may take different paths
    lockstep: Lockstep
    split: SplitModels  # the layers that tensor parallelism splits
    cleanup: ExitStack  # unwinds when the run ends
