"""Jobs with a loss over the whole batch, several terms or rollouts, and their plain single-process loop.

Nothing here imports scaletrain.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

from jobs import BATCH, EXAMPLES, STEPS, Block, Decoder, Job, Spectral, named_weights, stack


class Towers(nn.Module):
    """Two encoders, and a temperature and a head that only the batch's loss uses."""

    def __init__(self, middle=lambda: Block(7)):
        super().__init__()
        self.left, self.right = stack(5, 3, middle), stack(5, 3)
        self.head = nn.Linear(3, 4)
        self.temperature = nn.Parameter(torch.tensor(0.3))


class Contrastive(Job):
    """Its loss depends on the rows' order, and on outputs that are whole numbers and truth values."""

    clip = 1.5
    blocks = (Block,)

    def modules(self):
        return {"net": Towers()}

    def examples(self):
        return [example | {"label": i % 3, "even": i % 2 == 0} for i, example in enumerate(super().examples())]

    def outputs(self, models, batch):
        net = models["net"]
        sides = {"left": net.left(batch["x"]), "right": net.right(batch["z"])}
        return sides | {"label": batch["label"], "even": batch["even"]}

    def batch_loss(self, models, outputs):
        net = models["net"]
        left, right = (F.normalize(outputs[side].float(), dim=1) for side in ("left", "right"))
        logits = left @ right.T * net.temperature.exp()
        rows = torch.arange(len(left), device=left.device)
        by_place = (1 + rows + outputs["even"]) / len(left)
        classes = F.cross_entropy(self.head(models)(outputs["left"]).float(), outputs["label"], reduction="none")
        return {"pairs": F.cross_entropy(logits, rows), "classes": (classes * by_place).mean()}

    def head(self, models):
        return models["net"].head

    def terms(self, models, batch):
        return self.batch_loss(models, self.outputs(models, batch))


class SeparateHead(Contrastive):
    """The head is a model of its own, with blocks, spectral norm, and BatchNorm over the whole batch."""

    blocks = (Block, Spectral)

    def modules(self):
        head = nn.Sequential(nn.Linear(3, 7), Spectral(), nn.BatchNorm1d(7, eps=0.1), Block(7), nn.Linear(7, 4))
        return {"net": Towers(Spectral), "head": head}

    def head(self, models):
        return models["head"]


class Unpaired(SeparateHead):
    """Only the examples of one class have a right side, so some micro-batches skip that encoder."""

    def outputs(self, models, batch):
        net = models["net"]
        paired = batch["label"] == 1
        right = batch["z"][:, :3].clone()
        if paired.any():
            right[paired] = net.right(batch["z"][paired])
        return {"left": net.left(batch["x"]), "right": right, "label": batch["label"], "even": batch["even"]}

    def examples(self):
        return [example | {"label": int(i in (1, 12, 14))} for i, example in enumerate(super().examples())]


class Detector(Job):
    """Examples 0 to 3 and 6 have no box, and nor has any of the second and the last batch of an epoch.

    `style` says what a micro-batch without boxes returns for them: NaN with a NaN gradient, or no term.
    """

    clip = 1.5
    blocks = (Block,)
    style = "nan"

    def modules(self):
        return {"net": nn.ModuleDict({"body": stack(5, 5), "boxes": stack(5, 5), "extra": nn.Linear(5, 5)})}

    def examples(self):
        boxes = [0, 0, 0, 0, 3, 1, 0, *[0] * 7, 2, 0, 0, 0, 5, 1, 4, 0, 0]
        masks = torch.arange(5) < torch.tensor(boxes)[:, None]
        tokens = torch.arange(5) <= torch.arange(EXAMPLES)[:, None] % 4
        return [example | {"boxes": masks[i], "tokens": tokens[i]} for i, example in enumerate(super().examples())]

    def count(self, batch):
        return {"boxes": batch["boxes"].sum(), "tokens": int(batch["tokens"].sum())}

    def loss(self, models, batch):
        net = models["net"]
        features = net["body"](batch["z"]).float()
        terms = {
            "all": F.mse_loss(features, batch["x"]),
            "tokens": (net["extra"](features).float() - batch["x"])[batch["tokens"]].abs().mean(),
        }
        if self.style == "nan" or batch["boxes"].any():
            errors = (net["boxes"](features).float() - batch["x"]).square()
            terms["boxes"] = (errors * batch["boxes"]).sum() / batch["boxes"].sum()
        return terms

    def terms(self, models, batch):
        terms = self.loss(models, batch)
        if not batch["boxes"].any():
            terms.pop("boxes", None)
        return terms


class NormalisedDetector(Detector):
    """BatchNorm in the box head, so a micro-batch without boxes has a part in the others' term."""

    def modules(self):
        models = super().modules()
        models["net"]["boxes"].insert(2, nn.BatchNorm1d(7, eps=0.1))
        return models


class SeparateBoxes(Detector):
    """The box head has an optimizer of its own, which some steps give no gradient at all."""

    def modules(self):
        net = super().modules()["net"]
        return {"net": net, "boxes": net.pop("boxes")}

    def loss(self, models, batch):
        return super().loss({"net": {**models["net"], "boxes": models["boxes"]}}, batch)


class Rollouts(Job):
    """Each prompt is continued greedily for 1 to 6 tokens, so micro-batches make different numbers of forwards."""

    clip = 0.9
    blocks = (Block,)

    def modules(self):
        return {"net": Decoder()}

    def examples(self):
        prompts = torch.randint(13, (EXAMPLES, 2), generator=torch.Generator().manual_seed(2))
        return [{"prompt": prompt, "length": 1 + i * 5 // 2 % 6} for i, prompt in enumerate(prompts)]

    def generate(self, models, batch):
        tokens = batch["prompt"]
        for _ in range(int(batch["length"].max())):
            tokens = torch.cat([tokens, models["net"](tokens)[:, -1:].argmin(-1)], 1)
        new = tokens[:, 2:]
        within = torch.arange(new.shape[1], device=new.device) < batch["length"][:, None]
        return {"tokens": tokens, "trained": within & (new != 5)}

    def loss(self, models, rollout):
        logits = models["net"](rollout["tokens"][:, :-1])[:, 1:].float()
        return F.cross_entropy(logits.mT, rollout["tokens"][:, 2:], reduction="none")[rollout["trained"]].mean()

    def terms(self, models, batch):
        with torch.no_grad():
            rollout = self.generate(models, batch)
        return {"loss": self.loss(models, rollout)}


def plain_loop(job, batches=None):
    """Whole batches, each a list of indices. Returns the weights, each step's metrics, and the models."""
    models, examples = job.build(), job.examples()
    arguments = {key: value for key, value in job.optimizer.items() if key != "type"}
    optimizers = {name: torch.optim.SGD(model.parameters(), **arguments) for name, model in models.items()}
    if batches is None:
        epoch = [range(start, min(start + BATCH, EXAMPLES)) for start in range(0, EXAMPLES, BATCH)]
        batches = (epoch * STEPS)[:STEPS]
    history = []
    for indices in batches:
        terms = job.terms(models, job.collate([examples[index] for index in indices]))
        loss = sum(terms.values())
        loss.backward()
        row = {}
        for name, optimizer in optimizers.items():
            norm = nn.utils.clip_grad_norm_(models[name].parameters(), job.clip or math.inf)
            optimizer.step()
            optimizer.zero_grad()
            row |= {f"{name}/{key}": value.item() for key, value in (terms | {"loss": loss, "grad_norm": norm}).items()}
        history.append(row)
    return named_weights(job, models), history, models
