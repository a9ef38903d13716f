"""The tools fork their ranks, so the parent must leave CUDA alone. The driver is imitated here."""

import ctypes
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import scaletrain as st
from harness import ROOT
from scaletrain.cli import main
from scaletrain.launch.subprocesses import run_in_subprocesses
from scaletrain.tools.verification import default_ranks
from toy import config, variant

pytestmark = pytest.mark.slow

# In the parent, torch's own Python code runs as in a CUDA build with one GPU. The children get the CPU.
SCRIPT = """
import os, sys, traceback
import torch

parent = os.getpid()

def start_driver():
    traceback.print_stack()
    os._exit(1)

def guarded(real):
    return lambda: start_driver() if os.getpid() == parent else real()

torch.cuda._is_compiled = lambda: os.getpid() == parent
torch.cuda._device_count_nvml = lambda: 1
torch.cuda._lazy_init = guarded(torch.cuda._lazy_init)
torch._C._get_accelerator = guarded(torch._C._get_accelerator)
torch._C._cuda_getDeviceCount = start_driver
torch._C._cuda_getCurrentRawStream = None

import scaletrain as st
from toy import config

assert torch.cuda.is_available()  # as many scripts ask
settings = config(sys.argv[1], steps=2)
st.plan(settings, ranks=2)
st.find_lr(settings, steps=2)
st.find_batch_size(settings)
st.verify(settings, backends=["ddp"], nproc=1, steps=2)
print("trained", st.train(settings | {"backend": "auto", "micro_batch_size": "auto"}).step)
"""


def test_nothing_starts_the_driver_before_a_fork(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    environment |= {"ACCELERATE_USE_CPU": "true"}
    environment.pop("PYTORCH_NVML_BASED_CUDA_CHECK")
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "trained 2" in done.stdout, done.stderr


@pytest.fixture
def driver(monkeypatch):
    """A loaded CUDA driver. Its `status` is 0 once it has been started, and 3 before."""
    driver = SimpleNamespace(status=0, cuDeviceGetCount=lambda count: driver.status)
    load = ctypes.CDLL

    def load_or_imitate(name, *arguments, **options):
        return driver if name == "libcuda.so.1" else load(name, *arguments, **options)

    monkeypatch.setattr(ctypes, "CDLL", load_or_imitate)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    return driver


def failing(message):
    def fail(_):
        raise RuntimeError(message)

    return fail


@pytest.mark.parametrize(
    "message", ["Cannot re-initialize CUDA in forked subprocess.", "CUDA error: initialization error"]
)
def test_a_driver_that_was_started_too_early_is_named(tmp_path, driver, message):
    with pytest.raises(st.UsageError, match=r"already started the CUDA driver.*import scaletrain first") as raised:
        st.find_lr(config(tmp_path), variant(models=failing(message)))
    assert str(raised.value).endswith(message)


@pytest.mark.parametrize(("status", "message"), [(3, "CUDA error: initialization error"), (0, "another mistake")])
def test_other_failures_are_not_blamed_on_the_driver(driver, status, message):
    driver.status = status
    kind, said = run_in_subprocesses(failing(message), nproc=1).fault
    assert kind == "error" and message in said


def test_work_without_cuda_goes_ahead_under_a_started_driver(driver):
    assert run_in_subprocesses(lambda _: 7, nproc=1).result() == 7


def test_a_process_that_has_used_the_gpu_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with pytest.raises(st.UsageError, match=r"hasn't used the GPU yet.*forked.*Call it before"):
        st.find_batch_size(config(tmp_path))


@pytest.mark.parametrize(("gpus", "on_cpu", "expected"), [(0, "", 2), (1, "", 1), (1, "true", 2), (8, "", 2)])
def test_verify_counts_the_gpus_in_a_child(monkeypatch, gpus, on_cpu, expected):
    parent = os.getpid()
    monkeypatch.setenv("ACCELERATE_USE_CPU", on_cpu)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus if os.getpid() != parent else pytest.fail("counted"))
    assert default_ranks() == expected


def test_verify_takes_one_rank_on_one_gpu_unless_told_otherwise(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    file = tmp_path / "toy.json"
    file.write_text(json.dumps(config(tmp_path / "run")))
    assert main(["verify", str(file), "--backends=fsdp", "--steps=2"]) == 0
    output = capsys.readouterr().out
    assert "fsdp on 1, resumed" in output and "This machine has one GPU" in output

    found = st.verify(file, backends=["ddp"], nproc=2, steps=2)
    assert found["runs"][2]["name"] == "ddp on 2, resumed" and not found["remarks"]


@pytest.mark.parametrize(("native_bf16", "tolerance"), [(False, 1e-3), (True, 0.2)])
def test_verifys_tolerance_follows_what_auto_became(tmp_path, monkeypatch, native_bf16, tolerance):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setattr("scaletrain.distributed.device._native_bf16", lambda device: native_bf16)
    assert st.verify(config(tmp_path, precision="auto"), backends=[], steps=2)["tolerance"] == tolerance
