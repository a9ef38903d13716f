"""Makes a micro-batch of tokenized examples, padded or packed, and the model's arguments from it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from scaletrain.recipes.corpus.examples import IGNORED, Example
from scaletrain.recipes.language.attention import Documents, packed_inputs

Batch = dict[str, Any]

# The keys that context parallelism cuts.
PADDED_SEQUENCE = ("tokens", "labels")
PACKED_SEQUENCE = ("packed_tokens", "positions", "labels")


def padded(examples: Sequence[Example]) -> Batch:
    """A row for each example. Padding follows the text, where causal attention never looks, so it needs no mask."""
    tokens, labels = zip(*examples, strict=True)
    return {
        "tokens": pad_sequence(list(tokens), batch_first=True)[:, :-1],
        "labels": pad_sequence(list(labels), batch_first=True, padding_value=IGNORED)[:, 1:],
    }


def packed(examples: Sequence[Example]) -> Batch:
    """One row of all the examples. It has no "tokens", so code that expects padding fails instead of leaking."""
    lengths = [len(tokens) - 1 for tokens, _ in examples]
    return {
        "packed_tokens": torch.cat([tokens[:-1] for tokens, _ in examples]).unsqueeze(0),
        "labels": torch.cat([labels[1:] for _, labels in examples]).unsqueeze(0),
        "positions": torch.cat([torch.arange(length) for length in lengths]).unsqueeze(0),
        "documents": Documents.of(lengths),
        "lengths": lengths,
    }


def model_inputs(batch: Batch) -> dict[str, Any]:
    if "documents" in batch:
        inputs = packed_inputs(batch["packed_tokens"], batch["positions"], batch["documents"])
    else:
        inputs = {"input_ids": batch["tokens"], "attention_mask": torch.ones_like(batch["tokens"])}
    return inputs | {"use_cache": False}


def sums_by_example(values: Tensor, batch: Batch) -> Tensor:
    """Add up `values`, which have the shape of the labels, over each example."""
    if "documents" not in batch:
        return values.sum(1)
    ends = list(accumulate(batch["lengths"]))
    return torch.stack([part.sum() for part in values.squeeze(0).tensor_split(ends[:-1])])
