"""What leaves a split block by another way than its output is either right or refused."""

import pytest
import tensor_jobs as planned
import torch
import torch.nn.functional as F
from parallel_jobs import Llama, train_llama
from tensor_jobs import PlannedTask, Stack, train_planned
from test_tensor import assert_plain
from thinning import thinned

from harness import distance, weights


class Keeps(planned.Block):
    def between(self, hidden):
        self.kept = hidden.relu_().sum(-1).mean()
        return hidden


class Auxiliary(Stack):
    """The term is far too small to show in the ranks' losses."""

    block, first_step = Keeps, 0

    def updates(self, step):
        return [(["net"], self.with_term if step >= self.first_step else self.loss)]

    def with_term(self, models, batch, cache):
        return self.loss(models, batch, cache) + 1e-5 * models["net"][1].kept


class Weighted(Stack):
    block = Keeps

    def loss(self, models, batch, cache):
        return super().loss(models, batch, cache) * models["net"][1].kept.detach()


class Captures(Stack):
    """The hook is added after the block's test."""

    def loss(self, models, batch, cache):
        captured = []
        models["net"](batch["z"])
        with models["net"][1].up.register_forward_hook(lambda layer, inputs, output: captured.append(output)):
            return super().loss(models, batch, cache) + 1e-5 * captured[0].norm()


class Attentions(Llama):
    def loss(self, models, batch, cache):
        models["net"].set_attn_implementation("eager")
        return models["net"](input_ids=batch["input_ids"], output_attentions=True).attentions[0].amax(1).mean()


class ClipsInside(planned.Block):
    def between(self, hidden):
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return torch.tanh(hidden)


SLICE = "the loss uses a value from between net/1.up and its rowwise partner"
REFUSED = {
    "attribute": (Auxiliary(), {}, SLICE),
    "from-a-later-step": (Auxiliary(first_step=2), {"activation_checkpointing": True}, SLICE),
    "captured": (Captures(), {}, SLICE),
    "compiled": (Auxiliary(), {"compile": True}, "a value that the compiled net/1 keeps aside"),
    "detached": (Weighted(), {}, "the ranks of a group must compute one loss"),
    "gradient-hook": (Stack(block=ClipsInside), {}, "changes the gradient of an activation inside net/2"),
}


@pytest.mark.parametrize("name", thinned(REFUSED, ["attribute", "from-a-later-step", "detached", "gradient-hook"]))
def test_a_slice_that_would_change_the_training_is_refused(ranks, tmp_path, name):
    job, changes, message = REFUSED[name]
    for outcome in ranks(2).attempt(train_planned, job, tmp_path, **changes):
        assert message in str(outcome.error)


@pytest.mark.full
def test_a_loss_on_attention_weights_is_refused(ranks, tmp_path):
    for outcome in ranks(2).attempt(train_llama, Attentions(), tmp_path, tensor=2):
        assert "a value from between net/model.layers.0.self_attn." in str(outcome.error)


class Collects(Keeps):
    """Beside a slice that nothing reads, it keeps a whole value in a list."""

    def __init__(self):
        super().__init__()
        self.terms = []

    def forward(self, x):
        self.terms.append(self.gate(x).square().mean())
        return super().forward(x)


class WholeTerms(Stack):
    block = Collects

    def loss(self, models, batch, cache):
        loss = super().loss(models, batch, cache)
        for block in models["net"][1:3]:
            loss = loss + torch.stack(block.terms).mean()
            block.terms.clear()
        return loss


class ClipsBetween(Stack):
    def loss(self, models, batch, cache):
        hidden = batch["z"]
        for layer in models["net"]:
            hidden = layer(hidden)
            hidden.register_hook(torch.relu)
        return F.mse_loss(hidden, batch["x"])


RIGHT = {"list": WholeTerms(), "hooks": ClipsBetween(), "hooks-unsharded": ClipsBetween(unsharded=("net",))}


@pytest.mark.parametrize("name", thinned(RIGHT, ["list", "hooks-unsharded"]))
def test_whole_values_may_be_kept_and_hooked(ranks, tmp_path, name):
    ranks(2).run(train_planned, RIGHT[name], tmp_path)
    assert_plain(RIGHT[name], tmp_path)


class Adapted(Stack):
    """With dropout between the partners too, which moves the generator."""

    def modules(self):
        from peft import LoraConfig, inject_adapter_in_model

        config = LoraConfig(r=2, target_modules=["up", "down"], lora_dropout=0.5)
        return {"net": inject_adapter_in_model(config, planned.stack(block=Noisy))}


class Noisy(planned.Block):
    def between(self, hidden):
        return F.dropout(hidden.exp(), 1e-9, self.training)


def lora_masks(folder, **changes):
    masks = {"up": [], "down": []}

    class Watching(PlannedTask):
        def apply(self, loss, batch, ctx):
            block = ctx.models["net"][1]
            for name in masks if ctx.step == 1 else ():
                dropout = getattr(block, name).lora_dropout["default"]
                dropout.register_forward_hook(lambda _, __, output, name=name: masks[name].append(output == 0))
            return super().apply(loss, batch, ctx)

    train_planned(Adapted(), folder, task=Watching, micro_batch_size=7, steps=3, **changes)
    return {name: torch.cat(found).cpu() for name, found in masks.items()}


def test_lora_dropout_differs_on_slices_only(ranks, tmp_path):
    first, second = ranks(2).run(lora_masks, tmp_path / "kept")
    assert torch.equal(first["up"], second["up"])
    assert 0.25 < (first["down"] != second["down"]).float().mean() < 0.75
    ranks(2).run(lora_masks, tmp_path / "recomputed", activation_checkpointing=True)
    assert distance(weights(tmp_path / "kept"), weights(tmp_path / "recomputed")) == 0
