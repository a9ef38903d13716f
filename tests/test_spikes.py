"""A spike is skipped, alike on every backend and across a resume, and a healthy run skips nothing."""

import math

import numpy as np
import pytest
import spike_jobs as job
import torch
from spike_tasks import Poisoned, config, record, skipped, train
from thinning import thinned
from torch import nn

import scaletrain as st
from harness import distance, rows, stored, weights
from ranks import BACKENDS
from scaletrain.config.loading import load_config
from scaletrain.spikes.guard import Measured, SpikeGuard

SKIP = {"skip": True}


@pytest.mark.parametrize("backend", thinned(BACKENDS, ["ddp", "zero3"]))
def test_a_poisoned_batch_is_skipped(ranks, tmp_path, backend):
    result, _ = ranks(2).run(train, tmp_path, {50: 1000}, backend, spikes=True, optimizer=job.ADAM)

    assert distance(weights(tmp_path), job.plain_loop(job.ADAM, without=[50])[0]) < 1e-5
    clean_loss = job.plain_loop(job.ADAM)[1]
    assert result.metrics["val/loss"] == pytest.approx(clean_loss, rel=0.02)
    assert job.plain_loop(job.ADAM, poison={50: 1000})[1] > 1.1 * clean_loss
    assert skipped(tmp_path) == [50] and record(tmp_path)["rollbacks"] == []
    assert "step 50: the update of net is skipped: its loss is" in ranks(2).output
    assert "skipped 1 update(s), at step 50" in ranks(2).output


def test_a_clean_run_skips_nothing(tmp_path):
    train(tmp_path, spikes=True)
    assert distance(weights(tmp_path), job.plain_loop()[0]) < 1e-5
    assert not (tmp_path / "spikes.json").exists()
    assert rows(tmp_path)[-1]["spikes/skipped_updates"] == rows(tmp_path)[-1]["spikes/rollbacks"] == 0


def test_the_window_survives_a_move_to_another_backend(ranks, tmp_path):
    poison = {33: math.nan, 50: 300}
    train(tmp_path, poison, spikes=SKIP, stop_at_step=49)
    ranks(2).run(train, tmp_path, poison, "fsdp", spikes=SKIP)
    assert skipped(tmp_path) == [33, 50]
    assert distance(weights(tmp_path), job.plain_loop(without=poison)[0]) < 1e-5


def test_a_skip_has_a_row_and_stays_out_of_the_means_and_the_ema(tmp_path):
    train(tmp_path, {47: 1000}, spikes=SKIP, ema=0.5, checkpoint={"milestones": [46, 47]})
    by_step = {row["step"]: row for row in rows(tmp_path)}
    assert [by_step[step]["spikes/skipped_updates"] for step in (40, 47, 50)] == [0, 1, 1]
    assert by_step[47]["net/loss"] > 1e4
    assert by_step[50]["net/loss_running"] < 2 and by_step[50]["net/loss_epoch"] < 2
    before, after = (stored(tmp_path / f"checkpoints/step-000000{step}")[1] for step in (46, 47))
    assert any("ema" in key for key in before) and distance(before, after) == 0


class LoneLastExample(Poisoned):
    """Each epoch ends with a batch of one example, whose error is ordinary for an example, and not for a batch."""

    def data(self):
        examples = job.examples(64 * 60 + 1)
        inputs, _ = examples[-1]
        examples[-1] = inputs, inputs @ torch.linspace(-0.6, 0.6, 5)[:, None] + 1.5
        return {"train": st.Data(examples, shuffle=False)}


def test_the_short_batch_at_the_end_of_an_epoch_is_no_spike(tmp_path):
    train(tmp_path, task=LoneLastExample, spikes=True, batch_size=64, steps=61, checkpoint={}, log={"every_steps": 1})
    norms = [row["net/grad_norm"] for row in rows(tmp_path)]
    assert norms[-1] > 5 * max(norms[-20:-1])
    assert not (tmp_path / "spikes.json").exists()


class SteepAtOneStep(Poisoned):
    """Its loss is as usual there, and its gradient is not."""

    def loss(self, batch, ctx):
        loss = super().loss(batch, ctx)
        return loss + (ctx.step == 49) * 1e4 * (loss - loss.detach())


def test_a_gradient_norm_alone_is_enough(tmp_path):
    train(tmp_path, task=SteepAtOneStep, spikes=SKIP)
    assert record(tmp_path)["skips"][0]["cause"].startswith("its gradient norm is")
    assert distance(weights(tmp_path), job.plain_loop(without=[50])[0]) < 1e-5


class WithBatchNorm(Poisoned):
    def models(self):
        return {"net": nn.Sequential(nn.BatchNorm1d(5), job.network())}


def test_a_skip_leaves_the_buffers_alone(tmp_path):
    train(tmp_path, {50: 1000}, task=WithBatchNorm, spikes=SKIP)
    assert weights(tmp_path)["net/0.num_batches_tracked"] == job.STEPS - 1


class NewTerm(Poisoned):
    def loss(self, batch, ctx):
        return super().loss(batch, ctx) + 1000 * (ctx.step >= 49)


def test_a_new_level_is_not_skipped_for_ever(tmp_path, capsys):
    train(tmp_path, task=NewTerm, spikes=SKIP)
    assert skipped(tmp_path) == [50, 51, 52, 53, 54]
    assert "counts as its new level" in capsys.readouterr().err
    assert distance(weights(tmp_path), job.plain_loop(without=range(50, 55))[0]) < 1e-5


class AlwaysNan(Poisoned):
    def loss(self, batch, ctx):
        return super().loss(batch, ctx) + torch.tensor([]).mean()


def test_a_loss_that_is_never_finite_stops_the_run(tmp_path):
    with pytest.raises(st.ScaletrainError, match=r"step 10: .* its loss is not finite, though its gradient is"):
        train(tmp_path, task=AlwaysNan, spikes=True)


def test_an_overflow_of_the_loss_scale_is_no_spike(tmp_path, capsys):
    train(tmp_path, spikes=True, precision="fp16", steps=30, loss_scale={"initial": 2.0**30})
    assert capsys.readouterr().out.count("overflowed fp16") > 10
    assert not (tmp_path / "spikes.json").exists()


class Adversaries(st.Task):
    """Each loss has a level of its own, and only the discriminator's second one meets the poison."""

    def models(self):
        return {"g": job.network(), "d": job.network()}

    def data(self):
        return {"train": st.Data(job.examples(), shuffle=False)}

    def train_step(self, step):
        step.update("g", lambda batch, ctx: 1000 + job.loss(ctx.models["g"], batch))
        step.update("d", lambda batch, ctx: job.loss(ctx.models["d"], batch) - 500)
        update = step.update("d", lambda batch, ctx: job.loss(ctx.models["d"], batch) + 300 * (ctx.step == 29))
        assert update.stepped == (step.index != 29)


def test_each_update_of_a_step_has_its_own_window(tmp_path):
    st.train(config(tmp_path, spikes=True, steps=40), Adversaries)
    assert [(skip["step"], skip["optimizer"]) for skip in record(tmp_path)["skips"]] == [(30, "d")]


def curves(generator):
    steps = np.arange(1500)
    noise = generator.normal(size=1500)
    yield "a language model", 2 + 8 * np.exp(-steps / 50) + 0.05 * noise
    yield "a classifier that has nearly learnt its data", np.exp(-steps / 200 + 1.5 * noise)
    yield "a flow, whose loss passes zero", 3 - steps / 200 + 0.1 * noise
    yield "a hinge", np.maximum(0, noise - steps / 500)
    yield "a loss that hardly moves", 0.693 + 1e-6 * noise + 1e-3 * (steps % 400 == 399)
    yield "a rough start", np.exp(0.2 * noise) * (1 + 4 * (steps == 21))
    yield "a lazy regulariser", 1 + 0.1 * noise + 30 * (steps % 16 == 0)


@pytest.mark.parametrize("seed", range(2))
def test_healthy_curves_have_no_spike(seed):
    settings = load_config(config("unused", spikes=True))
    for name, values in curves(np.random.default_rng(seed)):
        guard = SpikeGuard(settings)
        for step, value in enumerate(values.tolist(), 1):
            assert not guard.skips(Measured(step, "net", 0, value, abs(value) ** 0.5, False)), (name, step)
            assert guard.take_rollback(step, is_last=False) is None, (name, step)


def test_the_switch_merges_with_single_keys():
    spikes = load_config([config("unused", spikes=True), {"spikes": {"patience": 3}}], ["spikes.skip=false"]).spikes
    assert (spikes.skip, spikes.rollback, spikes.patience) == (False, True, 3)
    assert not load_config(config("unused", spikes={"skip": True}), ["spikes=false"]).spikes.is_on
    with pytest.raises(st.UsageError, match=r"spikes\.window"):
        load_config(config("unused", spikes={"window": 5}))
