"""Runs unchanged models on slices, by standing between them and torch's attention."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from scaletrain.context.attention import require_slice, sliced_attention
from scaletrain.context.exchange import Attend, Exchange
from scaletrain.context.multihead import sliced_multihead
from scaletrain.context.noise import DRAWS, DROPOUTS, is_by_example, is_by_position, own_noise
from scaletrain.errors import UsageError
from scaletrain.torch_internals import saved_tensor_hooks_active, tree_map_only

PASSES_CALLS_ON = True  # so `called_by_task` looks at whoever called this module

_BACKWARDS = (Tensor.backward, torch.autograd.backward)
_WATCHED = {F.scaled_dot_product_attention, F.multi_head_attention_forward, *_BACKWARDS, *DROPOUTS, *DRAWS}

_running: list[Exchange] = []  # not by thread: a GPU's backward recomputes in one of its own


def running_exchange() -> Exchange | None:
    """That of the micro-batch that runs now. None if its sequences are whole."""
    if not _running:
        return None
    return _running[-1]


@contextmanager
def on_slices(exchange: Exchange) -> Iterator[None]:
    """Surrounds a forward, and its backward too if that may recompute a part of it."""
    _running.append(exchange)
    try:
        with _Sliced():
            yield
    finally:
        _running.pop()


@torch.compiler.disable
def whole_sequence(tensor: Tensor, dim: int = 1) -> Tensor:
    """Under `parallel.context`, all ranks' slices of `tensor`, joined along `dim`. Otherwise `tensor` itself.

    Gradients flow through it. Every rank of the group must call it.
    """
    exchange = running_exchange()
    if exchange is None:
        return tensor
    if tensor.shape[dim] != exchange.slices.size:
        raise UsageError(
            f"st.whole_sequence got a tensor of the shape {tuple(tensor.shape)}, whose dimension {dim} is not this "
            f"rank's slice of {exchange.slices.size} positions."
        )
    return exchange.gather(tensor, dim)


@torch.compiler.disable
def whole_attention(attend: Attend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """`attend(query, key, value)`, for an attention other than torch's `scaled_dot_product_attention`.

    Under `parallel.context`, `attend` gets whole sequences and this rank's share of the heads. The arguments and the
    result are (rows, heads, positions, width).
    """
    exchange = running_exchange()
    if exchange is None:
        return attend(query, key, value)
    require_slice(exchange, query)
    require_slice(exchange, key)
    return exchange.attention(attend, query, key, value)


class _Sliced(TorchFunctionMode):
    """It holds no state, so that compiled code is the same for every micro-batch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _WATCHED:
            return func(*args, **kwargs)
        if func in DROPOUTS and not (kwargs["training"] and kwargs["p"]):
            return func(*args, **kwargs)
        return _redirect(func, args, kwargs)


@torch.compiler.disable
def _redirect(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    exchange = _running[-1]
    if func in _BACKWARDS:
        if exchange.may_recompute and kwargs.get("inputs") is None:
            return _backward(*args, **kwargs)
        return func(*args, **kwargs)  # without the mode, which would slow the engines' hooks
    _note_checkpointing(exchange)
    if func is F.scaled_dot_product_attention:
        return sliced_attention(exchange, *args, **kwargs)
    if func is F.multi_head_attention_forward:
        return sliced_multihead(exchange, *args, **kwargs)
    if func in DROPOUTS or (func in DRAWS and is_by_position(exchange.slices, args, kwargs)):
        with own_noise(exchange, shared=func in DROPOUTS and is_by_example(exchange.slices, args[0])):
            return func(*args, **kwargs)
    return func(*args, **kwargs)


def _note_checkpointing(exchange: Exchange) -> None:
    """Its forward runs under saved-tensor hooks or, in the reentrant form, without gradients."""
    if saved_tensor_hooks_active() or not torch.is_grad_enabled():
        exchange.may_recompute = True


def _backward(roots: Any, gradient: Any = None, grad_tensors: Any = None, **settings: Any) -> None:
    """torch leaves a mode while it handles a call, but every kind of activation checkpointing needs it in the backward.

    A backward from edges, and not from tensors, doesn't come back to the mode.
    """
    edges = tree_map_only(Tensor, get_gradient_edge, roots)
    if gradient is None:
        gradient = grad_tensors
    with _Sliced():
        torch.autograd.backward(edges, gradient, **settings)
