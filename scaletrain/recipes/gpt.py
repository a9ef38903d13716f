"""A byte-level GPT on any text file."""

import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import scaletrain as st

# For `parallel.tensor`. A slice of the fused qkv holds no whole heads, so attention itself runs unsplit.
TENSOR_PLAN = {
    "blocks.*.qkv": "colwise_gather_output",
    "blocks.*.attention_out": "rowwise_split_input",
    "blocks.*.mlp_in": "colwise",
    "blocks.*.mlp_out": "rowwise",
}


class Block(nn.Module):
    """A pre-norm transformer block: causal self-attention, then an MLP."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each is (batch, head, position, channel)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + self.dropout(self.attention_out(attended))
        hidden = F.gelu(self.mlp_in(self.mlp_norm(x)))
        return x + self.dropout(self.mlp_out(hidden))


class Transformer(nn.Module):
    """A decoder-only transformer over bytes, with its output layer tied to its embedding."""

    def __init__(self, layers: int, heads: int, width: int, context: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = nn.Linear(width, 256, bias=False)
        self.head.weight = self.tokens.weight
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                std = 0.02
                if "_out" in name:  # layers that add to the residual stream start smaller, the more there are
                    std /= math.sqrt(2 * layers)
                nn.init.normal_(parameter, std=std)

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor | None = None) -> torch.Tensor:
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.tokens(tokens) + self.positions(positions)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


class Windows:
    """Runs of `context` + 1 bytes, starting every `stride` bytes."""

    def __init__(self, text: np.ndarray, context: int, stride: int) -> None:
        self.text = text
        self.context = context
        self.stride = stride

    def __len__(self) -> int:
        return (len(self.text) - self.context - 1) // self.stride + 1

    def __getitem__(self, index: int) -> torch.Tensor:
        start = index * self.stride
        return torch.from_numpy(self.text[start : start + self.context + 1].astype(np.int64))


def shifted(text: torch.Tensor) -> dict[str, torch.Tensor]:
    """Each byte with its position and the next byte, so that context parallelism can cut the rows anywhere."""
    return {"tokens": text[:, :-1], "positions": torch.arange(text.shape[1] - 1)[None], "labels": text[:, 1:]}


class GPT(st.Task):
    """Predicts the next byte of the file `text`, or else of Python's own reference text. A last tenth is held out."""

    def __init__(
        self,
        text: str | None = None,
        layers: int = 4,
        heads: int = 4,
        width: int = 128,
        context: int = 64,
        dropout: float = 0.0,
    ) -> None:
        if min(layers, heads, width, context) < 1 or width % heads or not 0 <= dropout < 1:
            raise st.UsageError("task_args: sizes must be positive, heads must divide width, and dropout be below 1.")
        if text is not None and not Path(text).is_file():
            raise st.UsageError(f"task_args.text: there is no file {text!r}.")
        self.text = text
        self.context = context
        self.flops_per_token = 6 * width * (12 * layers * width + 256) + 12 * layers * width * context
        self.build = lambda: Transformer(layers, heads, width, context, dropout)

    def models(self) -> dict[str, st.Model]:
        return {"gpt": st.Model(self.build, blocks=[Block], tensor_plan=TENSOR_PLAN)}

    def data(self) -> dict[str, st.Data]:
        if self.text is None:
            reference = "\n".join(topics[name] for name in sorted(topics))
            text = np.frombuffer(reference.encode(), np.uint8)
        else:
            size = Path(self.text).stat().st_size
            needed = 10 * (self.context + 1)
            if size < needed:
                raise st.UsageError(f"{self.text} has {size} bytes, and a context of {self.context} needs {needed}.")
            text = np.memmap(self.text, np.uint8, "r")  # mapped, so that the file may be larger than memory
        cut = len(text) - len(text) // 10
        sets = {
            "train": Windows(text[:cut], self.context, stride=1),
            "val": Windows(text[cut:], self.context, stride=self.context),
        }
        sequence = ["tokens", "positions", "labels"]
        return {name: st.Data(windows, sequence=sequence, before_cut=shifted) for name, windows in sets.items()}

    def flops(self, batch: Any) -> float:
        _, labels = _inputs_and_labels(batch)
        return labels.numel() * self.flops_per_token

    def loss(self, batch: Any, ctx: st.Context) -> torch.Tensor:
        inputs, labels = _inputs_and_labels(batch)
        logits = ctx.models["gpt"](*inputs)
        return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def _inputs_and_labels(batch: Any) -> tuple[list[torch.Tensor], torch.Tensor]:
    """A micro-batch is a tensor of windows, or under context parallelism a slice of what `shifted` gives."""
    if isinstance(batch, torch.Tensor):
        return [batch[:, :-1]], batch[:, 1:]
    return [batch["tokens"], batch["positions"]], batch["labels"]
