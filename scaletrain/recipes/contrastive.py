"""Image embeddings without labels, as in SimCLR: each view of an image must find the other among the whole batch."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import scaletrain as st
from scaletrain.recipes.classifier import network
from scaletrain.recipes.images import labelled_sets

_MOST_NEIGHBOURS = 4096  # examples of a set among which evaluation looks for each one's nearest


class Views:
    """Each image as it is, and twice turned, moved and zoomed at random."""

    def __init__(self, images: Any) -> None:
        self.images = images

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, Any]:
        image, label = self.images[index]
        transforms = torch.eye(2, 3) + 0.4 * (torch.rand(2, 2, 3) - 0.5)
        pair = image.expand(2, *image.shape)
        grid = F.affine_grid(transforms, list(pair.shape), align_corners=False)
        views = F.grid_sample(pair, grid, align_corners=False)
        return {"image": image, "views": views + 0.1 * torch.randn_like(views), "label": label}


class Encoder(nn.Module):
    """Maps images to unit vectors, and holds the learned temperature of their similarities."""

    def __init__(self, shape: torch.Size, width: int, dimensions: int) -> None:
        super().__init__()
        self.layers = network(shape, width, dimensions, dropout=0)
        self.logit_scale = nn.Parameter(torch.tensor(math.log(10)))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return F.normalize(self.layers(2 * images - 1).float(), dim=1)


class Contrastive(st.Task):
    """Trains an encoder by InfoNCE. `data` is as for the classifier recipe, and only evaluation reads its labels."""

    def __init__(self, data: str | None = None, size: int = 32, width: int = 16, dimensions: int = 32) -> None:
        if size < 4 or width < 4 or width % 4 or dimensions < 2:
            raise st.UsageError("task_args: size must be 4 or more, width a multiple of 4, and dimensions 2 or more.")
        self.sets, _ = labelled_sets(data, size)
        self.width = width
        self.dimensions = dimensions

    def models(self) -> dict[str, st.Model]:
        image, _ = self.sets["train"][0]
        return {"encoder": st.Model(lambda: Encoder(image.shape, self.width, self.dimensions))}

    def data(self) -> dict[str, st.Data]:
        return {name: st.Data(Views(images)) for name, images in self.sets.items()}

    def train_step(self, step: st.Step) -> None:
        step.update("encoder", self.embed_views, batch_loss=self.info_nce)

    def embed_views(self, batch: dict[str, torch.Tensor], ctx: st.Context) -> torch.Tensor:
        """A row for each example, with the embeddings of its two views."""
        return ctx.models["encoder"](batch["views"].flatten(0, 1)).unflatten(0, (-1, 2))

    def info_nce(self, embeddings: torch.Tensor, ctx: st.Context) -> torch.Tensor:
        """Gets the rows of the whole global batch."""
        first, second = embeddings.unbind(1)
        logits = (first @ second.T).float() * ctx.models["encoder"].logit_scale.exp().clamp(max=100)
        partners = torch.arange(len(logits), device=ctx.device)
        ctx.log(matched=(logits.argmax(1) == partners).float().mean())
        return (F.cross_entropy(logits, partners) + F.cross_entropy(logits.T, partners)) / 2

    def evaluate(self, ev: st.Evaluation) -> None:
        for name in ev.sets:
            ev.mean(name, self.embed_views, batch_loss=self.info_nce)
            embeddings, labels = ev.collect(name, self.embed_images)
            ev.log(**{f"{name}/neighbour_accuracy": neighbour_accuracy(embeddings, labels)})

    def embed_images(self, batch: dict[str, torch.Tensor], ctx: st.Context) -> tuple[torch.Tensor, torch.Tensor]:
        return ctx.models["encoder"](batch["image"]), batch["label"]


def neighbour_accuracy(embeddings: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The share of the images whose nearest other image has the same class."""
    stride = math.ceil(len(labels) / _MOST_NEIGHBOURS)
    embeddings = embeddings[::stride]
    labels = labels[::stride]
    nearest = torch.cdist(embeddings, embeddings).fill_diagonal_(math.inf).argmin(1)
    return (labels[nearest] == labels).float().mean()
