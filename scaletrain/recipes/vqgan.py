"""A VQGAN as one module with two optimizers: an autoencoder with a codebook, and a discriminator that starts late."""

import math

import torch
import torch.nn.functional as F
from torch import nn

import scaletrain as st
from scaletrain.recipes.images import Tiles


class Block(nn.Module):
    """A residual block of two convolutions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(4, width)
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.first(F.silu(self.norm(x)))
        return x + self.second(F.silu(hidden))


class Codebook(nn.Module):
    """Vector quantisation: each latent becomes its nearest code. Short codes of unit length keep more in use."""

    def __init__(self, codes: int, length: int) -> None:
        super().__init__()
        self.codes = nn.Parameter(torch.randn(codes, length) / length**0.5)

    def forward(self, latents: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The quantised latents, the codes' numbers, the codebook loss and the commitment loss."""
        latents = F.normalize(latents.float().movedim(1, -1), dim=-1)
        codes = F.normalize(self.codes.float(), dim=-1)
        numbers = (latents @ codes.T).argmax(-1)
        nearest = codes[numbers]
        quantised = latents + (nearest - latents).detach()  # the gradient goes straight through to the encoder
        quantised = quantised.movedim(-1, 1)
        codebook_loss = F.mse_loss(nearest, latents.detach())
        commitment_loss = F.mse_loss(latents, nearest.detach())
        return quantised, numbers, codebook_loss, commitment_loss


class Features(nn.Module):
    """Layers in sequence, which return the output of each activation and of the last layer."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.features = nn.ModuleList(layers)

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        outputs = []
        for layer in self.features:
            x = layer(x)
            if isinstance(layer, nn.ReLU | nn.LeakyReLU) or layer is self.features[-1]:
                outputs.append(x.float())
        return outputs


def perceptual_net(width: int) -> Features:
    """The first two stages of VGG-16, under torchvision's names. With a width of 64, its weights load into it."""
    return Features(
        nn.Conv2d(3, width, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(width, width, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(width, 2 * width, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(2 * width, 2 * width, 3, padding=1),
        nn.ReLU(),
    )


class VQModel(nn.Module):
    """The autoencoder, with the patch discriminator that judges its output."""

    def __init__(self, width: int, codes: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, width, 4, 2, 1),
            nn.SiLU(),
            nn.Conv2d(width, 2 * width, 4, 2, 1),
            Block(2 * width),
            Block(2 * width),
            nn.Conv2d(2 * width, 8, 1),
        )
        self.codebook = Codebook(codes, 8)
        self.decoder = nn.Sequential(
            nn.Conv2d(8, 2 * width, 3, padding=1),
            Block(2 * width),
            Block(2 * width),
            nn.ConvTranspose2d(2 * width, width, 4, 2, 1),
            nn.SiLU(),
            nn.ConvTranspose2d(width, 3, 4, 2, 1),
        )
        self.discriminator = Features(
            nn.Conv2d(3, width, 4, 2, 1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(width, 2 * width, 4, 2, 1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(2 * width, 1, 3, padding=1),
        )

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The rebuilt images, the codes' numbers, the codebook loss and the commitment loss."""
        latents, numbers, codebook_loss, commitment_loss = self.codebook(self.encoder(images))
        return self.decoder(latents).float(), numbers, codebook_loss, commitment_loss


def distance(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> torch.Tensor:
    """The mean L1 distance between two lists of features. No gradient reaches `theirs`."""
    distances = [F.l1_loss(feature, target.detach()) for feature, target in zip(ours, theirs, strict=True)]
    return torch.stack(distances).mean()


class VQGAN(st.Task):
    """Trains a VQGAN on tiles of images.

    `images` is a folder; default: scikit-learn's two photographs. The perceptual net is random without `weights`.
    """

    def __init__(
        self,
        images: str | None = None,
        tile: int = 32,
        width: int = 32,
        codes: int = 256,
        perceptual_width: int = 8,
        discriminator_start: int = 400,
        adversarial_weight: float = 0.02,
    ) -> None:
        if min(tile, width, codes, perceptual_width) < 1 or tile % 4 or width % 2:
            raise st.UsageError("task_args: sizes must be positive, tile a multiple of 4, and width even.")
        self.images = images
        self.tile = tile
        self.width = width
        self.codes = codes
        self.perceptual_width = perceptual_width
        self.start = discriminator_start
        self.adversarial_weight = adversarial_weight

    def models(self) -> dict[str, st.Model]:
        parts = {"ae": ["encoder", "codebook", "decoder"], "disc": ["discriminator"]}
        return {
            "vqgan": st.Model(lambda: VQModel(self.width, self.codes), blocks=[Block], parts=parts),
            "perceptual": st.Model(lambda: perceptual_net(self.perceptual_width), frozen=True),
        }

    def data(self) -> dict[str, st.Data]:
        return {"train": st.Data(Tiles(self.images, self.tile))}

    def train_step(self, step: st.Step) -> None:
        step.update("ae", self.loss)
        if step.index >= self.start:
            step.update("disc", self.discriminator_loss)

    def loss(self, batch: torch.Tensor, ctx: st.Context) -> torch.Tensor:
        model = ctx.models["vqgan"]
        perceptual = ctx.models["perceptual"]
        real = 2 * batch - 1
        rebuilt, numbers, codebook_loss, commitment_loss = model(real)
        ctx.cache["rebuilt"] = rebuilt  # kept for the discriminator, which saves a forward
        terms = {
            "l1": F.l1_loss(rebuilt, real),
            "perceptual": distance(perceptual(rebuilt), perceptual(real)),
            "codebook": codebook_loss,
            "commitment": 0.25 * commitment_loss,
        }
        if ctx.step >= self.start:
            *features, scores = model.discriminator(rebuilt)
            terms["adversarial"] = -self.adversarial_weight * scores.mean()
            terms["feature_matching"] = distance(features, model.discriminator(real)[:-1])
        ctx.log(**terms, perplexity=self.perplexity(numbers))
        return torch.stack(list(terms.values())).sum()

    def discriminator_loss(self, batch: torch.Tensor, ctx: st.Context) -> torch.Tensor:
        """The hinge loss."""
        images = torch.cat([2 * batch - 1, ctx.cache["rebuilt"]])
        scores = ctx.models["vqgan"].discriminator(images)[-1]
        real, fake = scores.chunk(2)
        return F.relu(1 - real).mean() + F.relu(1 + fake).mean()

    def evaluate(self, ev: st.Evaluation) -> None:
        def rebuild(batch: torch.Tensor, ctx: st.Context) -> tuple[torch.Tensor, ...]:
            rebuilt, numbers, *_ = ev.models["vqgan"](2 * batch - 1)
            return batch, rebuilt, numbers

        for name in ev.sets:
            ev.mean(name, self.loss)
            real, rebuilt, numbers = ev.collect(name, rebuild)
            ev.log(**{f"{name}/perplexity": self.perplexity(numbers)})  # over the whole set
            stride = math.ceil(len(real) / 8)
            top_row = real[::stride]
            bottom_row = (rebuilt[::stride] + 1) / 2
            ev.images(name, torch.cat([top_row, bottom_row]), columns=len(top_row))

    def perplexity(self, numbers: torch.Tensor) -> torch.Tensor:
        """How many codes are in use, in effect."""
        numbers = numbers.flatten()
        counts = numbers.new_zeros(self.codes).index_add(0, numbers, torch.ones_like(numbers))
        entropy = torch.special.entr(counts / numbers.numel()).sum()
        return entropy.exp()
