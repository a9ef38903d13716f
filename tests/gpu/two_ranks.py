"""What only NCCL can show."""

import warnings

import torch

import jobs
import scaletrain as st
from harness import train_job
from one_gpu import Watched
from scripted import settings


def test_two_ranks_on_gpus_blame_only_the_one_that_hangs(ranks, tmp_path):
    ranks(2).attempt(st.train, settings(tmp_path, "ddp", [[2, 1, "hang"]], watchdog={"seconds": 10}))
    ranks(2).stop()
    (report,) = (path.read_text() for path in tmp_path.glob("run/failures/*"))
    culprit, waiting = report.splitlines()[1:3]
    assert "rank 1" in culprit and "is stuck" in culprit
    assert "rank 0" in waiting and "waits for its GPU" in waiting


def waits_under_ddp(folder):
    """DDP's own come from autograd's thread, where only an error can be seen."""
    backward = torch.Tensor.backward

    def strict(*args, **kwargs):
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode(2 * mode)
        backward(*args, **kwargs)
        torch.cuda.set_sync_debug_mode(mode)

    torch.Tensor.backward = strict
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train_job(jobs.Regression(), folder, "ddp", task=Watched, steps=15, log={"every_steps": 100})
    torch.Tensor.backward = backward
    return [f"{wait.filename}:{wait.lineno}" for wait in caught if "called a synchronizing" in str(wait.message)]


def test_two_ranks_on_gpus_wait_once_in_a_ddp_step(ranks, tmp_path):
    for places in ranks(2).run(waits_under_ddp, tmp_path):
        assert len(places) == 4, places
