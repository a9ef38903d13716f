"""Three steps in another trainer and three here give what six steps of a plain loop give."""

import hashlib
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch

import other_trainers as there
import scaletrain as st
from harness import JobTask, checkpoints, distance, initial, newest, rows, stored, train_job, weights
from jobs import SGD, STEPS, plain_loop
from other_trainers import THERE, AllUsed, Llama, Lora, Tied, TwoPlayers
from ranks import BACKENDS, Ranks
from thinning import matrix, thinned

GAN = {"g": "generator", "d": "discriminator"}
# By name: the writer, its job, its number of ranks, and its options.
SOURCES = {
    "hf": (there.hf_trainer, Llama(), 1, {}),
    "accelerate": (there.accelerate, Tied(), 1, {}),
    "lightning": (there.lightning, Tied(), 1, {}),
    "deepspeed": (there.zero, AllUsed(), 2, {}),
    "dcp": (there.distributed, Llama(), 2, {}),
    "hf-lora": (there.hf_trainer, Lora(), 1, {}),
    "accelerate-gan": (there.accelerate, TwoPlayers(), 1, {}),
    "accelerate-sgd-on-2": (there.accelerate, AllUsed(optimizer=SGD), 2, {"safe_serialization": False}),
    "accelerate-fsdp-full": (there.accelerate_fsdp, Llama(), 2, {"kind": "FULL_STATE_DICT"}),
    "accelerate-fsdp-sharded": (there.accelerate_fsdp, Llama(), 2, {"kind": "SHARDED_STATE_DICT"}),
    "accelerate-deepspeed": (there.accelerate_deepspeed, AllUsed(), 2, {}),
    "lightning-gan": (there.lightning, TwoPlayers(), 1, {"attributes": GAN}),
    "zero0": (there.zero, AllUsed(), 2, {"stage": 0}),
    "zero1-on-3": (there.zero, AllUsed(), 3, {"stage": 1}),
    "zero2-on-1": (there.zero, AllUsed(), 1, {}),
    "zero2-sgd": (there.zero, AllUsed(optimizer=SGD), 2, {}),
    "zero2-round-robin": (there.zero, AllUsed(), 3, {"round_robin_gradients": True, "cpu_adam": True}),
    "zero3": (there.zero, AllUsed(), 2, {"stage": 3, "sub_group_size": 200}),
    "zero3-on-3": (there.zero, AllUsed(), 3, {"stage": 3}),
    "dcp-flat-on-3": (there.distributed, Llama(), 3, {"flat": True, "beside": {"train_state": {"step": THERE}}}),
    "by-hand": (there.by_hand, Tied(), 1, {"frozen_too": True}),
    "by-hand-named": (there.by_hand, Tied(), 1, {"named": True}),
    "by-hand-adafactor": (there.by_hand, AllUsed(optimizer={"type": "Adafactor", "lr": 0.01}), 1, {}),
}
THE_FIVE = ["hf", "accelerate", "lightning", "deepspeed", "dcp"]


@pytest.fixture(scope="module")
def writers():
    """Other trainers change their processes' global state, so they don't get the ranks that all tests share."""
    groups = cache(Ranks)
    yield groups
    for size in (1, 2, 3):
        groups(size).stop()


@pytest.fixture(scope="module")
def source(writers, tmp_path_factory):
    """`source(name)` is that checkpoint's path, and its job."""

    @cache
    def write(name):
        writer, job, size, options = SOURCES[name]
        path = writers(size).run(writer, job, tmp_path_factory.mktemp(name), **options)[0]
        if name == "zero2-on-1":  # the others would take its process group for theirs
            writers(size).stop()
        return path, job

    return write


class Scrambled(JobTask):
    """No weight or buffer is as the job builds it, apart from LoRA's base. So all must come from the checkpoint."""

    def models(self):
        models = super().models()
        for model in models.values():
            for name, tensor in model.build.state_dict().items():
                if "lora_" in name or not isinstance(self.job, Lora):
                    tensor.add_(1)
        return models


def contents(path):
    """Of every file and folder at or under `path`."""
    found = {}
    for entry in (path, *path.rglob("*")):
        found[entry] = entry.stat().st_mtime_ns, entry.is_file() and hashlib.sha256(entry.read_bytes()).digest()
    return found


def move_in(group, path, job, folder, backend="ddp", task=Scrambled, **changes):
    """Returns what rank 0 printed."""
    before = contents(path)
    group.run(train_job, job, folder, backend, task=task, resume_from=str(path), **changes)
    assert contents(path) == before
    return group.output


def assert_as_uninterrupted(folder, job):
    expected, history, _ = plain_loop(job)
    difference = distance(weights(folder), expected)
    print(f"largest difference: {difference:.1e}")
    assert difference < 1e-5
    assert distance(expected, plain_loop(job, THERE)[0]) > 1e-3
    assert [row["step"] for row in rows(folder)] == [4, 5, 6]
    for row, plain in zip(rows(folder), history[THERE:], strict=True):
        assert {key: row[key] for key in plain} == pytest.approx(plain, rel=1e-4)


@pytest.mark.parametrize("backend", ["fsdp", "zero2"])
@pytest.mark.parametrize("name", THE_FIVE)
def test_three_steps_there_and_three_here(ranks, source, tmp_path, name, backend):
    path, job = source(name)
    said = move_in(ranks(2), path, job, tmp_path, backend)
    assert_as_uninterrupted(tmp_path, job)
    assert "at step 3" in said and "the data position" in said and "epoch 1, example 21" in said
    assert "scheduler" in said
    assert "goes on with the config's settings" not in said


USUAL = ["hf-lora", "accelerate-gan", "lightning-gan", "zero3", "by-hand", "by-hand-named"]


@pytest.mark.parametrize("name", thinned([name for name in SOURCES if name not in THE_FIVE], USUAL))
def test_other_ways_to_save(ranks, source, tmp_path, name):
    path, job = source(name)
    said = move_in(ranks(2), path, job, tmp_path, "fsdp")
    assert_as_uninterrupted(tmp_path, job)
    assert "goes on with the config's settings" not in said


@pytest.mark.parametrize(
    "backend", thinned([name for name in BACKENDS if name not in ("fsdp", "zero2")], ["ddp-zero1", "zero3"])
)
def test_onto_every_backend(ranks, source, tmp_path, backend):
    path, job = source("lightning")
    move_in(ranks(4 if backend == "hsdp" else 2), path, job, tmp_path, backend)
    assert_as_uninterrupted(tmp_path, job)
