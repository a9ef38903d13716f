"""The jobs of loss_jobs.py as tasks, and the comparison of their runs with the plain loop."""

import re

import pytest
from loss_jobs import plain_loop

import scaletrain as st
from harness import config_for, distance, initial, rows, weights


class LossTask(st.Task):
    """`model` and `data` hold further arguments of st.Model and st.Data. With "val" in `sets`, it evaluates too."""

    def __init__(self, job, model=None, data=None, sets=("train",)):
        self.job, self.model_options, self.data_options, self.sets = job, model or {}, data or {}, sets

    def models(self):
        models = {}
        for name, module in self.job.build().items():
            blocks = [kind for kind in self.job.blocks if any(isinstance(one, kind) for one in module.modules())]
            models[name] = st.Model(module, blocks=blocks, **self.model_options)
        return models

    def data(self):
        return {name: st.Data(self.dataset(), shuffle=False, **self.data_options) for name in self.sets}

    def dataset(self):
        return self.job.examples()


class WholeBatch(LossTask):
    def train_step(self, step):
        step.update(step.optimizers, self.outputs, batch_loss=self.batch_loss)

    def outputs(self, batch, ctx):
        return self.job.outputs(ctx.models, batch)

    def batch_loss(self, outputs, ctx):
        return self.job.batch_loss(ctx.models, outputs)


class Terms(LossTask):
    def loss(self, batch, ctx):
        return self.job.loss(ctx.models, batch)

    def count(self, batch):
        return self.job.count(batch)


class Generating(LossTask):
    def train_step(self, step):
        step.infer(self.generate)
        step.update("net", self.policy_loss, count=lambda batch, ctx: ctx.cache["trained"].sum())

    def generate(self, batch, ctx):
        return self.job.generate(ctx.models, batch)

    def policy_loss(self, batch, ctx):
        return self.job.loss(ctx.models, ctx.cache)


def train(task, folder, backend="ddp", **changes):
    return st.train(config_for(task.job, folder, backend, **changes), task)


def assert_parity(job, folder, batches=None, beside="$^"):
    """`beside` matches the metrics that the plain loop doesn't have."""
    expected, history, _ = plain_loop(job, batches)
    assert distance(expected, initial(job)) > 0.01
    assert distance(weights(folder), expected) < 1e-5
    for row, plain in zip(rows(folder), history, strict=True):
        others = f"step|total/|running|epoch|/lr|val/|{beside}"
        ours = {name: value for name, value in row.items() if not re.search(others, name)}
        assert ours == pytest.approx(plain, rel=1e-4, abs=1e-6)


def assert_near(job, folder, share):
    """For 16 bits: the weights differ from the plain fp32 loop's by less than a `share` of how far they moved."""
    expected, _, _ = plain_loop(job)
    assert distance(weights(folder), expected) < share * distance(expected, initial(job))
