"""A VQGAN as one module with two optimizers: an autoencoder with a codebook, and a discriminator that starts late."""

import torch
import torch.nn.functional as F
from torch import nn

import scaletrain as st
from scaletrain.recipes.images import Tiles


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(4, width)
        self.first, self.second = nn.Conv2d(width, width, 3, padding=1), nn.Conv2d(width, width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.second(F.silu(self.first(F.silu(self.norm(x)))))


class Codebook(nn.Module):
    """Short codes of unit length keep more of them in use."""

    def __init__(self, codes: int, length: int) -> None:
        super().__init__()
        self.codes = nn.Parameter(torch.randn(codes, length) / length**0.5)

    def forward(self, latents: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The quantised latents, the codes' numbers, the codebook loss and the commitment loss."""
        latents, codes = F.normalize(latents.float().movedim(1, -1), dim=-1), F.normalize(self.codes.float(), dim=-1)
        nearest = codes[numbers := (latents @ codes.T).argmax(-1)]
        passed = latents + (nearest - latents).detach()  # the gradient goes straight through to the encoder
        return (
            passed.movedim(-1, 1),
            numbers,
            F.mse_loss(nearest, latents.detach()),
            F.mse_loss(latents, nearest.detach()),
        )


class Features(nn.Module):
    """Returns what each activation puts out."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.features = nn.ModuleList(layers)

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        outputs = []
        for layer in self.features:
            x = layer(x)
            outputs += [x.float()] * (isinstance(layer, nn.ReLU | nn.LeakyReLU) or layer is self.features[-1])
        return outputs


def perceptual_net(width: int) -> Features:
    """The first two stages of VGG-16, under torchvision's names. With a width of 64, its weights load into it."""
    sizes = [(3, width), (width, width), (width, 2 * width), (2 * width, 2 * width)]
    layers = [layer for size in sizes for layer in (nn.Conv2d(*size, 3, padding=1), nn.ReLU())]
    return Features(*layers[:4], nn.MaxPool2d(2), *layers[4:])


class VQModel(nn.Module):
    def __init__(self, width: int, codes: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            *(nn.Conv2d(3, width, 4, 2, 1), nn.SiLU(), nn.Conv2d(width, 2 * width, 4, 2, 1)),
            *(Block(2 * width), Block(2 * width), nn.Conv2d(2 * width, 8, 1)),
        )
        self.codebook = Codebook(codes, 8)
        self.decoder = nn.Sequential(
            *(nn.Conv2d(8, 2 * width, 3, padding=1), Block(2 * width), Block(2 * width)),
            *(nn.ConvTranspose2d(2 * width, width, 4, 2, 1), nn.SiLU(), nn.ConvTranspose2d(width, 3, 4, 2, 1)),
        )
        self.discriminator = Features(
            *(nn.Conv2d(3, width, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(width, 2 * width, 4, 2, 1), nn.LeakyReLU(0.2)),
            nn.Conv2d(2 * width, 1, 3, padding=1),
        )

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        latents, *rest = self.codebook(self.encoder(images))
        return self.decoder(latents).float(), *rest


def distance(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack([F.l1_loss(a, b.detach()) for a, b in zip(ours, theirs, strict=True)]).mean()


class VQGAN(st.Task):
    """`images` is a folder; default: scikit-learn's two photographs. The perceptual net is random without `weights`."""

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
        self.images, self.tile, self.width, self.codes = images, tile, width, codes
        self.perceptual_width, self.start, self.adversarial_weight = (
            perceptual_width,
            discriminator_start,
            adversarial_weight,
        )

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
        model, perceptual, real = ctx.models["vqgan"], ctx.models["perceptual"], 2 * batch - 1
        rebuilt, numbers, codebook, commitment = model(real)
        ctx.cache["rebuilt"] = rebuilt
        terms = {"l1": F.l1_loss(rebuilt, real), "perceptual": distance(perceptual(rebuilt), perceptual(real))}
        terms |= {"codebook": codebook, "commitment": 0.25 * commitment}
        if ctx.step >= self.start:
            *features, scores = model.discriminator(rebuilt)
            terms["adversarial"] = -self.adversarial_weight * scores.mean()
            terms["feature_matching"] = distance(features, model.discriminator(real)[:-1])
        ctx.log(**terms, perplexity=self.perplexity(numbers))
        return torch.stack(list(terms.values())).sum()

    def discriminator_loss(self, batch: torch.Tensor, ctx: st.Context) -> torch.Tensor:
        real, fake = ctx.models["vqgan"].discriminator(torch.cat([2 * batch - 1, ctx.cache["rebuilt"]]))[-1].chunk(2)
        return F.relu(1 - real).mean() + F.relu(1 + fake).mean()

    def evaluate(self, ev: st.Evaluation) -> None:
        for name in ev.sets:
            ev.mean(name, self.loss)
            real, rebuilt, numbers = ev.collect(name, lambda batch, _: (batch, *ev.models["vqgan"](2 * batch - 1)[:2]))
            ev.log(**{f"{name}/perplexity": self.perplexity(numbers)})  # over the whole set
            shown = slice(None, None, -(-len(real) // 8))
            ev.images(name, torch.cat([real[shown], (rebuilt[shown] + 1) / 2]), columns=len(real[shown]))

    def perplexity(self, numbers: torch.Tensor) -> torch.Tensor:
        """How many codes are in use, in effect."""
        shares = numbers.new_zeros(self.codes).index_add(0, numbers.flatten(), torch.ones_like(numbers).flatten())
        return torch.special.entr(shares / numbers.numel()).sum().exp()
