"""The speed benchmark runs, and its hand-tuned loops learn what scaletrain learns. Nothing is timed here."""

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
