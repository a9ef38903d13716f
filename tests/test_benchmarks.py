"""The benchmarks run, and their other contestants learn what scaletrain learns. Nothing is timed here."""

import re
import subprocess
import sys

import pytest

from harness import ROOT

WORK = ["ddp", "fsdp", "zero2", "zero3", "ragged", "gan", "overhead", "branching-fsdp", "branching-zero3"]


@pytest.mark.slow
@pytest.mark.full
def test_every_contest_of_the_speed_benchmark_ends_at_one_loss():
    tiny = ["--turns", "8", "--layers", "1", "--width", "16", "--context", "16", "--batch", "16"]
    words = [sys.executable, ROOT / "benchmarks/step_time.py", "--no-frameworks", "--work", ",".join(WORK), *tiny]
    result = subprocess.run(words, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr  # the script itself compares the losses
    assert [line.split()[0] for line in result.stdout.splitlines() if "its ms per step" in line] == WORK


@pytest.mark.slow
@pytest.mark.full
def test_fine_tuning_contestants_that_take_the_same_steps_end_at_one_loss():
    names = ["scaletrain", "hf-padding-free", "trl-defaults", "trl-padding-free", "hf-rebalanced", "hf-grouped"]
    tiny = ["--model", "tiny", "--steps", "2", "--precision", "fp32", "--rate", "0.003"]
    words = [sys.executable, ROOT / "benchmarks/fine_tuning.py", *tiny, "--contestants", ",".join(names)]
    result = subprocess.run(words, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0 and "LEAKS" not in result.stdout, result.stdout + result.stderr
    losses = {name: float(re.search(rf"(?m)^{name}  .* (\d+\.\d{{4}})", result.stdout)[1]) for name in names}
    start = float(re.search(r"starts at (\d+\.\d+)", result.stdout)[1])
    assert max(losses.values()) < start - 0.1
    assert [losses[name] for name in names[1:5]] == pytest.approx([losses["scaletrain"]] * 4, abs=3e-4)


@pytest.mark.slow
@pytest.mark.full
def test_the_loss_benchmark_learns_alike_with_and_without_logits():
    tiny = ["--tokens", "512", "--vocabulary", "100", "--steps", "1"]
    result = subprocess.run([sys.executable, ROOT / "benchmarks/loss_memory.py", *tiny], capture_output=True, text=True)
    assert result.returncode == 0 and "full logits" in result.stdout, result.stderr  # the script compares the losses


@pytest.mark.slow
@pytest.mark.full
def test_each_axis_learns_what_its_hand_written_loop_learns():
    tiny = ["--turns", "2", "--layers", "2", "--width", "32", "--context", "16"]
    words = [sys.executable, ROOT / "benchmarks/parallelism.py", "--part", "speed", *tiny]
    result = subprocess.run(words, capture_output=True, text=True, timeout=800)
    assert result.returncode == 0, result.stderr  # the script itself compares the losses
    contests = [line.split()[0] for line in result.stdout.splitlines() if "its ms per step" in line]
    assert contests == ["context", "tensor"]
