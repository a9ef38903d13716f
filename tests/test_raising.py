"""`st.train` raises on every rank, can be caught, and leaves the caller's process as it found it."""

import logging
import os
import pickle
import random
import signal
import sys
import threading
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from thinning import thinned

import scaletrain as st
from harness import distance, weights
from ranks import ENGINES
from scaletrain.cluster.port import free_local_port
from scripted import finish, start
from toy import Toy, config, train, variant


class Picky(Exception):
    """It can't be made from a message, so it can't be unpickled either."""

    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code = code


class Failing(Toy):
    def __init__(self, place=None, rank=None, error=lambda: Picky(code=7)):
        super().__init__()
        self.place, self.rank, self.error = place, rank, error

    def reach(self, place):
        if place == self.place and dist.get_rank() == self.rank:
            raise self.error()

    def models(self):
        self.reach("models")
        return super().models()

    def loss(self, batch, ctx):
        loss = super().loss(batch, ctx)
        if ctx.step == 3:
            self.reach("forward" if loss.requires_grad else "evaluation")
        if ctx.step == 3 and loss.requires_grad:
            loss.register_hook(lambda _: self.reach("backward"))
        return loss


def caught_and_trained_on(folder, backend, failures):
    changes = {"backend": backend, "checkpoint": {"every_steps": 1}, "eval": {"every_steps": 3}}
    errors = []
    for place, rank in failures:
        before = process_state()
        with pytest.raises(st.ScaletrainError) as caught:
            train(folder / "broken", Failing(place, rank), **changes)
        assert process_state() == before
        assert "gloo" not in "".join(traceback.format_exception(caught.value))
        assert isinstance(caught.value, Picky) and (dist.get_rank() != rank or caught.value.code == 7)
        errors.append(str(caught.value))
        dist.barrier()
    for name in ("broken", "whole"):
        train(folder / name, Failing(), **changes)
    return errors


@pytest.mark.parametrize(
    ("backend", "size"),
    thinned([*((name, 2) for name in ENGINES), ("hsdp", 3)], [("zero3", 2), ("hsdp", 3)]),
)
def test_an_exception_on_one_rank_is_raised_on_all_and_they_can_train_on(ranks, tmp_path, backend, size):
    failures = [("models", 0), ("evaluation", 1), ("forward", 0)] if backend == "ddp" else []
    failures.append(("backward", 1))
    first, *others = ranks(size).run(caught_and_trained_on, tmp_path, backend, failures)
    assert all(other == first for other in others)
    for said, (_, rank) in zip(first, failures, strict=True):
        assert said.startswith(f"rank {rank} on") and said.endswith("Picky: code 7")
    assert distance(weights(tmp_path / "broken"), weights(tmp_path / "whole")) == 0


def refused_on_rank_1(folder):
    with pytest.raises(st.UsageError, match=r"^not on this rank$"):
        train(folder, Failing("forward", 1, lambda: st.UsageError("not on this rank")), backend="zero1")


def refused_alike(folder):
    train(folder / "first", steps=1)
    own = dist.new_group()
    with pytest.raises(st.UsageError):
        train(folder / "second", variant(loss=lambda *_: None))
    dist.barrier(own)


def test_a_refusal_keeps_its_class_and_one_by_all_ranks_keeps_the_groups(ranks, tmp_path):
    ranks(2).run(refused_on_rank_1, tmp_path / "one")
    ranks(2).run(refused_alike, tmp_path)


def test_one_process_raises_the_exception_itself(tmp_path):
    error = ValueError("mine")

    def loss(*_):
        raise error

    with pytest.raises(ValueError) as caught:
        train(tmp_path, variant(loss=loss))
    assert caught.value is error


def test_an_error_that_stands_for_another_can_be_pickled(tmp_path):
    def collate(_):
        raise KeyError("label")

    with pytest.raises(KeyError) as caught:
        train(tmp_path, variant(data=lambda _: {"train": st.Data([1], collate=collate)}))
    twin = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(twin, KeyError) and isinstance(twin, st.ScaletrainError) and str(twin) == str(caught.value)


SCRIPT = """
import sys, time
import torch.distributed as dist
import scaletrain as st
from test_raising import Failing, train

class Busy(Failing):
    def models(self):
        time.sleep(5 * (dist.get_rank() == 0))
        return super().models()

try:
    train(sys.argv[1], Busy("models", 1))
except st.ScaletrainError as error:
    print(f"rank {dist.get_rank()} caught it\\n", end="", flush=True)
train(sys.argv[1], Failing("forward", 0))
"""


@pytest.mark.slow
def test_a_script_catches_one_failure_while_a_rank_is_busy_and_ends_with_the_next(tmp_path):
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_local_port()), "WORLD_SIZE": "2"}
    words = [sys.executable, "-c", SCRIPT, tmp_path]
    processes = [start(words, RANK=rank, LOCAL_RANK=rank, **variables) for rank in "01"]
    for rank, (code, output) in enumerate(map(finish, processes)):
        assert code == 1 and f"rank {rank} caught it" in output and "gloo" not in output
        assert "failed after 3 completed step(s): Picky: code 7" in output


def process_state():
    ours = logging.getLogger("scaletrain")
    deadline = time.monotonic() + 5  # a thread that has been told to end may need a moment
    while any("scaletrain" in thread.name for thread in threading.enumerate()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return {
        "generators": (random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, ()),
        "hook": sys.excepthook,
        "environment": dict(os.environ),
        "warnings": list(warnings.filters),
        "logging": (ours.level, ours.propagate, list(ours.handlers), list(logging.root.handlers)),
        "threads": sorted(thread.name for thread in threading.enumerate()),
        "torch": (torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()),
    }


class Untidy(Toy):
    def train_step(self, step):
        if step.index == 2:
            torch.set_grad_enabled(False)
            raise ValueError
        super().train_step(step)


def through_every_entry(folder):
    settings = config(folder / "run", loader={"workers": 1}, deterministic=True)
    calls = [
        lambda: st.train(settings),
        lambda: st.evaluate(settings),
        lambda: st.train(settings | {"output_dir": folder / "zero", "backend": "zero2"}),
        lambda: st.train(settings | {"output_dir": folder / "untidy"}, Untidy),
        lambda: st.train(settings | {"output_dir": folder / "auto", "micro_batch_size": "auto"}),
        lambda: st.find_lr(settings, steps=2),
        lambda: st.plan(settings),
    ]
    for call in calls:
        random.random(), np.random.rand(), torch.rand(())
        before = process_state()
        with suppress(ValueError):
            call()
        assert process_state() == before


def test_the_callers_process_is_left_as_it_was(ranks, tmp_path):
    ranks(1).run(through_every_entry, tmp_path)


def test_a_random_search_draws_anew_between_runs(tmp_path):
    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    drawn = []
    for trial in range(2):
        train(tmp_path / str(trial), steps=1)
        drawn.append(draws())
    assert all(first != second for first, second in zip(*drawn, strict=True))


def test_what_a_tasks_file_sets_as_it_is_imported_stays_set(tmp_path, monkeypatch):
    monkeypatch.setenv("CORPUS", "none")
    text = "import os\nfrom toy import Toy\nos.environ['CORPUS'] = 'small'\n"
    Path(tmp_path, "sets_corpus.py").write_text(text)
    train(tmp_path / "run", task=f"{tmp_path}/sets_corpus.py:Toy", steps=1)
    assert os.environ["CORPUS"] == "small"
