"""The epoch's mean loss, runs that are steered by it, and names or values that would go unnoticed."""

import json
import math
import shutil

import pytest
import torch
import torch.distributed as dist

import jobs
import scaletrain as st
from harness import checkpoints, rows, train_job
from toy import Toy, examples, train, variant


def test_the_epochs_mean_loss_is_count_weighted_across_resumes_and_layouts(ranks, tmp_path):
    job = jobs.LanguageModel()
    for size, backend, stop in ((2, "fsdp", 2), (3, "zero2", 5), (2, "ddp", 6)):
        ranks(size).run(
            train_job, job, tmp_path, backend, stop_at_step=stop, log={"every_steps": 100, "every_epochs": 1}
        )
    everything = job.examples()
    batches = [everything[at : at + jobs.BATCH] for at in range(0, len(everything), jobs.BATCH)]
    counts = [sum(len(tokens) - 1 for tokens in batch) for batch in batches]
    losses = [row["net/loss"] for row in jobs.plain_loop(job)[1]]
    assert [row["step"] for row in rows(tmp_path)] == sorted({2, len(batches), 5, 6})
    for row in rows(tmp_path):
        epoch, last = divmod(row["step"] - 1, len(batches))
        own = losses[epoch * len(batches) : row["step"]]
        mean = sum(loss * count for loss, count in zip(own, counts, strict=False)) / sum(counts[: last + 1])
        assert (row["epoch"], row["net/loss_epoch"]) == (epoch + 1, pytest.approx(mean, rel=1e-5))


def test_a_checkpoint_without_the_epochs_sums_gives_no_mean_for_that_epoch(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("scaletrain.reporting.metrics.losses.LossMeans.state", lambda self: {})
        train(tmp_path, stop_at_step=1)
    train(tmp_path)
    assert ["net/loss_epoch" in row for row in rows(tmp_path)[1:]] == [False, False, True, True, True]


# By step. An epoch has batches of 8, 8 and 4, so the means are 5, 3.2, 3.4, 3, 3.2, 4 and 1.
LOSSES = [5, 5, 5, 3, 3, 4, 4, 4, 1, 3, 3, 3, 2, 4, 4, 4, 4, 4, 1, 1, 1]


class Scripted(Toy):
    """It has no validation set."""

    def data(self):
        return {"train": examples(20)}

    def loss(self, batch, ctx):
        loss = super().loss(batch, ctx)
        return loss - loss.detach() + LOSSES[ctx.step]


WATCHING = {
    "steps": len(LOSSES),
    "early_stopping": {"metric": "net/loss_epoch", "patience": 2},
    "optimizer": {"lr": 0.05, "schedule": {"type": "plateau", "metric": "net/loss_epoch", "patience": 0, "gamma": 0.5}},
    "checkpoint": {"keep": 1},
}


def assert_steered(folder, result):
    assert (result.step, result.stopped_early) == (18, True)
    best = json.loads((folder / "best.json").read_text())
    assert (best["step"], best["value"]) == (12, pytest.approx(3))
    assert checkpoints(folder) == ["step-00000012", "step-00000018"]
    rates = {row["step"]: row["net/lr"] for row in rows(folder)}
    assert [rates[step] for step in range(3, 19, 3)] == [0.05, 0.05, 0.05, 0.025, 0.025, 0.0125]


@pytest.mark.parametrize("every", [1, 7, 1000])
def test_the_training_loss_steers_a_run_without_a_validation_set(tmp_path, capsys, every):
    assert_steered(tmp_path, train(tmp_path, Scripted, log={"every_steps": every}, **WATCHING))
    assert not capsys.readouterr().err


def test_it_steers_alike_across_a_resume_at_every_step(tmp_path):
    for stop in range(1, 21):
        result = train(tmp_path, Scripted, stop_at_step=stop, log={"every_steps": 5}, **WATCHING)
    assert_steered(tmp_path, result)


def test_it_steers_alike_on_other_layouts(ranks, tmp_path):
    for backend, stop in (("fsdp", 8), ("zero3", 15), ("ddp", 21)):
        results = ranks(2).run(train, tmp_path, Scripted, backend=backend, stop_at_step=stop, **WATCHING)
    for result in results:
        assert_steered(tmp_path, result)


class Rare(Scripted):
    def train_step(self, step):
        if step.index % 4 == 1:
            super().train_step(step)


def test_an_update_between_rows_is_judged_after_a_crash_too(tmp_path):
    settings = {"steps": 8, "eval": {"every_steps": 4}, "log": {"every_steps": 100}}
    settings["checkpoint"] = {"best": "net/loss", "milestones": [7], "keep": None}
    train(tmp_path, Rare, **settings)
    expected = json.loads((tmp_path / "best.json").read_text())
    assert (expected["step"], expected["value"]) == (8, pytest.approx(LOSSES[5]))
    shutil.rmtree(tmp_path / "checkpoints/step-00000008")
    train(tmp_path, Rare, **settings)
    assert json.loads((tmp_path / "best.json").read_text()) == expected


def test_the_evaluations_schedule_says_when_to_check(tmp_path, capsys):
    settings = {"steps": 21, "eval": {"every_steps": 2}, "early_stopping": {"metric": "net/loss", "patience": 2}}
    assert train(tmp_path, Scripted, **settings).step == 8  # 5, 3, 4, 4
    assert not capsys.readouterr().err


def test_a_validation_metric_beside_it_keeps_its_own_schedule(tmp_path):
    settings = {"steps": 9, "early_stopping": "net/loss_running", "checkpoint": {"best": "val/loss"}}
    for stop in (3, 9):
        train(tmp_path, stop_at_step=stop, **settings)
        assert (tmp_path / "best.json").exists() == (stop == 9)


@pytest.mark.parametrize(
    ("metric", "message"),
    [("loss", "watch 'net/loss_epoch'"), ("train/loss", "watch 'net/loss_epoch'"), ("net/los", "mean 'net/loss'")],
)
def test_another_name_for_the_training_loss_leads_to_the_right_one(tmp_path, metric, message):
    with pytest.raises(st.UsageError, match=message):
        train(tmp_path, Scripted, early_stopping=metric)


def test_a_run_within_one_epoch_is_told_how_to_get_checks(tmp_path, capsys):
    train(tmp_path, Scripted, steps=2, early_stopping="net/loss")
    assert "Set eval.every_steps" in capsys.readouterr().err


@pytest.mark.parametrize("watcher", [{"early_stopping": "val/score"}, {"checkpoint": {"best": "val/score"}}])
def test_a_watched_metric_that_is_nan_warns_once(tmp_path, capsys, watcher):
    train(tmp_path, variant(evaluate=lambda self, ev: ev.log(score=math.nan)), eval={"every_steps": 2}, **watcher)
    assert capsys.readouterr().err.count("the watched metric val/score is NaN") == 1


class Undefined(Toy):
    def loss(self, batch, ctx):
        on_last_rank = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1
        empty_mean = torch.zeros(0).mean() if on_last_rank and ctx.step in (1, 2) else 0
        return super().loss(batch, ctx) + empty_mean


def test_a_nan_loss_with_a_finite_gradient_warns_though_no_row_holds_it(ranks, tmp_path):
    ranks(2).run(train, tmp_path, Undefined, log={"every_steps": 100})
    assert ranks(2).output.count("the loss of net is NaN") == 1 and "step 2: the loss" in ranks(2).output
    assert rows(tmp_path)[-1]["net/loss_running"] > 0


OURS = ["loss", "lr", "grad_norm", "loss_running", "loss_epoch"]


class Clashing(Toy):
    def loss(self, batch, ctx):
        ctx.log(**dict.fromkeys(OURS, 7.0), loss_scale=8.0)
        return super().loss(batch, ctx)

    def evaluate(self, ev):
        super().evaluate(ev)
        ev.log(**{"net/accuracy": 9.0, "total/examples": 9.0})


def test_names_that_we_write_keep_both_figures_and_warn_once(tmp_path, capsys):
    train(tmp_path / "plain", eval={"every_steps": 2})
    train(tmp_path / "clashing", Clashing, eval={"every_steps": 2})
    ours, row = rows(tmp_path / "plain")[-1], rows(tmp_path / "clashing")[-1]
    assert {name: row[name] for name in ours} == ours
    assert [row[f"net/{name}_logged"] for name in OURS] == pytest.approx([7] * len(OURS))
    assert (row["val/loss_logged"], row["val/lr"], row["net/loss_scale"]) == pytest.approx((7, 7, 8))
    assert row["net/accuracy_logged"] == row["total/examples_logged"] == 9
    assert capsys.readouterr().err.count("already in use") == len(OURS) + 2
    train(tmp_path / "clashing", Clashing, eval={"every_steps": 2}, checkpoint={"best": "val/loss"})
    assert rows(tmp_path / "clashing")[-1] == row  # evaluated again after a resume


class Logging(Toy):
    def train_step(self, step):
        super().train_step(step)
        value = torch.tensor(float(step.index))
        names = ["plain", "step", "epoch", "net/lr", "net/accuracy", "total/examples", "val/loss"]
        step.log(**dict.fromkeys(names, value))
        value.zero_()


def test_a_steps_own_values_keep_their_names_unless_those_are_ours(tmp_path):
    settings = {"log": {"every_steps": 2}, "eval": {"every_steps": 2}}
    train(tmp_path / "plain", **settings)
    for stop in (4, 6):
        train(tmp_path / "logging", Logging, stop_at_step=stop, **settings)
    taken = ["step", "epoch", "net/lr", "net/accuracy", "total/examples", "val/loss"]
    for ours, row in zip(rows(tmp_path / "plain"), rows(tmp_path / "logging"), strict=True):
        assert row == ours | dict.fromkeys(["plain", *(f"{name}_logged" for name in taken)], ours["step"] - 1)
