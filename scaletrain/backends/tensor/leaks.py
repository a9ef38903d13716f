"""Refuses a loss that uses what a region kept aside from between its split layers, where a rank has only a slice."""

from typing import Any, NamedTuple

import torch

from scaletrain.backends.tensor.axis import TensorAxis
from scaletrain.errors import UsageError
from scaletrain.torch_internals import next_node_number, node_number, viewed_tensor

# Keys in an autograd node's metadata
_SLICE_OF = "scaletrain.slice_of"
_COMPILED_CALL = "scaletrain.compiled_call"

_ROUNDING = 1e-3  # of a loss, by kernels that aren't deterministic
_KEPT_ASIDE = "such as an auxiliary loss, what a hook captured, or attention weights"
_WAY_OUT = "Leave those layers out of the tensor_plan, or make them 'colwise_gather_output' and 'rowwise_split_input'."


class _CompiledCall(NamedTuple):
    """What a compiled node of a region's call may give to later code."""

    title: str
    end: int  # the number of the first node after the call
    returned: set[int]  # the node's outputs that the region returns


def mark_slice(output: torch.Tensor, title: str) -> None:
    """Note that the layer `title` has given only a slice."""
    node: Any = viewed_tensor(output).grad_fn  # an in-place operation would bypass a view's own node
    if node is not None:
        node.metadata[_SLICE_OF] = title


def mark_compiled_call(outputs: list[torch.Tensor], start: int, title: str) -> None:
    """Compiled code hides which values are slices, so only `outputs` may leave it. `start` numbers its first node."""
    end = next_node_number()
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = {None}
    while pending:
        node = pending.pop()
        if node in seen or not start <= node_number(node) < end:
            continue
        seen.add(node)
        pending += [child for child, _ in node.next_functions]
        if node.name() == "CompiledFunctionBackward":
            returned = {output.output_nr for output in outputs if output.grad_fn is node}
            node.metadata[_COMPILED_CALL] = _CompiledCall(title, end, returned)


def checked_nodes(loss: torch.Tensor, axis: TensorAxis) -> set[Any]:
    """The loss's graph. On every path from the loss to a slice, there must be one of the group's collectives."""
    pending: list[tuple[Any, bool]] = [(loss.grad_fn, False)]  # each node, and whether a collective has been passed
    seen = set(pending)
    while pending:
        node, joined = pending.pop()
        if title := node.metadata.get(_SLICE_OF):
            if not joined:
                raise UsageError(
                    f"parallel.tensor: the loss uses a value from between {title} and its rowwise partner, "
                    f"{_KEPT_ASIDE}. A rank has only a slice of it. {_WAY_OUT}"
                )
            joined = False
        joined = joined or axis.made(node) or _COMPILED_CALL in node.metadata
        for child, output_number in node.next_functions:
            if child is None:
                continue
            _check_compiled_edge(node, child, output_number)
            if (child, joined) not in seen:
                seen.add((child, joined))
                pending.append((child, joined))
    return {node for node, _ in seen}


def _check_compiled_edge(node: Any, child: Any, output_number: int) -> None:
    call = child.metadata.get(_COMPILED_CALL)
    if call and node_number(node) >= call.end and output_number not in call.returned:
        raise UsageError(
            f"parallel.tensor: the loss uses a value that the compiled {call.title} keeps aside, {_KEPT_ASIDE}. "
            "It may be a slice. Return it from the block, or set compile to false."
        )


def check_losses_agree(loss: torch.Tensor, axis: TensorAxis) -> None:
    """This also finds a slice that has no graph, such as a frozen model's. It waits for the device."""
    losses = axis.join(loss.detach().float().reshape(1).to(axis.device), 0).tolist()
    low, high = min(losses), max(losses)
    if high - low > _ROUNDING * max(abs(low), _ROUNDING):
        raise UsageError(
            f"parallel.tensor: the ranks of a group must compute one loss, but got from {low:.6g} to {high:.6g}. The "
            "task must not depend on the rank, or draw from a generator of its own. Nor may it use a value from "
            f"between a colwise layer and its rowwise partner, {_KEPT_ASIDE}. {_WAY_OUT}"
        )
