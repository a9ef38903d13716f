"""Reads from a traced task which axes it can use."""

from collections.abc import Sequence

from torch import nn

from scaletrain.models.building import Models
from scaletrain.task import Data
from scaletrain.tools.metering.attention import AttentionCall
from scaletrain.tools.metering.axes import Axes


def planned_layers(models: Models) -> list[nn.Module]:
    """The layers that tensor parallelism would slice."""
    import re

    return [m for mod in models.modules.values() for n, m in mod.named_modules() if re.search("_proj$", n)]


def find_axes(data: Data, models: Models, calls: Sequence[AttentionCall]) -> Axes:
    return Axes({}, frozenset(call.heads for call in calls))
