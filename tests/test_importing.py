"""Three steps in another trainer and three here give what six steps of a plain loop give."""

import hashlib
import json
import os
import pickle
import shutil
from functools import cache, partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import other_trainers as there
import pytest
import torch
from other_trainers import THERE, AllUsed, Llama, Lora, Tied, TwoPlayers
from thinning import thinned

import scaletrain as st
from harness import JobTask, checkpoints, distance, newest, rows, stored, train_job, weights
from jobs import SGD, Regression, named_weights, plain_loop
from ranks import BACKENDS, Ranks


def hf_zero(stage):
    automatic = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_clipping"], "auto")
    return automatic | {"zero_optimization": {"stage": stage, "reduce_bucket_size": 1000}}


GAN = {"g": "generator", "d": "discriminator"}
# By name: the writer, its job, its number of ranks, and its options.
SOURCES = {
    "hf": (there.hf_trainer, Llama(), 1, {}),
    "accelerate": (there.accelerate, Tied(), 1, {}),
    "lightning": (there.lightning, Tied(), 1, {}),
    "deepspeed": (there.zero, AllUsed(), 2, {}),
    "dcp": (there.distributed, Llama(), 2, {}),
    "hf-lora": (there.hf_trainer, Lora(), 1, {}),
    "hf-zero2-lora": (there.hf_trainer, Lora(), 2, {"deepspeed": hf_zero(2)}),
    "hf-zero3": (there.hf_trainer, Llama(), 2, {"deepspeed": hf_zero(3)}),
    "lightning-llama": (there.lightning, Llama(), 1, {}),
    "accelerate-gan": (there.accelerate, TwoPlayers(), 1, {}),
    "accelerate-sgd-on-2": (there.accelerate, AllUsed(optimizer=SGD), 2, {"safe_serialization": False}),
    "accelerate-fsdp-full": (there.accelerate_fsdp, Llama(), 2, {"kind": "FULL_STATE_DICT"}),
    "accelerate-fsdp-sharded": (there.accelerate_fsdp, Llama(), 2, {"kind": "SHARDED_STATE_DICT"}),
    "accelerate-deepspeed": (there.accelerate_deepspeed, AllUsed(), 2, {}),
    "lightning-gan": (there.lightning, TwoPlayers(), 1, {"attributes": GAN}),
    "lightning-deepspeed": (there.lightning_sharded, AllUsed(), 1, {"strategy": "deepspeed"}),
    "lightning-fsdp": (there.lightning_sharded, Llama(), 1, {"strategy": "fsdp"}),
    "zero0": (there.zero, AllUsed(clip=None), 2, {"stage": 0}),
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
# These leave a process group or DeepSpeed's settings behind, which would mislead the next writer.
UNTIDY = ["zero2-on-1", "hf-zero2-lora", "hf-zero3", "accelerate-deepspeed", "lightning-deepspeed", "lightning-fsdp"]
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
        if name in UNTIDY:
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


USUAL = ["accelerate-gan", "lightning-gan", "lightning-llama", "zero3", "by-hand-named"]


@pytest.mark.parametrize("name", thinned([name for name in SOURCES if name not in THE_FIVE], USUAL))
def test_other_ways_to_save(ranks, source, tmp_path, name):
    path, job = source(name)
    said = move_in(ranks(2), path, job, tmp_path, "fsdp")
    assert_as_uninterrupted(tmp_path, job)
    assert "goes on with the config's settings" not in said


@pytest.mark.parametrize(
    "backend", thinned([name for name in BACKENDS if name not in ("fsdp", "zero2")], ["ddp-zero1"])
)
def test_onto_every_backend(ranks, source, tmp_path, backend):
    path, job = source("lightning")
    move_in(ranks(4 if backend == "hsdp" else 2), path, job, tmp_path, backend)
    assert_as_uninterrupted(tmp_path, job)


def by_parameter(checkpoint, slot):
    _, tensors = stored(checkpoint)
    return {key.removesuffix(f"@{slot}"): tensor for key, tensor in tensors.items() if key.endswith(f"@{slot}")}


def first_checkpoint(folder):
    return Path(folder, "checkpoints", f"step-{THERE:08d}")


def zero_in_bf16(job, folder, stage):
    """Also returns the fp32 weights by DeepSpeed's own converter."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    there.zero(job, folder, stage, bf16=True)
    return {f"net/{name}": value for name, value in get_fp32_state_dict_from_zero_checkpoint(folder).items()}


@pytest.mark.parametrize("stage", thinned([2, 3], [3]))
def test_bf16_brings_the_master_weights_and_zero3_computes_from_them(ranks, writers, tmp_path, stage):
    job, half = AllUsed(), {"name": "zero3", "half_weights": True}
    masters = writers(2).run(zero_in_bf16, job, tmp_path / "there", stage)[0]
    assert not torch.equal(masters["net/tokens.weight"], masters["net/tokens.weight"].bfloat16().float())
    move_in(ranks(2), tmp_path / "there", job, tmp_path / "moved", half, precision="bf16", checkpoint={"keep": None})
    _, imported = stored(first_checkpoint(tmp_path / "moved"))
    del masters["net/head.weight"]  # which is tied
    assert distance({key: imported[key] for key in masters}, masters) == 0
    # Stale 16-bit copies would have given step 4 the loss of scrambled weights.
    assert rows(tmp_path / "moved")[0]["net/loss"] == pytest.approx(plain_loop(job)[1][THERE]["net/loss"], rel=0.02)


class OnMeta(JobTask):
    """Neither weights nor init: all that fills the model and its teacher is the checkpoint."""

    def models(self):
        def build():
            return self.job.modules()["net"]

        return {"net": st.Model(build, meta=True), "teacher": st.Model(build, meta=True, follows="net", momentum=0.9)}


@pytest.mark.parametrize(
    ("name", "backend"), thinned(product(["deepspeed", "lightning"], ["zero3", "fsdp"]), [("deepspeed", "zero3")])
)
def test_meta_models_teachers_and_the_ema_start_from_the_imported_weights(ranks, source, tmp_path, name, backend):
    path, job = source(name)
    said = move_in(ranks(2), path, job, tmp_path, backend, task=OnMeta, ema=0.9)
    assert "the EMA" in said and "the teacher teacher" in said
    at_the_move = plain_loop(job, THERE)[0]
    _, tensors = stored(first_checkpoint(tmp_path))
    averages = by_parameter(first_checkpoint(tmp_path), ":ema")
    assert len(averages) > 10 and distance(averages, {key: at_the_move[key] for key in averages}) < 1e-6
    teacher = {key.replace("teacher/", "net/"): tensor for key, tensor in tensors.items() if "teacher/" in key}
    assert len(teacher) > 10 and distance(teacher, {key: at_the_move[key] for key in teacher}) < 1e-6
    assert distance({key: weights(tmp_path)[key] for key in at_the_move}, plain_loop(job)[0]) < 1e-5


class OverABase(JobTask):
    def __init__(self, job, base, meta):
        super().__init__(job)
        self.base, self.meta = base, meta

    def models(self):
        torch.manual_seed(5)
        return {"net": st.Model(lambda: self.job.modules()["net"], weights=self.base, meta=self.meta)}


def over_a_base(base, meta, job, noisy):
    return OverABase(job, base, meta)


@pytest.mark.parametrize(("meta", "backend"), thinned([(True, "zero3"), (False, "ddp")], [(True, "zero3")]))
def test_an_adapter_goes_over_the_tasks_base_which_checkpoints_leave_out(ranks, source, tmp_path, meta, backend):
    path, job = source("hf-lora")
    Llama().build()["net"].save_pretrained(tmp_path / "base")
    task, run = partial(over_a_base, tmp_path / "base", meta), tmp_path / "run"
    settings = {"task": task, "checkpoint": {"include_base": False}}
    move_in(ranks(2), path, job, run, backend, stop_at_step=4, **settings)
    move_in(ranks(2), path, job, run, "fsdp", **settings)
    manifest = json.loads((newest(run) / "manifest.json").read_text())
    assert len(manifest["base"]) == 20 and all("lora_" in key for key in manifest["tensors"] if key.startswith("net/"))
    st.load_weights(net := job.build()["net"], run)
    assert distance(named_weights(job, {"net": net}), plain_loop(job)[0]) < 1e-5


def test_a_requeued_job_needs_the_source_no_longer_and_may_share_its_folder(ranks, source, tmp_path):
    original, job = source("hf")
    path = Path(shutil.copytree(original, tmp_path / original.name))
    once = {"checkpoint": {"keep": 1, "every_steps": 1}}
    move_in(ranks(2), path, job, tmp_path, stop_at_step=4, **once)
    assert "already gone on" in move_in(ranks(2), path, job, tmp_path, stop_at_step=5, **once)
    shutil.rmtree(path)
    ranks(2).run(train_job, job, tmp_path, "fsdp", task=Scrambled, resume_from=str(path), **once)
    assert_as_uninterrupted(tmp_path, job)
    assert checkpoints(tmp_path) == ["step-00000006"]


@pytest.mark.parametrize(
    ("name", "other"), [("hf", ".."), ("hf", "optimizer.pt"), ("lightning", ".."), ("deepspeed", "global_step3")]
)
def test_the_path_may_be_a_folder_of_checkpoints_a_tag_or_a_member(ranks, source, tmp_path, name, other):
    path, job = source(name)
    move_in(ranks(1), Path(os.path.normpath(path / other)), job, tmp_path)
    assert_as_uninterrupted(tmp_path, job)


class Large(Regression):
    """12 tensors of 1 MiB, and two small ones."""

    optimizer = there.ADAMW

    def modules(self):
        middle = [torch.nn.Linear(512, 512, bias=False) for _ in range(12)]
        return {"net": torch.nn.Sequential(torch.nn.Linear(5, 512), *middle, torch.nn.Linear(512, 5))}


def elements_read(job, folder, path):
    """Of the large tensors, as a rank reads them. Also whether a file of the source is still mapped at the start."""
    from scaletrain.checkpoint.imported.source import Stored

    reads, mapped, range_of = [], [], Stored.range_of

    class Look(st.Callback):
        def on_start(self, trainer):
            mapped.append(str(path) in Path("/proc/self/maps").read_text())

    class Task(JobTask):
        def models(self):
            return {"net": st.Model(lambda: job.modules()["net"], meta=True)}

        def callbacks(self):
            return [Look()]

    def noting(self, piece):
        reads.append(range_of(self, piece).numel() if self.shape == (512, 512) else 0)
        return range_of(self, piece)

    with patch.object(Stored, "range_of", noting):
        train_job(job, folder, "fsdp", task=Task, resume_from=str(path), stop_at_step=THERE)
    return sum(reads), mapped


def test_a_rank_reads_only_its_own_ranges_and_lets_go_of_the_files(ranks, writers, tmp_path):
    path = writers(1).run(there.by_hand, Large(), tmp_path)[0]
    half_of_weights_and_moments = 3 * 12 * 512 * 512 // 2
    assert ranks(2).run(elements_read, Large(), tmp_path / "run", path) == [(half_of_weights_and_moments, [False])] * 2


def moments_of_eight_bit_adam(folder):
    """Writes a checkpoint, and returns its moments as bitsandbytes dequantizes them."""
    import bitsandbytes as bnb

    job = Wide()
    net = job.build()["net"]
    optimizer = bnb.optim.AdamW8bit(net.parameters(), lr=0.01)
    there.train_by_hand(job, {"net": net}, {"net": optimizer})
    torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, folder / "last.pt")
    moments = {}
    for name, parameter in net.named_parameters():
        state = optimizer.state[parameter]
        moments[f"net/{name}"] = state["state2"]
        if "absmax2" in state:
            quantized = {"absmax": state["absmax2"], "code": state["qmap2"], "blocksize": 256}
            moments[f"net/{name}"] = bnb.functional.dequantize_blockwise(state["state2"], **quantized)
    assert sum("absmax2" in state for state in optimizer.state.values()) == 1
    return moments


class Wide(Regression):
    optimizer = there.ADAMW

    def modules(self):
        return {"net": torch.nn.Sequential(torch.nn.Linear(5, 901), torch.nn.Linear(901, 3), torch.nn.Linear(3, 5))}


@pytest.mark.full
@pytest.mark.parametrize("kind", ["AdamW", "bitsandbytes.optim.AdamW8bit"])
def test_the_moments_of_eight_bit_adam_come_over(ranks, writers, tmp_path, kind):
    (moments,) = writers(1).run(moments_of_eight_bit_adam, tmp_path)
    job = Wide(optimizer=there.ADAMW | {"type": kind})
    move_in(ranks(2), tmp_path / "last.pt", job, tmp_path / "run", "fsdp")
    first = first_checkpoint(tmp_path / "run")
    if kind == "AdamW":
        assert distance(by_parameter(first, "exp_avg_sq"), moments) < 1e-9
    else:
        codes = torch.load(tmp_path / "last.pt")["optimizer"]["state"][0]["__bnb_optimizer_quant_state__"]["state2"]
        assert torch.equal(by_parameter(first, "state2")["net/0.weight"], codes)


# Refusals, for each of the five: the file to spoil, the first being a pickle.
FILES = {
    "hf": ["optimizer.pt", "model.safetensors", "trainer_state.json"],
    "accelerate": ["optimizer.bin", "model.safetensors"],
    "lightning": ["."],
    "deepspeed": [
        "global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt",
        "global_step3/mp_rank_00_model_states.pt",
    ],
    "dcp": [".metadata", "__1_0.distcp"],
}


def copy_of(path, folder):
    if path.is_dir():
        return Path(shutil.copytree(path, folder / path.name))
    return Path(shutil.copy(path, folder))


def refusal(group, path, job, folder, **changes):
    before = contents(path)
    with pytest.raises(st.UsageError) as error:
        group.run(train_job, job, folder / "run", resume_from=str(path), **changes)
    assert contents(path) == before
    assert not list(folder.glob("run/checkpoints/*"))
    return str(error.value)


@pytest.mark.parametrize("name", THE_FIVE)
def test_another_models_checkpoint_is_refused(ranks, source, tmp_path, name):
    path, job = source(name)
    others = {"model.layers.1": Llama(layers=1), "model.layers.2": Llama(layers=3), "0.weight": Wide()}
    if not isinstance(job, Llama):
        others = {"there and": type(job)(width=8), "0.weight": Wide()}
    for difference, other in others.items():
        said = refusal(ranks(1), path, other, tmp_path)
        assert str(path) in said and "another model" in said and difference in said


@pytest.mark.parametrize(("name", "file"), [(name, file) for name in THE_FIVE for file in FILES[name]])
def test_a_truncated_or_missing_file_is_refused_by_name(ranks, source, tmp_path, name, file):
    original, job = source(name)
    path = copy_of(original, tmp_path)
    spoilt = path / file
    for size in (spoilt.stat().st_size - 30, 100, 0):
        os.truncate(spoilt, size)
        assert str(spoilt) in refusal(ranks(1), path, job, tmp_path)
    if spoilt != path:
        spoilt.unlink()
        expected = "no optimizer state" if file.startswith("optimizer") else spoilt.name
        assert expected in refusal(ranks(1), path, job, tmp_path)


class MakesAFolder:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


@pytest.mark.parametrize("name", THE_FIVE)
def test_a_file_that_needs_code_is_refused_by_name(ranks, source, tmp_path, name):
    original, job = source(name)
    path = copy_of(original, tmp_path)
    spoilt, code = path / FILES[name][0], MakesAFolder(tmp_path / "ran")
    if name == "dcp":
        spoilt.write_bytes(pickle.dumps(code))
    else:
        torch.save({"hyper_parameters": code}, spoilt)
    said = refusal(ranks(1), path, job, tmp_path)
    assert str(spoilt) in said and "mkdir" in said and "could run code" in said
    assert not (tmp_path / "ran").exists()


def distributed_with_code(folder):
    return there.distributed(Llama(), folder, beside={"extra": MakesAFolder(folder / "ran")})


def test_an_item_of_a_distributed_checkpoint_that_needs_code_is_refused(ranks, writers, tmp_path):
    path = writers(2).run(distributed_with_code, tmp_path)[0]
    said = refusal(ranks(1), path, Llama(), tmp_path)
    assert ".distcp" in said and "could run code" in said
    assert not (tmp_path / "ran").exists()


def sgd_with_a_schedule_by_epochs(folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    net = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(net.parameters(), 0.1, 0.9)
    net, optimizer, scheduler = accelerator.prepare(net, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 30))
    for _ in range(3):
        accelerator.backward(net(torch.ones(2)).sum())
        optimizer.step()
    scheduler.step()
    accelerator.save_state(folder)


@pytest.mark.full
def test_a_schedulers_count_of_epochs_is_not_taken_for_the_step(ranks, writers, tmp_path):
    writers(1).run(sgd_with_a_schedule_by_epochs, tmp_path / "state")
    said = refusal(ranks(1), tmp_path / "state", Wide(), tmp_path)
    assert "the 1 of scheduler.bin, which may be epochs" in said and '{"step": N}' in said


def test_a_run_may_not_write_into_its_source(ranks, source):
    path, job = source("hf")
    assert "would change the checkpoint" in refusal(ranks(1), path, job, path)
