"""A steady step doesn't wait for other ranks without need, and is the same step for it. test_device.py counts waits."""

import resource
import sys
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from unittest.mock import patch

import pytest
import torch.distributed as dist
from thinning import diagonal, thinned

import jobs
import scaletrain as st
from harness import JobTask, checkpoints, config_for, distance, rows, train_job, weights
from ranks import BACKENDS, ENGINES, Ranks
from scaletrain.launch.stopping import Stopping
from scripted import assert_finished, settings, until
from test_parity import assert_parity

PACKAGE = str(Path(st.__file__).parent)
COLLECTIVES = [
    *("all_reduce", "broadcast", "barrier", "all_gather", "gather", "reduce", "all_gather_into_tensor"),
    *("all_gather_object", "gather_object", "broadcast_object_list", "send", "recv", "isend", "irecv"),
]


class Traffic:
    """Notes the package's collectives that block: those that are awaited before any forward has run."""

    def __init__(self):
        self.blocking, self.forwards = [], 0

    def watching(self):
        stack = ExitStack()
        for name in COLLECTIVES:
            stack.enter_context(patch.object(dist, name, self.wrap(name, getattr(dist, name))))
        return stack

    def wrap(self, name, collective):
        def call(*args, **kwargs):
            work = collective(*args, **kwargs)
            if not sys._getframe(1).f_code.co_filename.startswith(PACKAGE):
                return work
            if isinstance(work, dist.Work):
                return Awaited(work, self, name)
            self.blocking.append(name)
            return work

        return call


class Awaited:
    def __init__(self, work, traffic, name):
        self.work, self.traffic, self.name, self.forwards = work, traffic, name, traffic.forwards
        self.is_completed = work.is_completed

    def wait(self):
        if self.traffic.forwards == self.forwards:
            self.traffic.blocking.append(self.name)
        return self.work.wait()


def blocking_in_each_step(job, folder, backend, workers, stream=False, skip_limit=0):
    """From the start of one step to the start of the next, for four steady ones."""
    traffic, marks = Traffic(), []

    class Watched(JobTask):
        def data(self):
            if not stream:
                return super().data()
            return {"train": st.Data(Stream(job.examples() * 12), collate=job.collate)}

        def train_step(self, step):
            marks.append(len(traffic.blocking))
            super().train_step(step)

        def apply(self, loss, batch, ctx):
            traffic.forwards += 1
            return super().apply(loss, batch, ctx)

    with traffic.watching():
        loader = {"workers": workers, "skip_limit": skip_limit}
        changes = {"steps": 22, "batch_size": 12, "log": {"every_steps": 100}, "loader": loader}
        train_job(job, folder, backend, task=Watched, **changes)
    return [traffic.blocking[marks[step] : marks[step + 1]] for step in range(17, 21)]


class Stream:
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return iter(self.examples)


@pytest.mark.parametrize(
    ("backend", "workers"),
    thinned([*product(BACKENDS, [0]), *product(ENGINES, [1])], diagonal(ENGINES, [1, 0])),
    ids=str,
)
def test_at_most_one_collective_blocks_a_step_with_counts_and_clipping(ranks, tmp_path, backend, workers):
    # FSDP leaves the norm of its shards to us. So does ZeRO, in place of its own, since this model has an unused layer.
    expected = [] if backend.startswith("ddp") else ["all_reduce"]
    for steps in ranks(2).run(blocking_in_each_step, jobs.LanguageModel(), tmp_path, backend, workers):
        assert steps == [expected] * 4


def test_a_stream_adds_one(ranks, tmp_path):
    for steps in ranks(2).run(blocking_in_each_step, jobs.LanguageModel(), tmp_path, "ddp", 0, stream=True):
        assert steps == [["all_reduce"]] * 4


def test_a_limit_on_skips_adds_none(ranks, tmp_path):
    for steps in ranks(2).run(blocking_in_each_step, jobs.LanguageModel(), tmp_path, "ddp", 0, skip_limit=5):
        assert steps == [[]] * 4


def with_a_late_rank(folder):
    class Late(JobTask):
        """Rank 1 begins the third step only when rank 0 has a whole micro-batch of it behind it."""

        micro_batches = 0

        def train_step(self, step):
            if step.index == 2 and dist.get_rank() == 1:
                until((folder / "ahead").exists, 20)
            super().train_step(step)

        def apply(self, loss, batch, ctx):
            self.micro_batches += ctx.step == 2
            if self.micro_batches == 2:
                (folder / "ahead").touch()
            return super().apply(loss, batch, ctx)

    train_job(jobs.LanguageModel(), folder / "run", task=Late, loader={"workers": 1})


def test_counts_arrive_with_the_prefetched_batch(ranks, tmp_path):
    ranks(2).run(with_a_late_rank, tmp_path)
    assert_parity(jobs.LanguageModel(), tmp_path / "run")


class Rescaled(JobTask):
    """Its count changes from step to step, so its forecast is wrong. The shares stay as they were."""

    def train_step(self, step):
        ((names, loss),) = self.job.updates(step.index)
        factor = (1, 3, 0.25)[step.index % 3]
        step.update(names, lambda *args: self.apply(loss, *args), lambda batch: factor * self.job.count(batch))


@pytest.mark.parametrize("backend", thinned(ENGINES, ["fsdp", "zero2"]))
def test_a_count_that_changes_after_its_forecast_still_gives_the_right_gradient(ranks, tmp_path, backend):
    job = jobs.LanguageModel()
    ranks(2).run(train_job, job, tmp_path, backend, task=Rescaled, loader={"workers": 1})
    assert_parity(job, tmp_path)
    tokens = [job.count(job.collate(job.examples()[start : start + 7])) for start in (0, 7)]
    assert rows(tmp_path)[1]["total/tokens"] == tokens[0] + 3 * tokens[1]


class Alternating(JobTask):
    """Two count functions take turns."""

    def train_step(self, step):
        ((names, loss),) = self.job.updates(step.index)
        count = self.job.count if step.index % 2 else lambda batch: 1.3 * self.job.count(batch)
        step.update(names, lambda *args: self.apply(loss, *args), count)


def test_counts_that_take_turns_resume_bit_for_bit(ranks, tmp_path):
    for folder, stop in (("whole", 6), ("resumed", 3), ("resumed", 6)):
        changes = {"task": Alternating, "loader": {"workers": 1}, "stop_at_step": stop}
        ranks(2).run(train_job, jobs.LanguageModel(), tmp_path / folder, **changes)
    assert distance(weights(tmp_path / "whole"), weights(tmp_path / "resumed")) == 0


class Pausing(JobTask):
    """In the third step nothing counts, which the second step's function can't foresee."""

    def train_step(self, step):
        ((names, loss),) = self.job.updates(step.index)
        step.update(names, lambda *args: self.apply(loss, *args), lambda b: self.job.count(b) * (step.index != 2))


def test_a_count_that_turns_out_zero_skips_the_update(ranks, tmp_path):
    job = jobs.LanguageModel()
    ranks(2).run(train_job, job, tmp_path, task=Pausing, loader={"workers": 1}, stop_at_step=3)
    assert "step 3: the batch's count is zero" in ranks(2).output
    assert distance(weights(tmp_path), jobs.plain_loop(job, steps=2)[0]) < 1e-5


class Unreadable(jobs.LanguageModel):
    """Example 14, the first of the third batch, can't be loaded or can't be counted."""

    def examples(self):
        examples = super().examples()
        examples[14] = examples[14].new_full((12,), 1)
        return examples

    def collate(self, examples):
        if self.stage == "loading" and any(len(example) == 12 for example in examples):
            raise st.UsageError("a bad example")
        return super().collate(examples)

    def count(self, batch):
        if batch["tokens"].shape[1] == 11:
            raise st.UsageError("a bad example")
        return super().count(batch)


@pytest.mark.parametrize("stage", ["loading", "counting"])
def test_a_fault_in_the_next_batch_waits_for_its_own_step(ranks, tmp_path, stage):
    changes = {"loader": {"workers": 1}, "checkpoint": {"every_steps": 1, "background": False}}
    outcomes = ranks(2).attempt(train_job, Unreadable(stage=stage), tmp_path, **changes)
    ranks(2).stop()
    assert "a bad example" in str(outcomes[0].error)
    assert checkpoints(tmp_path)[-1] == "step-00000002"


def stopped_at(job, first_long_step):
    is_long = property(lambda stopping: stopping._world.heartbeat.step >= first_long_step)
    with patch.object(Stopping, "steps_are_long", is_long):
        return st.train(job).step


@pytest.mark.parametrize(("first_long_step", "step"), [(99, 4), (0, 3), (2, 3)])
def test_a_stop_is_read_a_step_late_unless_steps_are_long(ranks, tmp_path, first_long_step, step):
    job = settings(tmp_path, events=[[2, 0, "SIGTERM"]])
    assert ranks(2).run(stopped_at, job, first_long_step) == [step, step]
    assert checkpoints(tmp_path / "run") == [f"step-{step:08d}"]
    ranks(2).run(st.train, job)
    assert_finished(tmp_path)


def saved_by_the_clock(folder):
    class Overdue(JobTask):
        def train_step(self, step):
            if step.index == 1:
                clock.monotonic.return_value += 3600
            super().train_step(step)

    with patch("scaletrain.run_folder.folder.time") as clock, patch("scaletrain.callbacks.checkpointing.time", clock):
        clock.monotonic.return_value = 0
        train_job(jobs.Regression(), folder, task=Overdue, checkpoint={"keep": None})


def test_a_late_flag_saves_once(ranks, tmp_path):
    ranks(2).run(saved_by_the_clock, tmp_path)
    assert checkpoints(tmp_path) == ["step-00000003", "step-00000006"]


def groups_and_open_files(folder):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    with patch.object(dist, "new_group", wraps=dist.new_group) as new_group:
        train_job(jobs.Regression(), folder, checkpoint={"every_steps": 2})
    return new_group.call_count, resource.getrlimit(resource.RLIMIT_NOFILE)[0] == min(hard, 2**20)


@pytest.mark.slow
def test_a_run_makes_two_groups_and_raises_the_limit_on_open_files(tmp_path):
    fresh = Ranks(2)
    try:
        assert fresh.run(groups_and_open_files, tmp_path) == [(2, True), (2, True)]
    finally:
        fresh.stop()


class EveryHook(st.Callback):
    def __init__(self):
        for hook in ("on_start", "before_optimizer_step", "after_step", "after_save"):
            setattr(self, hook, lambda *arguments: None)


def messages_in_a_step(folder, own_loop, callbacks):
    """Those that the package starts in four steady steps of a task without counts."""
    traffic, marks, started = Traffic(), [], []
    task = JobTask(jobs.Regression())

    def counted(name, collective):
        def call(*args, **kwargs):
            if sys._getframe(1).f_code.co_filename.startswith(PACKAGE):
                started.append(name)
            return collective(*args, **kwargs)

        return call

    def train_step(step):
        marks.append(len(started))
        JobTask.train_step(task, step)

    traffic.wrap, task.train_step = counted, train_step
    task.callbacks = lambda: [EveryHook()] if callbacks else []
    saves = {"milestones": [3], "background": False}
    config = config_for(task.job, folder, steps=22, log={"every_steps": 100}, checkpoint=saves)
    with traffic.watching():
        if own_loop:
            with st.Trainer(config, task) as trainer:
                for step in trainer.steps():
                    train_step(step)
        else:
            st.train(config, task)
    return [started[marks[step] : marks[step + 1]] for step in range(17, 21)]


@pytest.mark.parametrize(("own_loop", "callbacks", "sums"), [(False, False, 1), (False, True, 2), (True, False, 3)])
def test_rank_0s_flags_travel_with_the_word_on_the_batch(ranks, tmp_path, own_loop, callbacks, sums):
    """Callbacks add the sum of the requests. A loop of one's own adds that, and the sum of the loss."""
    assert ranks(2).run(messages_in_a_step, tmp_path, own_loop, callbacks) == [[["all_reduce"] * sums] * 4] * 2
