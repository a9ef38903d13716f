"""Attention for documents that are packed into one row. Each attends to itself alone, at the cost of its own length.

transformers can mask a packed row too, but that costs the square of the whole row's length, and rules out flash
attention. Here the documents are taken apart for the attention alone, and the model's usual function runs on them.
"""

import sys
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

import scaletrain as st

_IMPLEMENTATIONS = ("sdpa", "eager")
_LEAST_FILLED = 0.8  # of a group. More groups would save padding, and cost kernel launches.


@dataclass(frozen=True)
class Documents:
    """How a row's documents are laid out for the attention: in padded groups of like length, one call for each."""

    shapes: list[tuple[int, int]]  # of each group: its documents, and its length
    places: Tensor  # for each token in the row, its place in the groups

    @classmethod
    def of(cls, lengths: Sequence[int]) -> "Documents":
        shapes = []
        starts = [0] * len(lengths)
        start = 0
        for group in _groups(lengths):
            longest = lengths[group[0]]
            shapes.append((len(group), longest))
            for number in group:
                starts[number] = start
                start += longest
        places = [torch.arange(start, start + length) for start, length in zip(starts, lengths, strict=True)]
        return cls(shapes, torch.cat(places))

    @property
    def longest(self) -> int:
        return self.shapes[0][1]

    def apart(self, states: Tensor) -> list[Tensor]:
        """From (1, heads, tokens, width) to each group's (documents, heads, length, width).

        The padding follows the text, where causal attention never looks.
        """
        sizes = [count * length for count, length in self.shapes]
        by_place = _Spread.apply(states.squeeze(0).transpose(0, 1), self.places, sum(sizes))
        parts = zip(by_place.split(sizes), self.shapes, strict=True)
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in parts]

    def joined(self, outputs: Sequence[Tensor]) -> Tensor:
        """From each group's (documents, length, heads, width) to (1, tokens, heads, width)."""
        by_place = torch.cat([output.flatten(0, 1) for output in outputs])
        return _Collect.apply(by_place, self.places).unsqueeze(0)


class _Spread(torch.autograd.Function):
    """Moves rows to their places among zeros. No two share a place, so neither direction needs torch's slow sums."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor, size: int) -> Tensor:
        ctx.places = places
        return rows.new_zeros(size, *rows.shape[1:]).index_copy_(0, places, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Collect.apply(gradient, ctx.places), None, None


class _Collect(torch.autograd.Function):
    """The reverse of `_Spread`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor) -> Tensor:
        ctx.places = places
        ctx.size = len(rows)
        return rows.index_select(0, places)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Spread.apply(gradient, ctx.places, ctx.size), None


def separate_documents(model: Any) -> None:
    """Have the model's attention heed `packed_documents=`. Without that argument it works as before."""
    usual = model.config._attn_implementation
    if usual in _IMPLEMENTATIONS and model.is_backend_compatible():
        name = f"packed_{usual}"
        AttentionInterface.register(name, partial(_attention, usual))
        AttentionMaskInterface.register(name, partial(_mask, usual))
        model.set_attn_implementation(name)


def separates_documents(model: Any) -> bool:
    config = getattr(model, "config", None)
    return str(getattr(config, "_attn_implementation", "")).startswith("packed_")


def packed_inputs(tokens: Tensor, positions: Tensor, documents: Documents) -> dict[str, Any]:
    """The model's arguments for a packed row."""
    mask_length = documents.longest
    is_slice = tokens.shape[1] < len(documents.places)
    if is_slice and mask_length == tokens.shape[1]:  # context parallelism would take it for this slice's padding
        mask_length += 1
    return {
        "input_ids": tokens,
        "position_ids": positions,
        "attention_mask": tokens.new_ones(1, mask_length),  # transformers then makes one document's mask
        "packed_documents": documents,
    }


def _mask(usual: str, *, q_length: int, kv_length: int, **arguments: Any) -> Any:
    """A packed row has more queries than its mask has keys."""
    return AttentionMaskInterface()[usual](q_length=min(q_length, kv_length), kv_length=kv_length, **arguments)


def _attention(usual: str, module: nn.Module, *tensors: Any, packed_documents: Any = None, **settings: Any) -> Any:
    if usual == "eager":  # each family has its own
        attend = sys.modules[_defining_module(module)].eager_attention_forward
    else:
        attend = AttentionInterface()[usual]
    if packed_documents is None:
        return attend(module, *tensors, **settings)
    return _packed_attention(attend, module, packed_documents, *tensors, **settings)


@torch.compiler.disable(reason="The documents differ in each micro-batch. For fullgraph, set task_args.pack to false.")
def _packed_attention(
    attend: Any,
    module: nn.Module,
    documents: Documents,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **settings: Any,
) -> tuple[Tensor, None]:
    by_document = partial(_by_document, attend, module, documents, attention_mask, settings)
    return st.whole_attention(by_document, query, key, value).transpose(1, 2).contiguous(), None


def _by_document(
    attend: Any,
    module: Any,
    documents: Documents,
    attention_mask: Tensor | None,
    settings: dict[str, Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> Tensor:
    tokens = query.shape[2]
    if tokens != key.shape[2] or tokens > len(documents.places):
        raise st.UsageError("This model adds tokens of its own, which packing can't. Set task_args.pack to false.")
    if tokens < len(documents.places):  # context parallelism tests the model on a few positions
        documents = Documents.of([tokens])
        attention_mask = None
    groups = query.shape[1] // key.shape[1]
    if getattr(module, "num_key_value_groups", groups) != groups:  # several ranks have a copy of one key head
        module = copy(module)
        module.num_key_value_groups = groups

    outputs = []
    for queries, keys, values in zip(*map(documents.apart, (query, key, value)), strict=True):
        mask = attention_mask
        if mask is not None:  # of a sliding window, say. Every document starts at its corner.
            length = queries.shape[2]
            mask = mask[..., :length, :length]
        output, _ = attend(module, queries, keys, values, mask, **settings)
        outputs.append(output)
    return documents.joined(outputs).transpose(1, 2)


def _defining_module(module: nn.Module) -> str:
    """Where its forward is written. A backend may have given it a subclass."""
    return type(module).forward.__module__


def _groups(lengths: Sequence[int]) -> list[list[int]]:
    """The documents' numbers, longest first, in groups that need little padding."""
    longest_first = sorted(range(len(lengths)), key=lambda number: lengths[number], reverse=True)
    groups: list[list[int]] = []
    tokens = 0  # in the last group
    for number in longest_first:
        if not lengths[number]:
            break
        if groups and tokens + lengths[number] >= _LEAST_FILLED * (len(groups[-1]) + 1) * lengths[groups[-1][0]]:
            groups[-1].append(number)
            tokens += lengths[number]
        else:
            groups.append([number])
            tokens = lengths[number]
    return groups
