"""A time limit is kept beside a long evaluation, and neither a long replay nor a stray kill is misread."""

import json
import os
import signal
import time
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import scaletrain as st
from harness import distance, weights
from scaletrain.distributed import host
from scaletrain.launch import stopping
from toy import Toy, examples, train


class Timed(Toy):
    """On a clock of its own, a step takes 60 s."""

    def __init__(self, batch_seconds, closing_seconds):
        super().__init__()
        self.now, self.batch_seconds, self.closing_seconds = 0, batch_seconds, closing_seconds

    def data(self):
        return {"train": examples(20), "val": examples(120)}

    def train_step(self, step):
        self.now += 60
        super().train_step(step)

    def evaluate(self, ev):
        def tick(batch, ctx):
            self.now += self.batch_seconds
            return torch.zeros(())

        if self.batch_seconds:
            ev.mean("val", tick)
        self.now += self.closing_seconds


@pytest.mark.parametrize(
    ("batch_seconds", "closing_seconds", "limit", "step"),
    [(1, 0, 250, 3), (0, 100, 310, 3), (0, 100, 530, 6), (1, 0, 310, 4)],
    ids=["many batches", "one long stretch", "no time for the next evaluation", "time for one more step"],
)
def test_an_evaluation_makes_no_run_overstay(tmp_path, batch_seconds, closing_seconds, limit, step):
    task = Timed(batch_seconds, closing_seconds)
    with patch.object(stopping, "time") as clock:
        clock.monotonic = lambda: task.now
        result = train(tmp_path, task, steps=20, eval={"every_steps": 3}, max_minutes=limit / 60)
    assert (result.interrupted, result.step) == ("max_minutes", step) and task.now <= limit


class Slow:
    def __init__(self, seconds):
        self.seconds = seconds

    def __iter__(self):
        for index, example in enumerate(examples(40)):
            time.sleep(self.seconds * (index < 16))
            yield example


class Replaying(Toy):
    """Only rank 1 is slow to read, so rank 0 has to wait for it."""

    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def data(self):
        return {"train": st.Data(Slow(self.seconds * dist.get_rank()), per_rank=False)}


@pytest.mark.full
def test_a_replay_may_take_longer_than_the_watchdog_allows(ranks, tmp_path):
    run = tmp_path / "run"
    ranks(2).run(train, run, Replaying(0), stop_at_step=2)
    results = ranks(2).run(train, run, Replaying(0.6), steps=3, watchdog={"seconds": 2}, loader={"workers": 1})
    assert [result.step for result in results] == [3, 3]
    ranks(2).run(train, tmp_path / "whole", Replaying(0), steps=3)
    assert distance(weights(run), weights(tmp_path / "whole")) == 0


def test_a_replay_that_stands_still_is_a_hang(ranks, tmp_path):
    ranks(2).run(train, tmp_path, Replaying(0), stop_at_step=2)
    assert all(own.error for own in ranks(2).attempt(train, tmp_path, Replaying(1000), watchdog={"seconds": 1}))
    (report,) = tmp_path.glob("failures/*")
    assert "is stuck loading data" in report.read_text()


class Killed(Toy):
    def __init__(self, mark):
        super().__init__()
        self.mark = mark

    def loss(self, batch, ctx):
        if ctx.step == 2 and not self.mark.exists():
            self.mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().loss(batch, ctx)


def killed_once(folder, for_memory):
    mark = folder / "killed"
    with patch.object(host, "oom_kills", lambda: int(for_memory and mark.exists())):
        train(folder / "run", Killed(mark), micro_batch_size="auto")


@pytest.mark.parametrize(("for_memory", "size"), [(True, 4), (False, 8)])
def test_only_a_kill_for_memory_halves_the_micro_batch(ranks, tmp_path, for_memory, size):
    (outcome,) = ranks(1).attempt(killed_once, tmp_path, for_memory)
    assert outcome.error is None if for_memory else "ended by SIGKILL" in str(outcome.error)
    assert json.loads((tmp_path / "run/config.json").read_text())["micro_batch_size"] == size
