"""A model with `follows` moves as a plain loop moves a momentum teacher, and is sharded, saved and exported."""

import copy
import math
from functools import cache
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from thinning import thinned
from torch import nn

import jobs
import scaletrain as st
from harness import config_for, distance, examples_in, newest, rows, stored, weights
from jobs import BATCH, SGD, STEPS
from ranks import BACKENDS, ENGINES
from scaletrain.cli import main

JOB = jobs.Job()
EXAMPLES = JOB.examples()


class Encoder(nn.Module):
    """With odd sizes, and a tied, a frozen and a scalar parameter."""

    def __init__(self):
        super().__init__()
        self.body = jobs.stack(5, 5)
        self.body[1].norm.requires_grad_(False)
        self.first, self.second = nn.Linear(5, 5), nn.Linear(5, 5)
        self.second.weight = self.first.weight
        self.gain = nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        return self.gain * self.second(torch.tanh(self.first(self.body(x))))


def student():
    torch.manual_seed(1)
    return nn.ModuleDict({"encoder": Encoder(), "predictor": nn.Linear(5, 5)})


def rising(step, total_steps):
    return 1 - 0.3 * (1 + math.cos(math.pi * step / total_steps)) / 2


def every_other_step(step, total_steps):
    return float(step % 2 == 0)


def byol_loss(online, target, batch):
    predicted = online["predictor"](online["encoder"](batch["x"]))
    return F.mse_loss(predicted.float(), target(batch["z"]).float() + batch["x"])


class Byol(st.Task):
    """In step 3 only the predictor is updated, so the teacher stays."""

    def __init__(self, **teacher):
        self.teacher = {"follows": "student.encoder", "momentum": rising} | teacher

    def models(self):
        parts = {"body": ["encoder"], "top": ["predictor"]}
        return {"teacher": st.Model(Encoder, **self.teacher), "student": st.Model(student, parts=parts)}

    def data(self):
        return {"train": st.Data(EXAMPLES, shuffle=False), "val": EXAMPLES[:5]}

    def loss(self, batch, ctx):
        return byol_loss(ctx.models["student"], ctx.models["teacher"], batch)

    def train_step(self, step):
        step.update("top" if step.index == 2 else ["body", "top"], self.loss)


def batch_at(step):
    start = step % math.ceil(len(EXAMPLES) / BATCH) * BATCH
    return JOB.collate(EXAMPLES[start : start + BATCH])


def sgd(module):
    return torch.optim.SGD(module.parameters(), **{key: value for key, value in SGD.items() if key != "type"})


def by_name(**models):
    return {f"{name}/{key}": value for name, model in models.items() for key, value in model.state_dict().items()}


@cache
def plain_byol(momentum=rising, teachers_seed=None):
    online = student()
    target = copy.deepcopy(online["encoder"])
    if teachers_seed:
        torch.manual_seed(teachers_seed)
        target = Encoder()
    target.requires_grad_(False)
    body, top = sgd(online["encoder"]), sgd(online["predictor"])
    for step in range(STEPS):
        online.zero_grad()
        byol_loss(online, target, batch_at(step)).backward()
        top.step()
        if step != 2:
            body.step()
            kept = momentum(step, STEPS) if callable(momentum) else momentum
            for slow, fast in zip(target.parameters(), online["encoder"].parameters(), strict=True):
                slow.data = kept * slow.data + (1 - kept) * fast.data
    with torch.no_grad():
        return by_name(student=online, teacher=target), byol_loss(online, target, JOB.collate(EXAMPLES[:5])).item()


def train(task, folder, backend="ddp", **changes):
    st.train(config_for(JOB, folder, backend, **changes), task)


def assert_plain(folder, **options):
    expected, validation_loss = plain_byol(**options)
    print(f"gap {distance(weights(folder), expected):.1e}")
    assert distance(weights(folder), expected) < 1e-5
    assert rows(folder)[-1]["val/loss"] == pytest.approx(validation_loss, rel=1e-4)


def test_the_reference_teacher_moves_and_lags():
    final, _ = plain_byol()
    teacher = final["teacher/first.bias"]
    assert (teacher - student()["encoder"].first.bias).abs().max() > 1e-3
    assert (teacher - final["student/encoder.first.bias"]).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("backend", "size"), thinned(product(BACKENDS, [1, 2, 3]), [("ddp", 1), ("zero2", 3), ("fsdp-offload", 2)])
)
def test_a_teacher_ends_where_a_plain_loops_does(ranks, tmp_path, backend, size):
    ranks(size).run(train, Byol(), tmp_path, backend)
    assert_plain(tmp_path)
    sharded = ("fsdp" in backend or "hsdp" in backend or "zero3" in backend) and (size > 1 or "offload" in backend)
    assert ("following student.encoder and sharded" in ranks(size).output) == sharded


@pytest.mark.parametrize(
    ("momentum", "backend"),
    thinned(product([0, 0.9, 1, every_other_step], ["zero3", "fsdp"]), [(every_other_step, "fsdp")]),
)
def test_averages_and_copies(ranks, tmp_path, backend, momentum):
    ranks(2).run(train, Byol(momentum=momentum), tmp_path, backend, activation_checkpointing=True, gather_once=True)
    assert_plain(tmp_path, momentum=momentum)


@pytest.mark.parametrize(
    ("first", "second"), thinned(product(["zero3", "ddp"], ["zero2", "fsdp", "zero3-offload"]), [("zero3", "fsdp")])
)
def test_a_resume_on_another_layout(ranks, tmp_path, first, second):
    ranks(3).run(train, Byol(), tmp_path, first, stop_at_step=2, ema={"evaluate": False})
    ranks(2).run(train, Byol(), tmp_path, second)
    assert_plain(tmp_path)


@pytest.mark.parametrize(
    ("backend", "meta"), thinned(product(["zero3", "ddp", "fsdp"], [True, False]), [("fsdp", True)])
)
def test_its_own_weights_and_the_meta_device(ranks, tmp_path, backend, meta):
    torch.manual_seed(7)
    torch.save(Encoder().state_dict(), tmp_path / "first.pt")
    ranks(2).run(train, Byol(weights=tmp_path / "first.pt", meta=meta), tmp_path / "own", backend)
    assert_plain(tmp_path / "own", teachers_seed=7)
    ranks(2).run(train, Byol(meta=meta), tmp_path / "copy", backend)
    assert_plain(tmp_path / "copy")


@pytest.mark.full
@pytest.mark.parametrize("backend", ["fsdp", "zero2", "zero3"])
def test_beside_branching(ranks, tmp_path, backend):
    ranks(2).run(train, Byol(branching=True), tmp_path, backend)
    assert_plain(tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("backend", ["ddp", "fsdp"])
def test_compiled(ranks, tmp_path, backend):
    ranks(2).run(train, Byol(), tmp_path, backend, compile=True)
    assert_plain(tmp_path)


@pytest.mark.parametrize("backend", thinned(["fsdp", "zero1", "zero2", "zero3", "zero2-offload"], ["zero2"]))
def test_it_averages_the_fp32_masters(ranks, tmp_path, backend):
    """A copy of 16-bit working weights would be off by their rounding."""
    backend = {"name": backend, "half_weights": True}
    ranks(2).run(train, Byol(momentum=0), tmp_path, backend, precision="bf16")
    assert "bf16 working weights" in ranks(2).output
    saved = weights(tmp_path)
    for key in Encoder().state_dict():
        assert torch.equal(saved[f"teacher/{key}"], saved[f"student/encoder.{key}"]), key


class Measured(Byol):
    def train_step(self, step):
        super().train_step(step)
        (teacher,) = step._module.models.teachers
        self.held = sum(piece.view.numel() for piece in teacher.pieces())


def held_share(folder, backend):
    task = Measured()
    train(task, folder, backend, steps=1)
    return task.held / sum(parameter.numel() for parameter in Encoder().parameters())


@pytest.mark.parametrize("backend", ["fsdp", "zero3"])
def test_each_rank_holds_its_share(ranks, tmp_path, backend):
    assert all(0.4 < share < 0.6 for share in ranks(2).run(held_share, tmp_path, backend))


def test_it_is_exported_and_evaluated_from_a_checkpoint(ranks, tmp_path):
    ranks(2).run(train, Byol(), tmp_path / "run", "fsdp", ema={"evaluate": False})
    expected, validation_loss = plain_byol()
    assert list(stored(newest(tmp_path / "run"))[0]["optimizers"]) == ["body", "top"]
    for number, flags in enumerate([[], ["--model", "teacher"]]):
        assert main(["export", str(tmp_path / "run"), str(tmp_path / str(number)), *flags]) == 0
        teacher = Encoder()
        st.load_weights(teacher, tmp_path / str(number), model="teacher")
        assert distance(by_name(teacher=teacher), {k: v for k, v in expected.items() if "teacher" in k}) < 1e-5
    metrics = ranks(1).run(st.evaluate, config_for(JOB, tmp_path / "run"), Byol())[0]
    assert metrics["val/loss"] == pytest.approx(validation_loss, rel=1e-4)


@pytest.mark.slow
def test_the_plan_counts_it(tmp_path):
    report = st.plan(config_for(JOB, tmp_path), Byol(), ranks=2)
    alone = st.plan(config_for(JOB, tmp_path), Byol(follows=None, momentum=None, frozen=True), ranks=2)
    size = 4 * sum(parameter.numel() for parameter in Encoder().parameters())
    assert report["ddp"]["state_bytes"] == alone["ddp"]["state_bytes"]
    assert report["ddp"]["checkpoint_bytes"] == alone["ddp"]["checkpoint_bytes"] + size
    assert report["fsdp"]["state_bytes"] == pytest.approx(alone["fsdp"]["state_bytes"] - size / 2, abs=1)


@pytest.mark.slow
@pytest.mark.full
def test_verify_passes_it_with_a_scheduler_and_a_joint_clip(tmp_path):
    settings = SGD | {"schedule": {"type": "OneCycleLR", "max_lr": 0.1}}
    config = config_for(JOB, tmp_path, optimizer=settings, clip_norm=0.5)
    assert st.verify(config, Byol(), backends=["zero3"], steps=4)["passed"]


def normalised(predictor):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7, eps=0.1), nn.Linear(7, 5), *[nn.Linear(5, 5)] * predictor)


def distillation_loss(online, target, batch):
    return F.mse_loss(online(batch["x"]), target(batch["z"]) + batch["x"])


class Normalised(st.Task):
    """The teacher has no predictor, and no blocks."""

    def __init__(self, training):
        self.training = training

    def models(self):
        teacher = st.Model(normalised(False).train(self.training), follows="student", momentum=0.8, blocks=[])
        return {"student": normalised(True), "teacher": teacher}

    def data(self):
        return {"train": st.Data(EXAMPLES, shuffle=False), "val": EXAMPLES[:5]}

    def loss(self, batch, ctx):
        return distillation_loss(ctx.models["student"], ctx.models["teacher"], batch)


@pytest.mark.parametrize(
    ("backend", "training"), thinned(product(ENGINES, [True, False]), [("ddp", True), ("ddp", False)])
)
def test_buffers_follow_in_eval_mode_and_are_its_own_in_training_mode(ranks, tmp_path, backend, training):
    online, target = normalised(True), normalised(False).train(training).requires_grad_(False)
    optimizer = sgd(online)
    for step in range(STEPS):
        optimizer.zero_grad()
        distillation_loss(online, target, batch_at(step)).backward()
        optimizer.step()
        for key, slow in dict(target.named_parameters()).items() if training else target.state_dict().items():
            fast = online.state_dict()[key]
            slow.copy_(0.8 * slow + 0.2 * fast if slow.is_floating_point() else fast)
    validation_loss = distillation_loss(online.eval(), target.eval(), JOB.collate(EXAMPLES[:5])).item()

    settings = {"sync_batchnorm": True, "micro_batch_size": None}
    ranks(3).run(train, Normalised(training), tmp_path, backend, stop_at_step=4, **settings)
    ranks(2).run(train, Normalised(training), tmp_path, backend, **settings)
    assert distance(weights(tmp_path), by_name(student=online, teacher=target)) < 1e-5
    assert rows(tmp_path)[-1]["val/loss"] == pytest.approx(validation_loss, rel=1e-4)


def test_its_exported_adapter_has_what_moved_in_the_base(tmp_path):
    import peft

    def adapted():
        module = peft.get_peft_model(normalised(False), peft.LoraConfig(target_modules=["0"], r=2))
        module.base_model.model[2].requires_grad_(True)
        return module

    task = Normalised(False)
    task.models = lambda: {
        "student": adapted,
        "teacher": st.Model(adapted, follows="student", momentum=0.5, frozen=True),
    }
    train(task, tmp_path / "run", micro_batch_size=None)
    assert main(["export", str(tmp_path / "run"), str(tmp_path)]) == 0
    saved, x = adapted().eval(), batch_at(0)["x"]
    st.load_weights(saved, tmp_path / "run", model="teacher")
    assert (saved(x) - adapted().eval()(x)).abs().max() > 0.01
    torch.testing.assert_close(peft.PeftModel.from_pretrained(normalised(False), tmp_path / "teacher")(x), saved(x))


class Overflowing(Byol):
    def loss(self, batch, ctx):
        return super().loss(batch, ctx) * (math.nan if ctx.step else 1)


def test_a_skipped_update_leaves_it_alone(tmp_path):
    train(Overflowing(momentum=0.5), tmp_path / "one", steps=1)
    train(Overflowing(momentum=0.5), tmp_path / "two", steps=2)
    assert distance(weights(tmp_path / "one"), weights(tmp_path / "two")) == 0


class Declared(Byol):
    def __init__(self, models):
        self.models = lambda: {"student": student} | models


def shared():
    module = student()
    return {"student": module, "teacher": st.Model(module["encoder"], follows="student.encoder", momentum=0.9)}


def teacher(build=Encoder, **changes):
    return {"teacher": st.Model(build, **{"follows": "student.encoder", "momentum": 0.9} | changes)}


@pytest.mark.parametrize(
    ("models", "message"),
    [
        (teacher(follows="studnet"), "no such other model. Did you mean 'student'"),
        (teacher(follows="teacher"), "no such other model"),
        (teacher(follows=Encoder()), "should be a model's name, not a Encoder"),
        (teacher(follows="student.encodr"), "has no 'encodr'. Did you mean 'encoder'"),
        (teacher(follows="student"), "has gain.*which 'student' lacks.*follow a submodule"),
        (teacher(lambda: nn.Linear(5, 4), follows="student.predictor"), r"teacher/weight has the shape \(4, 5\)"),
        (teacher(lambda: nn.LayerNorm(7), follows="student.encoder.body.1.norm"), "no trainable parameter"),
        (teacher(momentum=1.5), "from 0 to 1.*not 1.5"),
        (teacher(momentum=math.nan), "from 0 to 1.*not nan"),
        (teacher(momentum="0.9"), "from 0 to 1.*not '0.9'"),
        (teacher(momentum=None), "from 0 to 1, such as 0.99"),
        (teacher(follows=None), "has a momentum, but follows no other"),
        (teacher(parts={"all": ["body"]}), "can't have parts"),
        (teacher(follows="fixed") | {"fixed": st.Model(Encoder, frozen=True)}, "'fixed', which has no optimizer"),
        (shared(), "needs its own"),
    ],
)
def test_a_wrong_declaration_is_named(tmp_path, models, message):
    with pytest.raises(st.UsageError, match=message):
        train(Declared(models), tmp_path)


@pytest.mark.parametrize(
    ("momentum", "message"),
    [(lambda step, total: 1 + step, r"returned 2\.0 at step 1"), (lambda step: 0.9, r"\(step, total_steps\)")],
)
def test_a_wrong_momentum_function_is_named(tmp_path, momentum, message):
    with pytest.raises(st.UsageError, match=f"momentum of the model 'teacher'.*{message}"):
        train(Byol(momentum=momentum), tmp_path)


def test_the_manuals_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples_in("docs/teachers.md", "python"), {"__name__": "__main__"})
    saved = weights(tmp_path / "runs/byol")
    assert 0 < (saved["teacher/0.weight"] - saved["student/encoder.0.weight"]).abs().max() < 0.1
