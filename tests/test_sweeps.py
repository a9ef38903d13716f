"""A wandb sweep's and an Optuna trial's values reach the config, and a trial can be pruned."""

import json
import os
import re
from contextlib import contextmanager
from unittest.mock import patch

import optuna
import pytest
import wandb
from ruamel.yaml import YAML
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args
from wandb.sdk.lib.config_util import save_config_file_from_dict

import scaletrain as st
from harness import ROOT, examples_in, newest, rows
from scaletrain.cli import main
from scaletrain.cli.sweep_arguments import trial_settings
from scaletrain.config.loading import load_config
from scaletrain.reporting.sinks.wandb_file import logged_steps
from toy import Toy, config, train, variant

WITH_A_FUNCTION, WITH_OPTUNA, *_ = re.findall("```python\n(.*?)```", (ROOT / "docs/sweeps.md").read_text(), re.DOTALL)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["init", "."]) == 0
    return tmp_path


def stored(folder):
    return json.loads((folder / "config.json").read_text())


def test_dotted_keys_follow_the_rest_of_their_dict():
    values = {"optimizer.lr": 0.5, "backend.bucket_mb": 3, "task_args.a.b": 1, "task_args": {"c.d": 2}}
    loaded = load_config([config("run", backend="zero2"), values | {"optimizer": {"lr": 9, "type": "SGD"}}])
    assert (loaded.optimizer.lr, loaded.optimizer.type, loaded.backend.name) == (0.5, "SGD", "zero2")
    assert (loaded.backend.bucket_mb, loaded.task_args) == (3, {"a": {"b": 1}, "c.d": 2})
    with pytest.raises(st.UsageError, match=r"unknown key 'log\.evry_steps'"):
        load_config([config("run"), {"log.evry_steps": 1}])


@contextmanager
def agent(folder, trial, values):
    """What `wandb.agent` sets up for a trial. Yields the words of each macro for its command."""
    chosen = {key: {"value": value} for key, value in values.items()}
    file = str(folder / f"wandb/sweep-sweep1/config-{trial}.yaml")
    save_config_file_from_dict(file, chosen)
    variables = {"WANDB_SWEEP_ID": "sweep1", "WANDB_RUN_ID": trial, "WANDB_SWEEP_PARAM_PATH": file}
    wandb.teardown()
    try:
        with patch.dict(os.environ, variables, WANDB_PROJECT="project1", WANDB_ENTITY="team1"):
            yield create_sweep_command_args({"args": chosen})
            wandb.teardown()
    finally:
        wandb.teardown()


def wandb_steps(folder, run_id):
    return sorted(step for file in folder.rglob(f"run-{run_id}.wandb") for step in logged_steps(file))


def test_the_manuals_sweep_command_gives_each_trial_its_values_its_folder_and_its_run(project, capsys):
    _, *words, macro = YAML(typ="safe").load(examples_in("docs/sweeps.md", "yaml"))["command"]
    assert macro == "${args}"
    trials = {"abc123": ("args", 1e-05), "def456": ("args_no_hyphens", 0.1)}
    for trial, (form, rate) in trials.items():
        values = {"optimizer.lr": rate, "task_args.width": 16, "steps": 4, "stop_at_step": 2, "ema": None}
        values |= {
            "optimizer.betas": [0.8, 0.9],
            "log": {"every_steps": 1, "trackers": ["csv"]},
            "eval.at_start": False,
        }
        with agent(project, trial, values) as macros:
            assert main([*words, *macros[form]]) == 0
        used = stored(project / "runs/sweep" / trial)
        assert (used["optimizer"]["lr"], used["optimizer"]["betas"]) == (rate, [0.8, 0.9])
        assert (used["task_args"]["width"], used["log"]["trackers"]) == (16, ["csv", "wandb"])
        assert wandb_steps(project, trial) == [1, 2]
    with agent(project, trial, values) as macros:  # the agent starts it again
        assert main([*words, *macros[form], "--stop_at_step=3"]) == 0
    printed = capsys.readouterr()
    assert printed.err.count("warning:") == printed.err.count("The sweep chose stop_at_step=2, but the run has 3") == 1
    assert main(["train", f"runs/sweep/{trial}", "stop_at_step=null"]) == 0
    assert wandb_steps(project, trial) == [1, 2, 3, 4]
    assert main([*words, "--lr=0.1"]) == 2 and "optimizer.lr" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("mirror", "own"),
    [("/copies/", "/copies/t1"), ("s3://b/runs?token=x", "s3://b/runs/t1?token=x"), ("/copies/t1", None)],
)
def test_a_trial_gets_a_mirror_of_its_own(mirror, own):
    given = [config("runs", checkpoint={"mirror": mirror})]
    assert load_config(given, trial_settings(load_config(given), "t1")).checkpoint.mirror == (own or mirror)


def test_the_manuals_sweep_function_logs_into_the_agents_run(project, capsys):
    exec(WITH_A_FUNCTION, names := {})
    for trial, rate in (("abc123", 0.01), ("def456", 0.1)):
        with agent(project, trial, {"optimizer.lr": rate, "steps": 2, "log.every_steps": 1}):
            names["trial"]()
        assert stored(project / "runs/sweep" / trial)["optimizer"]["lr"] == rate
        assert wandb_steps(project, trial) == [1, 2]
    assert len(list(project.rglob("*.wandb"))) == 2 and "warning:" not in capsys.readouterr().err


def test_a_trial_never_resumes_another_by_its_folder_or_its_mirror(tmp_path):
    mirrored = {"checkpoint": {"mirror": str(tmp_path / "mirror")}}
    with agent(tmp_path, "abc123", {}):
        train(tmp_path / "run", stop_at_step=2, **mirrored)
    with agent(tmp_path, "def456", {}):
        with pytest.raises(st.UsageError, match="an output_dir of its own"):
            train(tmp_path / "run")
        with pytest.raises(st.UsageError, match="a mirror of its own"):
            train(tmp_path / "other", **mirrored)
        assert train(tmp_path / "branch", resume_from=tmp_path / "run").steps_trained == 4
    assert rows(tmp_path / "run")[-1]["step"] == 2


def test_the_users_wandb_run_is_borrowed_once_and_never_closed(tmp_path, own_wandb_service):
    log = {"every_steps": 1, "trackers": ["wandb"]}
    with wandb.init(dir=tmp_path, config={"seed": "mine"}) as run:
        for stop in (2, 3):
            train(tmp_path / "first", stop_at_step=stop, log=log)
        train(tmp_path / "second", steps=2, log=log)
        assert wandb.run is run and (run.config["seed"], run.config["steps"]) == ("mine", 6)
        run.log({"later": 1})
    assert wandb_steps(tmp_path, run.id) == [1, 2, 3, 4]
    assert wandb_steps(tmp_path / "second", "*") == [1, 2]


def test_the_manuals_study_prunes_cleanly(project, capsys):
    exec(WITH_OPTUNA, names := {})
    trials = names["study"].trials
    assert {trial.state.name for trial in trials} == {"COMPLETE", "PRUNED"}
    for trial in trials:
        folder = project / f"runs/study/{trial.number}"
        assert stored(folder)["optimizer"]["lr"] == trial.params["optimizer.lr"]
        assert stored(folder)["task_args"]["width"] == trial.params["task_args.width"]
        assert trial.intermediate_values == {row["step"]: row["val/loss"] for row in rows(folder) if "val/loss" in row}
        assert newest(folder).name == f"step-{trial.last_step:08d}"
    assert min(trial.last_step for trial in trials) < 40
    assert not list(project.glob("runs/study/*/failures")) and "Traceback" not in "".join(capsys.readouterr())
    forgetful = optuna.create_study()
    forgetful.enqueue_trial(trials[0].params)
    with pytest.raises(st.UsageError, match="trial 0 would resume it"):
        forgetful.optimize(names["objective"], n_trials=1)


class PruneOnLastRank(st.Callback):
    def __init__(self, hook):
        setattr(self, hook, self.prune)

    def prune(self, trainer, *_):
        if trainer.step >= 2 and os.environ.get("RANK", "1") == "1":
            raise optuna.TrialPruned("hopeless")


def prune_in_step(self, step):
    PruneOnLastRank("unused").prune(type("Trainer", (), {"step": step.index}))
    Toy.train_step(self, step)


def two_trials(folder, hook, **changes):
    """The second trial goes on in the first one's folder, which must be free again."""
    pruned = variant(callbacks=lambda self: [PruneOnLastRank(hook)])
    if hook == "train_step":
        pruned = variant(train_step=prune_in_step)

    def objective(trial):
        task = [pruned, variant()][trial.number]
        log = {"every_steps": 1, "trackers": ["csv"]}
        return train(folder, task, eval={"every_steps": 2}, log=log, **changes).steps_trained

    study = optuna.create_study()
    study.optimize(objective, n_trials=2)
    return [(trial.state.name, trial.value) for trial in study.trials]


@pytest.mark.parametrize(
    ("hook", "backend", "steps_left"),
    [
        ("after_evaluation", "fsdp", 4),
        ("before_optimizer_step", "zero2", 3),
        ("on_end", "ddp", 0),
        ("train_step", "ddp", 6),
    ],
)
def test_one_rank_prunes_for_all(ranks, tmp_path, hook, backend, steps_left):
    states = [("PRUNED", None), ("COMPLETE", steps_left)]
    assert ranks(2).run(two_trials, tmp_path, hook, backend=backend) == [states, states]
    assert not (tmp_path / "failures").exists() and not re.search("Traceback|error|failed", ranks(2).output)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nproc", "size"), [(2, 3), (1, "auto"), pytest.param(2, "auto", marks=pytest.mark.full)], ids=str
)
def test_other_processes_train_for_the_callers_trial_and_wandb_run(tmp_path, nproc, size):
    def objective(trial):
        own = {"callbacks": [{"type": "scaletrain:OptunaPruning", "trial": trial}], "log.trackers": ["wandb"]}
        st.train([config(tmp_path / "run", micro_batch_size=size, eval={"every_steps": 2}), own], nproc=nproc)

    study = optuna.create_study(storage=f"sqlite:///{tmp_path}/s.db", pruner=optuna.pruners.ThresholdPruner(upper=0))
    with agent(tmp_path, "abc123", {}), wandb.init(dir=tmp_path):
        study.optimize(objective, n_trials=1)
    (trial,) = study.trials
    assert (trial.state.name, trial.intermediate_values) == ("PRUNED", {2: rows(tmp_path / "run")[-1]["val/loss"]})
    assert wandb_steps(tmp_path, "abc123") == [1, 2] and len(list(tmp_path.rglob("*.wandb"))) == 1


def test_a_study_in_memory_is_refused_where_another_process_would_report_to_it(tmp_path):
    callback = {"type": "scaletrain:OptunaPruning", "trial": optuna.create_study().ask()}
    with pytest.raises(st.UsageError, match="Give it a storage"):
        train(tmp_path, micro_batch_size="auto", callbacks=[callback])


def test_a_misspelt_metric_is_named(tmp_path):
    task = variant(callbacks=lambda self: [st.OptunaPruning(optuna.create_study().ask(), "val/los")])
    with pytest.raises(st.UsageError, match="Did you mean 'val/loss'"):
        train(tmp_path, task)
