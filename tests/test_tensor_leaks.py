"""What leaves a split block by another way than its output is either right or refused."""

import gc
import random

import pytest
import tensor_jobs as planned
import torch
import torch.nn.functional as F
from parallel_jobs import Llama, train_llama
from tensor_jobs import PlannedTask, Stack, train_planned
from test_tensor import assert_masks_differ_on_slices, assert_plain
from thinning import thinned
from torch.utils.checkpoint import checkpoint

from scaletrain.backends.tensor.marks import Marks
from scaletrain.backends.tensor.probe import Probe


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


class ThroughFunction(torch.autograd.Function):
    """The identity, with `change` as its backward."""

    @staticmethod
    def forward(ctx, values, change):
        ctx.change = change
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.change(gradient.clone()), None


def clipped_in_place(gradient):
    gradient.view(-1).clamp_(-0.01, 0.01)
    return gradient


class StraightThrough(planned.Block):
    def between(self, hidden):
        return ThroughFunction.apply(hidden, F.hardtanh)


class ClipsWholeValues(planned.Block):
    def forward(self, x):
        return super().forward(ThroughFunction.apply(x, clipped_in_place))


class NormalisesInAHook(planned.Block):
    def __init__(self):
        super().__init__()
        self.norm.register_full_backward_hook(lambda _, inputs, __: (inputs[0] / inputs[0].norm(),))


class ClipsInAPreHook(planned.Block):
    def __init__(self):
        super().__init__()
        self.gate.register_full_backward_pre_hook(lambda _, outputs: (outputs[0].sign(),))


def clipped_by_a_number(gradient):
    return gradient * min(1.0, 0.01 / gradient.norm().item())


class ClipsByANumber(planned.Block):
    def between(self, hidden):
        return ThroughFunction.apply(hidden, clipped_by_a_number)


class Quantizes(planned.Block):
    def between(self, hidden):
        return ThroughFunction.apply(hidden, lambda gradient: (500 * gradient).to(torch.int8) / 500)


class HasAnOldHook(planned.Block):
    def __init__(self):
        super().__init__()
        self.norm.register_backward_hook(lambda *_: None)


class Recomputes:
    """Beside a block's class."""

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True)


class RecomputesAFunction(Recomputes, StraightThrough):
    pass


class RecomputesAHook(Recomputes, ClipsInside):
    pass


class RecomputesBlocks(Stack):
    def loss(self, models, batch, cache):
        first, *blocks, last = models["net"]
        hidden = first(batch["z"])
        for block in blocks:
            hidden = checkpoint(block, hidden, use_reentrant=True)
        return F.mse_loss(last(hidden), batch["x"])


SLICE = "the loss uses a value from between net/1.up and its rowwise partner"
REFUSED = {
    "attribute": (Auxiliary(), {}, SLICE),
    "from-a-later-step": (Auxiliary(first_step=2), {"activation_checkpointing": True}, SLICE),
    "captured": (Captures(), {}, SLICE),
    "compiled": (Auxiliary(), {"compile": True}, "a value that the compiled net/1 keeps aside"),
    "detached": (Weighted(), {}, "the ranks of a group must compute one loss"),
    "gradient-hook": (Stack(block=ClipsInside), {}, "changes the gradient of an activation inside net/2"),
    "function": (Stack(block=StraightThrough), {}, "inside net/2, the backward of ThroughFunction applies `hardtanh`"),
    "function-in-place": (Stack(block=ClipsWholeValues), {"activation_checkpointing": True}, "applies `clamp`"),
    "module-hook": (Stack(block=NormalisesInAHook), {}, "a module's backward hook applies `linalg_vector_norm`"),
    "module-pre-hook": (Stack(block=ClipsInAPreHook), {}, "inside net/2, a module's backward hook applies `sign`"),
    "number": (Stack(block=ClipsByANumber), {}, "after it has read one from it"),
    "cast": (Stack(block=Quantizes), {}, "rounds a gradient to torch.int8"),
    "old-hook": (Stack(block=HasAnOldHook), {}, "net/1.norm has a hook from the deprecated register_backward_hook"),
    "reentrant-inside": (Stack(block=RecomputesAFunction), {}, "inside net/2, the backward of ThroughFunction"),
    "reentrant-hook": (Stack(block=RecomputesAHook), {}, "changes the gradient of an activation inside net/2"),
    "reentrant-around": (RecomputesBlocks(block=StraightThrough), {}, "inside net/2, the backward of ThroughFunction"),
}
REFUSED_BY_DEFAULT = ["attribute", "from-a-later-step", "detached", "gradient-hook", "function-in-place", "module-hook"]
REFUSED_BY_DEFAULT += ["number", "cast", "old-hook", "reentrant-inside", "reentrant-around"]


@pytest.mark.parametrize("name", thinned(REFUSED, REFUSED_BY_DEFAULT))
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


class FusedScale(torch.autograd.Function):
    """As fused kernels do, its backward overwrites what it has saved. It also measures the gradient."""

    @staticmethod
    def forward(ctx, values, weight):
        ctx.save_for_backward(values.clone(), weight)
        return values.tanh() * weight

    @staticmethod
    def backward(ctx, gradient):
        values, weight = ctx.saved_tensors
        assert gradient.abs().max() < 1e3
        for_weight = (gradient * values.tanh_()).flatten(0, -2).sum(0)
        return values.pow_(2).neg_().add_(1).mul_(gradient * weight), for_weight


class LinearBackwards(planned.Block):
    """Only the backward at its output is not linear, and there the gradient is whole."""

    def __init__(self):
        super().__init__()
        self.gate.register_full_backward_hook(lambda _, inputs, __: (-0.5 * inputs[0],))

    def between(self, hidden):
        return ThroughFunction.apply(hidden, torch.neg)

    def forward(self, x):
        return ThroughFunction.apply(FusedScale.apply(super().forward(x), self.norm.weight), torch.relu)


@pytest.mark.parametrize(
    "changes", thinned([{}, {"activation_checkpointing": True}], [{"activation_checkpointing": True}]), ids=str
)
def test_a_linear_backward_of_the_tasks_own_is_exact(ranks, tmp_path, changes):
    job = Stack(block=LinearBackwards)
    ranks(2).run(train_planned, job, tmp_path, **changes)
    assert_plain(job, tmp_path)


class FusedGate(torch.autograd.Function):
    """Its backward writes into one half of what it has saved, and then reads the other. It logs a norm last."""

    @staticmethod
    def forward(ctx, values):
        ctx.save_for_backward(torch.cat([values, values], -1))
        return values * values.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        gate, up = ctx.saved_tensors[0].chunk(2, -1)
        up.mul_(gradient)
        scratch = gradient.clone()
        opened = torch.sigmoid(gate, out=scratch)
        result = gradient * opened + up * opened * (1.0 - opened)
        ctx.norm = gradient.norm().item()
        return result


class ReusesBuffers(planned.Block):
    def between(self, hidden):
        return FusedGate.apply(hidden)


class RecomputesBuffers(Recomputes, ReusesBuffers):
    pass


REUSING = {
    "plain": Stack(block=ReusesBuffers),
    "reentrant-inside": Stack(block=RecomputesBuffers),
    "reentrant-around": RecomputesBlocks(block=LinearBackwards),
}


@pytest.mark.parametrize("name", REUSING)
def test_a_linear_backward_may_reuse_memory_and_be_recomputed(ranks, tmp_path, name):
    ranks(2).run(train_planned, REUSING[name], tmp_path)
    assert_plain(REUSING[name], tmp_path)


@pytest.mark.full
def test_a_block_that_is_first_compiled_in_the_backward_is_exact(ranks, tmp_path):
    job = RecomputesBlocks()
    ranks(2).run(train_planned, job, tmp_path, compile=True)
    assert_plain(job, tmp_path)


def test_a_mark_holds_for_just_the_views_that_share_an_element():
    generator = random.Random(0)

    def view_of(whole):
        index = tuple(slice(*sorted(generator.sample(range(7), 2)), generator.choice([1, 2])) for _ in range(3))
        return whole[index].permute(generator.sample(range(3), 3))

    outcomes = set()
    for _ in range(300):
        whole = torch.arange(6.0**3).view(6, 6, 6)
        marked, other = view_of(whole), view_of(whole)
        marks = Marks()
        marks.put(marked, "mark")
        shared = bool(set(marked.flatten().tolist()) & set(other.flatten().tolist()))
        assert list(marks.on(other)) == ["mark"] * shared
        outcomes.add(shared)
    assert outcomes == {True, False}


def probes_after_the_first_forward(folder):
    found = []

    class Counting(PlannedTask):
        def apply(self, loss, batch, ctx):
            gc.disable()
            try:
                return super().apply(loss, batch, ctx)
            finally:
                found.append(sum(type(thing) is Probe for thing in gc.get_objects()))
                gc.enable()

    gc.collect()
    train_planned(Stack(), folder, task=Counting, steps=1, micro_batch_size=7)
    return found


def test_a_blocks_test_frees_its_tensors_at_once(ranks, tmp_path):
    assert ranks(2).run(probes_after_the_first_forward, tmp_path) == [[0], [0]]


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
    assert_masks_differ_on_slices(ranks(2), lora_masks, tmp_path, whole="up", sliced="down")
