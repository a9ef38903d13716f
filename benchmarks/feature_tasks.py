"""The GPT recipe with each feature that changes what a rank keeps in memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import scaletrain as st
from scaletrain.recipes.gpt import GPT, Block

MUON = {"optimizer": {"groups": [{"match": "blocks.*", "ndim": 2, "type": "Muon"}]}}
ADAFACTOR = {"optimizer": {"type": "Adafactor"}}


class Branching(GPT):
    def models(self) -> dict[str, st.Model]:
        return {"gpt": st.Model(self.build, blocks=[Block], branching=True)}


class WithTeacher(GPT):
    def models(self) -> dict[str, st.Model]:
        return super().models() | {"teacher": st.Model(self.build, blocks=[Block], follows="gpt", momentum=0.9)}

    def loss(self, batch: torch.Tensor, ctx: st.Context) -> torch.Tensor:
        target = ctx.models["teacher"](batch[:, 1:])
        return F.mse_loss(ctx.models["gpt"](batch[:, :-1]), target)


class WithBatchLoss(GPT):
    def train_step(self, step: st.Step) -> None:
        step.update("gpt", self.embed, batch_loss=self.info_nce)

    def embed(self, batch: torch.Tensor, ctx: st.Context) -> torch.Tensor:
        return ctx.models["gpt"](batch[:, :-1]).mean(1)

    def info_nce(self, embeddings: torch.Tensor, ctx: st.Context) -> torch.Tensor:
        return F.cross_entropy(embeddings @ embeddings.T, torch.arange(len(embeddings), device=ctx.device))


class WithRollouts(GPT):
    def train_step(self, step: st.Step) -> None:
        step.infer(self.next_bytes)
        step.update("gpt", self.loss)

    def next_bytes(self, batch: torch.Tensor, ctx: st.Context) -> dict[str, Any]:
        return {"bytes": ctx.models["gpt"](batch[:, :-1]).argmax(-1)}


class WithPenalty(GPT):
    """A critic of the same size with an R1 penalty. Fused attention has no second derivative, so it has none."""

    def __init__(self, text: None, layers: int, heads: int, width: int, context: int) -> None:
        super().__init__(text, layers, heads, width, context)
        self.layers = layers
        self.width = width

    def models(self) -> dict[str, st.Model]:
        return {"critic": st.Model(self.critic, blocks=[Mlp])}

    def critic(self) -> nn.Module:
        return nn.Sequential(*(Mlp(self.width) for _ in range(self.layers)))

    def loss(self, batch: torch.Tensor, ctx: st.Context) -> torch.Tensor:
        inputs = F.one_hot(batch % self.width, self.width).float().requires_grad_()
        scores = ctx.models["critic"](inputs)
        (slopes,) = torch.autograd.grad(scores.sum(), inputs, create_graph=True)
        return scores.mean() + slopes.square().mean()


class Mlp(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.Linear(width, 6 * width), nn.Tanh(), nn.Linear(6 * width, width))


# The task and the config's keys.
FEATURES = {
    "muon": (GPT, MUON),
    "adafactor": (GPT, ADAFACTOR),
    "branching": (Branching, {}),
    "teacher": (WithTeacher, {}),
    "batch-loss": (WithBatchLoss, {}),
    "rollouts": (WithRollouts, {}),
    "penalty": (WithPenalty, {}),
}
