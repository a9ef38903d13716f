"""`step.infer` generates without gradients and with whole weights, for the step's later updates."""

import contextlib
import random
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from loss_jobs import Rollouts
from loss_tasks import Generating, assert_parity, train
from thinning import thinned

import scaletrain as st
from harness import config_for, rows
from ranks import BACKENDS, ENGINES

JOB = Rollouts()
EVERYWHERE = [(size, backend) for size in (1, 2, 3) for backend in BACKENDS]


@pytest.mark.parametrize(("size", "backend"), thinned(EVERYWHERE, [(3, "fsdp"), (2, "ddp")]))
def test_ranks_generate_different_lengths(ranks, tmp_path, size, backend):
    ranks(size).run(train, Generating(JOB), tmp_path, backend)
    assert_parity(JOB, tmp_path)


SETTINGS = {
    "checkpointing": {"activation_checkpointing": True},
    "gather_once": {"gather_once": True},
    "compile": {"compile": {"dynamic": True}},
}


@pytest.mark.full
@pytest.mark.parametrize("backend", ["fsdp", "zero3"])
@pytest.mark.parametrize("setting", SETTINGS)
def test_with_other_settings(ranks, tmp_path, setting, backend):
    ranks(2).run(torch.compiler.reset)
    ranks(2).run(train, Generating(JOB), tmp_path, backend, **SETTINGS[setting])
    assert_parity(JOB, tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("backend", ENGINES)
def test_in_a_branching_model(ranks, tmp_path, backend):
    ranks(2).run(train, Generating(JOB, model={"branching": True}), tmp_path, backend)
    assert_parity(JOB, tmp_path)


def own_loop(folder, backend, stop):
    task = Generating(JOB)
    with st.Trainer(config_for(JOB, folder, backend, stop_at_step=stop), task) as trainer:
        for step in trainer.steps():
            task.train_step(step)


@pytest.mark.full
def test_a_loop_of_ones_own_resumes_on_another_backend(ranks, tmp_path):
    ranks(2).run(own_loop, tmp_path, "zero3", 3)
    ranks(3).run(own_loop, tmp_path, "fsdp", 6)
    assert_parity(JOB, tmp_path)


class Sharded(Generating):
    """With `longest`, every micro-batch makes the same forwards."""

    def __init__(self, longest):
        super().__init__(JOB)
        self.longest = longest

    def train_step(self, step):
        step.infer(self.generate, whole_weights=False)
        step.update("net", self.policy_loss, count=lambda batch, ctx: ctx.cache["trained"].sum())

    def generate(self, batch, ctx):
        for _ in range(self.longest - int(batch["length"].max())):
            ctx.models["net"](batch["prompt"])
        return super().generate(batch, ctx)


@pytest.mark.parametrize("backend", thinned(["fsdp", "zero3"], ["fsdp"]))
def test_weights_may_stay_sharded(ranks, tmp_path, backend):
    ranks(2).run(train, Sharded(longest=6), tmp_path / "alike", backend)
    assert_parity(JOB, tmp_path / "alike")
    with pytest.raises(st.UsageError, match="The ranks took different paths"):
        ranks(2).run(train, Sharded(longest=0), tmp_path / "unlike", backend)


class Watched(Generating):
    def generate(self, batch, ctx):
        with contextlib.ExitStack() as stack:
            for name in [name for name in dir(dist) if name.startswith(("all_gather", "all_reduce"))]:
                stack.enter_context(patch.object(dist, name, side_effect=AssertionError(name)))
            assert not torch.is_grad_enabled()
            assert ctx.models["net"].blocks[0].up.weight.untyped_storage().nbytes() >= 19 * 9 * 4
            return super().generate(batch, ctx)


@pytest.mark.parametrize("backend", thinned(["fsdp", "zero3"], ["zero3"]))
def test_nothing_is_gathered_for_a_token(ranks, tmp_path, backend):
    ranks(2).run(train, Watched(JOB), tmp_path, backend)
    assert_parity(JOB, tmp_path)


class Drawing(Generating):
    def train_step(self, step):
        self.between.append(random.random())
        step.infer(self.draw)
        self.between.append(random.random())
        step.infer(self.draw)
        super().train_step(step)

    def draw(self, batch, ctx):
        ctx.log(length=batch["length"].float().mean())
        if not ctx.filler:
            self.drawn.append(torch.rand(()).item())


def draw(folder):
    task = Drawing(JOB)
    task.between, task.drawn = [], []
    train(task, folder, steps=2)
    return task.between, task.drawn


def test_noise_follows_the_position_and_logs_are_means_over_the_batch(ranks, tmp_path):
    between, drawn = draw(tmp_path / "one")
    assert len(set(between)) == 4 and len(set(drawn)) == 2 * 2 * 4
    everyone = ranks(3).run(draw, tmp_path / "three")
    assert [theirs for theirs, _ in everyone] == [between] * 3
    assert sorted(number for _, theirs in everyone for number in theirs) == sorted(drawn)
    lengths = [example["length"] for example in JOB.examples()]
    logged = [row["infer/length"] for row in rows(tmp_path / "three")]
    assert logged == pytest.approx([sum(lengths[:7]) / 7, sum(lengths[7:14]) / 7])


class Recovering(Generating):
    def train_step(self, step):
        with contextlib.suppress(ZeroDivisionError):
            step.infer(lambda batch, ctx: ctx.models["net"](batch["prompt"]).numel() / 0)
        super().train_step(step)


@pytest.mark.parametrize("backend", thinned(["fsdp", "zero3"], ["zero3"]))
def test_a_task_may_catch_an_exception_and_go_on(ranks, tmp_path, backend):
    ranks(2).run(train, Recovering(JOB), tmp_path, backend)
    assert_parity(JOB, tmp_path)


def test_mistakes_are_named(tmp_path):
    with st.Trainer(config_for(JOB, tmp_path, steps=1), Generating(JOB)) as trainer:
        for step in trainer.steps():
            with pytest.raises(st.UsageError, match=r"a dict of what step.infer is to keep .* a tensor"):
                step.infer(lambda batch, ctx: batch["prompt"])
            Generating(JOB).train_step(step)
        with pytest.raises(st.UsageError, match=r"step\.infer was called after its step had ended"):
            step.infer(lambda batch, ctx: None)


class SeesANaN(st.Task):
    def models(self):
        self.net = torch.nn.BatchNorm1d(1, momentum=0.5)
        return {"net": self.net}

    def data(self):
        return {"train": st.Data(torch.tensor([[0.0], [8.0], [torch.nan], [0.0]]), shuffle=False)}

    def train_step(self, step):
        step.infer(lambda x, ctx: {"seen": self.net(x)})
        step.update("net", lambda x, ctx: self.net(x).square().mean())


def test_a_skipped_update_takes_back_what_infer_did_to_the_buffers(tmp_path):
    st.train({"output_dir": tmp_path, "steps": 2, "batch_size": 2}, task := SeesANaN())
    assert task.net.running_mean.item() == 3  # two halves of the way to the first batch's mean
