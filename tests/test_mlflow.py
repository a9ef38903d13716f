"""The MLflow tracker, against MLflow's real local stores."""

import math
import os
import shutil
import signal
import sys
from pathlib import Path

import mlflow
import pytest
import torch

import scaletrain as st
from harness import rows
from scaletrain.cluster.port import free_local_port
from scaletrain.config.loading import load_config
from scaletrain.reporting.sinks.mlflow_names import accepted_name
from scaletrain.reporting.trackers import Trackers
from toy import Toy, config, train, variant


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    """One for all tests, since making one takes seconds."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


class Experiment:
    def __init__(self, uri, folder):
        self.client = mlflow.MlflowClient(uri)
        self.id = self.client.create_experiment(folder.name, artifact_location=str(folder / "artifacts"))
        self.log = {"every_steps": 1, "trackers": "mlflow", "mlflow": {"tracking_uri": uri, "experiment": folder.name}}

    def runs(self):
        return self.client.search_runs([self.id], order_by=["start_time"])

    def history(self, key, run=0):
        metrics = self.client.get_metric_history(self.runs()[run].info.run_id, key)
        return [(each.step, each.value) for each in sorted(metrics, key=lambda each: (each.step, each.timestamp))]


@pytest.fixture
def experiment(database, tmp_path):
    return Experiment(database, tmp_path)


def logged(folder, key):
    return [(row["step"], pytest.approx(row[key], rel=1e-5)) for row in rows(folder) if key in row]


class Killed(Toy):
    """Dies after step 5, once MLflow has that step."""

    def callbacks(self):
        return [Kill()]


class Kill(st.Callback):
    def after_step(self, trainer):
        if trainer.step == 6:
            settings = trainer.config.log.mlflow
            client = mlflow.MlflowClient(settings.tracking_uri)
            ids = [client.get_experiment_by_name(settings.experiment).experiment_id]
            while not client.search_runs(ids, "tags.`scaletrain.complete_to_step` = '5'"):
                pass
            os.kill(os.getpid(), signal.SIGKILL)


def test_one_run_through_a_kill_and_a_change_of_backend_and_a_copy_gets_its_own(ranks, tmp_path, experiment):
    folder = tmp_path / "first"
    settings = {"steps": 8, "checkpoint": {"every_steps": 3, "background": False}, "log": experiment.log}
    assert "died" in str(ranks(1).attempt(train, folder, Killed, **settings)[0].error)
    assert [run.info.status for run in experiment.runs()] == ["RUNNING"]
    ranks(2).run(train, folder, Killed.__base__, backend="fsdp", stop_at_step=7, **settings)
    assert "failed" not in ranks(2).output
    (run,) = experiment.runs()
    assert (run.info.status, run.info.run_name) == ("FINISHED", "first")
    assert (run.data.params["backend.name"], run.data.tags["changed.backend.name"]) == ("ddp", "fsdp")
    assert experiment.history("net/loss") == logged(folder, "net/loss")
    assert [step for step, _ in experiment.history("speed/step_seconds")] == list(range(1, 8))

    shutil.copytree(folder, tmp_path / "copy")
    train(folder, Toy, **settings)
    train(tmp_path / "copy", Toy, **settings, optimizer={"lr": 1.0})
    first, copy = experiment.runs()
    assert not [key for key in first.data.tags if key.startswith("changed.")]
    assert (first.data.params["optimizer.lr"], copy.data.params["optimizer.lr"]) == ("0.05", "1.0")
    for key in ("net/loss", "val/loss"):
        assert experiment.history(key, 0) == logged(folder, key)
        assert experiment.history(key, 1) == logged(tmp_path / "copy", key)


ODD = ["acc@1", "acc#1", "a//b", "../up", "/root", "x" * 300, "é" * 200, "end/", "line\nbreak", "net/loss/web"]


class Odd(Toy):
    def __init__(self, **arguments):
        super().__init__()

    def train_step(self, step):
        super().train_step(step)
        step.log(**{name: index for index, name in enumerate(ODD)}, infinite=math.inf)

    def evaluate(self, ev):
        super().evaluate(ev)
        ev.images("picture", torch.rand(1, 3, 8, 8))
        ev.text("words", "<b>")


@pytest.mark.parametrize("store", ["sqlite", "files"])
def test_names_values_and_samples_that_mlflow_would_refuse(store, database, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    experiment = Experiment(database if store == "sqlite" else str(tmp_path / "mlruns"), tmp_path)
    experiment.log["mlflow"] |= {"run_name": "named", "tags": {"team": "vision", "try": 3}}
    arguments = {"prompt": "long " * 2000, "a?b": None, "hf_token": "hunter2"}
    for stop in (1, 2):
        train(tmp_path / "run", Odd, steps=2, stop_at_step=stop, task_args=arguments, log=experiment.log)
    assert "failed" not in capsys.readouterr().err
    (run,) = experiment.runs()
    metrics, params, tags = run.data.metrics, run.data.params, run.data.tags
    assert [metrics[accepted_name(name, store == "files")] for name in ODD] == list(range(len(ODD)))
    assert math.isnan(metrics["infinite"]) and experiment.history("net/loss") == logged(tmp_path / "run", "net/loss")
    assert params["task_args.prompt"] == "long " * 1000 and params["task_args.hf_token"] == "***"
    assert (run.info.run_name, tags["team"], tags["try"]) == ("named", "vision", "3")
    assert [key for key in tags if key.startswith("changed.")] == ["changed.stop_at_step"]
    samples = {Path(each.path).name for each in experiment.client.list_artifacts(run.info.run_id, "samples")}
    assert len(samples) == 4 and samples == {path.name for path in tmp_path.glob("run/samples/*")}


def test_the_status_says_how_the_last_start_ended(tmp_path, experiment):
    def stop(trainer):
        trainer.stop()

    for act, status in ((stop, "KILLED"), (lambda trainer: 1 / 0, "FAILED"), (lambda trainer: None, "FINISHED")):
        callback = type("Acting", (st.Callback,), {"after_step": lambda self, trainer, act=act: act(trainer)})
        task = variant(callbacks=lambda self, callback=callback: [callback()])
        if status == "FAILED":
            with pytest.raises(ZeroDivisionError):
                train(tmp_path / "run", task, log=experiment.log)
        else:
            train(tmp_path / "run", task, log=experiment.log)
        assert [run.info.status for run in experiment.runs()] == [status]
    assert experiment.history("net/loss") == logged(tmp_path / "run", "net/loss")


def test_every_tracker_can_go_back_some_steps_in_one_process(tmp_path, experiment, caplog, own_wandb_service):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from scaletrain.reporting.sinks.wandb_file import logged_steps

    log = experiment.log | {"trackers": ["mlflow", "wandb", "tensorboard", "csv"]}
    with Trackers(load_config(config(tmp_path, log=log)), tmp_path, "abc", 0, True) as trackers:
        for step, loss in enumerate([5, 4, 3, 90], start=1):
            trackers.send({"step": step, "loss": loss})
        (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 5}\n{"step": 2, "loss": 4}\n')
        trackers.restart(2)
        for step, loss in enumerate([4, 3, 2, 1], start=2):
            trackers.send({"step": step, "loss": loss})
    assert "failed" not in caplog.text
    assert experiment.history("loss") == [(1, 5), (2, 4), (3, 3), (4, 90), (4, 2), (5, 1)]
    assert (tmp_path / "metrics.csv").read_text().split() == ["step,loss", "1,5", "2,4", "3,3", "4,2", "5,1"]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == [5, 4, 3, 2, 1]
    files = tmp_path.glob("wandb/offline-*/*.wandb")
    assert sorted(step for file in files for step in logged_steps(file)) == [1, 2, 3, 4, 5]


def test_rows_that_were_lost_on_the_way_are_sent_by_the_next_start(tmp_path, experiment, monkeypatch, capsys):
    send = mlflow.MlflowClient.log_batch

    def unreliable(client, run_id, metrics=(), **others):
        if any(metric.step == 2 for metric in metrics):
            raise ConnectionError("down")
        send(client, run_id, metrics, **others)

    with monkeypatch.context() as patched:
        patched.setattr(mlflow.MlflowClient, "log_batch", unreliable)
        train(tmp_path / "run", stop_at_step=4, log=experiment.log)
    assert capsys.readouterr().err.count("The tracker mlflow failed (down)") == 1
    train(tmp_path / "run", log=experiment.log)
    assert experiment.history("net/loss") == logged(tmp_path / "run", "net/loss")


def test_mlflows_variables_hold_and_the_users_own_run_is_left_alone(tmp_path, database, experiment, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    with mlflow.start_run(run_name="mine") as own:
        train(tmp_path / "run", log={"trackers": ["MLflow"]})
        assert mlflow.active_run().info.run_id == own.info.run_id
        mine, ours = experiment.runs()
    assert (mine.info.status, mine.data.metrics, mine.data.params) == ("RUNNING", {}, {})
    assert ours.data.metrics["val/loss"] == rows(tmp_path / "run")[-1]["val/loss"]


def test_a_server_that_is_down_stops_nothing_and_its_password_stays_out(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    uri = f"http://me:hunter2@127.0.0.1:{free_local_port()}"
    assert train(tmp_path, stop_at_step=3, log={"trackers": ["mlflow"], "mlflow": {"tracking_uri": uri}}).step == 3
    printed = "".join(capsys.readouterr())
    assert printed.count("The tracker mlflow failed") == 1 and "hunter2" not in printed
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert st.train([tmp_path, {"stop_at_step": None}]).step == 6
    assert "Give the whole URI again" in capsys.readouterr().err


def test_a_missing_package_is_named_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(st.UsageError, match="pip install mlflow"):
        train(tmp_path / "run", log={"trackers": ["mlflow"]})
    assert not (tmp_path / "run").exists()
