"""A run's folder: when it saves, what it keeps, and how it comes back from damage."""

import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn

import scaletrain as st
from harness import checkpoints, distance, newest, rows, stored, weights
from scaletrain.checkpoint import staging
from scaletrain.checkpoint.folder import run_lock
from toy import Toy, examples, network, train, variant

EVERY_2 = {"every_steps": 2, "keep": None}


def steps(folder):
    return [int(name[5:]) for name in checkpoints(folder) if name.startswith("step-")]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, [10]),
        ({"every_steps": 2}, [6, 8, 10]),
        ({"every_steps": 4, "keep": None, "background": False}, [4, 8, 10]),
        ({"every_epochs": 1, "keep": 9}, [3, 6, 9, 10]),
        ({"every_minutes": 1e-9, "keep": 4}, [7, 8, 9, 10]),
        ({"every_steps": 1, "keep": 1, "milestones": [3], "milestone_every_steps": 4}, [3, 4, 8, 10]),
    ],
)
def test_when_it_saves_and_what_it_keeps(tmp_path, settings, kept):
    train(tmp_path, steps=10, checkpoint=settings)
    assert checkpoints(tmp_path) == [f"step-{step:08d}" for step in kept]


def test_a_background_save_holds_the_step_that_it_names(ranks, tmp_path):
    ranks(2).run(train, tmp_path / "on", backend="fsdp", checkpoint={"every_minutes": 1e-9, "keep": None})
    ranks(2).run(train, tmp_path / "stopped", backend="fsdp", stop_at_step=3)
    assert distance(stored(tmp_path / "on/checkpoints/step-00000003")[1], stored(newest(tmp_path / "stopped"))[1]) == 0


def test_the_next_update_waits_for_a_slow_copy_of_the_optimizers_state(tmp_path, monkeypatch):
    train(tmp_path / "direct", checkpoint=EVERY_2 | {"background": False})
    real_copy = staging.copy_aside
    monkeypatch.setattr(staging, "copy_aside", lambda *arguments: (time.sleep(0.2), real_copy(*arguments)))
    train(tmp_path / "slow", checkpoint=EVERY_2)
    assert distance(*(stored(tmp_path / name / "checkpoints/step-00000002")[1] for name in ("direct", "slow"))) == 0


class OneRow(Toy):
    """Under fsdp, rank 0 holds all of it."""

    def models(self):
        return {"net": nn.Linear(4, 1)}

    def loss(self, batch, ctx):
        return ctx.models["net"](batch["x"]).square().mean()


def test_a_rank_that_holds_nothing_takes_part_in_every_save(ranks, tmp_path):
    ranks(2).run(train, tmp_path / "two", OneRow, backend="fsdp", checkpoint={"milestones": [1, 4]})
    train(tmp_path / "one", OneRow)
    assert steps(tmp_path / "two") == [1, 4, 6]
    assert distance(weights(tmp_path / "two"), weights(tmp_path / "one")) < 1e-5


def test_pruning_deletes_only_what_was_written_and_spares_old_milestones(tmp_path):
    train(tmp_path, stop_at_step=4, checkpoint={"every_steps": 2, "milestones": [1]})
    train(tmp_path, stop_at_step=5)
    (tmp_path / "checkpoints/step-00000002/notes.txt").write_text("mine")
    (tmp_path / "checkpoints/best").mkdir()
    (tmp_path / "checkpoints/step-00000004").rename(tmp_path / "elsewhere")
    (tmp_path / "checkpoints/step-00000004").symlink_to(tmp_path / "elsewhere")
    before = contents(tmp_path / "elsewhere")
    train(tmp_path, checkpoint={"keep": 1})
    assert steps(tmp_path) == [1, 2, 4, 6] and "best" in checkpoints(tmp_path)
    assert contents(tmp_path / "elsewhere") == before


class Recording(Toy):
    """Notes each access to its 64 examples."""

    def __init__(self):
        super().__init__(size=64)
        self.accessed, self.examples = [], examples(64)

    def data(self):
        return {"train": self}

    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.accessed.append(index)
        return self.examples[index]


def accessed(folder, **changes):
    train(folder, task := Recording(), **{"steps": None, "epochs": 3} | changes)
    return task.accessed


def test_resume_continues_at_the_exact_example_and_loads_no_other(tmp_path):
    whole = accessed(tmp_path / "whole")
    parts = [accessed(tmp_path / "parts", stop_at_step=stop) for stop in (11, 11, 12, 16, None, None)]
    assert parts == [whole[:88], [], whole[88:96], whole[96:128], whole[128:], []]
    assert rows(tmp_path / "parts") == rows(tmp_path / "whole")


def test_a_changed_batch_size_continues_from_the_same_example(tmp_path):
    whole = accessed(tmp_path / "whole")
    assert accessed(tmp_path / "run", stop_at_step=11) + accessed(tmp_path / "run", batch_size=7) == whole
    assert steps(tmp_path / "run")[-1] == 11 + 6 + 10


def test_a_changed_seed_reorders_from_the_next_epoch(tmp_path):
    whole = accessed(tmp_path / "whole")
    both = accessed(tmp_path / "run", stop_at_step=11) + accessed(tmp_path / "run", seed=5)
    assert both[:128] == whole[:128] and both[128:] != whole[128:]


def test_changes_are_listed_and_take_effect(tmp_path, capsys):
    train(tmp_path, steps=3)
    result = train(tmp_path, steps=5, optimizer={"lr": 0.0})
    output = capsys.readouterr().out
    assert "steps: 3 -> 5" in output and "optimizer.lr: 0.05 -> 0.0" in output
    assert result.step == 5 and [row["net/lr"] for row in rows(tmp_path)] == [0.05] * 3 + [0] * 2
    before = stored(tmp_path / "checkpoints/step-00000003")[1]
    assert all(torch.equal(value, before[key]) for key, value in weights(tmp_path).items())


def test_files_that_were_in_the_folder_are_not_lost(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(st.UsageError, match="not a scaletrain config"):
        train(tmp_path)
    (tmp_path / "config.json").write_text(own := '{"steps": 6} // mine')
    (tmp_path / "metrics.jsonl").write_text("an older run's")
    for stop in (2, 4):
        train(tmp_path, stop_at_step=stop)
    assert (tmp_path / "config.original.json").read_text() == own
    assert (tmp_path / "superseded-metrics.jsonl").read_text() == "an older run's"


def test_a_milestone_may_be_named_afterwards(tmp_path):
    train(tmp_path, stop_at_step=4)
    train(tmp_path, checkpoint={"keep": 1, "milestones": [4]})
    assert steps(tmp_path) == [4, 6]


def test_a_changed_seed_keeps_a_random_split(tmp_path):
    splits = []

    def data(self):
        splits.append(torch.utils.data.random_split(examples(20), [15, 5]))
        return dict(zip(["train", "val"], splits[-1], strict=True))

    for stop, seed in ((2, 0), (4, 1), (6, 2)):
        train(tmp_path, variant(data=data), stop_at_step=stop, seed=seed)
    assert len({tuple(val.indices) for _, val in splits}) == 1


def test_a_fault_in_the_last_evaluation_costs_no_training(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "run", variant(evaluate=lambda self, ev: 1 / 0))
    assert steps(tmp_path / "run") == [6]
    assert train(tmp_path / "run").metrics["val/loss"] == train(tmp_path / "whole").metrics["val/loss"]
    assert rows(tmp_path / "run") == rows(tmp_path / "whole")


class Scoring(Toy):
    scores = ()

    def evaluate(self, ev):
        self.scores += (ev.mean("val", self.loss),)

    def state_dict(self):
        return {"scores": self.scores}

    def load_state_dict(self, state):
        self.scores = state["scores"]


def test_state_that_evaluations_build_up_survives_a_stop_at_any_step(tmp_path):
    train(tmp_path / "whole", whole := Scoring(), eval={"every_steps": 2})
    for stop in range(1, 7):
        train(tmp_path / "parts", parts := Scoring(), eval={"every_steps": 2}, stop_at_step=stop)
    assert parts.scores == whole.scores and len(whole.scores) == 3


def test_a_finished_run_is_left_as_it_is(tmp_path):
    first, before = train(tmp_path), contents(tmp_path)
    assert train(tmp_path) == first and contents(tmp_path) == before
    assert train(tmp_path, steps=2) == first


@pytest.mark.parametrize(
    ("task", "changes", "message"),
    [
        (None, {"task_args": {"width": 7}}, r"net/0.weight \(6, 4\) -> \(7, 4\)"),
        (None, {"task_args": {"size": 21}}, "size changed: 20 -> 21"),
        (None, {"optimizer": {"type": "SGD"}}, "AdamW -> SGD"),
        (None, {"optimizer": {"amsgrad": True}}, "now needs max_exp_avg_sq"),
        (variant(models=lambda self: {"net": network()[:2]}), {}, "gone from the model: net/2.weight"),
        (variant(models=lambda self: {"net": network, "more": network}), {}, "new in the model: more/0.weight"),
        (None, {"resume_from": "no/such/run"}, "does not exist"),
    ],
)
def test_what_cannot_be_resumed_is_refused_and_nothing_is_lost(tmp_path, task, changes, message):
    train(tmp_path, stop_at_step=3)
    before = contents(tmp_path)
    with pytest.raises(st.UsageError, match=message):
        train(tmp_path, task, **changes)
    assert contents(tmp_path) == before


def test_resume_from_another_run_and_then_requeue(tmp_path):
    train(tmp_path / "a", checkpoint=EVERY_2, eval={"every_steps": 4})
    before, source = contents(tmp_path / "a"), str(tmp_path / "a/checkpoints/step-00000002")
    train(tmp_path / "b", resume_from=source, stop_at_step=4)
    assert contents(tmp_path / "a") == before
    shutil.rmtree(source)  # the same command again no longer needs it
    train(tmp_path / "b", resume_from=source)
    assert distance(weights(tmp_path / "b"), weights(tmp_path / "a")) == 0 and rows(tmp_path / "b") == rows(
        tmp_path / "a"
    )
    with pytest.raises(st.UsageError, match="checkpoints of another run"):
        train(tmp_path / "b", resume_from=str(tmp_path / "a"))


def test_going_back_within_a_run_sets_the_later_steps_aside(tmp_path):
    train(tmp_path, checkpoint=EVERY_2)
    history = rows(tmp_path)
    train(tmp_path, steps=3, resume_from=str(tmp_path / "checkpoints/step-00000002"), checkpoint={"keep": 1})
    assert checkpoints(tmp_path) == ["step-00000002", "step-00000003", *(f"superseded-step-0000000{n}" for n in (4, 6))]
    assert [row["step"] for row in rows(tmp_path)] == [1, 2, 3]
    assert (tmp_path / "superseded-metrics.jsonl").read_text().count("\n") == len(history)


def flip(path, position):
    raw = bytearray(path.read_bytes())
    raw[position] ^= 1
    path.write_bytes(raw)


DAMAGE = {
    "last bit": lambda folder: flip(folder / "rank-00001.safetensors", -1),
    "header bit": lambda folder: flip(folder / "rank-00000.safetensors", 40),
    "manifest bit": lambda folder: flip(folder / "manifest.json", 200),
    "truncated": lambda folder: os.truncate(folder / "rank-00001.safetensors", 900),
    "torn manifest": lambda folder: os.truncate(folder / "manifest.json", 0),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "no file": lambda folder: (folder / "rank-00000.safetensors").unlink(),
    "file of another step": lambda folder: shutil.copy(folder.parent / "step-00000002/rank-00001.safetensors", folder),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_all_ranks_fall_back_from_a_damaged_checkpoint(ranks, tmp_path, damage):
    """Under fsdp, only rank 1 ever reads the last bit of rank 1's file."""
    ranks(2).run(train, tmp_path, backend="fsdp", checkpoint=EVERY_2)
    expected, history = stored(newest(tmp_path))[1], rows(tmp_path)
    DAMAGE[damage](newest(tmp_path))
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "net/lo')
    ranks(2).run(train, tmp_path, backend="fsdp", checkpoint=EVERY_2)
    assert "step-00000006 is damaged" in ranks(2).output and "at step 4" in ranks(2).output
    assert checkpoints(tmp_path) == ["damaged-step-00000006", *(f"step-0000000{n}" for n in (2, 4, 6))]
    assert distance(stored(newest(tmp_path))[1], expected) == 0 and rows(tmp_path) == history


def test_falling_back_forgets_optimizer_state_that_came_later(tmp_path):
    def loss(self, batch, ctx):
        first = ctx.models["net"][0](batch["x"])
        return (ctx.models["net"][2](first) if ctx.step >= 2 else first).square().mean()

    train(tmp_path, variant(loss=loss), steps=4, checkpoint=EVERY_2)
    expected = stored(newest(tmp_path))
    flip(newest(tmp_path) / "rank-00000.safetensors", -1)
    train(tmp_path, variant(loss=loss), steps=4)
    assert distance(stored(newest(tmp_path))[1], expected[1]) == 0


def test_nothing_but_damage_is_an_error_every_time(tmp_path):
    train(tmp_path, steps=4, checkpoint=EVERY_2)
    for folder in (tmp_path / "checkpoints").iterdir():
        flip(folder / "rank-00000.safetensors", -1)
    before = contents(tmp_path)
    for changes in ({}, {}, {"resume_from": str(newest(tmp_path))}):
        with pytest.raises(st.UsageError, match="No intact checkpoint"):
            train(tmp_path, **changes)
    assert contents(tmp_path) == before


def killed_while_saving(folder):
    real_sync = os.fsync

    def sync(descriptor):
        if ".partial-step-00000004" in os.readlink(f"/proc/self/fd/{descriptor}"):
            os.kill(os.getpid(), signal.SIGKILL)
        real_sync(descriptor)

    os.fsync = sync
    train(folder, checkpoint={"every_steps": 2, "keep": 1})


def test_killed_while_saving(ranks, tmp_path, capsys):
    assert "a rank died" in str(ranks(1).attempt(killed_while_saving, tmp_path / "killed")[0].error)
    train(tmp_path / "killed")  # the dead run's lock is no obstacle
    output = capsys.readouterr()
    assert "save of step 4 was cut short" in output.err and "at step 2" in output.out
    train(tmp_path / "whole")
    assert distance(weights(tmp_path / "killed"), weights(tmp_path / "whole")) == 0
    assert rows(tmp_path / "killed") == rows(tmp_path / "whole") and steps(tmp_path / "killed") == [2, 6]


def test_files_are_synced_before_the_commit_and_old_ones_pruned_after(tmp_path, monkeypatch):
    events, real_sync, real_rename = [], os.fsync, os.rename
    train(tmp_path, stop_at_step=2)
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.readlink(f"/proc/self/fd/{fd}")), real_sync(fd)))
    monkeypatch.setattr(os, "rename", lambda old, new: (events.append(f"rename {new}"), real_rename(old, new)))
    train(tmp_path, checkpoint={"keep": 1})
    events = [event.replace(str(tmp_path), "") for event in events][-8:]
    expected = [
        "rank-00000",
        "metrics.jsonl",
        "manifest.json",
        ".partial-",
        "rename /checkpoints/step-",
        "/checkpoints",
    ]
    assert all(
        part in event for part, event in zip([*expected, "", "rename /checkpoints/.pruned"], events, strict=True)
    )


def with_a_small_quota(folder, background):
    """The kernel refuses rank 1 any file past 20 kB."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if os.environ["RANK"] == "1":
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        train(
            folder,
            task_args={"width": 2000},
            steps=500,
            checkpoint={"every_steps": 4, "keep": 1, "background": background},
        )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("background", [True, False])
def test_a_full_disk_is_a_clear_error_on_every_rank(ranks, tmp_path, background):
    ranks(2).run(train, tmp_path, task_args={"width": 2000}, steps=2)
    before = contents(tmp_path / "checkpoints")
    errors = [str(outcome.error) for outcome in ranks(2).attempt(with_a_small_quota, tmp_path, background)]
    assert errors[0] == errors[1]
    assert "step 4" in errors[0] and "on rank 1" in errors[0] and "disk or quota is full" in errors[0]
    assert contents(tmp_path / "checkpoints") == before and steps(tmp_path) == [2]


def with_a_failing_copy(folder):
    """Rank 1 alone fails, in the background, and not with an error of the disk."""
    with pytest.MonkeyPatch.context() as patch:
        if os.environ["RANK"] == "1":
            finish = staging.Staging.finish_copy
            patch.setattr(staging.Staging, "finish_copy", lambda own: (finish(own), 1 / 0))
        train(folder, checkpoint=EVERY_2)


def test_any_fault_in_one_ranks_save_is_an_error_on_every_rank(ranks, tmp_path):
    errors = [str(outcome.error) for outcome in ranks(2).attempt(with_a_failing_copy, tmp_path)]
    assert errors[0] == errors[1] and "on rank 1: ZeroDivisionError" in errors[0]


class Waiting(Toy):
    def train_step(self, step):
        time.sleep(0.05)
        super().train_step(step)


def test_a_second_live_run_is_refused(ranks, tmp_path):
    ranks(1).send(train, tmp_path, Waiting, steps=10**6)
    try:
        while not (tmp_path / "config.json").exists():
            time.sleep(0.05)
        with pytest.raises(st.UsageError, match=f"Another run .* \\(process {ranks(1).processes[0].pid} "):
            train(tmp_path)
    finally:
        ranks(1).stop()


HOLDER = """
import fcntl, sys
lock = open(sys.argv[1], "r+")
fcntl.lockf(lock, fcntl.LOCK_EX)
print("locked", flush=True)
sys.stdin.read()
"""


@contextmanager
def locked_from(host, folder):
    """Another process holds the folder's lock in the name of `host`, until its input is closed."""
    (folder / ".lock").write_text(f"process 7 on {host}".ljust(100))
    words = [sys.executable, "-c", HOLDER, folder / ".lock"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield holder


def test_the_lock_of_a_dead_node_is_waited_out(tmp_path, monkeypatch):
    monkeypatch.setattr(run_lock, "_LOCK_SECONDS", 0.1)
    warnings = []
    with locked_from("dead-node", tmp_path) as holder:

        def expire_soon(message, *values):
            warnings.append(message % values)
            threading.Timer(0.5, holder.stdin.close).start()

        monkeypatch.setattr(run_lock, "log", Mock(warning=expire_soon))
        assert train(tmp_path).step == 6
    assert len(warnings) == 1 and "locked by process 7 on dead-node" in warnings[0]
    assert (tmp_path / ".lock").read_text().strip() == f"process {os.getpid()} on {socket.gethostname()}"


@pytest.mark.parametrize(("host", "waits"), [("live-node", True), (socket.gethostname(), False)], ids=["other", "same"])
def test_a_live_run_is_refused_and_only_another_hosts_is_waited_for(tmp_path, monkeypatch, capsys, host, waits):
    monkeypatch.setattr(run_lock, "_LOCK_SECONDS", 0.1)
    monkeypatch.setattr(run_lock, "_LEASE_SECONDS", 0.3)
    with locked_from(host, tmp_path), pytest.raises(st.UsageError, match=f"Another run .*process 7 on {host}"):
        train(tmp_path)
    assert ("waits for up to 0.3 s" in capsys.readouterr().err) == waits


def in_a_folder_of_its_own(parent):
    home = os.getcwd()
    (own := parent / os.environ["RANK"]).mkdir()
    os.chdir(own)
    try:
        train("run")
    finally:
        os.chdir(home)


def test_a_folder_that_is_not_shared_is_found_at_start(ranks, tmp_path):
    with pytest.raises(st.UsageError, match="'run' is not shared: rank 1 on"):
        ranks(2).run(in_a_folder_of_its_own, tmp_path)


STATE = {"best": float("inf"), 3: (1, [None, "é\n"]), "set": {1}, "raw": b"\x00", "tensor": {"tensor": "text"}}


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("first_input", None)
        self.register_buffer("nothing", torch.empty(0))
        self.calls = 0

    def forward(self, x):
        self.calls += self.training
        if self.first_input is None:
            self.first_input = x[0].clone()
        return super().forward(x - self.first_input)

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, calls):
        self.calls = calls


class Stateful(Toy):
    restored = None

    def models(self):
        self.net = Remembering()
        return {"net": self.net}

    def state_dict(self):
        return STATE | {"counts": torch.arange(6).view(2, 3).T, "array": np.ones(2, np.float16)}

    def load_state_dict(self, state):
        self.restored = state


def restored_state(folder, **changes):
    train(folder, task := Stateful(), **changes)
    return repr(task.restored), task.net.calls


def test_the_tasks_and_the_modules_own_state_come_back_on_every_rank(ranks, tmp_path):
    ranks(1).run(restored_state, tmp_path / "whole")
    ranks(1).run(restored_state, tmp_path / "parts", stop_at_step=2)
    expected = repr(Stateful().state_dict())
    assert ranks(2).run(restored_state, tmp_path / "parts", backend="fsdp") == [(expected, 6 + 6)] * 2
    assert distance(weights(tmp_path / "parts"), weights(tmp_path / "whole")) < 1e-5


def test_channels_last_weights_are_stored_in_row_major_order(tmp_path):
    def task(layout):
        def build():
            return nn.Sequential(nn.Unflatten(1, (2, 2, 1)), nn.Conv2d(2, 3, (2, 1)), nn.Flatten()).to(
                memory_format=layout
            )

        return variant(models=lambda self: {"net": build})

    train(tmp_path / "plain", task(torch.contiguous_format))
    train(tmp_path / "last", task(torch.channels_last), stop_at_step=3)
    train(tmp_path / "last", task(torch.channels_last))
    assert distance(stored(newest(tmp_path / "last"))[1], stored(newest(tmp_path / "plain"))[1]) < 1e-5
