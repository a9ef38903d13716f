"""Two named models under one loss: a denoiser feeds a classifier. Each has its own optimizer and schedule."""

import torch
import torch.nn.functional as F
from torch import nn

import scaletrain as st
from scaletrain.recipes.classifier import Layer, network
from scaletrain.recipes.images import labelled_sets


class DenoiseAndClassify(st.Task):
    """Classifies noisy images after cleaning them. `data` is as for the classifier recipe."""

    def __init__(self, data: str | None = None, size: int = 32, noise: float = 0.3) -> None:
        self.sets, self.classes = labelled_sets(data, max(size, 4))
        self.noise = noise

    def models(self) -> dict[str, st.Model]:
        image, _ = self.sets["train"][0]
        shape = image.shape
        channels = shape[0]

        def denoiser() -> nn.Module:
            return nn.Sequential(
                Layer(channels, 32, pool=False),
                Layer(32, 32, pool=False),
                nn.Conv2d(32, channels, 3, padding=1),
            )

        return {
            "denoiser": st.Model(denoiser),
            "classifier": st.Model(lambda: network(shape, width=16, classes=len(self.classes), dropout=0)),
        }

    def data(self) -> dict[str, st.Data]:
        return {name: st.Data(examples) for name, examples in self.sets.items()}

    def loss(self, batch: list[torch.Tensor], ctx: st.Context) -> torch.Tensor:  # one backward drives both optimizers
        images, labels = batch
        noisy = images + self.noise * torch.randn_like(images)
        cleaned = ctx.models["denoiser"](noisy).float()
        logits = ctx.models["classifier"](cleaned).float()
        error = F.mse_loss(cleaned, images)
        ctx.log(error=error, accuracy=(logits.argmax(1) == labels).float().mean())
        return F.cross_entropy(logits, labels) + 10 * error
