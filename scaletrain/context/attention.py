"""torch's `scaled_dot_product_attention`, for queries, keys and values that are slices."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from scaletrain.context.exchange import Exchange
from scaletrain.context.masks import Form, combined, narrowed, whole_mask
from scaletrain.context.noise import own_noise
from scaletrain.errors import UsageError


class _Call(NamedTuple):
    """What one rank gives an attention. It needs the others' too: a memory, say, may be as long as its slice."""

    queries: int
    keys: int
    is_causal: bool
    masks: list[Form | None]


def sliced_attention(
    exchange: Exchange,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    padding_mask: Tensor | None = None,
    **settings: Any,
) -> Tensor:
    """It takes the arguments of torch's function, and returns this rank's slice of the whole sequence's result.

    `padding_mask` is a second mask, which may be cut where the first is whole.
    """
    slices = exchange.slices

    def attend(masks: Sequence[Tensor | None], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        mask = combined(masks, is_causal, query)
        causal = is_causal and mask is None
        noise: Any = nullcontext()
        if dropout_p:
            noise = own_noise(exchange)
        with noise:
            return F.scaled_dot_product_attention(query, key, value, mask, dropout_p, causal, **settings)

    masks = [narrowed(attn_mask), narrowed(padding_mask)]
    if exchange.in_attention:
        return attend(masks, query, key, value)
    calls = _calls_of_all(exchange, _Call(query.shape[-2], key.shape[-2], is_causal, list(map(Form.of, masks))))
    if not _has_sliced_keys(calls, slices.sizes):
        return attend([_for_own_queries(exchange, mask) for mask in masks], query, key, value)

    masks = [whole_mask(exchange, mask, [call.masks[place] for call in calls]) for place, mask in enumerate(masks)]
    if query.ndim != 4:  # there are no heads to share
        whole = [exchange.gather(states, -2) for states in (query, key, value)]
        return slices.own(attend(masks, *whole), -2).contiguous()
    return exchange.attention(partial(attend, [_for_own_heads(exchange, mask) for mask in masks]), query, key, value)


def require_slice(exchange: Exchange, states: Tensor) -> None:
    size = exchange.slices.size
    if states.ndim != 4 or states.shape[2] != size:
        raise UsageError(
            f"st.whole_attention got a tensor of the shape {tuple(states.shape)}, where this rank's slice would be "
            f"(rows, heads, {size}, width). A model that adds, drops or merges positions can't be split."
        )


def _calls_of_all(exchange: Exchange, own: _Call) -> list[_Call]:
    """Every rank's. They take a message between the hosts, but for transformers' usual calls, which are known."""
    slices = exchange.slices
    first, second = own.masks
    is_causal_alone = own.is_causal and first is None
    is_whole = first is not None and first.shape[-2:] == (slices.length, slices.length)
    is_usual = own.queries == own.keys == slices.size and second is None and (is_causal_alone or is_whole)
    if exchange.makes_whole_masks and is_usual:
        return [own._replace(queries=size, keys=size) for size in slices.sizes]

    rows = exchange.compare([own.queries, own.keys, own.is_causal, *Form.encode(first), *Form.encode(second)])
    return [_Call(queries, keys, bool(causal), Form.decode(masks)) for queries, keys, causal, *masks in rows]


def _has_sliced_keys(calls: list[_Call], sizes: list[int]) -> bool:
    """Or else it is cross-attention, to something that every rank has whole.

    Where all slices are as long as that, it passes for slices. No harm: attention to n copies is that to one.
    """
    queries = [call.queries for call in calls]
    keys = [call.keys for call in calls]
    causal = {call.is_causal for call in calls}
    is_cross = len(set(keys)) == 1 and causal == {False}
    if queries != sizes or not (keys == sizes or is_cross):
        raise UsageError(
            f"parallel.context: on slices of {sizes} positions, an attention got {queries} queries and {keys} keys. "
            "A model that adds, drops or merges positions, or attends within a second sequence, can't be split."
        )
    if len(causal) > 1:
        raise UsageError(
            "parallel.context: an attention is causal on some slices only. Pass is_causal=True on all, whether they "
            "have padding or not. Padding on the right then needs no mask."
        )
    return keys == sizes


def _for_own_queries(exchange: Exchange, mask: Tensor | None) -> Tensor | None:
    if mask is None or mask.shape[-2] != exchange.slices.length:
        return mask
    return exchange.slices.own(mask, -2)


def _for_own_heads(exchange: Exchange, mask: Tensor | None) -> Tensor | None:
    if mask is None or mask.ndim < 3 or mask.shape[-3] == 1:
        return mask
    return mask.tensor_split(exchange.slices.ranks, dim=-3)[exchange.slices.rank]
