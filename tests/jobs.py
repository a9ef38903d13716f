"""Training jobs, and the plain single-process loop that gives their right answer. Nothing here imports scaletrain."""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

# Odd sizes throughout: 23 examples in batches of 7 end each epoch on a batch of 2.
EXAMPLES, BATCH, STEPS = 23, 7, 6
SGD = {"type": "SGD", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}  # Adam would hide a wrong gradient scale


class Job:
    """`updates(step)` lists (optimizer names, loss), and a loss takes (models, batch, cache)."""

    frozen = unsharded = ()
    branching = None
    parts = None  # of the model "net"
    clip = bound = None  # of the gradient's norm, and of each weight
    optimizer = SGD
    count = None

    def __init__(self, **changes):
        vars(self).update(changes)

    def __hash__(self):
        return hash(type(self))

    def __eq__(self, other):
        return type(self) is type(other) and vars(self) == vars(other)

    def build(self):
        torch.manual_seed(1)
        return self.modules()

    def examples(self):
        values = torch.randn(EXAMPLES, 3, 5, generator=torch.Generator().manual_seed(2))
        return [{"x": x, "z": z, "t": t[:1].sigmoid()} for x, z, t in values]

    def collate(self, examples):
        return torch.utils.data.default_collate(examples)

    def updates(self, step):
        return [(["net"], self.loss)]

    def factor(self, step):
        return 1.0

    def groups(self, named):
        return [{"params": [p for _, p in named]}]

    def settings(self):
        """The config's `optimizer` section that says the same."""
        return self.optimizer | {"clip_norm": self.clip}


class Block(nn.Module):
    def __init__(self, width, dropout=0.0):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width + 1),
            nn.Linear(2 * width + 1, width),
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(torch.tanh(self.up(self.norm(x)))))


class Decoder(nn.Module):
    def __init__(self, width=9, dropout=0.0):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(13, width), nn.Embedding(10, width).requires_grad_(False)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(3))
        self.blocks[1].norm.requires_grad_(False)
        self.head, self.never_used = nn.Linear(width, 13, bias=False), nn.Linear(3, 1)
        self.head.weight = self.tokens.weight
        self.temperature = nn.Parameter(torch.tensor(0.7))
        nn.init.normal_(self.tokens.weight, std=0.4)

    def forward(self, tokens):
        x = self.tokens(tokens) + 0.3 * self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            x = block(x)
        return self.head(x) * self.temperature


class LanguageModel(Job):
    """Tied, frozen, scalar and unused weights, with 0 to 9 tokens an example. Examples 2 and 3 have none."""

    clip, width, dropout = 0.9, 9, 0.0

    def modules(self):
        return {"net": Decoder(self.width, self.dropout)}

    def examples(self):
        generator = torch.Generator().manual_seed(2)
        lengths = [2, 10, 1, 1, *torch.randint(2, 11, (EXAMPLES - 4,), generator=generator).tolist()]
        return [torch.randint(13, (length,), generator=generator) for length in lengths]

    def collate(self, examples):
        padded = nn.utils.rnn.pad_sequence([*examples, torch.zeros(2).long()], True, padding_value=-100)[:-1]
        return {"tokens": padded[:, :-1].clamp(min=0), "labels": padded[:, 1:]}

    def count(self, batch):
        return int((batch["labels"] != -100).sum())

    def loss(self, models, batch, cache):
        logits = models["net"](batch["tokens"]).float()
        losses = F.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none")
        return losses.sum() / (batch["labels"] != -100).sum()  # NaN, gradient and all, where there are no tokens

    def factor(self, step):
        return (step + 1) / 2 if step < 2 else (1 + math.cos(math.pi * (step - 2) / (STEPS - 2))) / 2

    def groups(self, named):
        biases = [p for name, p in named if name.endswith("bias")]
        rest = [p for name, p in named if not name.endswith("bias")]
        return [{"params": rest}, {"params": biases, **self.bias_settings()}]

    def bias_settings(self):
        return {"lr": self.optimizer["lr"] / 2} | ({"weight_decay": 0.0} if "weight_decay" in self.optimizer else {})

    def settings(self):
        group = {"match": "*bias", **self.bias_settings()}
        return super().settings() | {"schedule": {"type": "cosine", "warmup_steps": 2}, "groups": [group]}


def stack(inputs, outputs, middle=lambda: Block(7)):
    return nn.Sequential(nn.Linear(inputs, 7), middle(), middle(), nn.Linear(7, outputs))


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.new, self.old = spectral_norm(nn.Linear(7, 7)), nn.utils.spectral_norm(nn.Linear(7, 7))

    def forward(self, x):
        return self.old(torch.tanh(self.new(x)))


class Gan(Job):
    """Three models. The generator goes first, and the late discriminator reuses its output."""

    frozen, clip = ("teacher",), 0.5

    def modules(self):
        return {"g": stack(5, 5), "d": stack(5, 1, Spectral), "teacher": stack(5, 3)}

    def updates(self, step):
        return [(["g"], self.generator_loss)] + [(["d"], self.critic_loss)] * (step >= 2)

    def generator_loss(self, models, batch, cache):
        fake = cache["fake"] = models["g"](batch["z"])
        likeness = F.mse_loss(models["teacher"](fake).float(), models["teacher"](batch["x"]).float())
        return F.softplus(-models["d"](fake).float()).mean() + likeness

    def critic_loss(self, models, batch, cache):
        real, fake = models["d"](batch["x"]).float(), models["d"](cache["fake"]).float()
        return F.softplus(-real).mean() + F.softplus(fake).mean()


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.critic = stack(5, 3), stack(3, 5), stack(5, 1)
        self.offset = nn.Parameter(torch.randn(3))
        self.fixed = nn.Linear(5, 5).requires_grad_(False)

    def reconstruct(self, x):
        return self.decoder(self.encoder(self.fixed(x)) + self.offset)


class OneModuleGan(Job):
    """Two optimizers over one module, which is used through a method. The critic goes first, twice."""

    optimizer = SGD | {"lr": 0.05}

    @property
    def parts(self):
        return {"ae": ["encoder", "decoder", "offset"], "disc": ["critic"]}

    def modules(self):
        return {"net": Autoencoder()}

    def updates(self, step):
        return [(["disc"], self.critic_loss), (["disc"], self.critic_loss), (["ae"], self.autoencoder_loss)]

    def critic_loss(self, models, batch, cache):
        net = models["net"]  # the reconstruction is not detached: freezing the other part must be enough
        return F.softplus(-net.critic(batch["x"])).mean() + F.softplus(net.critic(net.reconstruct(batch["x"]))).mean()

    def autoencoder_loss(self, models, batch, cache):
        rebuilt = models["net"].reconstruct(batch["x"])
        return F.mse_loss(rebuilt.float(), batch["x"]) + 0.3 * F.softplus(-models["net"].critic(rebuilt)).mean()


class PenaltyGan(Job):
    """A gradient penalty, and two critic steps for each generator step."""

    optimizer = SGD | {"lr": 0.02}

    def modules(self):
        return {"g": stack(5, 5), "d": stack(5, 1)}

    def updates(self, step):
        return [(["d"], self.critic_loss)] + [(["g"], self.generator_loss)] * (step % 2)

    def critic_loss(self, models, batch, cache):
        with torch.no_grad():
            fake = models["g"](batch["z"])
        on_fake = models["d"](fake).mean()
        between = torch.lerp(batch["x"], fake, batch["t"]).requires_grad_()
        (slope,) = torch.autograd.grad(models["d"](between).sum(), between, create_graph=True)
        return on_fake + (slope.norm(dim=1) - 1).square().mean() - models["d"](batch["x"]).mean()

    def generator_loss(self, models, batch, cache):
        return -models["d"](models["g"](batch["z"])).mean()


class Pipeline(Job):
    """One loss drives two optimizers."""

    clip = 0.9

    def modules(self):
        return {"first": stack(5, 3), "second": stack(3, 5)}

    def updates(self, step):
        return [(["first", "second"], self.loss)]

    def loss(self, models, batch, cache):
        return F.mse_loss(models["second"](models["first"](batch["z"])).float(), batch["x"])


class Regression(Job):
    def modules(self):
        return {"net": stack(5, 5)}

    def loss(self, models, batch, cache):
        return F.mse_loss(models["net"](batch["z"]).float(), batch["x"])


class InPlace(Regression):
    """Bare layers are the blocks here, and an in-place op rewrites the view that each returns."""

    def modules(self):
        return {"net": nn.Sequential(nn.Linear(5, 7), nn.ReLU(True), nn.Linear(7, 7), nn.ReLU(True), nn.Linear(7, 5))}

    def loss(self, models, batch, cache):
        return F.mse_loss(models["net"](batch["z"][:, None].repeat(1, 2, 1)).mean(1), batch["x"])


class Stock(Regression):
    """torch's own composite layers, which read their children's weights directly."""

    def modules(self):
        layer = nn.TransformerEncoderLayer(6, 2, 7, dropout=0.0, batch_first=True)
        layers = {
            "conv": nn.Conv1d(1, 6, 3),
            "encoder": nn.TransformerEncoder(layer, 2),
            "rnn": nn.GRU(6, 5, batch_first=True),
        }
        return {"net": nn.ModuleDict(layers)}

    def loss(self, models, batch, cache):
        net = models["net"]
        return F.mse_loss(net["rnn"](net["encoder"](net["conv"](batch["z"][:, None]).mT))[0][:, -1], batch["x"])


class ByKeyword(Regression):
    """Dropout in blocks that get no positional argument."""

    def modules(self):
        return {"net": nn.ModuleList(Block(5, dropout=0.5) for _ in range(2))}

    def loss(self, models, batch, cache):
        first, second = models["net"]
        return F.mse_loss(second(x=first(x=batch["z"])), batch["x"])


class Clipped(Regression):
    bound = 0.2


class SometimesConstant(Regression):
    """Examples 0 to 3, and 11 to 13, have nothing to teach: whole rounds of micro-batches on two ranks."""

    def examples(self):
        return [example | {"useful": i not in (0, 1, 2, 3, 11, 12, 13)} for i, example in enumerate(super().examples())]

    def loss(self, models, batch, cache):
        if not batch["useful"].any():
            return torch.zeros((), device=batch["x"].device)
        return ((models["net"](batch["z"]) - batch["x"]).square() * batch["useful"][:, None]).mean()


class TwoHeads(Job):
    """Each example picks a head, and the heads are the same size. Only the examples in `rare` use the second."""

    rare = (0, 1)

    def modules(self):
        return {"net": nn.ModuleDict({"body": stack(5, 5), "usual": nn.Linear(5, 5), "rare": nn.Linear(5, 5)})}

    def examples(self):
        return [example | {"rare": i in self.rare} for i, example in enumerate(super().examples())]

    def loss(self, models, batch, cache):
        net, total = models["net"], 0
        features = net["body"](batch["z"])
        for head, chosen in (("usual", ~batch["rare"]), ("rare", batch["rare"])):
            if chosen.any():
                total = total + (net[head](features[chosen]) - batch["x"][chosen]).square().sum()
        return total / batch["x"].numel()


class SkippedBlock(TwoHeads):
    def loss(self, models, batch, cache):
        first, block, other, last = models["net"]["body"]
        return F.mse_loss(last((other if batch["rare"].any() else block)(first(batch["z"]))), batch["x"])


class NormalisedCritic(Gan):
    """BatchNorm in a critic that sees real and fake before one backward."""

    def modules(self):
        def middle():
            return nn.Sequential(
                nn.Linear(7, 8), nn.Unflatten(1, (2, 4)), nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(8, 7)
            )

        return super().modules() | {"d": stack(5, 1, middle)}


class Poisoned(Pipeline):
    """Example 9 gives the first model, and it alone, a NaN gradient."""

    def examples(self):
        return [example | {"poison": math.nan if i == 9 else 1.0} for i, example in enumerate(super().examples())]

    def loss(self, models, batch, cache):
        hidden = models["first"](batch["z"])
        hidden.register_hook(lambda gradient: gradient * batch["poison"].to(gradient.dtype)[:, None])
        return F.mse_loss(models["second"](hidden).float(), batch["x"])


def named_weights(job, models):
    return {
        f"{name}/{key}": value.detach().cpu().clone()
        for name, model in models.items()
        if name not in job.frozen
        for key, value in model.state_dict().items()
    }


@cache
def plain_loop(job, steps=STEPS, batch_size=BATCH, norm_type=2.0, autocast=None, device="cpu"):
    """Whole batches in index order. Returns the weights, each step's metrics, and the optimizers."""
    models, examples = {name: model.to(device) for name, model in job.build().items()}, job.examples()
    for name in job.frozen:
        models[name].eval().requires_grad_(False)
    owned = {name: list(model.named_parameters()) for name, model in models.items() if name not in job.frozen}
    if job.parts:
        owned = {
            part: [(k, p) for k, p in owned["net"] if k.split(".")[0] in roots] for part, roots in job.parts.items()
        }
    owned = {name: [(key, p) for key, p in named if p.requires_grad] for name, named in owned.items()}
    arguments = {key: value for key, value in job.optimizer.items() if key != "type"}
    optimizers = {n: getattr(torch.optim, job.optimizer["type"])(job.groups(p), **arguments) for n, p in owned.items()}
    rates = {name: [group["lr"] for group in optimizer.param_groups] for name, optimizer in optimizers.items()}
    batches = [examples[start : start + batch_size] for start in range(0, len(examples), batch_size)]
    history = []
    for step in range(steps):
        batch = {key: value.to(device) for key, value in job.collate(batches[step % len(batches)]).items()}
        kept, row = {}, {}
        for names, loss_of in job.updates(step):
            for model in models.values():
                model.zero_grad()
            with torch.autocast(device, autocast, enabled=autocast is not None):
                loss = loss_of(models, batch, kept)
            kept = {key: value.detach() for key, value in kept.items()}
            loss.backward()
            norms = {
                n: nn.utils.clip_grad_norm_([p for _, p in owned[n]], job.clip or math.inf, norm_type) for n in names
            }
            for name in names:
                for group, rate in zip(optimizers[name].param_groups, rates[name], strict=True):
                    group["lr"] = rate * job.factor(step)
                if all(norm.isfinite() for norm in norms.values()):
                    optimizers[name].step()
                row |= {f"{name}/loss": loss.item(), f"{name}/grad_norm": norms[name].item()}
                row[f"{name}/lr"] = optimizers[name].param_groups[0]["lr"]
        for parameter in models["net"].parameters() if job.bound else ():
            parameter.data.clamp_(-job.bound, job.bound)
        history.append(row)
    return named_weights(job, models), history, optimizers
