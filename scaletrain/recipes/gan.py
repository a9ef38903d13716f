"""A class-conditional GAN on scikit-learn's 8x8 digits. It writes a grid of samples at each evaluation."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import scaletrain as st
from scaletrain.recipes.images import digits as sample_digits

Batch = list[torch.Tensor]  # images and their digits


class Generator(nn.Module):
    """Draws an image of each given digit from noise."""

    def __init__(self, noise: int = 32, width: int = 256) -> None:
        super().__init__()
        self.noise = noise
        self.layers = nn.Sequential(
            nn.Linear(noise + 10, width),
            nn.LayerNorm(width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.LayerNorm(width),
            nn.ReLU(),
            nn.Linear(width, 64),
            nn.Sigmoid(),
        )

    def forward(self, digits: torch.Tensor) -> torch.Tensor:
        noise = torch.randn(len(digits), self.noise, device=digits.device)
        inputs = torch.cat([noise, 3.0 * F.one_hot(digits, 10)], dim=1)
        return self.layers(inputs).view(-1, 1, 8, 8)


class Critic(nn.Module):
    """The discriminator, with a score for each digit."""

    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            spectral_norm(nn.Linear(64, width)),
            nn.LeakyReLU(0.2),
            spectral_norm(nn.Linear(width, width)),
            nn.LeakyReLU(0.2),
            nn.Linear(width, 10),
        )

    def forward(self, images: torch.Tensor, digits: torch.Tensor) -> torch.Tensor:
        """How real each image looks as its digit."""
        scores = self.layers(2 * images.flatten(1) - 1)
        return scores.gather(1, digits[:, None]).float()


class DigitsGAN(st.Task):
    """Updates the generator and then the critic in each step, with the non-saturating loss."""

    def __init__(self, noise: int = 32, width: int = 256) -> None:
        self.noise = noise
        self.width = width

    def models(self) -> dict[str, st.Model]:
        return {
            "g": st.Model(lambda: Generator(self.noise, self.width)),
            "d": st.Model(lambda: Critic(self.width)),
        }

    def data(self) -> dict[str, st.Data]:
        return {"train": st.Data(sample_digits())}

    def train_step(self, step: st.Step) -> None:
        step.update("g", self.generator_loss)
        step.update("d", self.critic_loss)

    def generator_loss(self, batch: Batch, ctx: st.Context) -> torch.Tensor:
        _, digits = batch
        fake = ctx.models["g"](digits)
        ctx.cache["fake"] = fake  # kept for the critic, which saves a forward
        return F.softplus(-ctx.models["d"](fake, digits)).mean()

    def critic_loss(self, batch: Batch, ctx: st.Context) -> torch.Tensor:
        images, digits = batch
        scores = ctx.models["d"](torch.cat([images, ctx.cache["fake"]]), digits.repeat(2))
        real, fake = scores.chunk(2)
        ctx.log(accuracy=torch.cat([real > 0, fake < 0]).float().mean())
        return F.softplus(-real).mean() + F.softplus(fake).mean()

    def evaluate(self, ev: st.Evaluation) -> None:
        digits = torch.arange(10, device=ev.device).repeat(8)
        ev.images("digits", ev.models["g"](digits), columns=10)
