"""Super-resolution, from scratch or as a fine-tune from `weights`. It learns what bicubic enlargement misses."""

import torch
import torch.nn.functional as F
from torch import nn

import scaletrain as st
from scaletrain.recipes.images import Tiles


class Block(nn.Module):
    """A residual block of two convolutions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.second(F.relu(self.first(x)))


class Enlarger(nn.Module):
    """Enlarges images `scale` times: bicubic interpolation, plus a learned correction."""

    def __init__(self, scale: int, width: int, blocks: int) -> None:
        super().__init__()
        self.scale = scale
        last = nn.Conv2d(width, 3 * scale**2, 3, padding=1)
        first = nn.Conv2d(3, width, 3, padding=1)
        middle = [Block(width) for _ in range(blocks)]
        self.layers = nn.Sequential(first, *middle, last)
        for parameter in last.parameters():  # so that it starts as bicubic
            nn.init.zeros_(parameter)

    def forward(self, small: torch.Tensor) -> torch.Tensor:
        return bicubic(small, self.scale) + 0.1 * F.pixel_shuffle(self.layers(2 * small - 1), self.scale)


def bicubic(images: torch.Tensor, factor: float) -> torch.Tensor:
    """`images` resized by `factor`."""
    size = [round(side * factor) for side in images.shape[2:]]
    return F.interpolate(images, size, mode="bicubic", antialias=True).clamp(0, 1)


def psnr(images: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """The peak signal-to-noise ratio in decibels, averaged over the images."""
    errors = images.detach().clamp(0, 1) - truth
    mean_squares = errors.square().mean((1, 2, 3)).clamp(min=1e-10)
    return -10 * mean_squares.log10().mean()


class SuperResolution(st.Task):
    """Learns to restore tiles of images that it has shrunk.

    `images` and `test_images` are folders of sharp pictures. Default: scikit-learn's two photographs.
    """

    def __init__(
        self,
        images: str | None = None,
        test_images: str | None = None,
        scale: int = 2,
        tile: int = 32,
        width: int = 32,
        blocks: int = 3,
    ) -> None:
        if min(scale, tile, width, blocks) < 1 or tile % scale:
            raise st.UsageError("task_args: sizes must be positive, and scale must divide tile.")
        self.folders = {"train": images}
        if test_images:
            self.folders["test"] = test_images
        self.scale = scale
        self.tile = tile
        self.build = lambda: Enlarger(scale, width, blocks)

    def models(self) -> dict[str, st.Model]:
        return {"net": st.Model(self.build, blocks=[Block])}

    def data(self) -> dict[str, st.Data]:
        self.tiles = {name: Tiles(folder, self.tile) for name, folder in self.folders.items()}
        return {name: st.Data(tiles) for name, tiles in self.tiles.items()}

    def loss(self, sharp: torch.Tensor, ctx: st.Context) -> torch.Tensor:
        small = bicubic(sharp, 1 / self.scale)
        enlarged = ctx.models["net"](small).float()
        ctx.log(psnr=psnr(enlarged, sharp), bicubic_psnr=psnr(bicubic(small, self.scale), sharp))
        return F.l1_loss(enlarged, sharp)

    def evaluate(self, ev: st.Evaluation) -> None:
        super().evaluate(ev)
        tiles = self.tiles.get("test") or self.tiles["train"]
        sharp = torch.stack([tiles[len(tiles) * turn // 7] for turn in range(1, 7)]).to(ev.device)
        small = bicubic(sharp, 1 / self.scale)
        rows = [bicubic(small, self.scale), ev.models["net"](small), sharp]
        ev.images("bicubic-ours-truth", torch.cat(rows), columns=6)
