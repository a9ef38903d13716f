"""The host's side of a GPU run: its memory, torch's switches, and what is said of a rank that waits for its device."""

import threading
from unittest.mock import patch

import psutil
import pytest
import torch
from torch import nn

import scaletrain as st
import toy
from scaletrain.checkpoint.mirror.mirror import Mirror
from scaletrain.config.loading import load_config
from scaletrain.distributed.device import return_freed_memory
from scaletrain.distributed.host import host_memory
from scaletrain.distributed.world import Member
from scaletrain.health.stack_summary import explain_hang, locate

WEIGHT_BYTES = 4 * 2000 * 2000


def worker_memory(folder, backend):
    """The memory of a resumed run's loader worker, without the guard and with it."""
    return_freed_memory()
    sizes = []

    class Large(toy.Toy):
        def models(self):
            return {"net": lambda: nn.Sequential(nn.Linear(4, 2000), nn.Linear(2000, 2000), nn.Linear(2000, 3))}

        def data(self):
            return {"train": st.Data(toy.examples(200))}

        def train_step(self, step):
            super().train_step(step)
            workers = [child for child in psutil.Process().children() if "sentinel" not in " ".join(child.cmdline())]
            sizes.append(max(worker.memory_info().rss for worker in workers))

    toy.train(folder, Large, backend=backend, loader={"workers": 1}, stop_at_step=2)
    with patch("scaletrain.distributed.host._advise"):
        toy.train(folder, Large, backend=backend, loader={"workers": 1}, stop_at_step=4)
    unguarded = sizes[-1]
    toy.train(folder, Large, backend=backend, loader={"workers": 1})
    return unguarded, sizes[-1]


@pytest.mark.parametrize("backend", ["fsdp-offload", {"name": "zero2-offload", "cpu_adam": False}], ids=str)
def test_loader_workers_get_no_copy_of_resumed_state(ranks, tmp_path, backend):
    ranks(1).stop()  # earlier tests' freed memory would blur the sizes
    ((unguarded, guarded),) = ranks(1).run(worker_memory, tmp_path, backend)
    ranks(1).stop()
    assert unguarded - guarded > 2 * WEIGHT_BYTES


def test_the_save_buffer_has_the_size_that_is_asked_for_and_planned():
    assert host_memory(3 * 2**20 + 5, torch.device("cpu")).untyped_storage().nbytes() == 3 * 2**20 + 5
    assert st.plan(params=1e9, ranks=8)["fsdp"]["save_buffer_bytes"] == 12e9 / 8


def switches():
    cudnn = torch.backends.cudnn
    tf32 = torch.backends.cuda.matmul.allow_tf32, cudnn.allow_tf32
    return *tf32, cudnn.benchmark, torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, (False, True, False, False)),
        ({"tf32": True, "cudnn_benchmark": True}, (True, True, True, False)),
        ({"tf32": False, "deterministic": True}, (False, False, False, True)),
    ],
)
def test_torchs_switches_hold_for_the_run_only(tmp_path, keys, expected):
    before, seen = switches(), set()

    class Looking(toy.Toy):
        def loss(self, batch, ctx):
            seen.add(switches())
            return super().loss(batch, ctx)

    toy.train(tmp_path, Looking, steps=1, **keys)
    assert seen == {expected} and switches() == before


def test_a_switch_that_the_script_set_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    seen = []
    toy.train(tmp_path, toy.variant(count=lambda self, batch: seen.append(switches()[2])), steps=1)
    assert set(seen) == {True}


def test_tf32_beside_torchs_newer_switch(tmp_path):
    matmul = torch.backends.cuda.matmul
    matmul.fp32_precision = "tf32"
    try:
        toy.train(tmp_path, steps=1, tf32=False)
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.allow_tf32 = False


def test_timed_kernels_cannot_be_deterministic(tmp_path):
    with pytest.raises(st.UsageError, match="cudnn_benchmark"):
        load_config(toy.config(tmp_path, deterministic=True, cudnn_benchmark=True))


def test_a_rank_with_a_busy_gpu_is_not_blamed_for_a_hang():
    here = threading.get_ident()
    answers = {0: locate(here, 1, device_busy=True), 1: locate(here, 1), 2: locate(here, 1, device_busy=True)}
    (culprit, waiting), _ = explain_hang(answers, [Member("node", 0, 0, "", frozenset())] * 3)
    assert culprit.startswith("rank 1 on node: is stuck")
    assert waiting.startswith("ranks 0, 2 on node: waits for its GPU") and "missing there: rank 1" in waiting


def test_the_outcome_is_written_before_the_mirrors_last_upload_and_the_job_bounds_that(tmp_path, monkeypatch):
    outcome, seen = tmp_path / "outcome", []
    monkeypatch.setenv("SCALETRAIN_OUTCOME_FILE", str(outcome))
    monkeypatch.setattr("scaletrain.launch.stopping._job_seconds_left", lambda: 1000)
    finish = Mirror.finish

    def watched(mirror, seconds):
        seen.append((outcome.read_text(), seconds))
        finish(mirror, seconds)

    monkeypatch.setattr(Mirror, "finish", watched)
    toy.train(tmp_path / "run", checkpoint={"mirror": str(tmp_path / "mirror")})
    ((written, seconds),) = seen
    assert written == "finished\n" and 0 < seconds <= 970
