"""Finds the part of an autograd graph that the other ranks' gradients flow through."""

from collections.abc import Iterable
from typing import Any

from scaletrain.backends.batch_norm.function import Peers
from scaletrain.backends.graph import ancestors

_REENTRANT_CHECKPOINT = "CheckpointFunctionBackward"  # it builds the graph of its layers only in the backward


def joins_ranks(node: Any) -> bool:
    """Whether the other ranks' gradients enter this rank's graph at `node`."""
    return isinstance(getattr(node, "peers", None), Peers)


def fed_by_other_ranks(nodes: Iterable[Any]) -> set[Any]:
    """Those that may have a gradient to pass on even where this rank's loss counts for nothing."""
    return ancestors(node for node in nodes if joins_ranks(node) or node.name() == _REENTRANT_CHECKPOINT)
