"""A transformers Llama on random tokens, as a task that can use both axes."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import scaletrain as st

SEQUENCE = ["input_ids", "position_ids", "labels"]
Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    length: int
    heads: int = 8
    key_value_heads: int = 4
    vocabulary: int = 256

    def tiny(self) -> "Shape":
        return replace(self, layers=2, width=8 * self.heads, length=32, vocabulary=64)

    def build(self, attention: str = "sdpa") -> nn.Module:
        config = LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            intermediate_size=7 * self.width // 2,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.key_value_heads,
            max_position_embeddings=self.length,
            attn_implementation=attention,
            use_cache=False,
        )
        return LlamaForCausalLM(config)


def example_of(tokens: torch.Tensor) -> Batch:
    """The labels are shifted here, before anything is sliced."""
    return {"input_ids": tokens[:-1], "position_ids": torch.arange(len(tokens) - 1), "labels": tokens[1:]}


def loss_of(model: nn.Module, batch: Batch) -> torch.Tensor:
    logits = model(input_ids=batch["input_ids"], position_ids=batch["position_ids"]).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), batch["labels"].flatten())


class Llama(st.Task):
    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def models(self) -> dict[str, Any]:
        return {"net": st.Model(self.shape.build)}

    def data(self) -> dict[str, st.Data]:
        rows = torch.randint(self.shape.vocabulary, (4, self.shape.length + 1))
        examples = [example_of(row) for row in rows] * 256  # which take next to no memory
        return {"train": st.Data(examples, sequence=SEQUENCE)}

    def count(self, batch: Batch) -> int:
        return batch["labels"].numel()

    def loss(self, batch: Batch, ctx: st.Context) -> torch.Tensor:
        return loss_of(ctx.models["net"], batch)
