"""Under tensor parallelism, state is saved, loaded and imported as in any other layout."""

import errno
from unittest.mock import patch

import lora_jobs
import other_trainers
import pytest
import spike_jobs
import spike_tasks
import tensor_jobs as planned
import torch
from safetensors.torch import load_file, save_file
from tensor_jobs import PlannedTask, Stack, train_planned
from thinning import thinned

import scaletrain as st
from harness import checkpoints, distance, newest, rows, stored, train_job, weights
from jobs import plain_loop
from scaletrain.checkpoint import writer
from scaletrain.cli import main

JOB = Stack()


def test_a_checkpoint_moves_between_layouts(ranks, tmp_path):
    ranks(2).run(train_job, JOB, tmp_path, "zero2", steps=1)
    ranks(4).run(train_planned, JOB, tmp_path, "fsdp", 4, steps=2, checkpoint={"background": False})
    ranks(4).run(train_planned, JOB, tmp_path, "hsdp", 2, steps=4, checkpoint={"every_steps": 1})
    ranks(4).run(train_planned, JOB, tmp_path, "fsdp-offload", 2, steps=5)
    assert stored(newest(tmp_path))[0]["version"] == 1
    train_job(JOB, tmp_path)
    assert distance(weights(tmp_path), plain_loop(JOB)[0]) < 1e-5

    assert main(["export", str(tmp_path / "checkpoints/step-00000005"), str(tmp_path / "exported")]) == 0
    exported = load_file(tmp_path / "exported/net/model.safetensors")
    assert distance({f"net/{name}": value for name, value in exported.items()}, plain_loop(JOB, 5)[0]) < 1e-5


def train_onto_a_full_disk(folder):
    """Rank 1 fails in the middle of its file, with columns still to trade."""
    write_tensors = writer.write_tensors

    def failing(path, entries, **options):
        if path.name == "rank-00001.safetensors":
            write_tensors(path, entries[:2], **options)
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_tensors(path, entries, **options)

    with patch.object(writer, "write_tensors", failing):
        train_planned(JOB, folder, steps=4)


def test_a_rank_that_cant_write_leaves_none_waiting(ranks, tmp_path):
    ranks(2).run(train_planned, JOB, tmp_path, steps=2)
    outcomes = ranks(2).attempt(train_onto_a_full_disk, tmp_path)
    assert ["Earlier checkpoints are intact" in str(outcome.error) for outcome in outcomes] == [True, True]
    assert checkpoints(tmp_path) == ["step-00000002"]


class FailsOnOneRank(st.Callback):
    def after_step(self, trainer):
        if trainer.step == 3 and trainer.is_main:
            raise RuntimeError("a bug in the task")


class Failing(PlannedTask):
    def callbacks(self):
        return [FailsOnOneRank()]


@pytest.mark.full
def test_the_finished_steps_are_saved_after_a_failure(ranks, tmp_path):
    outcomes = ranks(4).attempt(train_planned, JOB, tmp_path, task=Failing)
    assert all("a bug in the task" in str(outcome.error) for outcome in outcomes)
    assert distance(weights(tmp_path), plain_loop(JOB, 3)[0]) < 1e-5


class OnMeta(PlannedTask):
    """The file lacks the last block, which `init` fills."""

    def models(self):
        final = self.job.build()["net"][2]

        def init(module):
            for layer in (final.norm, final.up, final.down, final.gate):
                if type(module) is type(layer) and module.weight.shape == layer.weight.shape:
                    module.weight.copy_(layer.weight)
                    module.bias.copy_(layer.bias)

        stored = load_file(self.job.file)
        return {"net": st.Model(planned.stack, meta=True, weights=stored.get, init=init, tensor_plan=planned.PLAN)}


def test_a_model_on_the_meta_device_is_filled_slice_by_slice(ranks, tmp_path):
    first = {name: value for name, value in JOB.build()["net"].state_dict().items() if not name.startswith("2.")}
    save_file(first, tmp_path / "first.safetensors")
    ranks(4).run(train_planned, Stack(file=tmp_path / "first.safetensors"), tmp_path / "run", task=OnMeta)
    assert distance(weights(tmp_path / "run"), plain_loop(JOB)[0]) < 1e-5


class ImportedOnMeta(PlannedTask):
    def models(self):
        return {"net": st.Model(planned.stack, meta=True, tensor_plan=planned.PLAN)}


@pytest.mark.parametrize("task", thinned([PlannedTask, ImportedOnMeta], [ImportedOnMeta]))
def test_another_trainers_checkpoint_is_imported(ranks, tmp_path, task):
    path = other_trainers.by_hand(JOB, tmp_path)
    ranks(4).run(train_planned, JOB, tmp_path / "run", task=task, resume_from=str(path))
    assert [row["step"] for row in rows(tmp_path / "run")] == [4, 5, 6]
    assert distance(weights(tmp_path / "run"), plain_loop(JOB)[0]) < 1e-5


@pytest.mark.parametrize("declare", thinned(["from_recipe", "from_path"], ["from_recipe"]))
def test_lora_trains_and_leaves_its_base_out(ranks, tmp_path, declare):
    base = lora_jobs.save_base(tmp_path / "base")
    for steps in (2, 4):
        arguments = (tmp_path / "run", steps, getattr(lora_jobs, declare), base)
        ranks(4).run(lora_jobs.tune, *arguments, backend="fsdp", parallel={"tensor": 2})
    expected = lora_jobs.trainable(lora_jobs.plain_loop(lora_jobs.with_lora(lora_jobs.open_model(base)), 4))
    manifest, tensors = stored(newest(tmp_path / "run"))
    assert distance({name: tensors[name] for name in expected}, expected) < 1e-5
    assert not [key for key in manifest["tensors"] if "base_layer" in key]


def wide_network():
    torch.manual_seed(1)
    return torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


class Poisoned(spike_tasks.Poisoned):
    def models(self):
        return {"net": st.Model(wide_network, tensor_plan={"0": "colwise", "2": "rowwise"})}


@pytest.mark.full
def test_a_rollback(ranks, tmp_path):
    changes = {"spikes": spike_tasks.ROLLBACK, "parallel": {"tensor": 2}}
    ranks(2).run(spike_tasks.train, tmp_path, spike_tasks.POISON, "fsdp", Poisoned, **changes)
    assert spike_tasks.passed_over(tmp_path)
    with patch.object(spike_jobs, "network", wide_network):
        spike_tasks.assert_as_without(tmp_path, 50)
