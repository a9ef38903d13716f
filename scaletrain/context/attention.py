"""torch's `scaled_dot_product_attention`, for queries, keys and values that are slices."""

from contextlib import nullcontext
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from scaletrain.context.exchange import Exchange
from scaletrain.context.noise import own_noise
from scaletrain.errors import UsageError


def sliced_attention(
    exchange: Exchange,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **settings: Any,
) -> Tensor:
    """It takes the arguments of torch's function, and returns this rank's slice of the whole sequence's result."""
    slices = exchange.slices

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        noise: Any = nullcontext()
        if dropout_p:
            noise = own_noise(exchange, query.device)
        with noise:
            return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **settings)

    if exchange.in_attention:
        return attend(query, key, value)
    require_slice(exchange, query)
    if key.shape[2] not in slices.sizes and not is_causal:  # cross-attention, to something that every rank has whole
        return attend(query, key, value)
    require_slice(exchange, key)
    if attn_mask is not None:
        attn_mask = _whole_mask(exchange, attn_mask)
    return exchange.attention(attend, query, key, value)


def require_slice(exchange: Exchange, states: Tensor) -> None:
    size = exchange.slices.size
    if states.ndim != 4 or states.shape[2] != size:
        raise UsageError(
            f"parallel.context: an attention got a tensor of the shape {tuple(states.shape)}, where this rank's slice "
            f"would be (rows, heads, {size}, width). A model that adds, drops or merges positions can't be split."
        )


def _whole_mask(exchange: Exchange, mask: Tensor) -> Tensor:
    """For all positions, and this rank's heads."""
    slices = exchange.slices
    queries, keys = mask.shape[-2:]
    if queries == keys == slices.size:
        raise UsageError(
            "parallel.context: the model makes an attention mask from its slice alone, which says nothing of the other "
            "slices. Use is_causal=True, a mask of the shape (rows, 1, 1, keys), or one for the whole sequence, which "
            "st.whole_sequence gives."
        )
    if keys == slices.size:
        mask = exchange.gather(mask, -1)
    if queries == slices.size:
        mask = exchange.gather(mask, -2)
    if mask.ndim > 2 and mask.shape[-3] > 1:
        mask = mask.chunk(slices.ranks, dim=-3)[slices.rank]
    return mask
