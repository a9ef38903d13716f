"""An image classifier, on a folder for each class or on IDX files."""

import json

import torch
import torch.nn.functional as F
from torch import nn

import scaletrain as st
from scaletrain.recipes.images import labelled_sets


class Layer(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, pool: bool) -> None:
        pooling = [nn.MaxPool2d(2)] * pool
        super().__init__(nn.Conv2d(inputs, outputs, 3, padding=1), *pooling, nn.GroupNorm(4, outputs), nn.ReLU())


def network(shape: torch.Size, width: int, classes: int, dropout: float) -> nn.Sequential:
    channels, height, breadth = shape
    return nn.Sequential(
        *(
            Layer(channels, width, True),
            Layer(width, 2 * width, False),
            Layer(2 * width, 2 * width, True),
            nn.Flatten(),
        ),
        *(nn.Linear(2 * width * (height // 4) * (breadth // 4), 128), nn.LayerNorm(128), nn.ReLU()),
        *(nn.Dropout(dropout), nn.Linear(128, classes)),
    )


class Classifier(st.Task):
    """`data` holds IDX files, or class folders, which may lie under train/, val/ and test/. Default: 8x8 digits."""

    def __init__(self, data: str | None = None, size: int = 32, width: int = 32, dropout: float = 0.2) -> None:
        if size < 4 or width < 4 or width % 4 or not 0 <= dropout < 1:
            raise st.UsageError("task_args: size must be 4 or more, width a multiple of 4, and dropout below 1.")
        self.sets, self.classes = labelled_sets(data, size)
        self.width, self.dropout = width, dropout

    def models(self) -> dict[str, st.Model]:
        shape, files = self.sets["train"][0][0].shape, {"classes.json": json.dumps(self.classes).encode()}
        return {"net": st.Model(lambda: network(shape, self.width, len(self.classes), self.dropout), files=files)}

    def data(self) -> dict[str, st.Data]:
        return {name: st.Data(examples) for name, examples in self.sets.items()}

    def loss(self, batch: list[torch.Tensor], ctx: st.Context) -> torch.Tensor:
        images, labels = batch
        logits = ctx.models["net"](2 * images - 1).float()
        ctx.log(accuracy=(logits.argmax(1) == labels).float().mean())
        return F.cross_entropy(logits, labels)
