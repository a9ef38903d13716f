"""An image classifier, on a folder for each class or on IDX files."""

import json

import torch
import torch.nn.functional as F
from torch import nn

import scaletrain as st
from scaletrain.recipes.images import labelled_sets


class Layer(nn.Sequential):
    """A convolution, max pooling if `pool` is set, a norm and an activation."""

    def __init__(self, inputs: int, outputs: int, pool: bool) -> None:
        layers: list[nn.Module] = [nn.Conv2d(inputs, outputs, 3, padding=1)]
        if pool:
            layers.append(nn.MaxPool2d(2))
        layers += [nn.GroupNorm(4, outputs), nn.ReLU()]
        super().__init__(*layers)


def network(shape: torch.Size, width: int, classes: int, dropout: float) -> nn.Sequential:
    """A small convolutional classifier for images of `shape`. `width` is the first layer's channels."""
    channels, rows, columns = shape
    features = 2 * width * (rows // 4) * (columns // 4)
    return nn.Sequential(
        Layer(channels, width, pool=True),
        Layer(width, 2 * width, pool=False),
        Layer(2 * width, 2 * width, pool=True),
        nn.Flatten(),
        nn.Linear(features, 128),
        nn.LayerNorm(128),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(128, classes),
    )


class Classifier(st.Task):
    """Trains a convolutional classifier.

    `data` holds IDX files, or class folders, which may lie under train/, val/ and test/. Default: 8x8 digits.
    """

    def __init__(self, data: str | None = None, size: int = 32, width: int = 32, dropout: float = 0.2) -> None:
        if size < 4 or width < 4 or width % 4 or not 0 <= dropout < 1:
            raise st.UsageError("task_args: size must be 4 or more, width a multiple of 4, and dropout below 1.")
        self.sets, self.classes = labelled_sets(data, size)
        self.width = width
        self.dropout = dropout

    def models(self) -> dict[str, st.Model]:
        image, _ = self.sets["train"][0]
        shape = image.shape
        files = {"classes.json": json.dumps(self.classes).encode()}
        return {"net": st.Model(lambda: network(shape, self.width, len(self.classes), self.dropout), files=files)}

    def data(self) -> dict[str, st.Data]:
        return {name: st.Data(examples) for name, examples in self.sets.items()}

    def loss(self, batch: list[torch.Tensor], ctx: st.Context) -> torch.Tensor:
        images, labels = batch
        logits = ctx.models["net"](2 * images - 1).float()
        ctx.log(accuracy=(logits.argmax(1) == labels).float().mean())
        return F.cross_entropy(logits, labels)
