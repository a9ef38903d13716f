"""The manual's move from HF Trainer, as it is printed there."""

import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import scaletrain as st
from harness import ROOT, command, distance, examples_in, rows, weights
from ranks import Ranks

PAGE = "docs/migrating.md"


def write_the_files(folder):
    old, task = re.findall(r"```py\n(.*?)```", (ROOT / PAGE).read_text(), re.DOTALL)
    (folder / "old.py").write_text(old)
    (folder / "task.py").write_text(task)
    (folder / "run.json").write_text(examples_in(PAGE, "json"))


def run_the_old_script():
    runpy.run_path("old.py", run_name="__main__")


def in_folder(folder, function, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "path", [str(folder), *sys.path])
        return function(*arguments)


def test_the_move_ends_where_hf_trainer_does(tmp_path):
    """Both take the examples in order here, since their shuffles differ."""
    write_the_files(tmp_path)
    for name, before, after in [
        ("old.py", "max_steps=40,", 'max_steps=40, train_sampling_strategy="sequential", report_to=[],'),
        ("task.py", "collate=", "shuffle=False, collate="),
    ]:
        (tmp_path / name).write_text((tmp_path / name).read_text().replace(before, after))
    alone = Ranks(1)  # HF Trainer leaves global state behind
    try:
        alone.run(in_folder, tmp_path, run_the_old_script)
        alone.run(in_folder, tmp_path, st.train, "run.json")
    finally:
        alone.stop()
    assert examples_in(PAGE, "text") in alone.output and "warning" not in alone.output
    theirs = {f"lm/{name}": value for name, value in load_file(tmp_path / "hf/checkpoint-40/model.safetensors").items()}
    at_the_move = {f"lm/{name}": v for name, v in load_file(tmp_path / "hf/checkpoint-30/model.safetensors").items()}
    assert distance(weights(tmp_path / "runs/from-hf"), theirs) < 1e-5 < 1e-3 < distance(at_the_move, theirs)


@pytest.mark.full
def test_the_pages_commands_work(tmp_path):

    import transformers

    write_the_files(tmp_path)
    subprocess.run([sys.executable, "old.py"], cwd=tmp_path, check=True)
    for line in examples_in(PAGE, "sh").splitlines():
        finished = command(*shlex.split(line, comments=True)[1:], cwd=tmp_path)
        assert finished.returncode == 0, finished.stderr
    history = json.loads(Path(tmp_path, "hf/checkpoint-40/trainer_state.json").read_text())
    assert rows(tmp_path / "runs/from-hf")[-1]["step"] == history["global_step"]
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out/lm")
    assert torch.equal(exported.lm_head.weight, weights(tmp_path / "runs/from-hf")["lm/lm_head.weight"])
