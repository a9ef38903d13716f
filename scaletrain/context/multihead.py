"""`nn.MultiheadAttention` on slices. Its own function calls torch's attention where no mode can see it."""

import inspect
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from scaletrain.context.attention import sliced_attention
from scaletrain.context.exchange import Exchange
from scaletrain.errors import UsageError

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)


def sliced_multihead(exchange: Exchange, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """It takes the arguments of `F.multi_head_attention_forward`. No rank has the attention's weights to return."""
    bound = _SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    call = SimpleNamespace(**bound.arguments)
    adds_keys = call.add_zero_attn or call.bias_k is not None or call.static_k is not None or call.static_v is not None
    if adds_keys or call.query.ndim != 3:
        raise UsageError(
            "parallel.context can't split an nn.MultiheadAttention with add_bias_kv or add_zero_attn, or whose inputs "
            "have no dimension for the rows."
        )
    rows = call.query.shape[1]

    mask = None
    if call.attn_mask is not None and not call.is_causal:  # which says that the mask is a triangle
        mask = _allowed(call.attn_mask)
        if mask.ndim == 3:
            mask = mask.unflatten(0, (rows, -1))
    padding = None
    if call.key_padding_mask is not None:
        padding = _allowed(call.key_padding_mask)[:, None, None]
    dropout = call.dropout_p * call.training

    query, key, value = _projected(call)
    output = sliced_attention(exchange, query, key, value, mask, dropout, call.is_causal, padding_mask=padding)
    return F.linear(output.permute(2, 0, 1, 3).flatten(2), call.out_proj_weight, call.out_proj_bias), None


def _projected(call: SimpleNamespace) -> list[Tensor]:
    """The queries, keys and values, from (positions, rows, features) to (rows, heads, positions, width)."""
    weights = call.q_proj_weight, call.k_proj_weight, call.v_proj_weight
    if not call.use_separate_proj_weight:
        weights = call.in_proj_weight.chunk(3)
    biases = None, None, None
    if call.in_proj_bias is not None:
        biases = call.in_proj_bias.chunk(3)
    projected = map(F.linear, (call.query, call.key, call.value), weights, biases)
    return [states.unflatten(-1, (call.num_heads, -1)).permute(1, 2, 0, 3) for states in projected]


def _allowed(mask: Tensor) -> Tensor:
    """True hides a key here, and shows it in `scaled_dot_product_attention`."""
    if mask.dtype == torch.bool:
        return ~mask
    return mask
