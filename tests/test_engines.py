"""What a GPU needs of the engines, as far as any device can show it, and FSDP's groups."""

import gc
import weakref
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from thinning import matrix, thinned
from torch import nn
from torch.distributed.fsdp import FSDPModule

import jobs
from harness import JobTask, distance, train_job, weights
from ranks import BACKENDS, ENGINES
from scaletrain.distributed.device import usable_cores
from test_parity import assert_parity, named


class Inspected(JobTask):
    """Keeps its modules where a test can see them."""

    def models(self):
        self.specs = super().models()
        return self.specs

    @property
    def net(self):
        return self.specs["net"].build


class Flattening(nn.GRU):
    """Moves its weights to a buffer of their own on the CPU too, as cuDNN does."""

    def flatten_parameters(self):
        if self.weight_ih_l0.is_cuda:
            super().flatten_parameters()
            return
        with torch.no_grad():
            for weight in self._flat_weights:
                weight.data = weight.data.clone()


class Recurrent(jobs.Regression):
    def modules(self):
        return {"net": Flattening(5, 5, batch_first=True)}

    def loss(self, models, batch, cache):
        models["net"].flatten_parameters()
        return F.mse_loss(models["net"](torch.stack([batch["z"], batch["x"]], 1))[0][:, -1], batch["x"])


@pytest.mark.parametrize("backend", thinned(BACKENDS, ["ddp-zero1", "fsdp", "zero2", "zero3"]))
def test_recurrent_layers_follow_their_updates(ranks, tmp_path, backend):
    ranks(2).run(train_job, Recurrent(), tmp_path, backend)
    assert_parity(Recurrent(), tmp_path)


def addresses(folder, backend, precision):
    found = set()

    class Looking(Inspected):
        def apply(self, loss, batch, ctx):
            found.update(weight.data_ptr() % 16 for weight in self.net.parameters())
            return super().apply(loss, batch, ctx)

    train_job(jobs.LanguageModel(), folder, backend, task=Looking, steps=2, precision=precision)
    return found


@pytest.mark.parametrize(
    ("backend", "precision"),
    [("ddp-zero1", "fp32"), ("zero1", "fp32"), ("zero2", "fp32"), ({"name": "zero2", "half_weights": True}, "bf16")],
    ids=str,
)
def test_weights_of_odd_sizes_are_aligned(ranks, tmp_path, backend, precision):
    assert ranks(2).run(addresses, tmp_path, backend, precision) == [{0}, {0}]


def host_dtypes_when_deepspeed_starts(folder):
    import deepspeed

    initialize, found = deepspeed.initialize, set()

    def watched(model, **arguments):
        found.update(weight.dtype for weight in model.parameters())
        return initialize(model=model, **arguments)

    with patch.object(deepspeed, "initialize", watched):
        train_job(jobs.Regression(), folder, {"name": "zero2", "half_weights": True}, precision="bf16", steps=1)
    return found


def test_deepspeed_is_left_nothing_to_cast_on_the_host(ranks, tmp_path):
    assert ranks(1).run(host_dtypes_when_deepspeed_starts, tmp_path) == [{torch.bfloat16}]


class Sparse(jobs.LanguageModel):
    clip, optimizer = None, {"type": "SGD", "lr": 0.1}

    def modules(self):
        return {"net": nn.Sequential(nn.Embedding(13, 5, sparse=True), nn.Linear(5, 13))}


def test_sparse_gradients_on_ddp(ranks, tmp_path):
    class Dense(Sparse):
        def modules(self):
            return {"net": nn.Sequential(nn.Embedding(13, 5), nn.Linear(5, 13))}

    ranks(2).run(train_job, Sparse(), tmp_path)
    assert distance(weights(tmp_path), jobs.plain_loop(Dense())[0]) < 1e-5


class StopGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return None


class Stopped(jobs.Regression):
    """The backward reaches the first layer but brings it no gradient, so that layer must not decay."""

    def loss(self, models, batch, cache):
        first, *rest = models["net"]
        return F.mse_loss(nn.Sequential(*rest)(StopGradient.apply(first(batch["z"]))), batch["x"])


def test_ddp_leaves_a_parameter_alone_that_is_reached_without_a_gradient(ranks, tmp_path):
    ranks(2).run(train_job, jobs.Regression(), tmp_path / "earlier", "zero3", steps=1)  # which must leave no trace
    ranks(2).run(train_job, Stopped(), tmp_path)
    assert_parity(Stopped(), tmp_path)


def survivors(folder, backend):
    watched = []

    class Watching(JobTask):
        def apply(self, loss, batch, ctx):
            watched.extend(weakref.ref(thing) for thing in (ctx.models["net"], *ctx.models["net"].parameters()))
            return super().apply(loss, batch, ctx)

    gc.disable()
    try:
        train_job(jobs.LanguageModel(), folder, backend, task=Watching, steps=2, ema=0.9)
        return len(watched), sum(reference() is not None for reference in watched)
    finally:
        gc.enable()


@pytest.mark.parametrize("backend", thinned(BACKENDS, ENGINES))
def test_no_model_outlives_its_run(ranks, tmp_path, backend):
    for watched, alive in ranks(2).run(survivors, tmp_path, backend):
        assert watched > 0 and alive == 0


class Untied(jobs.LanguageModel):
    """`use` says how the loss gets at the embedding and the head."""

    use = "plain"

    def modules(self):
        net = jobs.Decoder()
        net.head = nn.Linear(9, 13)
        return {"net": net}

    def loss(self, models, batch, cache):
        net, labels = models["net"], batch["labels"]
        if self.use == "plain":
            return super().loss(models, batch, cache)
        x = F.embedding(batch["tokens"], net.tokens.weight)
        if self.use == "head before the blocks":
            x = x + F.embedding(batch["tokens"], net.head.weight)
        if self.use == "detached head before the blocks":
            x = x @ net.head.weight.detach()[:9]
        for block in net.blocks:
            x = block(x)
        if self.use == "head on some ranks" and not (labels != -100).any():
            return x.sum() * 0
        logits = F.linear(x, net.head.weight + 0.1 * net.tokens.weight, net.head.bias)
        return F.cross_entropy(logits.transpose(1, 2), labels, reduction="sum") / (labels != -100).sum()


USES = ["plain", "weights alone", "head before the blocks", "detached head before the blocks", "head on some ranks"]


@pytest.mark.parametrize(
    ("backend", "use"), matrix(["fsdp", "fsdp-offload", {"name": "hsdp", "group_size": 1}], USES), ids=str
)
def test_vocabulary_groups_change_nothing(ranks, tmp_path, backend, use):
    ranks(2).run(train_job, Untied(use=use), tmp_path, backend)
    assert_parity(Untied(use=use), tmp_path)


def groups_and_early_gradients(job, folder):
    reduced = []

    class Looking(Inspected):
        def apply(self, loss, batch, ctx):
            if not hasattr(self, "hook"):
                self.hook = self.net.blocks[0].up.register_forward_hook(self.watch)
                self.head = self.net.head.weight
            return super().apply(loss, batch, ctx)

        def watch(self, module, inputs, output):
            output.register_hook(lambda _: reduced.append(self.head.grad is None))

    task = Looking(job)
    train_job(job, folder, "fsdp", task=lambda *_: task, steps=1)
    return [isinstance(layer, FSDPModule) for layer in (task.net.tokens, task.net.head)], reduced


def test_an_untied_head_has_a_group_and_sends_its_gradient_before_the_blocks(ranks, tmp_path):
    assert ranks(2).run(groups_and_early_gradients, Untied(), tmp_path / "untied")[0] == ([True, True], [True, True])
    assert ranks(2).run(groups_and_early_gradients, jobs.LanguageModel(), tmp_path / "tied")[0][0] == [False, False]


@pytest.mark.parametrize(
    ("backend", "job"),
    matrix(
        ["ddp", "fsdp", "fsdp-offload", "zero3"],
        [jobs.LanguageModel(), Untied(), jobs.Gan(), jobs.PenaltyGan(unsharded=("d",))],
    ),
    ids=named,
)
def test_a_run_that_gathers_once_trains_the_same(ranks, tmp_path, backend, job):
    ranks(2).run(train_job, job, tmp_path, backend, gather_once=True, micro_batch_size=1, activation_checkpointing=True)
    assert_parity(job, tmp_path)


def test_gather_once_with_a_penalty_through_a_sharded_critic(ranks, tmp_path):
    ranks(2).run(train_job, jobs.PenaltyGan(), tmp_path, "fsdp", gather_once=True, micro_batch_size=1)
    assert_parity(jobs.PenaltyGan(), tmp_path)


def gathers(job, folder, backend, micro_batch_size):
    """In the sixth step, when each optimizer has made its first update."""
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])

    class Profiled(JobTask):
        def train_step(self, step):
            if step.index != 5:
                return super().train_step(step)
            with profile:
                return super().train_step(step)

    settings = {"steps": 6, "batch_size": 6, "micro_batch_size": micro_batch_size, "gather_once": True}
    train_job(job, folder, backend, task=Profiled, **settings)
    return sum(event.count for event in profile.key_averages() if "c10d::" in event.key and "allgather" in event.key)


@pytest.mark.parametrize(
    ("backend", "job"),
    matrix(["fsdp", {"name": "zero3", "bucket_mb": 0.0001}], [Untied(), jobs.Gan()]),
    ids=lambda value: named(value) or str(value),
)
def test_gather_once_gathers_no_more_for_more_micro_batches(ranks, tmp_path, backend, job):
    deep, flat = (ranks(2).run(gathers, job, tmp_path / str(micro), backend, micro)[0] for micro in (1, 3))
    assert 0 < deep <= flat


def threads_in_and_after_a_step(folder, backend):
    seen = []

    class Counting(torch.optim.SGD):
        def step(self):
            seen.append(torch.get_num_threads())
            super().step()

    class Own(JobTask):
        def optimizer(self, name, groups):
            return Counting(groups)

    train_job(jobs.Regression(), folder, backend, task=Own, steps=1)
    return seen[-1], torch.get_num_threads()


@pytest.mark.parametrize("backend", ["fsdp-offload", "zero2-offload", "zero3-offload", "zero2"])
def test_an_offloaded_optimizer_gets_the_ranks_cores(ranks, tmp_path, backend):
    expected = usable_cores() if backend.endswith("offload") else 1
    assert ranks(1).run(threads_in_and_after_a_step, tmp_path, backend) == [(expected, 1)]
