"""What a task can say, and what a mistake in one says back."""

import json
import math
import random
from collections import UserDict

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from thinning import thinned
from torch import nn

import jobs
import scaletrain as st
from harness import checkpoints, distance, rows, train_job, weights, whole_rows
from ranks import BACKENDS
from toy import PerExample, Toy, examples, network, train, variant


def test_a_first_run(tmp_path, capsys):
    result = train(tmp_path, steps=25, log={"every_steps": 10}, eval={"every_steps": 20})
    logged, output = rows(tmp_path), capsys.readouterr().out
    assert [(row["step"], "val/loss" in row) for row in logged] == [(10, False), (20, True), (25, True)]
    assert logged[-1].keys() == {
        "step",
        "net/loss",
        "epoch",
        "net/loss_running",
        "net/loss_epoch",
        "total/examples",
        "net/accuracy",
        "net/lr",
        "net/grad_norm",
        "val/loss",
        "val/accuracy",
    }
    assert logged[-1]["val/loss"] < 0.7
    assert result == st.Result(
        25, whole_rows(tmp_path)[-1], tmp_path, tmp_path / "checkpoints/step-00000025", None, False
    )
    assert json.loads((tmp_path / "config.json").read_text())["backend"]["name"] == "ddp"
    for fact in (
        "ddp on 1 rank(s)",
        "51 parameters",
        "8 = 3 per micro-batch x 1 rank(s) x 3 accumulated",
        "step 20/25",
    ):
        assert fact in output
    assert "\r" not in output


def test_epochs_count_the_short_last_batch_as_a_step(tmp_path):
    assert train(tmp_path, steps=None, epochs=2).step == 6
    assert [row["total/examples"] for row in rows(tmp_path)] == [8, 16, 20, 28, 36, 40]


@pytest.mark.parametrize("backend", thinned(BACKENDS, ["ddp", "fsdp", "zero3"]))
def test_validation_counts_each_example_once_and_changes_nothing(ranks, tmp_path, backend):
    ranks(3).run(train, tmp_path / "often", backend=backend, steps=3, eval={"every_steps": 1})
    ranks(1).run(train, tmp_path / "once", steps=3)
    assert distance(weights(tmp_path / "often"), weights(tmp_path / "once")) < 1e-5
    st.load_weights(net := network(), tmp_path / "often")
    batch = torch.utils.data.default_collate(examples(11, seed=1))
    last = rows(tmp_path / "often")[-1]
    assert last["val/loss"] == pytest.approx(F.cross_entropy(net(batch["x"]), batch["y"]).item(), rel=1e-5)
    assert last["val/accuracy"] == pytest.approx((net(batch["x"]).argmax(1) == batch["y"]).float().mean().item())


def test_evaluate_runs_in_eval_mode_and_records_numbers_and_images(tmp_path):
    modes = []

    def evaluate(self, ev):
        modes.append((ev.step, ev.models["net"].training, torch.is_grad_enabled()))
        ev.log(doubled=2 * ev.mean("train", self.loss, name="fit"))
        ev.images("grid", torch.ones(3, 1, 32, 32), columns=2)

    def loss(self, batch, ctx):
        assert ctx.models["net"].training == torch.is_grad_enabled()
        return Toy.loss(self, batch, ctx)

    metrics = train(tmp_path, variant(evaluate=evaluate, loss=loss), eval={"every_steps": 4}).metrics
    assert modes == [(4, False, False), (6, False, False)]
    assert metrics["val/doubled"] == 2 * metrics["train/fit"]
    assert Image.open(tmp_path / "samples/grid-00000006.png").size == (68, 68)


def halving(step, total):
    return 0.5**step


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("constant", [1] * 6),
        ({"warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"type": "linear", "warmup_steps": 2}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"type": "cosine", "min_factor": 0.2}, [0.6 + 0.4 * math.cos(math.pi * step / 6) for step in range(6)]),
        ({"type": "step", "step_size": 2, "gamma": 0.5}, [1, 1, 0.5, 0.5, 0.25, 0.25]),
        ({"type": "MultiStep", "milestones": [3, 4], "warmup_steps": 2}, [0.5, 1, 1, 0.1, 0.01, 0.01]),
        ({"type": "wsd", "warmup_steps": 2, "decay_steps": 3}, [0.5, 1, 1, 1, 2 / 3, 1 / 3]),
        ({"type": f"{__file__}:halving", "warmup_steps": 2}, [0.5, 0.5, 0.25, 0.125, 0.0625, 0.03125]),
        (halving, [0.5**step for step in range(6)]),
    ],
)
def test_schedules(tmp_path, schedule, factors):
    train(tmp_path, optimizer={"lr": 0.01, "schedule": schedule}, stop_at_step=3)
    train(tmp_path, optimizer={"lr": 0.01, "schedule": schedule})
    assert [row["net/lr"] for row in rows(tmp_path)] == pytest.approx([0.01 * factor for factor in factors])


def test_each_optimizer_overrides_the_shared_settings(tmp_path, capsys):
    shared = {"lr": 0.01, "betas": [0.5, 0.9], "clip_norm": 2, "schedule": {"warmup_steps": 10}}
    train_job(jobs.Gan(), tmp_path, steps=10, optimizer=shared, optimizers={"D": {"type": "sgd", "lr": 0.2}})
    assert [row["step"] for row in rows(tmp_path)] == list(range(1, 11))  # two optimizers, and still ten steps
    assert (rows(tmp_path)[4]["g/lr"], rows(tmp_path)[4]["d/lr"]) == pytest.approx((0.005, 0.1))
    output = capsys.readouterr().out
    assert "AdamW, lr 0.01, clipped at 2" in output and "SGD, lr 0.2, clipped at 2" in output


def test_an_optimizer_that_updates_rarely_is_still_logged(tmp_path):
    train_job(jobs.PenaltyGan(), tmp_path, steps=3, log={"every_steps": 3})
    assert "g/loss" in rows(tmp_path)[0]
    only_update = jobs.plain_loop(jobs.PenaltyGan(), steps=3)[1][1]
    assert rows(tmp_path)[0]["g/loss"] == pytest.approx(only_update["g/loss"], rel=1e-4)


class Sign(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1, relative=False):
        super().__init__(params, {"lr": lr, "relative": relative})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                p -= group["lr"] * p.grad.sign() * (p.norm() if group["relative"] else 1)


class Pooled(Sign):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p -= group["lr"] * p.grad / sum(other.grad.norm() for other in group["params"])


def test_an_optimizer_by_import_path_or_from_the_task(ranks, tmp_path):
    ranks(2).run(train, tmp_path / "path", backend="zero2", optimizer={"type": f"{__file__}:Sign", "lr": 0.05})
    own = variant(optimizer=lambda self, name, groups: Sign(groups, lr=99))  # the config's rate wins
    train(tmp_path / "task", own)
    assert distance(weights(tmp_path / "path"), weights(tmp_path / "task")) < 1e-5


def test_forward_noise_depends_on_the_position_alone(tmp_path):
    draws = []

    def loss(self, batch, ctx):
        draws.append((torch.rand(()).item(), random.random()))
        return Toy.loss(self, batch, ctx)

    task = variant(loss=loss, data=lambda self: {"train": examples(16)})
    train(tmp_path / "a", task, steps=2)
    train(tmp_path / "b", task, steps=2, stop_at_step=1)
    train(tmp_path / "b", task, steps=2)
    train(tmp_path / "c", task, steps=2, seed=1)
    assert draws[:6] == draws[6:12] and len({*draws[:6], *draws[12:]}) == 12


def test_a_batch_with_a_count_of_zero_is_skipped_with_a_warning(tmp_path, capsys):
    train(tmp_path, variant(count=lambda self, batch: 0), steps=2)
    assert "step 2: the batch's count is zero" in capsys.readouterr().err
    torch.manual_seed(0)
    assert distance(weights(tmp_path), {f"net/{k}": v for k, v in network().state_dict().items()}) == 0


@pytest.mark.parametrize(("limit", "bad_steps", "last_logged"), [(1, {2}, 2), (2, {0, 2, 3}, 3), (2, {0, 2, 4}, 6)])
def test_a_run_of_nonfinite_gradients_stops_training(tmp_path, limit, bad_steps, last_logged):
    task = variant(
        loss=lambda self, batch, ctx: Toy.loss(self, batch, ctx) * (math.inf if ctx.step in bad_steps else 1)
    )
    if last_logged < 6:
        with pytest.raises(st.ScaletrainError, match=f"step {last_logged + 1}: the gradient of net is non-finite"):
            train(tmp_path, task, nonfinite_limit=limit)
    else:
        train(tmp_path, task, nonfinite_limit=limit)
    assert rows(tmp_path)[-1]["step"] == last_logged
    assert "NaN" not in (text := (tmp_path / "metrics.jsonl").read_text()) and "Infinity" not in text


class Centering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        return x - self.mean


def test_a_skipped_update_leaves_running_statistics_finite(tmp_path):
    def loss(self, batch, ctx):
        return ctx.models["net"](batch["x"] * (math.nan if ctx.step == 1 else 1)).square().mean()

    task = variant(models=lambda self: {"net": nn.Sequential(Centering(), network(), nn.BatchNorm1d(3))}, loss=loss)
    assert math.isfinite(train(tmp_path, task, micro_batch_size=4).metrics["val/loss"])


def test_a_loss_may_change_its_batch(tmp_path):
    seen = []

    def loss(self, batch, ctx):
        seen.append(batch["x"].sum().item())
        return ctx.models["net"](batch.pop("x").mul_(2)).square().mean()

    def train_step(self, step):
        step.update("net", self.loss)
        step.update("net", self.loss)

    data = st.Data(examples(3), collate=lambda some: UserDict(torch.utils.data.default_collate(some)))
    train(tmp_path, variant(loss=loss, train_step=train_step, data=lambda self: {"train": data}), steps=1)
    assert seen[0] == seen[1]


def test_a_parameter_outside_the_models_gets_a_warning(tmp_path, capsys):
    (task := Toy()).temperature = nn.Parameter(torch.ones(()))
    train(tmp_path, task, steps=1)
    assert "self.temperature is in none of the task's models" in capsys.readouterr().err


def test_auto_precision_says_what_it_chose(tmp_path, capsys):
    train(tmp_path, precision="auto", steps=1)
    native = torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    assert f"{'bf16' if native else 'fp32'} (auto)" in capsys.readouterr().out


def test_a_16_bit_model_gets_fp32_master_weights(tmp_path):
    train(tmp_path, variant(models=lambda self: {"net": network().bfloat16()}), precision="bf16")
    assert {tensor.dtype for tensor in weights(tmp_path).values()} == {torch.float32}
    assert not any(torch.equal(tensor, tensor.bfloat16().float()) for tensor in weights(tmp_path).values())


def model(**options):
    return variant(models=lambda self: {"net": st.Model(network, **options)})


def thawing():
    net = network()
    net[0].requires_grad_(False)

    def train_step(self, step):
        net.requires_grad_(True)
        step.update("net", self.loss)

    return variant(models=lambda self: {"net": net}, train_step=train_step)


def by_dimensions(self, name, groups):
    split = [[p for p in groups[0]["params"] if (p.ndim > 1) == matrices] for matrices in (True, False)]
    return Sign([{"params": tensors} for tensors in split if tensors])


def sharing():
    net = network()
    return variant(models=lambda self: {"net": net, "other": nn.Sequential(net[0])})


@pytest.mark.parametrize(
    ("task", "changes", "message"),
    [
        (None, {"task": "nowhere.py:Toy"}, "there is no file 'nowhere.py'"),
        (None, {"task": "no.such.module:Toy"}, "can't import no.such.module: ModuleNotFoundError"),
        (None, {"task": "toy:Toi"}, "toy has no 'Toi'. Did you mean 'Toy'"),
        (None, {"task": "toy:network"}, "not a subclass of st.Task"),
        (None, {"task": None}, "task: this key is required"),
        (None, {"task_args": {"widht": 3}}, "'task_args.widht' for Toy. Did you mean 'width'"),
        (None, {"task_args": {"width": "wide"}}, "task_args.width: should be a valid integer"),
        (None, {"task_args": {"size": 0}}, "dataset 'train' is empty"),
        (None, {"optimizers": {"nett": {"lr": 1}}}, "optimizers.nett: no trained model .* Did you mean 'net'"),
        (None, {"optimizer": {"type": "AdamV"}}, "torch.optim has no 'AdamV'. Did you mean"),
        (None, {"optimizer": {"weight_decy": 0}}, "'optimizer.weight_decy' for AdamW. Did you mean 'weight_decay'"),
        (None, {"optimizer": {"clip_nrom": 1}}, "Did you mean 'clip_norm'"),
        (None, {"optimizer": {"weight_decy": 0}, "optimizers": {"net": {"type": "SGD"}}}, "'optimizer.weight_decy'"),
        (None, {"optimizer": {"amsgrad": "false"}}, "optimizer.amsgrad: should be true or false"),
        (None, {"optimizer": {"betas": [2, 0.9]}}, "Invalid beta"),
        (None, {"optimizer": {"type": "LBFGS"}}, "fails a trial step"),
        (None, {"optimizer": {"groups": [{"match": "bias"}]}}, "'bias' matches no trainable parameter"),
        (None, {"optimizer": {"type": f"{__file__}:Pooled"}, "backend": "ddp-zero1"}, "keeps state across parameters"),
        (None, {"weights": {"nett": "x.pt"}}, "weights.nett: no model has that name"),
        (PerExample, {}, r"PerExample.loss\(\) should return a scalar tensor.* shape \(3,\)"),
        (variant(loss=lambda self, batch, ctx: None), {}, "but it returned None"),
        (variant(loss=lambda self, batch, ctx: Toy.loss(self, batch, ctx).detach()), {}, "doesn't depend on any"),
        (variant(loss=lambda self, batch, ctx: ctx.models["nett"]), {}, "no model 'nett'. Did you mean 'net'"),
        (variant(loss=lambda self, batch, ctx: ctx.log(x=batch["x"])), {}, "takes one number"),
        (variant(loss=st.Task.loss), {}, "needs a loss"),
        (variant(count=lambda self, batch: -1), {}, "a count from 0 up"),
        (variant(train_step=lambda self, step: step.update("d", self.loss)), {}, "no such optimizer"),
        (variant(data=lambda self: {"training": [1]}), {}, 'a set named "train"'),
        (variant(data=lambda self: {"train": 1}), {}, "needs len"),
        (variant(data=lambda self: {"train": st.Data([1], drop_last=True)}), {}, "drop_last leaves no batch"),
        (variant(data=lambda self: {"train": [torch.ones(1), torch.ones(2)]}), {}, "collate=fn"),
        (variant(data=lambda self: {"train": [None]}), {"loader": {"workers": 1}}, "^Examples can't be stacked"),
        (variant(data=None), {"optimizer": {"momentum": 0.9}}, "'optimizer.momentum' for AdamW"),
        (variant(models=lambda self: {"a/b": network}), {}, "can't name a model"),
        (variant(models=lambda self: {"net": lambda: 3}), {}, "should be an nn.Module"),
        (variant(models=lambda self: {"net": nn.LazyLinear(3)}), {}, "has no shape yet"),
        (variant(models=lambda self: {"net": nn.Linear(4, 3)}), {"activation_checkpointing": True}, "found no blocks"),
        (variant(optimizer=lambda self, name, groups: Sign(network().parameters())), {}, "exactly the groups"),
        (variant(optimizer=by_dimensions), {}, "exactly the groups"),
        (variant(state_dict=lambda self: {"f": print}), {}, r"state_dict\(\)\['f'\] is a builtin"),
        (model(frozen=True), {}, "nothing to train"),
        (model(blocks=[nn.Conv2d]), {}, "blocks names Conv2d"),
        (model(parts={"a": ["0"]}), {}, "No part of the model 'net' holds 2.weight"),
        (model(parts={"a": ["0", "2"], "b": ["2"]}), {}, "may belong to one only"),
        (model(parts={"a": ["0", "3"]}), {}, "names '3'"),
        (thawing(), {}, "net/0.weight was frozen when the run began"),
        (sharing(), {}, "share the parameter"),
    ],
)
def test_mistakes_are_named_before_any_step(tmp_path, task, changes, message):
    with pytest.raises(st.UsageError, match=message):
        train(tmp_path, task, **changes)
    assert not (tmp_path / "checkpoints").exists() or not checkpoints(tmp_path)
