"""A rollback beside other features, and beside what the user's code does around it."""

import math
import shutil
from unittest.mock import patch

import pytest
import spike_jobs as job
import torch
from spike_tasks import POISON, ROLLBACK, Poisoned, assert_as_without, config, passed_over, train
from torch import nn

import scaletrain as st
from harness import distance, weights
from scaletrain.run_folder.snapshots import Snapshots


def break_at_the_deciding_step(folder):
    task = Poisoned(POISON)
    with st.Trainer(config(folder, spikes=ROLLBACK), task) as trainer:
        for step in trainer.steps():
            step.update("net", task.loss)
            if step.index == 53:
                break
    return trainer.result.step


def test_a_break_in_the_deciding_step_loses_no_batch(ranks, tmp_path):
    assert ranks(2).run(break_at_the_deciding_step, tmp_path) == [39, 39]
    train(tmp_path, POISON, spikes=ROLLBACK)
    assert_as_without(tmp_path, 50)


def test_a_scheduler_that_cycles_the_momentum_goes_back(tmp_path):
    one_cycle = {"optimizer": job.SGD | {"schedule": {"type": "OneCycleLR", "max_lr": 0.02}}}
    st.train(config(tmp_path, spikes=ROLLBACK) | one_cycle, Poisoned({50: math.nan}))

    net, examples = job.network(), job.examples()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.02, momentum=0.8)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=job.STEPS)
    for step, batch in enumerate(torch.utils.data.DataLoader(examples, job.BATCH), 1):
        optimizer.zero_grad()
        job.loss(net, batch).backward()
        if step != 50:
            optimizer.step()
        scheduler.step()
    assert distance(weights(tmp_path), {f"net/{name}": value for name, value in net.state_dict().items()}) < 1e-5


class ChangesAtStep45(Poisoned):
    def __init__(self, change, poison=None):
        super().__init__(poison)
        self.change = change

    def models(self):
        self.net = job.network()
        self.net.register_buffer("seen", torch.zeros(0))
        return {"net": self.net}

    def train_step(self, step):
        if step.index == 44:
            self.change(self.net)
        if step.index != 49 or self.poison:
            step.update("net", self.loss)


CHANGES = {
    "the hooks on net/0": lambda net: net[0].register_forward_hook(lambda layer, inputs, output: 0.9 * output),
    "the layers of net/": lambda net: net.add_module("1", nn.Softsign()),
    "net/seen": lambda net: setattr(net, "seen", torch.ones(3)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_loading_cant_undo_is_left_to_a_new_start(tmp_path, name):
    def run(folder, poison, **changes):
        settings = config(tmp_path / folder, checkpoint={"milestones": [39]}, steps=55, **changes)
        st.train(settings, ChangesAtStep45(CHANGES[name], poison))

    run("without", None)
    with pytest.raises(st.ScaletrainError, match=f"needs a new start: the task has changed {name} since"):
        run("back", {50: math.nan}, spikes=ROLLBACK)
    run("back", {50: math.nan}, spikes=ROLLBACK)
    assert distance(weights(tmp_path / "back"), weights(tmp_path / "without")) == 0


def test_a_switch_beside_a_cache_is_named(tmp_path, capsys):
    def change(net):
        net.table, net.ready = torch.ones(3), True

    st.train(config(tmp_path, spikes=ROLLBACK, steps=55), ChangesAtStep45(change, {50: math.nan}))
    assert "net/ready = True is not rolled back" in capsys.readouterr().err


class Freeze(st.Callback):
    def on_start(self, trainer):
        trainer.models["net"][0].requires_grad_(False)


class Freezing(Poisoned):
    def callbacks(self):
        return [Freeze()]


@pytest.mark.parametrize("resumed_at", [45, 49])
def test_what_a_start_has_set_up_survives_the_rollback(tmp_path, resumed_at):
    settings = {"poison": {50: math.nan}, "spikes": ROLLBACK, "steps": 55}
    train(tmp_path, stop_at_step=resumed_at, **settings)
    before = weights(tmp_path)
    if resumed_at == 49:  # so this start has saved nothing to go back to
        with pytest.raises(st.ScaletrainError, match="needs a new start: that checkpoint lacks what on_start"):
            train(tmp_path, task=Freezing, **settings)
    train(tmp_path, task=Freezing, **settings)
    after = weights(tmp_path)
    assert passed_over(tmp_path) == [[50]]
    assert torch.equal(after["net/0.weight"], before["net/0.weight"])
    assert not torch.equal(after["net/2.weight"], before["net/2.weight"])


def test_a_restored_folder_fetches_the_checkpoint_that_it_needs(tmp_path):
    run = tmp_path / "run"
    saving = {"milestones": [39], "mirror": str(tmp_path / "mirror")}
    train(run, POISON, spikes=ROLLBACK, checkpoint=saving, stop_at_step=52)
    shutil.rmtree(run)
    train(run, POISON, spikes=ROLLBACK, checkpoint=saving)
    assert_as_without(run, 50)


def test_a_rewind_goes_on_after_a_rollback_has_set_its_checkpoint_aside(tmp_path):
    train(tmp_path, POISON, spikes=ROLLBACK, stop_at_step=52)
    rewind = {"spikes": ROLLBACK, "resume_from": str(tmp_path / "checkpoints/step-00000052")}
    with patch.object(Snapshots, "reset", side_effect=OSError("crash")), pytest.raises(Exception, match="crash"):
        train(tmp_path, POISON, **rewind)
    train(tmp_path, POISON, **rewind)
    assert passed_over(tmp_path) == [[50]]
    assert_as_without(tmp_path, 50)


def test_the_limit_of_non_finite_updates_waits_for_the_rollback(tmp_path):
    train(tmp_path, dict.fromkeys(range(41, 45), math.nan), spikes=True, nonfinite_limit=4)
    assert passed_over(tmp_path) == [[40, 41, 42, 43, 44]]
    assert_as_without(tmp_path, *range(40, 45))


class Weighted(Poisoned):
    def __init__(self, weight):
        self.weight, self.seen = weight, {}

    def data(self):
        examples = list(enumerate(job.examples()))
        return {"train": st.Data(examples, weights=[1 + self.weight * (index % 2) for index, _ in examples])}

    def loss(self, batch, ctx):
        self.seen.setdefault(ctx.step + 1, []).append(batch[0].tolist())
        return super().loss(batch[1], ctx) * (math.nan if ctx.step == 5 else 1)


def test_new_sampling_weights_draw_the_same_again(tmp_path):
    st.train(config(tmp_path, spikes=ROLLBACK, steps=8, stop_at_step=5), Weighted(1))
    shutil.copytree(tmp_path, tmp_path / "copy")
    straight, back = Weighted(2), Weighted(2)
    st.train(config(tmp_path / "copy", steps=8), straight)
    st.train(config(tmp_path, spikes=ROLLBACK, steps=8), back)
    assert passed_over(tmp_path) == [[6]]
    assert back.seen == straight.seen
