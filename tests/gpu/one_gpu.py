"""What only a real GPU can show, on one rank."""

import json
import warnings

import pytest
import torch
import torch.nn.functional as F
from test_activation_offload import Deep

import jobs
import scaletrain as st
import toy
from harness import ROOT, JobTask, command, distance, train_job, weights, whole_rows
from ranks import BACKENDS
from scaletrain.distributed.host import host_memory


@pytest.mark.parametrize("words", [["verify", "--backends", "fsdp"], ["find-lr", "--steps", "30"]], ids=lambda w: w[0])
def test_the_forking_tools_reach_the_gpu(tmp_path, words):
    (file := tmp_path / "toy.json").write_text(json.dumps(toy.config(tmp_path / "run")))
    plot = ["--plot", tmp_path / "curve.png"] if words[0] == "find-lr" else []
    done = command(words[0], file, *words[1:], *plot)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_shipped_config_runs_in_16_bits_with_a_planned_backend_and_size(tmp_path):
    settings = [f"output_dir={tmp_path}", "steps=30", "backend=auto", "micro_batch_size=auto", "profile=5"]
    done = command("train", ROOT / "configs/gpt.json", *(f"--set={setting}" for setting in settings))
    assert done.returncode == 0, done.stdout + done.stderr
    assert "16 (auto)" in done.stdout and whole_rows(tmp_path)[-1]["val/loss"] < 4


def recipe(name, folder, **changes):
    small = {"output_dir": folder, "steps": 4, "eval": {"max_examples": 8}}
    return st.train([ROOT / f"configs/{name}.json", small, changes]).metrics


@pytest.mark.parametrize("name", ["classifier", "pipeline", "super-resolution", "vqgan"])
def test_the_image_recipes_as_shipped(ranks, tmp_path, name):
    ranks(1).run(recipe, name, tmp_path, backend="fsdp", stop_at_step=2, cudnn_benchmark=True)
    (metrics,) = ranks(1).run(recipe, name, tmp_path, backend="zero2", peak_tflops=1)
    assert metrics["val/loss"] > 0 and metrics["speed/mfu"] > 0


def test_deterministic_kernels_repeat_a_run(ranks, tmp_path):
    for folder in ("first", "second"):
        ranks(1).run(recipe, "vqgan", tmp_path / folder, deterministic=True, tf32=True)
    assert distance(weights(tmp_path / "first"), weights(tmp_path / "second")) == 0


def memory_after_runs(folder, backend):
    job, allocated = jobs.LanguageModel(width=512), []
    for turn in range(3):
        train_job(job, folder / str(turn), backend, steps=2)
        allocated.append(torch.cuda.memory_allocated())
    return allocated


@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero2", "zero3"])
def test_a_sweep_gets_its_memory_back(ranks, tmp_path, backend):
    ((first, _, last),) = ranks(1).run(memory_after_runs, tmp_path, backend)
    assert last - first < 2**20  # the weights alone take 12 MB


class Long(Deep):
    """Each block's input takes 8 MB."""

    def modules(self):
        return {"net": torch.nn.Sequential(*(jobs.Block(16) for _ in range(24)))}

    def examples(self):
        return list(torch.randn(jobs.EXAMPLES, 2**16, 16, generator=torch.manual_seed(0)))


def peak_of_a_run(folder, backend, **changes):
    train_job(Long(), folder, backend, steps=2, precision="bf16", deterministic=True, **changes)
    return max(row["memory/device_peak_bytes"] for row in whole_rows(folder))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero3"])
def test_activation_offload_lowers_the_peak_and_changes_no_bit(ranks, tmp_path, backend, recompute):
    changes = {"activation_checkpointing": recompute}
    (usual,) = ranks(1).run(peak_of_a_run, tmp_path / "off", backend, **changes)
    (offloaded,) = ranks(1).run(peak_of_a_run, tmp_path / "on", backend, activation_offload=True, **changes)
    assert usual - offloaded > 16 * 8 * 2**20, (usual, offloaded)
    assert distance(weights(tmp_path / "on"), weights(tmp_path / "off")) == 0


def pinned_buffer():
    memory = host_memory(3 * 2**20 + 5, torch.device("cuda", 0))
    memory.copy_(torch.ones(len(memory), dtype=torch.uint8, device="cuda"), non_blocking=True)
    torch.cuda.synchronize()
    return memory.is_pinned(), memory.untyped_storage().nbytes(), int(memory.sum())


def test_the_save_buffer_is_pinned_at_its_own_size(ranks):
    for _ in range(2):  # the second may get the address of the first
        assert ranks(1).run(pinned_buffer) == [(True, 3 * 2**20 + 5, 3 * 2**20 + 5)]


class Tally(toy.Toy):
    def __init__(self):
        super().__init__()
        self.total = None

    def loss(self, batch, ctx):
        self.total = batch["x"].sum() + (0 if self.total is None else self.total)
        return super().loss(batch, ctx)

    def state_dict(self):
        return {"total": self.total, "generator": torch.get_rng_state()}

    def load_state_dict(self, state):
        assert (state["total"].device.type, state["generator"].device.type) == ("cuda", "cpu")
        self.total = state["total"]


def test_a_tasks_tensors_come_back_where_they_were(ranks, tmp_path):
    ranks(1).run(toy.train, tmp_path, Tally, stop_at_step=2)
    assert ranks(1).run(toy.train, tmp_path, Tally)[0].step == 6


class Sigmoid(toy.Toy):
    def loss(self, batch, ctx):
        chances = ctx.models["net"](batch["x"]).sigmoid()
        return F.binary_cross_entropy(chances, torch.ones_like(chances))


def test_bce_loss_in_16_bits_names_the_fix(ranks, tmp_path):
    (outcome,) = ranks(1).attempt(toy.train, tmp_path, Sigmoid, precision="auto")
    assert isinstance(outcome.error, st.UsageError) and "BCEWithLogitsLoss" in str(outcome.error)


class Watched(JobTask):
    """CUDA warns of every wait from step 10 to step 13."""

    def train_step(self, step):
        torch.cuda.set_sync_debug_mode("warn" if 9 <= step.index < 13 else "default")
        super().train_step(step)


def places_of_waits(folder, backend):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train_job(jobs.LanguageModel(), folder, backend, task=Watched, steps=15, log={"every_steps": 100})
    return [f"{wait.filename}:{wait.lineno}" for wait in caught if "called a synchronizing" in str(wait.message)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_cuda_sees_one_wait_of_ours_in_a_step(ranks, tmp_path, backend):
    (places,) = ranks(1).run(places_of_waits, tmp_path, backend)
    assert len([place for place in places if place.startswith(str(ROOT / "scaletrain"))]) == 4, places
