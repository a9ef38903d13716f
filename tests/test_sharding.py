"""Backends do what their names say."""

import json

import pytest
import torch
import torch.distributed as dist
from thinning import thinned

import jobs
from harness import JobTask, distance, newest, train_job, weights
from ranks import BACKENDS, CUDA, ENGINES

WIDE = jobs.LanguageModel(width=64, optimizer={"type": "AdamW", "lr": 0.01})


def resident_bytes(tensors):
    """Bytes of the distinct storages behind `tensors`, wherever a backend has put them."""
    local = [getattr(t, "ds_tensor", getattr(t, "_local_tensor", t)) for t in tensors] + [
        t.data for t in tensors if hasattr(t, "ds_tensor")
    ]
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in local}.values())


def measure_state(folder, backend):
    seen = {}

    class Measured(JobTask):
        def models(self):
            seen["models"] = super().models()
            return seen["models"]

        def optimizer(self, name, groups):
            seen.setdefault("optimizers", []).append(torch.optim.AdamW(groups))
            return seen["optimizers"][-1]

        def train_step(self, step):
            super().train_step(step)
            state = [t for slots in seen["optimizers"][-1].state.values() for t in slots.values() if t.ndim]
            parameters = list(seen["models"]["net"].build.parameters())
            with torch._C.DisableTorchFunctionSubclass():  # or `.data` would gather the parameter for us
                seen["bytes"] = resident_bytes(parameters), resident_bytes(state)
            seen["devices"] = {t.device.type for t in state}

    train_job(WIDE, folder, backend, task=Measured, steps=2)
    return *seen["bytes"], seen["devices"]


@pytest.mark.parametrize("backend", thinned(BACKENDS, ["ddp-zero1", "fsdp", "hsdp", "zero2", "zero3-offload"]))
def test_each_rank_holds_its_share_and_writes_its_share(ranks, tmp_path, backend):
    tuning = {"group_size": 2} if backend == "hsdp" else {"cpu_adam": False} if backend.endswith("-offload") else {}
    measured = ranks(4).run(measure_state, tmp_path, {"name": backend} | (tuning if backend != "fsdp-offload" else {}))
    whole = 4 * sum(p.numel() for p in WIDE.build()["net"].parameters())
    parameter_share = {"fsdp": 4, "fsdp-offload": 4, "hsdp": 2, "zero3": 4, "zero3-offload": 4}.get(backend, 1)
    state_share = {"ddp": 1, "hsdp": 2}.get(backend, 4)
    slack = 0.4 if backend == "ddp-zero1" else 0.1  # it deals out whole tensors, and there are six large ones
    for parameters, state, devices in measured:
        assert parameters == pytest.approx(whole / parameter_share, rel=0.1)
        assert state == pytest.approx(2 * whole / state_share, rel=slack)
        assert devices == {"cuda" if CUDA and not backend.endswith("offload") else "cpu"}
    manifest = json.loads((newest(tmp_path) / "manifest.json").read_text())
    sizes = [file["bytes"] for file in manifest["files"]]
    assert sizes == pytest.approx([3 * whole / 4] * 4, rel=slack)


def saved_activations(folder, backend, recompute):
    saved = []

    class Counting(JobTask):
        def apply(self, loss, batch, ctx):
            with torch.autograd.graph.saved_tensors_hooks(
                lambda t: saved.append(t.numel() * (t.ndim == 3)) or t, lambda t: t
            ):
                return super().apply(loss, batch, ctx)

    train_job(WIDE, folder, backend, task=Counting, steps=1, activation_checkpointing=recompute)
    return sum(saved)


@pytest.mark.parametrize("backend", thinned(ENGINES, ["fsdp", "zero2"]))
def test_activation_checkpointing_lowers_saved_activations(ranks, tmp_path, backend):
    plain, recomputed = (ranks(2).run(saved_activations, tmp_path / str(on), backend, on)[0] for on in (False, True))
    assert 0 < recomputed < 0.5 * plain


def buffers_after_each_step(folder, backend):
    history = []

    class Watching(JobTask):
        def models(self):
            self.built = super().models()
            return self.built

        def train_step(self, step):
            history.append([buffer.tolist() for buffer in self.built["d"].build.buffers()])
            super().train_step(step)

    train_job(jobs.NormalisedCritic(), folder, backend, task=Watching, steps=4)
    return history


@pytest.mark.parametrize("backend", thinned(BACKENDS, ["ddp", "zero3"]))
def test_buffers_agree_across_ranks_after_every_step(ranks, tmp_path, backend):
    first, second = ranks(2).run(buffers_after_each_step, tmp_path, backend)
    assert first == second
    assert first[-1] != first[-2]


def gradient_reductions(folder, backend, micro_batch_size):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train_job(jobs.Regression(), folder, backend, steps=2, batch_size=8, micro_batch_size=micro_batch_size)
    return sum(event.count for event in profile.key_averages() if event.key == "c10d::allreduce_")


@pytest.mark.parametrize("backend", ["ddp", "zero1", {"name": "hsdp", "group_size": 1}], ids=str)
def test_no_all_reduce_inside_an_accumulation_window(ranks, tmp_path, backend):
    once, deep = (ranks(2).run(gradient_reductions, tmp_path / str(micro), backend, micro)[0] for micro in (4, 1))
    assert deep == once > 0


class Unseeded(jobs.Regression):
    def build(self):
        torch.manual_seed(1 + (dist.get_rank() if dist.is_initialized() else 0))
        return self.modules()


@pytest.mark.parametrize("backend", ENGINES)
def test_every_rank_starts_from_rank_0s_weights(ranks, tmp_path, backend):
    ranks(2).run(train_job, Unseeded(), tmp_path, backend)
    assert distance(weights(tmp_path), jobs.plain_loop(jobs.Regression())[0]) < 1e-5
