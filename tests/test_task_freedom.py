"""What a task may do beyond the habits: across starts, with several optimizers, and after the run."""

import copy
import gc
import random
from itertools import permutations

import habits
import pytest
import test_habits
import torch
import torch.nn.functional as F
from test_guards import refusal
from thinning import thinned
from torch import nn

import jobs
import scaletrain as st
from harness import JobTask, distance, newest, rows, stored, train_job, weights
from ranks import ENGINES
from scaletrain.checksums import checksum
from test_parity import ADAMW, assert_parity, named
from toy import Toy, network, train


class PartlyFrozen(jobs.Regression):
    optimizer, asleep = ADAMW, False

    def modules(self):
        net = jobs.stack(5, 5)
        net[1].requires_grad_(not self.asleep)
        return {"net": net}


def plain_with_a_pause():
    job = PartlyFrozen()
    net, examples = job.build()["net"], job.examples()
    optimizer = torch.optim.AdamW(net.parameters(), **{key: value for key, value in ADAMW.items() if key != "type"})
    for step in range(7):
        net[1].requires_grad_(not 2 <= step < 5)
        optimizer.zero_grad()
        job.loss({"net": net}, job.collate(examples[step % 4 * 7 :][:7]), {}).backward()
        optimizer.step()
    return {f"net/{key}": value for key, value in net.state_dict().items()}


@pytest.mark.parametrize("backend", thinned(ENGINES, ["fsdp", "zero2"]))
def test_a_layer_that_is_frozen_for_some_starts_keeps_its_moments(ranks, tmp_path, backend):
    for size, asleep, steps in [(2, False, 2), (2, True, 4), (1, True, 5), (2, False, 7)]:
        ranks(size).run(train_job, PartlyFrozen(asleep=asleep), tmp_path, backend, steps=steps)
    assert distance(weights(tmp_path), plain_with_a_pause()) < 1e-5


@pytest.mark.parametrize("kind", [habits.Teacher, habits.FreezeOnce, habits.OneCycle], ids=test_habits.named)
def test_what_the_task_changed_moves_to_another_layout(ranks, tmp_path, kind):
    ranks(2).run(test_habits.train, kind, tmp_path, "zero3", stop_at_step=3)
    ranks(1).run(test_habits.train, kind, tmp_path, "ddp", stop_at_step=4)
    ranks(2).run(test_habits.train, kind, tmp_path, "fsdp")
    test_habits.assert_plain(kind, tmp_path)


def train_with_a_sharded_teacher(folder, backend):
    from scaletrain.models import building as models

    large, models._LARGE = models._LARGE, 0
    try:
        test_habits.train_with_a_resume(habits.Teacher, folder, backend, backend)
    finally:
        models._LARGE = large


@pytest.mark.parametrize("backend", ["fsdp", "zero3"])
def test_a_sharded_teacher_follows_and_is_saved(ranks, tmp_path, backend):
    ranks(2).run(train_with_a_sharded_teacher, tmp_path, backend)
    assert "frozen and sharded" in ranks(2).output
    test_habits.assert_plain(habits.Teacher, tmp_path)


def test_an_unchanged_frozen_model_stays_out_of_checkpoints(tmp_path):
    train_job(jobs.Gan(), tmp_path, steps=2)
    assert not [key for key in stored(newest(tmp_path))[1] if key.startswith("teacher/")]


@pytest.mark.parametrize("kind", [habits.CountInTheGroup, habits.DecayInStepHooks], ids=named)
def test_a_step_counts_once_on_many_partitions(ranks, tmp_path, kind):
    zero = {"name": "zero3", "deepspeed_config": {"zero_optimization": {"stage": 3, "sub_group_size": 50}}}
    ranks(2).run(test_habits.train_with_a_resume, kind, tmp_path, zero, zero)
    test_habits.assert_plain(kind, tmp_path)
    assert ("calls its step hooks for each" in ranks(2).output) == (kind is habits.DecayInStepHooks)


def test_ddp_zero1_takes_a_hook_on_the_model_before_the_step_but_not_after(ranks, tmp_path):
    ranks(2).run(test_habits.train, habits.ClipInAStepHook, tmp_path / "before", "ddp-zero1")
    test_habits.assert_plain(habits.ClipInAStepHook, tmp_path / "before")
    error = refusal(ranks(1), test_habits.train, habits.ClampInAStepHook, tmp_path / "after", "ddp-zero1")
    assert "uses a model's own" in error


def written_masters(folder, backend):
    seen = []

    class Shrinking(JobTask):
        def train_step(self, step):
            for parameter in step.models["net"].parameters():
                parameter.data.mul_(0.999)
            seen.append(step.index)

    train_job(jobs.Regression(), folder, {"name": backend, "half_weights": True}, task=Shrinking, precision="bf16")
    return len(seen)


@pytest.mark.parametrize("backend", ["fsdp", "zero3"])
def test_a_write_reaches_the_exact_weights_behind_16_bit_copies(ranks, tmp_path, backend):
    steps, _ = ranks(2).run(written_masters, tmp_path, backend)
    expected = {
        f"net/{key}": value * 0.999**steps for key, value in jobs.Regression().build()["net"].state_dict().items()
    }
    assert distance(weights(tmp_path), expected) < 1e-6


def test_a_write_to_16_bit_copies_on_zero2_names_the_fix(ranks, tmp_path):
    assert "half_weights to false" in str(ranks(1).attempt(written_masters, tmp_path, "zero2")[0].error)


class ByRank(habits.Habit):
    def after(self, step):
        self.net[1].up.weight.data.add_(torch.distributed.get_rank() + 1)


class ReadOnOneRank(habits.Habit):
    def after(self, step):
        if torch.distributed.get_rank() == 0:
            self.net[1].up.weight.norm()


class RateByRank(habits.EditGroupsOnce):
    def before(self, step):
        self.own.param_groups[0]["lr"] = 0.1 / (1 + torch.distributed.get_rank())


@pytest.mark.parametrize(
    ("kind", "backend", "message"),
    [
        (ByRank, "zero2", "different values on different ranks"),
        (ByRank, "fsdp", "different values on different ranks"),
        (ReadOnOneRank, "zero3", "rank 0 reads net/1.up.weight, while rank 1 ends its step"),
        (habits.DecayThroughTheGroups, "ddp-zero1", "different paths: rank 0 changes net/"),
        (RateByRank, "fsdp", "disagree on lr in group 0"),
    ],
    ids=test_habits.named,
)
def test_changes_that_differ_between_ranks(ranks, tmp_path, kind, backend, message):
    assert message in refusal(ranks(2), test_habits.train, kind, tmp_path, backend)


class Toggling(jobs.Gan):
    """As pix2pix does."""

    def generator_loss(self, models, batch, cache):
        models["d"].requires_grad_(False)
        return super().generator_loss(models, batch, cache)

    def critic_loss(self, models, batch, cache):
        models["d"].requires_grad_(True)
        return super().critic_loss(models, batch, cache)


class Thawing(jobs.Gan):
    """The plain loop clears the gradient that the critic gets from the generator's loss."""

    def generator_loss(self, models, batch, cache):
        models["d"].requires_grad_(True)
        return super().generator_loss(models, batch, cache)


@pytest.mark.parametrize(
    ("job", "backend"),
    [*((Toggling(), backend) for backend in ENGINES), (Thawing(), "ddp"), (Thawing(), "fsdp")],
    ids=named,
)
def test_a_gan_that_sets_requires_grad_itself(ranks, tmp_path, job, backend):
    ranks(2).run(train_job, job, tmp_path, backend)
    assert_parity(job, tmp_path)


@pytest.mark.parametrize("backend", ["zero2", "zero3"])
def test_zero_refuses_a_loss_that_thaws_another_optimizers_model(ranks, tmp_path, backend):
    assert "A loss thaws d/" in str(ranks(1).attempt(train_job, Thawing(), tmp_path, backend)[0].error)


class PenaltyBeforeTheUpdate(habits.Habit):
    def before(self, step):
        (0.01 * sum(parameter.abs().sum() for parameter in self.net.parameters())).backward()


def test_a_backward_before_the_update_adds_to_it_on_ddp(ranks, tmp_path):
    ranks(2).run(test_habits.train, PenaltyBeforeTheUpdate, tmp_path, "ddp")
    test_habits.assert_plain(habits.Penalty, tmp_path)


class Noisy(habits.Habit):
    def prepare(self):
        self.net[1].up.weight.register_hook(lambda gradient: gradient + random.random() * torch.randn_like(gradient))


def test_noise_in_a_hook_is_the_same_on_any_layout(ranks, tmp_path):
    ranks(2).run(test_habits.train, Noisy, tmp_path / "two", "fsdp")
    test_habits.train(Noisy, tmp_path / "one", "ddp", micro_batch_size=7)
    assert distance(weights(tmp_path / "one"), weights(tmp_path / "two")) < 1e-5


@pytest.mark.parametrize("during", [False, True])
def test_a_copy_computes_with_its_own_weights_under_activation_checkpointing(tmp_path, during):
    net, copies = jobs.stack(4, 3), []

    class Own(Toy):
        def models(self):
            return {"net": net}

        def train_step(self, step):
            copies.append(copy.deepcopy(net))
            super().train_step(step)

    train(tmp_path, Own, activation_checkpointing=True)
    twin, fresh, inputs = copies[-1] if during else copy.deepcopy(net), jobs.stack(4, 3), torch.randn(2, 4)
    twin.load_state_dict(fresh.state_dict())
    assert torch.equal(twin(inputs), fresh(inputs))
    assert not any("forward" in vars(module) for module in net.modules())


def test_torch_is_left_as_it_was(ranks, tmp_path):
    assert ranks(2).run(patches_left, tmp_path) == [[], []]


def patches_left(folder):
    before = [dict(vars(kind)) for kind in (torch.Tensor, nn.Parameter)]
    test_habits.train(habits.MaskHook, folder, "zero3", steps=1)
    after = [vars(kind) for kind in (torch.Tensor, nn.Parameter)]
    return [key for old, new in zip(before, after, strict=True) for key in new if old.get(key) is not new[key]]


def live_bytes_after_each_run(folder, backend):
    class Wide(Toy):
        def models(self):
            return {"net": lambda: network(2000)}

    sizes = []
    for turn in range(3):
        train(folder / str(turn), Wide, backend=backend, steps=2)
        gc.collect()
        tensors = [own for own in gc.get_objects() if issubclass(type(own), torch.Tensor)]
        sizes.append(sum(tensor.nbytes for tensor in tensors if tensor.layout == torch.strided))
    return sizes


@pytest.mark.parametrize("backend", thinned(["zero1", "zero2", "zero3"], ["zero2", "zero3"]))
def test_a_run_leaves_no_tensors_behind(ranks, tmp_path, backend):
    for _, second, third in ranks(2).run(live_bytes_after_each_run, tmp_path, backend):
        assert third <= second


def test_steps_and_losses_know_where_they_are(tmp_path):
    seen = []

    class Asking(Toy):
        def train_step(self, step):
            step.log(width=step.models["net"][0].out_features, twice=torch.tensor(2.0) * step.index)
            seen.append((step.epoch, step.total_steps))
            super().train_step(step)

        def loss(self, batch, ctx):
            ctx.log(left=ctx.total_steps - ctx.step, passes=ctx.epoch)
            return super().loss(batch, ctx)

    train(tmp_path, Asking, steps=None, epochs=2)
    assert seen == [(0, 6)] * 3 + [(1, 6)] * 3
    logged = [(row["width"], row["twice"], row["net/left"], row["net/passes"]) for row in rows(tmp_path)]
    assert logged == [pytest.approx((6, 2 * step, 6 - step, step // 3)) for step in range(6)]


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def clip_too_late(self, step):
    step.update("net", self.loss)
    nn.utils.clip_grad_norm_(step.models["net"].parameters(), 1.0)


def late_average(self, step):
    net = step.models["net"]
    net.center = 0.9 * getattr(net, "center", torch.ones(3))
    step.update("net", self.loss)


def switch_beside_a_cache(self, step):
    if step.index == 0:
        step.models["net"][0].in_features, step.models["net"][0].table = 9, torch.ones(3)
    step.update("net", self.loss)


def hook_once(self, step):
    if step.index == 0:
        step.models["net"][0].register_forward_hook(lambda layer, inputs, output: F.relu(output))
    step.update("net", self.loss)


def other_activation_from(first, last):
    def train_step(self, step):
        if first <= step.index <= last:
            step.models["net"][1] = nn.Sigmoid()
        step.update("net", self.loss)

    return train_step


def other_forward_once(self, step):
    if step.index == 0:
        step.models["net"][1].forward = torch.sigmoid
    step.update("net", self.loss)


@pytest.mark.parametrize(
    ("methods", "words"),
    [
        ({"train_step": other_activation_from(0, 0)}, ["or functions of net/ during", "layers of net/ are not those"]),
        ({"train_step": other_forward_once}, ["functions of net/1 during", "layers of net/1 are not those"]),
        ({"train_step": clip_too_late}, ["reads a parameter's .grad"]),
        ({"train_step": hook_once}, ["has added or removed hooks on net/0", "hooks on net/0 are not those"]),
        ({"models": lambda self: {"net": Counting}}, ["changes the buffer calls of a Counting"]),
        ({"train_step": late_average}, ["net/center was made during the run and keeps changing"]),
        ({"train_step": switch_beside_a_cache}, ["net/0.in_features = 9 from before the save is not restored"]),
        ({}, []),
    ],
)
def test_what_can_only_be_warned_of(tmp_path, capsys, methods, words):
    task = type("Variant", (Toy,), methods)
    train(tmp_path, task, stop_at_step=3)
    train(tmp_path, task)
    output = "".join(capsys.readouterr())
    assert all(word in output for word in words) and ("warning" in output.lower()) == bool(words)


@pytest.mark.parametrize("addition", [nn.Parameter(torch.ones(1)), nn.Linear(1, 1)], ids=["parameter", "layer"])
def test_a_parameter_that_no_resume_would_build_is_warned_of(tmp_path, capsys, addition):
    class Growing(Toy):
        def train_step(self, step):
            step.update("net", self.loss)
            step.models["net"][0].late = addition

    train(tmp_path, Growing, steps=1)
    assert "parameters or functions of net/0 during" in capsys.readouterr().err


def test_a_resume_that_replaces_the_layer_again_is_exact(tmp_path, capsys):
    task = type("Variant", (Toy,), {"train_step": other_activation_from(1, 9)})
    train(tmp_path / "whole", task)
    train(tmp_path / "resumed", task, stop_at_step=3)
    train(tmp_path / "resumed", task)
    assert "not exact" not in capsys.readouterr().err
    assert distance(weights(tmp_path / "whole"), weights(tmp_path / "resumed")) == 0


class Generating(jobs.Regression):
    def loss(self, models, batch, cache):
        with torch.no_grad():
            for _ in range(1 + torch.distributed.get_rank()):
                models["net"](batch["z"])
        return super().loss(models, batch, cache)


def test_generating_in_a_loss_names_synced_gpus(ranks, tmp_path):
    assert "synced_gpus=True" in refusal(ranks(2), train_job, Generating(), tmp_path, "zero3")


def test_a_new_rate_in_the_config_wins_over_the_tasks_earlier_one(tmp_path, capsys):
    class Own(Toy):
        def optimizer(self, name, groups):
            self.own = torch.optim.SGD(groups)
            return self.own

        def train_step(self, step):
            if step.index == 1:
                self.own.param_groups[0]["lr"] = 0.001
            super().train_step(step)

    assert train(tmp_path, Own, steps=3).metrics["net/lr"] == 0.001
    assert train(tmp_path, Own, steps=4).metrics["net/lr"] == 0.001
    assert train(tmp_path, Own, steps=5, optimizer={"lr": 0.02}).metrics["net/lr"] == 0.02
    assert "the 0.001 that the run had reached is dropped" in "".join(capsys.readouterr())


def test_a_scheduler_that_no_checkpoint_would_hold_is_refused(tmp_path):
    hidden = []

    class Own(Toy):
        def optimizer(self, name, groups):
            optimizer = torch.optim.SGD(groups)
            hidden.append(torch.optim.lr_scheduler.StepLR(optimizer, 2))
            return optimizer

    with pytest.raises(st.UsageError, match="keep it as an attribute of the task"):
        train(tmp_path, Own)


def test_a_backward_in_an_evaluation_reaches_no_update(tmp_path):
    class Saliency(Toy):
        def evaluate(self, ev):
            with torch.enable_grad():
                ev.models["net"](torch.ones(1, 4)).sum().backward()

    train(tmp_path / "with", Saliency, eval={"every_steps": 2})
    train(tmp_path / "without")
    assert distance(weights(tmp_path / "with"), weights(tmp_path / "without")) == 0


def test_a_model_cannot_be_replaced(tmp_path):
    class Replacing(Toy):
        def train_step(self, step):
            step.models["net"] = network()

    with pytest.raises(st.UsageError, match="load_state_dict"):
        train(tmp_path, Replacing)


class WatchedOnOneRank(habits.Habit):
    def prepare(self):
        if torch.distributed.get_rank() == 0:
            self.net[0].weight.register_hook(lambda gradient: print(gradient.norm()))


def test_a_hook_that_only_looks_may_be_on_one_rank_of_ddp(ranks, tmp_path):
    ranks(3).run(test_habits.train, WatchedOnOneRank, tmp_path, "ddp")
    test_habits.assert_plain(habits.Habit, tmp_path)


@pytest.mark.parametrize("size", [6, 1021, 3000, 5000])
def test_a_checksum_follows_the_order_of_rows(size):
    values = (torch.rand(4, size, generator=torch.Generator().manual_seed(0)) > 0.5).float()
    orders = [values[list(order)] for order in permutations(range(4))]
    assert len({checksum(tensor) for tensor in [*orders, -values]}) == 25


class Merging(nn.Linear):
    """As loralib's layers, it adds its adapter to its weight for as long as it is in eval mode."""

    def __init__(self):
        super().__init__(4, 3)
        self.weight.requires_grad = False
        self.adapter, self.merged = nn.Parameter(torch.zeros(3, 4)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += (-1 if mode else 1) * self.adapter.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.adapter.T)


class Merged(Toy):
    def models(self):
        return {"net": Merging}


@pytest.mark.parametrize("backend", thinned(ENGINES, ["fsdp", "zero3"]))
def test_a_modules_own_train_method_is_called_after_an_evaluation(ranks, tmp_path, backend):
    ranks(2).run(train, tmp_path / "often", Merged, backend=backend, eval={"every_steps": 2})
    train(tmp_path / "once", Merged)
    assert distance(weights(tmp_path / "often"), weights(tmp_path / "once")) < 1e-5
    assert rows(tmp_path / "often")[-1]["val/loss"] == pytest.approx(rows(tmp_path / "once")[-1]["val/loss"], rel=1e-5)
