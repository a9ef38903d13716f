"""The GPU check, rehearsed on the CPU, so that it still works when a GPU turns up."""

import subprocess
import sys

import pytest

from gpu import check
from harness import ROOT


def make(*variables):
    words = ["make", "-C", ROOT, "gpu-check", f"PYTHON={sys.executable}", *variables]
    return subprocess.run(words, capture_output=True, text=True)


PARTS = [(1, "40 passed"), (2, "On one rank and on two"), (3, "HF Trainer"), (4, "best: trl-"), (5, "1 passed")]


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize(("part", "sign"), PARTS)
def test_each_part_passes_at_tiny_sizes(tmp_path, part, sign):
    done = make("DEVICE=cpu", f"PART={part}", f"REPORT={tmp_path / 'report.md'}")
    assert done.returncode == 0, done.stdout + done.stderr
    report = (tmp_path / "report.md").read_text()
    assert report.startswith("# Rehearsal") and sign in report and report.endswith("\nPassed.\n")


def test_a_part_that_fails_or_hangs_does_not_stop_the_rest(tmp_path, monkeypatch):
    programs = {"main_job": "1 / 0", "parity": "import time; time.sleep(100)", "speed": "print('fast')"}
    programs |= {"fine_tuning": "pass", "axes": "pass"}
    for name, program in programs.items():
        monkeypatch.setattr(check, name, lambda on_gpu, program=program: ([sys.executable, "-c", program], ""))
    monkeypatch.setattr(check, "prepare_environment", lambda *_: None)
    monkeypatch.setattr(check, "FACTS", "print('1 GPU(s)')")
    monkeypatch.setattr(sys, "argv", ["check", "--seconds", "3", "--report", str(tmp_path / "report.md")])
    assert check.main()
    report = (tmp_path / "report.md").read_text()
    assert "ZeroDivisionError" in report and "Stopped at its limit" in report and "fast" in report
    assert report.endswith("Failed: part 1, 2.\n")


@pytest.mark.slow
def test_the_tests_that_need_a_gpu_still_import():
    words = [sys.executable, "-m", "pytest", "--collect-only", "-q", "tests/gpu/one_gpu.py", "tests/gpu/two_ranks.py"]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_wrong_part_is_named():
    done = make("PART=6")
    assert done.returncode and "PART should be 1, 2, 3" in done.stderr
