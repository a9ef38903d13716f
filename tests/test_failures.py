"""Stopping early, and what a user sees when a rank fails, hangs or lags."""

import os
import re
import signal
import sys
import time

import pytest
import torch.distributed as dist
from thinning import thinned

import scaletrain as st
from harness import checkpoints, distance, rows, weights
from scripted import assert_finished, assert_saved_at, config_file, finish, settings, start, until
from toy import Toy, config, examples, train


def test_signals_the_stop_file_and_the_clock_each_save_and_stop(tmp_path, monkeypatch):
    monkeypatch.setenv("SCALETRAIN_OUTCOME_FILE", str(outcome := tmp_path / "outcome"))
    job = settings(tmp_path, events=[[0, 0, "SIGTERM"], [1, 0, "SIGUSR1"], [2, 0, "stop file"], [3, 0, 2.0]])
    job["log"] = {"every_steps": 100}
    for step, reason in enumerate(("SIGTERM", "SIGUSR1", "stop file", "max_minutes"), 1):
        result = st.train(job | ({"max_minutes": 2 / 60} if step == 4 else {}))
        assert (result.step, result.interrupted, outcome.read_text()) == (step, reason, "requeue\n")
        assert result.checkpoint.name == f"step-{step:08d}" and result.metrics["step"] == step
    assert st.train(job | {"max_minutes": 1e-9}).step == 4 and outcome.read_text() == "stopped\n"
    assert st.train(job | {"log": {"every_steps": 1}}).interrupted is None and outcome.read_text() == "finished\n"
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert_finished(tmp_path)


def test_a_run_that_is_stopped_before_its_first_step_resumes(tmp_path):
    assert st.train(settings(tmp_path, max_minutes=1e-9)).step == 0
    st.train(settings(tmp_path))
    assert_finished(tmp_path)


def test_ctrl_c_saves_and_then_interrupts_the_script(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        st.train(settings(tmp_path, events=[[2, 0, "SIGINT"]]))
    assert checkpoints(tmp_path / "run") == ["step-00000003"]
    assert_saved_at(tmp_path / "run", 3)


def in_own_group(job):
    os.setpgid(0, 0)
    return st.train(job)


@pytest.mark.parametrize("backend", thinned(["ddp", "fsdp", "zero3"], ["ddp", "fsdp"]))
def test_a_signal_to_any_one_rank_stops_all_at_one_step(ranks, tmp_path, backend):
    job = settings(tmp_path, backend, [[0, 1, "SIGUSR1"], [2, 0, "group"]], loader={"workers": 1})
    for reason in ("SIGUSR1", "SIGTERM", None):
        first, second = ranks(2).run(in_own_group, job)
        assert first == second and first.interrupted == reason
    assert_finished(tmp_path)


def nproc(file, *options):
    return start([sys.executable, "-m", "scaletrain", "train", file, "--nproc", 2, *options])


@pytest.mark.slow
def test_ctrl_c_through_the_launcher_saves_and_a_second_one_quits(tmp_path):
    file = config_file(tmp_path, events=[[1, 0, "wait"], [3, 0, "hang"]], loader={"workers": 1})
    for step, presses in ((1, 1), (3, 2)):
        launcher = nproc(file)
        until((tmp_path / f"at-{step}-0").exists)
        for _ in range(presses):
            os.killpg(launcher.pid, signal.SIGINT)
            time.sleep(0.7)
        (tmp_path / f"go-{step}").touch()
        code, output = finish(launcher, 25)
        assert code == 130 and "Traceback" not in output
        assert checkpoints(tmp_path / "run") == ["step-00000003"]  # several ranks read a stop a step late
        assert_saved_at(tmp_path / "run", 3)


@pytest.mark.slow
def test_one_traceback_then_a_killed_rank_and_both_are_restarted(tmp_path):
    file = config_file(tmp_path, "fsdp", [[2, 1, "raise"], [4, 0, "SIGKILL"]], checkpoint={"every_steps": 1})
    code, output = finish(nproc(file, "--max-restarts", 2))
    assert code == 0 and output.count("Traceback") == 1
    assert f"rank 1 on {os.uname().nodename} failed after 2 completed step(s): ValueError: a bad example" in output
    assert f"rank 0 on {os.uname().nodename}: no answer" in output
    raised, killed = (path.read_text() for path in sorted(tmp_path.glob("run/failures/*")))
    assert 'raise ValueError("a bad example")' in raised and "no answer" in killed
    assert_finished(tmp_path)


@pytest.mark.parametrize("backend", thinned(["ddp", "fsdp", "zero3"], ["zero3"]))
def test_a_collective_that_only_rank_0_enters(ranks, tmp_path, backend):
    outcomes = ranks(2).attempt(st.train, settings(tmp_path, backend, [[2, 0, "barrier"]], watchdog={"seconds": 2}))
    assert all(outcome.error for outcome in outcomes)
    (report,) = (path.read_text() for path in tmp_path.glob("run/failures/*"))
    assert "waits in the collective barrier() at" in report and "missing there: rank 1" in report
    assert report.count("Stack of rank") == 2 and "dist.barrier()" in report


class Unhurried(Toy):
    def data(self):
        time.sleep(2.5)
        return super().data()

    def state_dict(self):
        self.saves = getattr(self, "saves", -1) + 1
        time.sleep(2.5 * self.saves)
        return {}


@pytest.mark.slow
def test_starting_and_saving_get_more_time(tmp_path):
    assert train(tmp_path / "slow", Unhurried, watchdog={"seconds": 1, "save_seconds": 30}).step == 6
    train(tmp_path / "prompt")
    assert distance(weights(tmp_path / "slow"), weights(tmp_path / "prompt")) == 0


class Lagging(Toy):
    def loss(self, batch, ctx):
        time.sleep(0.05 * dist.get_rank())
        return super().loss(batch, ctx)


@pytest.mark.parametrize("backend", thinned(["ddp", "fsdp", "zero3"], ["fsdp", "zero3"]))
def test_a_steadily_slow_rank_is_named_once(ranks, tmp_path, backend):
    ranks(2).run(train, tmp_path, Lagging, backend=backend, steps=22, micro_batch_size=4)
    assert ranks(2).output.count("steadily slow") == 1 and "warning: rank 1 on" in ranks(2).output
    assert len(rows(tmp_path)) == 22


class Ragged(Toy):
    """A forward costs what attention does, and rank 1 may lag on top of that."""

    def __init__(self, lengths, lag):
        super().__init__()
        self.lengths, self.lag = lengths, lag

    def data(self):
        length = self.lengths.__getitem__ if len(set(self.lengths)) > 1 else None
        return {"train": st.Data(examples(len(self.lengths)), length=length)}

    def loss(self, batch, ctx):
        longest = max(self.lengths[index] for index in batch["index"])
        time.sleep(0.001 * len(batch["index"]) * longest**2 + self.lag * dist.get_rank())
        return super().loss(batch, ctx)


@pytest.mark.parametrize(
    ("lengths", "lag", "named"),
    [([4] * 4 + [1] * 4, 0, []), ([4] * 5, 0, []), ([4] * 4 + [3] * 4, 0.15, ["1"])],
    ids=["longer examples", "more examples", "a lag beside longer examples"],
)
def test_a_rank_is_not_called_slow_for_being_dealt_more(ranks, tmp_path, lengths, lag, named):
    job = {"backend": "ddp", "steps": 12, "batch_size": len(lengths), "micro_batch_size": 4}
    ranks(2).run(train, tmp_path, Ragged(lengths, lag), **job)
    assert re.findall(r"rank (\d) on \S+ is steadily slow", ranks(2).output) == named


def with_own_rate(folder):
    return st.train(config(folder, optimizer={"lr": 0.1 + dist.get_rank()}))


def with_own_version(folder):
    from scaletrain.version import libraries

    libraries()["torch"] += "-other" * dist.get_rank()
    try:
        return st.train(config(folder))
    finally:
        libraries.cache_clear()


def test_ranks_check_each_others_config_and_versions(ranks, tmp_path):
    ranks(2).run(train, tmp_path / "first")
    assert "optimizer.lr: 0.1 on rank 0, but 1.1 on rank 1" in str(ranks(2).attempt(with_own_rate, tmp_path)[0].error)
    assert "the version of torch" in str(ranks(2).attempt(with_own_version, tmp_path)[0].error)
