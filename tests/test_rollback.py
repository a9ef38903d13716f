"""A run goes back from a loss that stays high, and ends as a plain loop does that never saw the batch."""

import math
import os
import shutil
import signal
from itertools import product
from unittest.mock import patch

import habits
import pytest
import spike_jobs as job
import torch
from spike_tasks import POISON, ROLLBACK, Poisoned, assert_as_without, config, passed_over, record, skipped, train
from test_habits import HABITS, HabitTask, named
from thinning import matrix, thinned

import scaletrain as st
from harness import JobTask, checkpoints, config_for, distance, newest, rows, stored, weights
from jobs import STEPS, Gan, Job, LanguageModel
from ranks import BACKENDS, ENGINES
from scaletrain.checkpoint.folder.store import Store
from scaletrain.cli import main
from scaletrain.run_folder.snapshots import Snapshots


@pytest.mark.parametrize("backend", thinned(BACKENDS, ["ddp", "zero3"]))
def test_a_run_recovers_from_a_poisoned_batch(ranks, tmp_path, backend):
    result, _ = ranks(2).run(train, tmp_path, POISON, backend, spikes=ROLLBACK)

    assert_as_without(tmp_path, 50)
    clean_loss = job.plain_loop()[1]
    assert result.metrics["val/loss"] == pytest.approx(clean_loss, rel=0.02)
    assert job.plain_loop(poison=POISON)[1] > 1.1 * clean_loss
    assert (result.step, result.steps_trained) == (job.STEPS, job.STEPS)
    assert "The run goes back to step 39, and will pass over step 50." in ranks(2).output
    assert "superseded-step-00000052" in checkpoints(tmp_path)
    assert [row["step"] for row in rows(tmp_path)] == list(range(10, 91, 10))
    assert [row["spikes/passed_over_steps"] for row in rows(tmp_path)] == [0] * 4 + [1] * 5


def kill_self(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


class KillAfterTheRollback(st.Callback):
    last = 0

    def after_step(self, trainer):
        if trainer.step < self.last:
            kill_self()
        self.last = trainer.step


def train_until_killed(folder, backend, moment, **changes):
    moments = {
        "before the later checkpoints are set aside": patch.object(Store, "set_aside", kill_self),
        "while loading": patch.object(Snapshots, "adopt", kill_self),
        "before the next save": patch.object(Poisoned, "callbacks", lambda self: [KillAfterTheRollback()]),
    }
    with moments[moment]:
        train(folder, POISON, backend, spikes=ROLLBACK, **changes)


@pytest.mark.parametrize(
    ("moment", "first", "second"),
    matrix(
        ["while loading", "before the later checkpoints are set aside", "before the next save"],
        [("zero3", "ddp"), ("ddp", "zero3")],
    ),
)
def test_a_kill_during_the_rollback_changes_nothing(ranks, tmp_path, moment, first, second):
    outcomes = ranks(2).attempt(train_until_killed, tmp_path, first, moment)
    assert "a rank died" in str(outcomes[0].error)

    ranks(2).run(train, tmp_path, POISON, second, spikes=ROLLBACK)
    assert_as_without(tmp_path, 50)
    assert passed_over(tmp_path) == [[50]]
    had_gone_back = moment != "before the later checkpoints are set aside"
    assert ("The run goes back" in ranks(2).output) != had_gone_back


@pytest.mark.parametrize("stop", [50, 52])
def test_a_stop_amid_the_trouble_changes_nothing(tmp_path, stop):
    train(tmp_path, POISON, spikes=ROLLBACK, stop_at_step=stop, checkpoint={"every_steps": 1, "keep": 1})
    assert not (tmp_path / "spikes.json").exists()
    train(tmp_path, POISON, spikes=ROLLBACK, checkpoint={"every_steps": 1, "keep": 1})
    assert_as_without(tmp_path, 50)
    assert len(list(tmp_path.glob("checkpoints/step-*"))) <= 3


@pytest.mark.parametrize("factor", [math.nan, math.inf])
def test_a_loss_that_is_not_finite_goes_back_at_once(tmp_path, factor):
    train(tmp_path, {5: factor}, spikes=ROLLBACK, checkpoint={})
    assert [(entry["step"], entry["to"], entry["passed_over"]) for entry in record(tmp_path)["rollbacks"]] == [
        (5, 1, [5])
    ]
    assert_as_without(tmp_path, 5)


def test_the_first_step_has_nothing_to_go_back_to(tmp_path):
    train(tmp_path, {1: math.nan}, spikes=ROLLBACK)
    assert passed_over(tmp_path) == []
    assert_as_without(tmp_path, 1)


def test_without_an_early_checkpoint_the_run_says_so_and_goes_on(tmp_path, capsys):
    train(tmp_path / "first", spikes=ROLLBACK, stop_at_step=49)
    train(tmp_path / "second", {50: math.nan}, spikes=ROLLBACK, resume_from=str(tmp_path / "first"))
    assert "No checkpoint is from before step 50" in capsys.readouterr().err
    assert_as_without(tmp_path / "second", 50)


@pytest.mark.parametrize("spikes", [True, ROLLBACK])
def test_a_gradient_that_was_never_finite_stops_the_run(tmp_path, spikes):
    with pytest.raises(st.ScaletrainError, match=r"step 10: the gradient of net is non-finite"):
        train(tmp_path, dict.fromkeys(range(1, 91), math.nan), spikes=spikes)


def test_the_summary_names_no_step_past_the_end(tmp_path, capsys):
    train(tmp_path, {89: math.nan, 90: math.nan}, spikes=ROLLBACK)
    assert "to pass over steps 84 to 90." in capsys.readouterr().out


def test_a_spike_just_before_the_end_is_not_left_in_the_weights(tmp_path):
    train(tmp_path, {88: 3000}, spikes=ROLLBACK)
    assert_as_without(tmp_path, 88)


class SilentHarm(Poisoned):
    """Step 50 looks as any other, and wrecks the model."""

    def train_step(self, step):
        step.update("net", self.loss)
        if step.index == 49:
            step.constrain("net", lambda name, values: values.add_(5))


def test_skips_that_dont_help_lead_to_a_rollback(tmp_path):
    train(tmp_path, task=SilentHarm, spikes=True)
    assert passed_over(tmp_path) == [[50, 51, 52, 53, 54, 55]] and skipped(tmp_path) == []
    assert_as_without(tmp_path, *range(50, 56))


def test_trouble_that_comes_back_widens_what_is_passed_over(tmp_path):
    train(tmp_path, {50: 300, 51: 300, 52: 300}, spikes=ROLLBACK, checkpoint={"every_steps": 1, "keep": 1})
    assert passed_over(tmp_path) == [[50], list(range(45, 57))]
    assert_as_without(tmp_path, *range(45, 57))


def test_a_long_stretch_of_bad_data_is_crossed(tmp_path):
    train(tmp_path, dict.fromkeys(range(40, 65), 300), spikes=True)
    assert [(steps[0], steps[-1]) for steps in passed_over(tmp_path)] == [(39, 44), (35, 55), (35, 81)]
    assert_as_without(tmp_path, *range(35, 82))


def test_a_run_does_not_finish_by_passing_over_the_rest(tmp_path):
    with pytest.raises(st.ScaletrainError, match="pass over all the steps that are left, so the run stops"):
        train(tmp_path, dict.fromkeys(range(30, 91), math.nan), spikes=True)
    assert newest(tmp_path).name < "step-00000030"


class Climbing(Poisoned):
    def loss(self, batch, ctx):
        return 3 + 0.05 * super().loss(batch, ctx) + 0.2 * max(0, ctx.step - 49)


def test_a_loss_that_climbs_slowly_uses_the_rollbacks_up(tmp_path):
    with pytest.raises(st.ScaletrainError, match=r"1 rollback.* used up, so the run stops, with step 39 as"):
        train(tmp_path, task=Climbing, spikes={"rollback": True, "max_rollbacks": 1}, steps=200)
    assert len(passed_over(tmp_path)) == 1
    assert train(tmp_path, task=Climbing, steps=200, stop_at_step=80).step == 80


def test_a_damaged_checkpoint_is_passed_for_an_earlier_one(tmp_path):
    train(tmp_path, POISON, spikes=ROLLBACK, stop_at_step=51, checkpoint={"every_steps": 13, "milestones": [45]})
    (tmp_path / "checkpoints/step-00000045/rank-00000.safetensors").write_bytes(b"torn")
    train(tmp_path, POISON, spikes=ROLLBACK)
    assert "damaged-step-00000045" in checkpoints(tmp_path)
    assert_as_without(tmp_path, 50)


def test_the_mirror_follows_and_restores_the_run(tmp_path):
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    settings = {"spikes": ROLLBACK, "checkpoint": {"every_steps": 13, "mirror": str(mirror), "background": False}}
    train(run, POISON, stop_at_step=53, **settings)
    train(run, POISON, stop_at_step=70, **settings)
    assert "superseded-step-00000053" in checkpoints(mirror)
    shutil.rmtree(run)
    assert train(run, POISON, **settings).steps_trained == 20
    assert passed_over(run) == [[50]]
    assert_as_without(run, 50)


def test_a_fresh_start_takes_over_no_rollback(tmp_path):
    train(tmp_path, POISON, spikes=ROLLBACK, stop_at_step=60)
    shutil.rmtree(tmp_path / "checkpoints")
    train(tmp_path, spikes=ROLLBACK)
    assert_as_without(tmp_path)
    assert not (tmp_path / "spikes.json").exists() and (tmp_path / "superseded-spikes.json").exists()


class Counter(st.Callback):
    def __init__(self):
        self.steps, self.evaluations, self.starts = 0, [], 0

    def on_start(self, trainer):
        self.starts += 1

    def after_step(self, trainer):
        self.steps += 1

    def after_evaluation(self, trainer, metrics):
        self.evaluations.append(trainer.step)

    def state_dict(self):
        return {"steps": self.steps, "evaluations": self.evaluations}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_loop_of_ones_own_goes_back_with_its_callbacks_and_trackers(tmp_path):
    counter, task, indices = Counter(), Poisoned(POISON), []
    task.callbacks = lambda: [counter]
    changes = {"eval": {"every_steps": 13}, "checkpoint": {"best": "val/loss", "every_steps": 13}}
    with st.Trainer(config(tmp_path, spikes=ROLLBACK, log={"trackers": "csv"}, **changes), task) as trainer:
        for step in trainer.steps():
            indices.append(step.index)
            step.update("net", task.loss)
    assert indices == [*range(54), *range(39, 49), *range(50, 90)]
    assert (counter.starts, counter.steps, counter.evaluations) == (1, 90, [13, 26, 39, 52, 65, 78, 90])
    assert_as_without(tmp_path, 50)
    in_csv = [line.split(",")[0] for line in (tmp_path / "metrics.csv").read_text().splitlines()[1:]]
    assert in_csv == [str(row["step"]) for row in rows(tmp_path)]
    assert max(row["val/loss"] for row in rows(tmp_path) if "val/loss" in row) < 1


def test_the_report_says_what_was_left_out(tmp_path):
    train(tmp_path, {30: 300}, task=SilentHarm, spikes=True)
    assert main(["report", str(tmp_path)]) == 0
    page = (tmp_path / "report.html").read_text()
    assert "<td>30</td><td>net</td><td>its loss is" in page and "skipped the update" in page
    assert "went back to step 39, and passed over steps 50 to 55" in page


# Going back within a process gives what a new process would resume.


class FailsAtTheEnd:
    def train_step(self, step):
        if step.index == STEPS:
            step.update(step.optimizers[0], lambda batch, ctx: self.failing(batch, ctx) * math.nan)
        else:
            super().train_step(step)


class FailingHabit(FailsAtTheEnd, HabitTask):
    def failing(self, batch, ctx):
        return self.habit.loss(batch, ctx.step)


def train_habit(kind, folder, backend):
    optimizer = {key: value for key, value in kind.config.items() if key.startswith("clip")}
    settings = config_for(Job(), folder, backend, steps=STEPS + 1, optimizer=optimizer, spikes=ROLLBACK)
    settings["micro_batch_size"] = kind.config.get("micro_batch_size", 2)
    st.train(settings, FailingHabit(kind))


NEED_A_NEW_START = (habits.TargetNetwork, habits.OtherKindsOfState)
TAKEN = [(kind, engine) for kind in HABITS for engine in ENGINES if engine not in kind.refused]
USUAL = [(habits.SchedulerOnAdam, "fsdp"), (habits.TargetNetwork, "zero3"), (habits.AssignData, "zero2")]


@pytest.mark.parametrize(("kind", "backend"), thinned(TAKEN, USUAL), ids=named)
def test_what_a_task_has_changed_since_the_checkpoint_is_undone(ranks, tmp_path, kind, backend):
    if kind in NEED_A_NEW_START:
        with pytest.raises(st.ScaletrainError, match="Run the same command again"):
            ranks(kind.ranks_to_train).run(train_habit, kind, tmp_path, backend)
    ranks(kind.ranks_to_train).run(train_habit, kind, tmp_path, backend)
    assert passed_over(tmp_path) == [[STEPS + 1]]
    assert distance(weights(tmp_path), habits.plain_loop(kind)) < 1e-5


def factor_at(step):
    return math.nan if step == STEPS else 1.0


class FailingJob(JobTask):
    def apply(self, loss, batch, ctx):
        return super().apply(loss, batch, ctx) * factor_at(ctx.step)


def train_with_and_without(job, folder, backend, changes):
    """A rollback at the end repeats all steps but the first."""
    changes = changes | {"ema": 0.5, "steps": STEPS + 1}
    st.train(config_for(job, folder / "straight", backend, stop_at_step=STEPS, **changes), JobTask(job, noisy=True))
    st.train(config_for(job, folder / "back", backend, spikes=ROLLBACK, **changes), FailingJob(job, noisy=True))


JOBS = {
    "dropout and workers": (LanguageModel(dropout=0.2, optimizer=job.ADAM), {"loader": {"workers": 1}}),
    "bf16": (LanguageModel(optimizer=job.ADAM), {"precision": "bf16"}),
    "Adafactor": (LanguageModel(optimizer={"type": "Adafactor", "lr": 0.01}), {}),
    "Adagrad": (LanguageModel(optimizer={"type": "Adagrad", "lr": 0.01}), {}),
    "a GAN": (Gan(), {}),
}


@pytest.mark.parametrize(
    ("name", "backend"),
    thinned(product(JOBS, BACKENDS), [("dropout and workers", "fsdp"), ("bf16", "zero3"), ("a GAN", "zero2")]),
)
def test_the_repeated_steps_are_the_same_bit_for_bit(ranks, tmp_path, name, backend):
    chosen, changes = JOBS[name]
    if name == "bf16" and backend.startswith(("zero", "fsdp", "hsdp")):
        backend = {"name": backend, "half_weights": True}
    ranks(2).run(train_with_and_without, chosen, tmp_path, backend, changes)
    assert passed_over(tmp_path / "back") == [[STEPS + 1]]
    assert distance(stored(newest(tmp_path / "back"))[1], stored(newest(tmp_path / "straight"))[1]) == 0


class Streamed(Poisoned):
    def data(self):
        return {"train": st.Data(_Stream(job.examples(poison=self.poison)))}


class _Stream(torch.utils.data.IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return iter(self.examples)


def test_a_stream_goes_back_too(ranks, tmp_path):
    ranks(2).run(train, tmp_path, POISON, task=Streamed, spikes=ROLLBACK)
    assert_as_without(tmp_path, 50)
