"""A run's folder stands for its config."""

import json
import shutil
from pathlib import Path

import pytest

import scaletrain as st
from harness import checkpoints, distance, rows, weights
from scaletrain.cli import main
from scaletrain.config.loading import load_config
from toy import train


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_copy_trains_and_is_evaluated_in_the_folder_that_was_named(tmp_path, capsys):
    first, copy = tmp_path / "first", tmp_path / "copy"
    train(tmp_path / "whole")
    train(first, stop_at_step=3)
    shutil.copytree(first, copy)
    before = files(first)
    assert main(["train", str(copy), "--set", "stop_at_step=null"]) == 0
    assert files(first) == before and distance(weights(copy), weights(tmp_path / "whole")) == 0
    capsys.readouterr()
    assert main(["eval", str(copy), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["val/loss"] == rows(copy)[-1]["val/loss"]
    moved = first.rename(tmp_path / "moved")
    assert st.evaluate(moved)["step"] == 3
    assert st.train([moved, {"stop_at_step": 5}]).checkpoint == moved / "checkpoints/step-00000005"
    assert not first.exists()


@pytest.mark.parametrize("copied", [False, True])
def test_a_stored_rewind_is_not_made_again(tmp_path, copied):
    run = folder = tmp_path / "run"
    settings = {"checkpoint": {"every_steps": 2, "keep": None}}
    train(run, **settings)
    rewind = settings | {"resume_from": run / "checkpoints/step-00000002", "optimizer": {"lr": 0.01}}
    train(run, **rewind, stop_at_step=4)
    if copied:
        folder = shutil.copytree(run, tmp_path / "copy")
    before = checkpoints(folder)
    assert st.train([folder, {"stop_at_step": 5}]).steps_trained == 1
    assert checkpoints(folder) == sorted([*before, "step-00000005"])
    assert train(run, **rewind).steps_trained == (2 if copied else 1)


def test_a_run_is_found_from_another_working_folder(tmp_path, monkeypatch):
    project = tmp_path / "project"
    project.mkdir()
    (project / "task.py").write_text("from toy import Toy\n")
    (tmp_path / "task.py").write_text("raise SystemExit('another project')\n")
    monkeypatch.chdir(project)
    train("runs/a", task="task.py:Toy", steps=2, checkpoint={"mirror": "backup"})
    assert load_config("runs/a").task == "task.py:Toy"
    monkeypatch.chdir(tmp_path)
    assert main(["train", "project/runs/a", "--set", "steps=3"]) == 0
    assert (project / "backup/checkpoints/step-00000003").is_dir()
    assert not Path("runs").exists() and not Path("backup").exists()


def test_a_lost_config_is_taken_from_the_newest_checkpoint(tmp_path):
    train(tmp_path, steps=2)
    stored = load_config(tmp_path)
    (tmp_path / "config.json").write_text("")
    assert load_config(tmp_path) == stored


def test_a_hidden_password_has_to_be_given_again_but_not_for_an_evaluation(tmp_path, capsys):
    train(tmp_path, steps=2, checkpoint={"mirror": f"memory://me:secret@host/{tmp_path.name}"})
    assert main(["eval", str(tmp_path)]) == 0
    for command in (["train"], ["submit", "--time=10", "--dry-run"]):
        assert main([*command, str(tmp_path), "--set", "steps=3"]) == 2
        assert "--set checkpoint.mirror=URL" in capsys.readouterr().err
    with pytest.raises(st.UsageError, match="Give the whole URL again"):
        st.train([tmp_path, {"steps": 3}])
    assert main(["train", str(tmp_path), "--set", "steps=3", "--set", "checkpoint.mirror=null"]) == 0


def test_other_folders_are_refused_and_left_alone(tmp_path, capsys):
    assert main(["init", str(tmp_path / "project")]) == 0
    checkpoint = train(tmp_path / "run", steps=1).checkpoint
    before = files(tmp_path)
    for folder, advice in ((tmp_path / "project", "config.json itself"), (checkpoint, "add --checkpoint")):
        assert main(["train", str(folder)]) == 2
        assert advice in capsys.readouterr().err
    assert files(tmp_path) == before
