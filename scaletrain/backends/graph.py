"""Looks at an autograd graph, and readies it for hooks, before its backward runs."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.utils.module_tracker import ModuleTracker

from scaletrain.errors import abridge
from scaletrain.torch_internals import is_view, tree_leaves, tree_map_only

_MOST_NAMES = 4  # in an event
_TRACKER = ModuleTracker()  # torch's only public way to ask whether a backward is running


def is_in_backward() -> bool:
    """Whether autograd has called this code, as it does for a recomputation."""
    return _TRACKER.is_bw


def dense_tensors(values: Any) -> list[torch.Tensor]:
    """Those in a nest of containers. Only they have one storage, by which an operator's watcher can follow them."""
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided]


def leaves_of(loss: torch.Tensor) -> list[torch.Tensor]:
    """The tensors in which `loss.backward()` will accumulate a gradient."""
    leaves = []
    pending: list[Any] = [loss.grad_fn]
    seen = {None, loss.grad_fn}
    while pending:
        node = pending.pop()
        edges = node.next_functions
        if not edges and hasattr(node, "variable"):
            leaves.append(node.variable)
        for child, _ in edges:
            if child not in seen:
                seen.add(child)
                pending.append(child)
    return leaves


def ancestors(roots: Iterable[Any]) -> set[Any]:
    """These nodes, and all that their gradients flow to."""
    found = set(roots) - {None}
    pending = list(found)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in found:
                found.add(node)
                pending.append(node)
    return found


def silence(nodes: Iterable[Any]) -> None:
    """Make these operations pass exact zeros back. A weight of zero would let NaN through."""
    for node in nodes:
        if node.next_functions:  # the others are leaves, which outlive this graph
            node.register_hook(_all_zeros)


def zeros_for(gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is None:
        return None
    return torch.zeros_like(gradient)


def _all_zeros(gradients: Sequence[torch.Tensor | None], _: Any) -> tuple[torch.Tensor | None, ...]:
    return tuple(map(zeros_for, gradients))


def without_views(output: Any) -> Any:
    """A block's output, fit for hooks. An in-place op on a view, such as ReLU(inplace=True), would drop them."""
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    if not any(map(is_view, tensors)):
        return output
    copy = tree_map_only(torch.Tensor, _clone_if_view, output)
    if type(copy) is not type(output):
        return output
    return copy


def _clone_if_view(tensor: torch.Tensor) -> torch.Tensor:
    if is_view(tensor):
        return tensor.clone()
    return tensor


def gradient_event(optimizer: str, unreached: Sequence[str]) -> str:
    """Words for which parameters a backward leaves out, that differ whenever the sets do."""
    if not unreached:
        return f"has a gradient for every parameter of {optimizer}"
    event = f"has no gradient for {abridge(unreached, _MOST_NAMES)}"
    if len(unreached) > _MOST_NAMES:
        fingerprint = zlib.crc32(" ".join(unreached).encode())
        event += f" (set {fingerprint:08x})"
    return event
