"""Jobs for tensor parallelism. Their right answer is `plain_loop`, which knows nothing of the plans."""

from dataclasses import replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from parallel_jobs import Llama, LlamaTask
from torch import nn

import jobs
import scaletrain as st
from harness import JobTask, train_job

PLAN = {"*.up": "colwise", "*.down": "rowwise"}


class Block(nn.Module):
    """Nothing but the 8 inner features divides by 2, so shards are uneven and ranges begin inside rows."""

    def __init__(self, width=7):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 8), nn.Linear(8, width)
        self.gate = nn.Linear(width, 1)  # whole, but its output meets slices

    def forward(self, x):
        return x + self.down(self.between(self.up(self.norm(x))) * self.gate(x).sigmoid())

    def between(self, hidden):
        return torch.tanh(hidden)


def stack(inputs=5, outputs=5, block=Block):
    return jobs.stack(inputs, outputs, block)


class Stack(jobs.Regression):
    plans, clip, block = {"net": PLAN}, 0.9, Block

    def modules(self):
        return {"net": stack(block=self.block)}


class Penalised(Stack):
    """The loss reads every parameter, and calls a split layer and a part of a block by itself."""

    def loss(self, models, batch, cache):
        net = models["net"]
        penalty = sum(parameter.square().sum() for parameter in net.parameters()) + net[2].down.weight.norm()
        features = net[1].up(net[0](batch["x"])).softmax(-1)[:, 0].mean()
        return super().loss(models, batch, cache) + 0.01 * penalty + features + net[1].up.weight[-1, -1]


class NoBlocks(Stack):
    """The planned layers lie outside any block, and the head's 5 outputs don't divide."""

    plans: ClassVar = {"net": PLAN | {"head": "colwise_gather_output"}}

    def modules(self):
        return {"net": nn.ModuleDict({"body": Block(5), "head": nn.Linear(5, 5)})}

    def loss(self, models, batch, cache):
        return F.mse_loss(models["net"]["head"](models["net"]["body"](batch["z"])), batch["x"])


class BareLayers(Stack):
    """Each layer is a block of its own."""

    plans: ClassVar = {"net": {"0": "colwise", "2": "rowwise"}}

    def modules(self):
        return {"net": nn.Sequential(nn.Linear(5, 8), nn.ReLU(True), nn.Linear(8, 5))}


class RecomputingBlock(Block):
    def forward(self, x):
        def inner(x):
            return self.down(torch.tanh(self.up(x)))

        return x + torch.utils.checkpoint.checkpoint(inner, self.norm(x) * self.gate(x), use_reentrant=False)


class ClipsActivations(Stack):
    """A hook that is not linear needs the true gradient, and not a rank's part of it."""

    def loss(self, models, batch, cache):
        first, *rest = models["net"]
        hidden = first(batch["z"])
        if hidden.requires_grad:
            hidden.register_hook(torch.relu)
        for layer in rest:
            hidden = layer(hidden)
        return F.mse_loss(hidden, batch["x"])


class Gan(jobs.Gan):
    """The generator and the frozen model have a plan, and the discriminator has none."""

    plans: ClassVar = {"g": PLAN, "teacher": PLAN}

    def modules(self):
        return super().modules() | {"g": stack(5, 5), "teacher": stack(5, 3)}


class PenaltyGan(jobs.PenaltyGan):
    plans: ClassVar = {"g": PLAN, "d": PLAN}

    def modules(self):
        return {"g": stack(5, 5), "d": stack(5, 1)}


class TwoParts(jobs.OneModuleGan):
    plans: ClassVar = {"net": PLAN}

    def modules(self):
        net = jobs.Autoencoder()
        net.encoder, net.decoder, net.critic = stack(5, 3), stack(3, 5), stack(5, 1)
        return {"net": net}


class Branching(Stack):
    """Only some micro-batches run the second block."""

    branching = True

    def loss(self, models, batch, cache):
        first, block, rare, last = models["net"]
        hidden = block(first(batch["z"]))
        chosen = batch["t"][:, 0] > 0.65
        if chosen.any():
            hidden = torch.where(chosen[:, None], rare(hidden), hidden)
        return F.mse_loss(last(hidden), batch["x"])


class Normalised(Stack):
    def modules(self):
        return {"net": nn.Sequential(stack(), nn.BatchNorm1d(5))}


class PlannedTask(JobTask):
    def models(self):
        return {name: replace(spec, tensor_plan=self.job.plans.get(name)) for name, spec in super().models().items()}


def train_planned(job, folder, backend="fsdp", tensor=2, task=PlannedTask, **changes):
    return train_job(job, folder, backend, task=task, parallel={"tensor": tensor}, **changes)


class Family(Llama):
    """Another of transformers' architectures, with its own plan."""

    family, changes = "qwen3", {}

    def modules(self):
        from transformers import AutoConfig, AutoModelForCausalLM

        sizes = {"vocab_size": self.vocabulary, "hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
        tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
        config = AutoConfig.for_model(self.family, initializer_range=0.1, **sizes | heads | tokens | self.changes)
        return {"net": AutoModelForCausalLM.from_config(config)}


class ChunkedTask(LlamaTask):
    def loss(self, batch, ctx):
        net = ctx.models["net"]
        hidden = net.model(input_ids=batch["input_ids"], position_ids=batch["position_ids"]).last_hidden_state
        return st.chunked_cross_entropy(hidden, net.lm_head.weight, batch["labels"])
