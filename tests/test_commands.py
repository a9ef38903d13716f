"""The command line and the launchers, as real processes."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from harness import ROOT, command, distance, newest, rows, weights
from scaletrain.cli import main
from soak import soak
from toy import config, train

BIN = Path(sys.executable).parent


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "my config.json").write_text(json.dumps(config(tmp_path / "run")))
    return path


@pytest.mark.slow
@pytest.mark.full
def test_one_run_through_nproc_and_a_plain_process(tmp_path, file):
    first = command("train", file, ROOT / "configs/backends/zero3.json", "--set", "stop_at_step=2", "--nproc", 2)
    assert (first.returncode, first.stderr) == (0, "")
    assert first.stdout.count("zero3 on 2 rank(s)") == 1
    second = command("train", file, "--set", "backend=zero2")
    assert (second.returncode, second.stderr) == (0, "")
    train(tmp_path / "whole")
    assert distance(weights(tmp_path / "run"), weights(tmp_path / "whole")) < 1e-5


@pytest.mark.slow
def test_a_mistake_on_several_ranks_is_one_short_message(file):
    result = command("train", file, "--set", f"task={ROOT}/tests/toy.py:PerExample", "--nproc", 2)
    assert result.returncode == 2
    assert result.stderr.count("\n") == 1 and "should return a scalar" in result.stderr


@pytest.mark.slow
def test_a_launch_that_starts_one_process_instead_of_two_is_stopped(tmp_path, file):
    result = command("train", file, launcher=[BIN / "accelerate", "launch", "--cpu", "--num_processes", "2", "-m"])
    assert result.returncode and "accelerate launch --multi_gpu --num_processes 2" in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("SLURM_STEP_NUM_TASKS", "4", "--num_processes 4"),
        ("OMPI_COMM_WORLD_SIZE", "2", "would train by itself"),
        ("WORLD_SIZE", "2", "RANK is not"),
    ],
)
def test_ranks_that_would_never_join_are_stopped(file, monkeypatch, capsys, variable, value, message):
    monkeypatch.setenv(variable, value)
    assert main(["train", str(file)]) == 2
    assert message in capsys.readouterr().err


def test_a_bad_config_is_reported_without_importing_torch(file):
    result = command("train", file, "--set", "stepz=3", launcher=[sys.executable, "-X", "importtime", "-m"])
    assert result.returncode == 2 and "Did you mean 'steps'" in result.stderr
    assert "Traceback" not in result.stderr and " torch\n" not in result.stderr


@pytest.mark.slow
def test_a_terminal_gets_one_bar_and_ddp_imports_no_deepspeed(file):
    code = "import sys; from scaletrain.cli import main; main(sys.argv[1:]); assert 'deepspeed' not in sys.modules"
    screen, terminal = pty.openpty()
    subprocess.run(["stty", "cols", "100", "rows", "20"], stdin=terminal, check=True)
    subprocess.run([sys.executable, "-c", code, "train", file], stdout=terminal, stderr=terminal, check=True)
    shown = os.read(screen, 65536).decode()
    assert "100%" in shown and "6/6" in shown and "net/loss" in shown and "ms/step" not in shown


def test_inspect(tmp_path, capsys):
    train(tmp_path, checkpoint={"milestones": [3]})
    capsys.readouterr()
    assert main(["inspect", str(tmp_path), "--verify"]) == 0
    output = capsys.readouterr().out
    assert all(
        fact in output for fact in ("step 3", "milestone", "step 6", "kB", "ddp on 1 rank(s)", "AdamW", "verified")
    )
    path = newest(tmp_path) / "rank-00000.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    assert main(["inspect", str(tmp_path), "--verify"]) == 1
    assert "step-00000006  DAMAGED" in capsys.readouterr().out


@pytest.mark.slow
def test_a_few_random_kills(tmp_path):
    assert soak(tmp_path, kills=6, seed=0)[1] < 1e-5


def recipe(name, folder, *overrides):
    settings = [word for item in (f"output_dir={folder}", "precision=fp32", *overrides) for word in ("--set", item)]
    return main(["train", str(ROOT / f"configs/{name}.json"), *settings])


def test_the_gpt_recipe_learns_its_default_text_and_a_file(tmp_path, capsys):
    small = ['task_args={"layers": 1, "width": 32, "context": 16}', "steps=40", "optimizer.lr=0.02", "batch_size=64"]
    assert recipe("gpt", tmp_path / "default", *small) == 0
    assert rows(tmp_path / "default")[-1]["val/loss"] < 3.5  # from ln(256) = 5.5
    (text := tmp_path / "text.txt").write_bytes("ab€\r\n".encode() * 200)
    assert recipe("gpt", tmp_path / "file", *small, f"task_args.text={text}") == 0
    assert rows(tmp_path / "file")[-1]["val/loss"] < 0.5
    text.write_text("short")
    assert recipe("gpt", tmp_path / "short", f"task_args.text={text}") == 2
    assert "has 5 bytes" in capsys.readouterr().err


def test_the_gan_recipe_writes_sample_grids(tmp_path):
    assert recipe("gan", tmp_path, "steps=4", "eval.every_steps=2") == 0
    assert [Image.open(path).size for path in sorted(tmp_path.glob("samples/*.png"))] == [(340, 272)] * 2
    assert {"g/loss", "d/loss", "d/accuracy"} <= rows(tmp_path)[-1].keys()
    earlier, later = (Image.open(path).tobytes() for path in sorted(tmp_path.glob("samples/*.png")))
    assert earlier != later and len(set(later)) > 50
