"""torch's schedulers, by name or from the task, and one clip over several optimizers, against a plain loop."""

import json
import math
from functools import partial
from itertools import product

import pytest
import torch
from thinning import thinned
from torch import nn
from torch.optim import lr_scheduler as lr

import jobs
import scaletrain as st
from harness import JobTask, config_for, distance, initial, rows, train_job, weights
from jobs import BATCH, SGD, STEPS, named_weights
from ranks import BACKENDS, ENGINES
from scaletrain.config.loading import load_config, to_json
from scaletrain.config.schema import ScheduleConfig
from scaletrain.optim.schedulers.recipes import scheduler_recipe
from scaletrain.optim.schedulers.replay import Replay

ADAMW = {"type": "AdamW", "lr": 0.01, "weight_decay": 0.1, "eps": 1e-3}


def halving(step):
    return 0.5**step


def slow_start(optimizer, num_training_steps, floor=0.1):
    return lr.LambdaLR(optimizer, lambda step: floor + step / num_training_steps)


def plain_run(job, schedule=None, clip=None, own_clip=None, norm_type=2.0):
    """Whole batches, and `scheduler.step()` after each step. Returns the weights and each step's figures."""
    models, examples = job.build(), job.examples()
    arguments = {key: value for key, value in job.optimizer.items() if key != "type"}
    kind = getattr(torch.optim, job.optimizer["type"])
    optimizers = {name: kind(job.groups(list(model.named_parameters())), **arguments) for name, model in models.items()}
    schedulers = [schedule(optimizer) for optimizer in optimizers.values() if schedule]
    batches = [examples[start : start + BATCH] for start in range(0, len(examples), BATCH)]
    history = []
    for step in range(STEPS):
        row = {}
        for names, loss in job.updates(step):
            for model in models.values():
                model.zero_grad()
            loss(models, job.collate(batches[step % len(batches)]), {}).backward()
            together = [parameter for name in names for parameter in models[name].parameters()]
            norm = nn.utils.clip_grad_norm_(together, clip or math.inf, norm_type).item()
            if clip:
                row[f"{'+'.join(names)}/grad_norm"] = norm
            for name in names:
                row[f"{name}/lr"] = optimizers[name].param_groups[0]["lr"]
                if own_clip and name in own_clip:
                    nn.utils.clip_grad_norm_(models[name].parameters(), own_clip[name], norm_type)
                if math.isfinite(norm):
                    optimizers[name].step()
        for scheduler in schedulers:
            scheduler.step()
        history.append(row)
    return named_weights(job, models), history


def assert_plain(job, folder, **options):
    expected, history = plain_run(job, **options)
    assert distance(expected, initial(job)) > 0.01
    print(f"gap {distance(weights(folder), expected):.1e}")
    assert distance(weights(folder), expected) < 1e-5
    for row, plain in zip(rows(folder), history, strict=True):
        assert {key: row[key] for key in plain} == pytest.approx(plain, rel=1e-4)


class Irregular(jobs.Poisoned):
    """Two groups. The updates of steps 2 and 6 are skipped, and step 3 leaves the second optimizer out."""

    clip = None

    def updates(self, step):
        return [(["first"] if step == 2 else ["first", "second"], self.loss)]

    def groups(self, named):
        biases = [p for name, p in named if name.endswith("bias")]
        return [{"params": [p for name, p in named if not name.endswith("bias")]}, {"params": biases, "lr": 0.02}]

    def settings(self):
        return super().settings() | {"groups": [{"match": "*bias", "lr": 0.02}]}


SCHEDULES = {
    "one-cycle": (
        {"type": "OneCycleLR", "max_lr": [0.1, 0.03], "pct_start": 0.5, "base_momentum": 0.5},
        partial(lr.OneCycleLR, max_lr=[0.1, 0.03], total_steps=STEPS, pct_start=0.5, base_momentum=0.5),
    ),
    "restarts": (
        {"type": "CosineAnnealingWarmRestarts", "T_0": 2, "T_mult": 2},
        partial(lr.CosineAnnealingWarmRestarts, T_0=2, T_mult=2),
    ),
}
KINDS = [("one-cycle", "AdamW"), ("restarts", "SGD"), ("one-cycle", "SGD")]
OPTIMIZERS = {"AdamW": ADAMW, "SGD": SGD}


def next_backend(backend):
    return BACKENDS[(BACKENDS.index(backend) + 3) % len(BACKENDS)]


@pytest.mark.parametrize(
    ("backend", "name", "optimizer"),
    thinned(
        [(backend, *kind) for backend in BACKENDS for kind in KINDS],
        [("zero2-offload", *KINDS[0])],
    ),
)
def test_a_scheduler_by_name_across_a_resume(ranks, tmp_path, backend, name, optimizer):
    job = Irregular(optimizer=OPTIMIZERS[optimizer])
    section, schedule = SCHEDULES[name]
    settings = job.settings() | {"schedule": section}
    ranks(2).run(train_job, job, tmp_path, backend, optimizer=settings, stop_at_step=3)
    assert ("CPU Adam" in ranks(2).output) == (optimizer == "AdamW" and backend in BACKENDS[-2:])
    ranks(3).run(st.train, [tmp_path, {"backend": next_backend(backend), "stop_at_step": None}], JobTask(job))
    assert_plain(job, tmp_path, schedule=schedule)


class OwnScheduler(JobTask):
    def __init__(self, job, name):
        super().__init__(job)
        self.name, self.schedulers = name, {}

    def optimizer(self, name, groups):
        if len(groups) == 1:  # a trial of the class alone
            return getattr(torch.optim, self.job.optimizer["type"])(groups)
        optimizer = getattr(torch.optim, self.job.optimizer["type"])(groups)
        self.schedulers[name] = SCHEDULES[self.name][1](optimizer)
        return optimizer

    def train_step(self, step):
        super().train_step(step)
        for scheduler in self.schedulers.values():
            scheduler.step()


@pytest.mark.parametrize(
    ("backend", "name", "optimizer"),
    thinned(
        [(backend, *kind) for backend in BACKENDS for kind in KINDS],
        [("zero2-offload", *KINDS[1])],
    ),
)
def test_a_scheduler_of_the_tasks_across_a_resume(ranks, tmp_path, backend, name, optimizer):
    job = Irregular(optimizer=OPTIMIZERS[optimizer])
    ranks(2).run(st.train, config_for(job, tmp_path, backend, stop_at_step=3), OwnScheduler(job, name))
    ranks(3).run(st.train, config_for(job, tmp_path, next_backend(backend)), OwnScheduler(job, name))
    assert_plain(job, tmp_path, schedule=SCHEDULES[name][1])


def sequence(optimizer):
    phases = [lr.LinearLR(optimizer, 0.1, total_iters=4), lr.CosineAnnealingLR(optimizer, 16)]
    return lr.SequentialLR(optimizer, phases, [4])


EVERY_CLASS = [
    ({"type": "ConstantLR", "total_iters": 3}, partial(lr.ConstantLR, total_iters=3)),
    ({"type": "LinearLR", "start_factor": 1, "end_factor": 0.1}, partial(lr.LinearLR, start_factor=1, end_factor=0.1)),
    ({"type": "step-lr", "step_size": 3.0}, partial(lr.StepLR, step_size=3)),
    ({"type": "MultiStepLR", "milestones": 3, "gamma": 0.5}, partial(lr.MultiStepLR, milestones=[3], gamma=0.5)),
    ({"type": "ExponentialLR", "gamma": 0.1}, partial(lr.ExponentialLR, gamma=0.1)),
    ({"type": "PolynomialLR", "total_iters": 9, "power": 2}, partial(lr.PolynomialLR, total_iters=9, power=2)),
    ("CosineAnnealingLR", partial(lr.CosineAnnealingLR, T_max=20)),
    ({"type": "CosineAnnealingLR", "t_max": 7}, partial(lr.CosineAnnealingLR, T_max=7)),
    (
        {"type": "CyclicLR", "base_lr": 0.01, "max_lr": 0.1, "step_size_up": 3, "mode": "exp_range"},
        partial(lr.CyclicLR, base_lr=0.01, max_lr=0.1, step_size_up=3, mode="exp_range"),
    ),
    (
        {"type": "OneCycleLR", "max_lr": 0.1, "epochs": 3, "steps_per_epoch": 7, "three_phase": True},
        partial(lr.OneCycleLR, max_lr=0.1, total_steps=21, three_phase=True),
    ),
    ({"type": "LambdaLR", "lr_lambda": "test_schedulers:halving"}, partial(lr.LambdaLR, lr_lambda=halving)),
    ({"type": "MultiplicativeLR", "lr_lambda": halving}, partial(lr.MultiplicativeLR, lr_lambda=halving)),
    (
        {
            "type": "SequentialLR",
            "schedulers": [{"type": "LinearLR", "start_factor": 0.1, "total_iters": 4}, "CosineAnnealingLR"],
            "milestones": [4],
        },
        sequence,
    ),
    (
        {"type": "ChainedScheduler", "schedulers": ["ConstantLR", {"type": "ExponentialLR", "gamma": 0.9}]},
        lambda optimizer: lr.ChainedScheduler([lr.ConstantLR(optimizer), lr.ExponentialLR(optimizer, 0.9)]),
    ),
    ({"type": lr.ExponentialLR, "gamma": 0.9}, partial(lr.ExponentialLR, gamma=0.9)),
    ({"type": "torch.optim.lr_scheduler.ExponentialLR", "gamma": 0.1}, partial(lr.ExponentialLR, gamma=0.1)),
    ({"type": "test_schedulers:slow_start", "floor": 0.3}, partial(slow_start, num_training_steps=20, floor=0.3)),
    ("test_schedulers:slow_start", partial(slow_start, num_training_steps=20)),
    *SCHEDULES.values(),
]


def two_groups(kind, **arguments):
    return kind([{"params": [torch.zeros(2, 2)]}, {"params": [torch.zeros(2, 2)], "lr": 0.02}], **arguments)


def settings_of(optimizer):
    return [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]


def assert_same_course(replay, optimizers, schedule, length):
    first = [settings for optimizer in optimizers for settings in settings_of(optimizer)]
    schedulers = [schedule(optimizer) for optimizer in optimizers]
    course = []
    for _ in range(length):
        course.append([settings for optimizer in optimizers for settings in settings_of(optimizer)])
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step()
    assert any(settings != course[0] for settings in course)
    for step in (*range(length), 2):
        for ours, plain, built in zip(replay.settings_at(step, length), course[step], first, strict=True):
            assert built | ours == {key: plain[key] for key in built}


@pytest.mark.parametrize(("section", "schedule"), EVERY_CLASS)
def test_every_class_sets_what_it_does_in_torch(section, schedule):
    config = load_config({"output_dir": "unused", "steps": 20, "batch_size": 1, "optimizer": {"schedule": section}})
    if "MultiplicativeLR" not in str(section):  # a function can't be stored
        config = load_config(json.loads(json.dumps(to_json(config))))
    optimizer = two_groups(torch.optim.SGD, lr=0.1, momentum=0.9)
    replay = Replay("net", scheduler_recipe(config.optimizer.schedule), settings_of(optimizer))
    assert_same_course(replay, [optimizer], schedule, STEPS if section is SCHEDULES["one-cycle"][0] else 20)


def test_one_cycle_moves_the_momentum_of_groups_of_different_classes():
    optimizers = [two_groups(torch.optim.Muon), two_groups(torch.optim.AdamW)]
    recipe = scheduler_recipe(ScheduleConfig(type="OneCycleLR", max_lr=0.1))
    replay = Replay("net", recipe, [settings for optimizer in optimizers for settings in settings_of(optimizer)])
    assert_same_course(replay, optimizers, partial(lr.OneCycleLR, max_lr=0.1, total_steps=20), 20)


@pytest.mark.parametrize("backend", thinned([*ENGINES, "ddp-zero1", "zero3-offload"], ["fsdp"]))
def test_one_cycle_over_two_classes_is_one_for_each(ranks, tmp_path, backend):
    job = jobs.Regression()
    models, examples = job.build(), job.examples()
    matrices = [parameter for parameter in models["net"].parameters() if parameter.ndim == 2]
    vectors = [parameter for parameter in models["net"].parameters() if parameter.ndim != 2]
    optimizers = [torch.optim.AdamW(vectors, eps=1e-3), torch.optim.RMSprop(matrices, eps=1e-2, momentum=0.9)]
    schedulers = [lr.OneCycleLR(optimizer, 0.01, total_steps=4, pct_start=0.5) for optimizer in optimizers]
    for start in range(0, len(examples), BATCH):
        models["net"].zero_grad()
        job.loss(models, job.collate(examples[start : start + BATCH]), {}).backward()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step()

    settings = {
        "eps": 1e-3,
        "groups": [{"ndim": 2, "type": "RMSprop", "eps": 1e-2, "momentum": 0.9}],
        "schedule": {"type": "OneCycleLR", "max_lr": 0.01, "pct_start": 0.5},
    }
    ranks(2).run(train_job, job, tmp_path, backend, optimizer=settings, steps=4)
    assert distance(weights(tmp_path), named_weights(job, models)) < 1e-5


def test_warm_up_multiplies_it_and_epochs_give_its_length(tmp_path):
    settings = SGD | {"schedule": {"type": "CosineAnnealingLR", "warmup_steps": 2}}
    train_job(jobs.Regression(), tmp_path, optimizer=settings, steps=None, epochs=2)
    expected = [0.1 * min(1, (step + 1) / 2) * (1 + math.cos(math.pi * step / 8)) / 2 for step in range(8)]
    assert [row["net/lr"] for row in rows(tmp_path)] == pytest.approx(expected)


class Scored(JobTask):
    SCORES = (3, 2, 2.5, 1.9, 2, 2, 2, 2, 2, 1, 2, 2)

    def evaluate(self, ev):
        ev.log(score=self.SCORES[ev.step - 1])


def test_reduce_on_plateau_across_resumes(tmp_path):
    arguments = {"factor": 0.5, "patience": 1, "cooldown": 1, "threshold": 0.1, "min_lr": 0.02}
    settings = SGD | {"schedule": {"type": "ReduceLROnPlateau", "metric": "val/score", **arguments}}
    for stop in (3, 7, 12):
        changes = {"optimizer": settings, "steps": 12, "stop_at_step": stop, "eval": {"every_steps": 1}}
        train_job(jobs.Regression(), tmp_path, task=Scored, **changes)
    optimizer = two_groups(torch.optim.SGD, lr=0.1)
    scheduler = lr.ReduceLROnPlateau(optimizer, **arguments)
    expected = []
    for score in Scored.SCORES:
        expected.append(optimizer.param_groups[0]["lr"])
        scheduler.step(score)
    assert len(set(expected)) > 2
    assert [row["net/lr"] for row in rows(tmp_path)] == expected


def test_a_later_layer_changes_one_argument():
    base = {"output_dir": "unused", "steps": 5, "batch_size": 1}
    first = load_config(base | {"optimizer": {"schedule": {"type": "CyclicLR", "base_lr": 0.1, "gamma": 0.5}}})
    for source in (first, to_json(first)):
        config = load_config(source, ["optimizer.schedule.gamma=0.1", "optimizers.d.schedule.max_lr=2"])
        assert config.optimizer.schedule.arguments == {"base_lr": 0.1, "gamma": 0.1}
        assert config.optimizers["d"].schedule.arguments == {"base_lr": 0.1, "gamma": 0.1, "max_lr": 2}


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("OneCycelLR", "Did you mean 'OneCycleLR'"),
        ({"type": "OneCycleLR", "maxlr": 0.1}, "unknown key 'schedule.maxlr' for OneCycleLR. Did you mean 'max_lr'"),
        ("OneCycleLR", "OneCycleLR needs 'max_lr'"),
        ({"type": "OneCycleLR", "max_lr": 0.1, "total_steps": 3}, "3 steps, which the run outlasts"),
        ({"type": "OneCycleLR", "max_lr": [0.1, 0.2]}, "OneCycleLR of net fails at step 1.*max_lr"),
        ({"type": "OneCycleLR", "max_lr": 0.1, "cycle_momentum": "false"}, "should be true or false"),
        ({"type": "StepLR", "step_size": "2"}, "StepLR of net fails"),
        ({"type": "ExponentialLR", "gamma": -1}, "at step 2.*from 0 up"),
        ({"type": "StepLR", "step_size": 2, "metric": "val/score"}, "'metric' does not apply to the schedule StepLR"),
        ({"type": "SequentialLR", "schedulers": ["LinearLR"], "milestones": [2]}, r"need 0 milestone"),
        ({"type": "ChainedScheduler", "schedulers": [{"type": "LinearLR", "total": 2}]}, "schedulers.0.total"),
        ({"type": "ChainedScheduler", "schedulers": [{"gamma": 2}]}, r"schedulers\.0\.type: should name"),
        ({"type": "ChainedScheduler", "schedulers": "LinearLR"}, "should be a list"),
        ("ReduceLROnPlateau", "needs regular evaluations"),
        ({"type": "cosine", "max_lr": 0.1}, r"unknown key 'optimizer\.schedule\.max_lr'"),
        ({"type": "test_schedulers:halving", "gamma": 0.5}, "'gamma' does not apply to the schedule halving"),
    ],
)
def test_a_mistake_is_named(tmp_path, section, message):
    with pytest.raises(st.UsageError, match=message):
        train_job(jobs.Regression(), tmp_path, optimizer=SGD | {"schedule": section})


class SetsMomentum(JobTask):
    def optimizer(self, name, groups):
        self.kept = torch.optim.SGD(groups)
        return self.kept

    def train_step(self, step):
        super().train_step(step)
        self.kept.param_groups[0]["momentum"] = 0.1


def test_the_momentum_has_one_owner(tmp_path):
    settings = SGD | {"schedule": {"type": "OneCycleLR", "max_lr": 0.1}}
    with pytest.raises(st.UsageError, match="sets the momentum of net, and so does the config's schedule"):
        train_job(jobs.Regression(), tmp_path, task=SetsMomentum, optimizer=settings)


class Unclipped(jobs.Pipeline):
    clip = None


LIMITS = {2.0: 1.2, 1.0: 15.0, math.inf: 0.3}


@pytest.mark.parametrize("norm_type", LIMITS)
def test_the_reference_clips_on_some_steps_only(norm_type):
    _, history = plain_run(Unclipped(), clip=LIMITS[norm_type], norm_type=norm_type)
    norms = [row["first+second/grad_norm"] for row in history]
    assert min(norms) < LIMITS[norm_type] < max(norms)


@pytest.mark.parametrize(
    ("backend", "size"),
    thinned([(backend, size) for backend in BACKENDS for size in (1, 2, 3)], [("zero2", 2)]),
)
def test_one_clip_over_two_optimizers(ranks, tmp_path, backend, size):
    ranks(size).run(train_job, Unclipped(), tmp_path, backend, clip_norm=LIMITS[2])
    assert_plain(Unclipped(), tmp_path, clip=LIMITS[2])


@pytest.mark.parametrize(
    ("norm_type", "backend"), thinned(product([1.0, math.inf], ENGINES), [(1.0, "ddp"), (math.inf, "zero2")])
)
def test_one_clip_by_any_norm(ranks, tmp_path, backend, norm_type):
    settings = SGD | {"clip_norm_type": "inf" if norm_type == math.inf else norm_type}
    ranks(2).run(train_job, Unclipped(), tmp_path, backend, clip_norm=LIMITS[norm_type], optimizer=settings)
    assert_plain(Unclipped(), tmp_path, clip=LIMITS[norm_type], norm_type=norm_type)


def test_an_optimizers_own_limit_applies_to_what_is_left(tmp_path):
    train_job(Unclipped(), tmp_path, clip_norm=LIMITS[2], optimizers={"second": {"clip_norm": 0.9}})
    assert_plain(Unclipped(), tmp_path, clip=LIMITS[2], own_clip={"second": 0.9})
    assert distance(weights(tmp_path), plain_run(Unclipped(), clip=LIMITS[2])[0]) > 1e-3


def test_one_clip_needs_one_kind_of_norm(tmp_path):
    with pytest.raises(st.UsageError, match="clip_norm_type is 2 for first and inf for second"):
        train_job(Unclipped(), tmp_path, clip_norm=1.0, optimizers={"second": {"clip_norm_type": "inf"}})
