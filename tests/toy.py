"""A task as a new user would write it, for tests that need no second rank."""

import torch
import torch.nn.functional as F
from torch import nn

import scaletrain as st


def network(width=6):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3))


def examples(size, seed=0):
    inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
    return [{"x": x, "y": x[:3].argmax(), "index": index} for index, x in enumerate(inputs)]


class Toy(st.Task):
    def __init__(self, width: int = 6, size: int = 20):
        self.width, self.size = width, size

    def models(self):
        return {"net": st.Model(lambda: network(self.width))}

    def data(self):
        return {"train": st.Data(examples(self.size)), "val": st.Data(examples(11, seed=1))}

    def loss(self, batch, ctx):
        logits = ctx.models["net"](batch["x"])
        ctx.log(accuracy=(logits.argmax(1) == batch["y"]).float().mean())
        return F.cross_entropy(logits, batch["y"])


class PerExample(Toy):
    def loss(self, batch, ctx):
        return F.cross_entropy(ctx.models["net"](batch["x"]), batch["y"], reduction="none")


def config(folder, **changes):
    return {
        "task": f"{__file__}:Toy",
        "output_dir": str(folder),
        "steps": 6,
        "batch_size": 8,
        "micro_batch_size": 3,
        "optimizer": {"lr": 0.05},
        "log": {"every_steps": 1},
        "loader": {"workers": 0},
    } | changes


def train(folder, task=None, /, **changes):
    return st.train(config(folder, **changes), task)


def variant(**methods):
    return type("Variant", (Toy,), methods)
