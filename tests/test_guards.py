"""Task code that a backend would get wrong is stopped, and told what to do instead."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jobs
from harness import distance, train_job, weights
from toy import Toy, examples, network, train


def refusal(group, *arguments, **options):
    errors = [outcome.error for outcome in group.attempt(*arguments, **options) if outcome.error]
    group.stop()
    return next(str(error) for error in errors if getattr(error, "exit_code", None) == 2)


class DifferentUpdates(Toy):
    def models(self):
        return {"net": network, "other": network}

    def train_step(self, step):
        step.update(["net", "other"][torch.distributed.get_rank()], self.loss)


class SkipsLater(Toy):
    """The ranks first agree, so the one on the usual path no longer asks the other."""

    def train_step(self, step):
        if step.index != 3 or torch.distributed.get_rank() == 0:
            step.update("net", self.loss, lambda batch: len(batch["x"]))


class DifferentData(Toy):
    def data(self):
        return {"train": examples(20 - 4 * torch.distributed.get_rank())}


class DifferentModels(Toy):
    def models(self):
        return {"net": network(6 + torch.distributed.get_rank())}


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (DifferentUpdates, "rank 0 updates net, while rank 1 updates other"),
        (SkipsLater, "rank 0 updates net, while rank 1 ends its step"),
        (DifferentData, "the size of the set 'train': 20 on rank 0, but 16 on rank 1"),
        (DifferentModels, "the shape of net/0.weight: (6, 4) on rank 0, but (7, 4) on rank 1"),
    ],
)
def test_ranks_that_disagree(ranks, tmp_path, task, message):
    assert message in refusal(ranks(2), train, tmp_path, task)


class Clamping(jobs.Regression):
    through_data = False

    def loss(self, models, batch, cache):
        with torch.no_grad():
            weight = models["net"][0].weight
            (weight.data if self.through_data else weight).clamp_(-0.1, 0.1)
        return super().loss(models, batch, cache)


class Codebook(jobs.Regression):
    def modules(self):
        return {"net": nn.Sequential(nn.Linear(5, 5).requires_grad_(False), nn.Linear(5, 5))}

    def loss(self, models, batch, cache):
        models["net"][0].bias.data.lerp_(batch["x"].mean(0), 0.1)
        return super().loss(models, batch, cache)


class WeightPenalty(jobs.Regression):
    def loss(self, models, batch, cache):
        return super().loss(models, batch, cache) + sum(p.square().sum() for p in models["net"].parameters())


class LateWeightPenalty(WeightPenalty):
    def updates(self, step):
        return [(["net"], self.loss if step else partial(jobs.Regression.loss, self))]


def test_weights_that_zero3_keeps_gathered_get_their_whole_gradient(ranks, tmp_path):
    ranks(2).run(train_job, job := LateWeightPenalty(), tmp_path, "zero3")
    assert distance(weights(tmp_path), jobs.plain_loop(job)[0]) < 1e-5


def test_weights_that_zero3_releases_are_gathered_for_a_penalty(ranks, tmp_path):
    zero = {"stage": 3, "reduce_bucket_size": 64, "stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
    job, backend = LateWeightPenalty(), {"name": "zero3", "deepspeed_config": {"zero_optimization": zero}}
    ranks(2).run(train_job, job, tmp_path, backend)
    assert distance(weights(tmp_path), jobs.plain_loop(job)[0]) < 1e-5


class Balancing(jobs.Block):
    def forward(self, x):
        output = super().forward(x)
        self.extra = self.up(x).square().mean()
        return output


class SideLoss(jobs.Regression):
    def modules(self):
        return {"net": jobs.stack(5, 5, lambda: Balancing(7))}

    def loss(self, models, batch, cache):
        return super().loss(models, batch, cache) + models["net"][1].extra


class Reentrant(jobs.Regression):
    def loss(self, models, batch, cache):
        return checkpoint(models["net"], batch["z"].requires_grad_(), use_reentrant=True).square().mean()


@pytest.mark.parametrize(
    ("job", "backend", "message"),
    [
        *((Clamping(), backend, "changes net/0.weight in place") for backend in ("fsdp", "zero1", "zero2", "zero3")),
        (Clamping(through_data=True), "zero2", "changes net/0.weight in place"),
        (Codebook(), "ddp", "changes net/0.bias in each micro-batch"),
        (SideLoss(), "fsdp", "by another way than the block's return value"),
        (Reentrant(), "ddp", "use_reentrant=True"),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, jobs.Job) else value[:12],
)
def test_code_that_a_backend_cannot_run(ranks, tmp_path, job, backend, message):
    assert message in refusal(ranks(2), train_job, job, tmp_path, backend)


def test_ranks_whose_weights_drift_apart(ranks, tmp_path):
    message = refusal(ranks(2), train_job, Codebook(), tmp_path, micro_batch_size=4)
    assert "net/0.bias is no longer the same on every rank" in message
