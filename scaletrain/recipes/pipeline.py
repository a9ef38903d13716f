"""Two named models under one loss: a denoiser feeds a classifier. Each has its own optimizer and schedule."""

import torch
import torch.nn.functional as F
from torch import nn

import scaletrain as st
from scaletrain.recipes.classifier import Layer, network
from scaletrain.recipes.images import labelled_sets


class DenoiseAndClassify(st.Task):
    """`data` is as for the classifier recipe."""

    def __init__(self, data: str | None = None, size: int = 32, noise: float = 0.3) -> None:
        self.sets, self.classes = labelled_sets(data, max(size, 4))
        self.noise = noise

    def models(self) -> dict[str, st.Model]:
        shape = self.sets["train"][0][0].shape

        def denoiser() -> nn.Module:
            return nn.Sequential(
                Layer(shape[0], 32, False), Layer(32, 32, False), nn.Conv2d(32, shape[0], 3, padding=1)
            )

        return {
            "denoiser": st.Model(denoiser),
            "classifier": st.Model(lambda: network(shape, 16, len(self.classes), 0)),
        }

    def data(self) -> dict[str, st.Data]:
        return {name: st.Data(examples) for name, examples in self.sets.items()}

    def loss(self, batch: list[torch.Tensor], ctx: st.Context) -> torch.Tensor:  # one backward drives both optimizers
        images, labels = batch
        cleaned = ctx.models["denoiser"](images + self.noise * torch.randn_like(images)).float()
        logits, error = ctx.models["classifier"](cleaned).float(), F.mse_loss(cleaned, images)
        ctx.log(error=error, accuracy=(logits.argmax(1) == labels).float().mean())
        return F.cross_entropy(logits, labels) + 10 * error
