"""The planner, the finders and verify."""

import json
import random
import resource
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from thinning import thinned
from torch import nn

import jobs
import scaletrain as st
from harness import ROOT, JobTask, config_for, distance, rows, weights
from scaletrain.backends.footprint import Sizes
from scaletrain.cli import main
from scaletrain.config.loading import load_config
from scaletrain.tools.lr_finder import read_curve
from scaletrain.tools.planner import lay_out
from scaletrain.tools.tracing import Survey
from toy import Toy, config, examples, network, variant

slow = pytest.mark.slow
MIB = 2**20


def test_state_matches_the_zero_paper(capsys):
    assert main(["plan", "--params", "7.5e9", "--ranks", "64", "--precision", "bf16", "--json"]) == 0
    report, paper = json.loads(capsys.readouterr().out), {"ddp": 120, "zero1": 31.4, "zero2": 16.6, "zero3": 1.9}
    assert {name: report[name]["state_bytes"] / 1e9 for name in paper} == pytest.approx(paper, rel=0.15)


def test_gathering_once_is_recommended_where_it_fits():
    size = 10**9
    model = Survey(
        {"net": Sizes(size, size, size // 32, size // 32, size // 128, slot_bytes=8)}, {False: 10**8}, 10**13
    )
    roomy, tight = (lay_out(model, 64, 64 * 8, True, budget, 1, keep_micro=True) for budget in (4e9, 1.5e9))
    assert roomy["recommended"]["gather_once"] and "gather_once" not in tight["recommended"]
    once = lay_out(model, 64, 64 * 8, True, None, 1, gather_once=True)["fsdp"]
    assert once["buffers_bytes"] > 2 * size > roomy["fsdp"]["buffers_bytes"]
    assert once["communicated_bytes"] == (2 + 8 * 4) * size * 63 / 64
    assert "gather_once" not in lay_out(model, 64, 64 * 8, True, 4e9, 1, True, gather_once=False)["recommended"]


def planned(backend, budget=None):
    """A billion parameters in bf16 on 16 ranks, with two micro-batches each."""
    size = 10**9
    model = Survey({"net": Sizes(size, size, size // 32, size // 32, size // 128, slot_bytes=8)}, {False: 10**8})
    own = load_config({"output_dir": "unused", "steps": 1, "batch_size": 32, "backend": backend}).backend
    return lay_out(model, 16, 32, True, budget, 1, keep_micro=True, gather_once=False, own=own)


def test_the_plan_follows_the_backends_tuning_keys():
    usual = planned("ddp")
    assert planned({"name": "zero2", "half_weights": False})["zero2"]["weights_bytes"] == 4e9
    assert planned({"name": "zero1", "half_weights": True})["zero1"]["weights_bytes"] == 2e9
    assert planned({"name": "hsdp", "group_size": 2})["hsdp"]["state_bytes"] == 16e9 / 2
    assert "does not divide" in planned({"name": "hsdp", "group_size": 3})["hsdp"]["refused"]
    kept = planned({"name": "fsdp", "reshard_after_forward": False})["fsdp"]
    assert kept["buffers_bytes"] > 2e9 > usual["fsdp"]["buffers_bytes"]
    assert kept["communicated_bytes"] == 2 * (2e9 + 4e9) * 15 / 16
    resident = planned({"name": "zero3-offload", "offload_parameters": False})["zero3-offload"]
    assert resident["weights_bytes"] == usual["zero3-offload"]["host_bytes"] - resident["host_bytes"] == 2e9 / 16
    large = planned({"name": "zero2", "bucket_mb": 1024})["zero2"]
    assert large["buffers_bytes"] == 2 * 2**30 + 4e9 / 16
    theirs = {"zero_optimization": {"stage": 2, "reduce_bucket_size": 2**28, "allgather_bucket_size": 10}}
    report = planned({"deepspeed_config": theirs})
    assert report["zero2"] == large and "allgather_bucket_size" in report["note"]
    advice = planned({"name": "fsdp", "half_weights": False}, budget=4e9)["recommended"]
    assert advice["backend"]["half_weights"] is False


@slow
def test_the_plan_takes_tuning_keys_from_the_config(tmp_path):
    report = st.plan(config(tmp_path, backend={"name": "hsdp", "group_size": 1}), ranks=4)
    assert report["hsdp"]["state_bytes"] == report["ddp"]["state_bytes"]


@slow
def test_a_model_of_ten_billion_is_planned_without_being_built(tmp_path):
    sizes = {"task_args": {"layers": 12, "heads": 64, "width": 8192, "context": 2048}, "batch_size": 512}
    layers = [ROOT / "configs/gpt.json", sizes, {"output_dir": tmp_path / "run", "precision": "bf16"}]
    report = st.plan(layers, ranks=16, memory="80GB")
    assert report["ddp"]["checkpoint_bytes"] == pytest.approx(12 * 12 * 12 * 8192**2, rel=0.01)
    plain, recomputed = report["fsdp"]["without_checkpointing"], report["fsdp"]["with_checkpointing"]
    # Korthikanti et al. (arXiv 2205.05198) count 34 bytes for each token, unit of width and layer.
    assert plain["activation_bytes"] == pytest.approx(34 * 32 * 2048 * 8192 * 12, rel=0.25)
    assert 0 < plain["largest_micro_batch"] < recomputed["largest_micro_batch"]
    assert report["ddp"]["with_checkpointing"]["largest_micro_batch"] == 0 and report["recommended"]["backend"] != "ddp"
    assert "note" not in report and not (tmp_path / "run").exists()


@slow
def test_several_models_count_together_and_a_step_may_need_values(tmp_path):
    report = st.plan(config_for(jobs.Gan(), tmp_path), JobTask(job := jobs.Gan()), memory="1GB")
    sizes = {name: sum(p.numel() for p in model.parameters()) for name, model in job.build().items()}
    assert report["ddp"]["state_bytes"] == 12 * (sizes["g"] + sizes["d"]) + 4 * sizes["teacher"]
    report = st.plan(config_for(jobs.TwoHeads(), tmp_path), JobTask(jobs.TwoHeads()), memory="1GB")
    assert "real values" in report["note"] and report["recommended"]["backend"] == "ddp"
    report = st.plan(config(tmp_path, optimizer={"type": "Adafactor"}), memory=10**9, ranks=2)
    assert "refused" not in report["zero3"]


class Ragged(Toy):
    """Its models were built before, and one has no parameters."""

    def __init__(self):
        self.net, self.half = network(), nn.Linear(100, 100, bias=False).bfloat16()

    def models(self):
        frozen = {"flat": st.Model(nn.Flatten, frozen=True), "half": st.Model(self.half, frozen=True)}
        return {"net": lambda: self.net, **frozen}

    def data(self):
        return {"train": st.Data(examples(64), length=lambda index: 100)}


@slow
def test_a_plan_follows_a_token_budget_and_the_weights_own_size(tmp_path):
    settings = config(tmp_path, batch_size=64, micro_batch_size=None, micro_batch_tokens=250, precision="bf16")
    report = st.plan(settings, Ragged(), memory="1GB")
    assert report["ddp"]["without_checkpointing"]["micro_batch_size"] == 2 and "note" not in report
    assert report["ddp"]["weights_bytes"] == 4 * 51 + 2 * 100 * 100
    assert report["recommended"] == {"backend": "ddp", "activation_checkpointing": False}


class Hungry(Toy):
    """Each example takes 256 MiB in the late update, under a real limit on the last rank alone."""

    each, room, grows_at = 256 * MIB, 11.5 * 256 * MIB, None

    def models(self):
        return {"net": network, "late": network}

    def data(self):
        return {"train": examples(64)}

    def train_step(self, step):
        step.update("net", self.loss)
        if step.index >= 2:
            step.update("late", self.greedy)

    def greedy(self, batch, ctx):
        before = resource.getrlimit(resource.RLIMIT_AS)
        if not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1:
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + int(self.room), before[1]))
        try:
            torch.empty(len(batch["x"]) * (2 if ctx.step == self.grows_at else 1), self.each, dtype=torch.uint8)
        finally:
            resource.setrlimit(resource.RLIMIT_AS, before)
        return ctx.models["late"](batch["x"]).square().mean()


class Growing(Hungry):
    grows_at = 3


class Sated(Hungry):
    def loss(self, batch, ctx):
        assert ctx.step < 16, "the run has no such step"
        return super().loss(batch, ctx)


class Starved(Hungry):
    each = 2**16 * MIB  # more than any free heap that the process may have inherited


@slow
@pytest.mark.parametrize(
    ("nproc", "backend"), thinned([(None, "ddp"), (2, "fsdp"), (2, "zero3")], [(None, "ddp"), (2, "fsdp")])
)
def test_the_search_meets_real_allocation_failures(tmp_path, nproc, backend):
    found = st.find_batch_size(config(tmp_path / "run", batch_size=64, backend=backend), Hungry, nproc=nproc)
    sizes = [(1, True), (2, True), (4, True), (8, True), (16, False), (12, False), (10, True), (11, True)]
    assert [(trial["micro_batch_size"], trial["fits"]) for trial in found["trials"]] == sizes
    assert (found["largest_fitting"], found["micro_batch_size"]) == (11, 8) and not (tmp_path / "run").exists()


@slow
def test_the_search_ends_at_its_limit_and_advises_when_nothing_fits(tmp_path):
    found = st.find_batch_size(config(tmp_path, steps=None, epochs=2), Sated)
    assert found["micro_batch_size"] == 8 and all(trial["fits"] for trial in found["trials"])
    with pytest.raises(st.ScaletrainError, match=r"Not even one example.*activation_checkpointing"):
        st.find_batch_size(config(tmp_path), Starved)


@slow
def test_running_out_of_memory_gives_the_planners_advice(tmp_path):
    with pytest.raises(st.ScaletrainError, match=r'out of memory after 2 completed.*planner advises \{"backend"'):
        st.train(config(tmp_path, batch_size=64, micro_batch_size=64, task=f"{__file__}:Wide"))


class Wide(Hungry):
    def loss(self, batch, ctx):
        return super().loss(batch, ctx) + 0 * batch["x"].repeat(1, 1000).sum()


def automatic(folder, task, **changes):
    return st.train(config(folder, batch_size=32, checkpoint={"every_steps": 1}, **changes), task).step


@pytest.mark.parametrize("size", thinned([1, 2], [2]))
def test_auto_equals_the_found_values_by_hand_and_shrinks_after_a_failure(ranks, tmp_path, size):
    auto = {"backend": "auto", "micro_batch_size": "auto"}
    assert ranks(size).run(automatic, tmp_path / "auto", Hungry, **auto) == [6] * size
    chosen = json.loads((tmp_path / "auto/config.json").read_text())
    assert (chosen["backend"]["name"], chosen["micro_batch_size"]) == ("ddp", 8)
    ranks(size).run(automatic, tmp_path / "by hand", Hungry, micro_batch_size=8)
    assert distance(weights(tmp_path / "auto"), weights(tmp_path / "by hand")) == 0

    assert (
        ranks(size).run(automatic, tmp_path / "shrunk", Growing, backend="fsdp", micro_batch_size="auto") == [6] * size
    )
    assert json.loads((tmp_path / "shrunk/config.json").read_text())["micro_batch_size"] == 4
    assert [row["step"] for row in rows(tmp_path / "shrunk")] == [1, 2, 3, 4, 5, 6]
    assert distance(weights(tmp_path / "shrunk"), weights(tmp_path / "by hand")) < 1e-5


@slow
def test_find_lr_suggests_one_rate_on_every_engine_and_changes_nothing(tmp_path, monkeypatch, capsys):
    settings = config(tmp_path / "run", batch_size=40, micro_batch_size=20, task_args={"size": 200}, steps=40)
    net, before = (built := network()), {key: value.clone() for key, value in built.state_dict().items()}
    task = variant(models=lambda self: {"net": net})
    found = [
        st.find_lr(settings | {"backend": name}, task, nproc=2, min_lr=1e-4, steps=60)
        for name in ("ddp", "fsdp", "zero3")
    ]
    assert len({own["suggestion"] for own in found}) == 1 and 1e-3 < found[0]["suggestion"] < found[0]["minimum"]
    assert distance(net.state_dict(), before) == 0 and not (tmp_path / "run").exists()
    first, second = found[0]["curve"][:2]
    assert second["smoothed"] == pytest.approx((0.9 * first["loss"] + second["loss"]) / 1.9)
    assert st.train(settings | {"optimizer": {"lr": found[0]["suggestion"]}}).metrics["net/loss"] < 0.3

    monkeypatch.chdir(tmp_path)
    Path("job.json").write_text(json.dumps(config(tmp_path / "other", task=f"{__file__}:Hungry", micro_batch_size=8)))
    assert main(["find-lr", "job.json"]) == 2 and "net, late" in capsys.readouterr().err
    assert main(["find-lr", "job.json", "--optimizer=late", "--set=optimizer.type=SGD", "--max-lr=1e4", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["diverged"] and Path("find-lr.png").exists()


@slow
def test_find_lr_in_fp16_skips_overflows_alone(tmp_path):
    scales = [{"initial": 2.0**22}, {"initial": 128, "dynamic": False}]
    found = [st.find_lr(config(tmp_path, precision="fp16", loss_scale=own), max_lr=1e-3, steps=20) for own in scales]
    assert [len(own["curve"]) for own in found] == [20, 20]


def test_a_curve_of_noise_supports_no_suggestion():
    for seed in range(50):
        dice, curve, mean = random.Random(seed), [], 0
        for step in range(100):
            mean = 0.9 * mean + 0.1 * (loss := dice.gauss(2, 0.1))
            curve.append({"lr": 1.1**step, "loss": loss, "smoothed": mean / (1 - 0.9 ** (step + 1))})
        assert read_curve(curve)["suggestion"] is None
    assert "only 5 points" in read_curve(curve[:5])["reason"]


class Unseeded(Toy):
    def loss(self, batch, ctx):
        return super().loss(batch, ctx) * random.Random().uniform(0.5, 1.5)


class Forgetful(Toy):
    def __init__(self):
        super().__init__()
        self.calls = []

    def train_step(self, step):
        self.calls.append(step.index)
        step.update("net", lambda batch, ctx: self.loss(batch, ctx) * len(self.calls))


class Uncounted(jobs.LanguageModel):
    count = None

    def examples(self):
        return [tokens for tokens in super().examples() if len(tokens) > 1]


def normalised(self):
    return {"net": lambda: nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3))}


@slow
@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (variant(models=normalised), "BatchNorm"),
        (JobTask(Uncounted()), "a missing `count`"),
        (Unseeded, "unseeded randomness"),
        (Forgetful(), "state that a resume loses"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_verify_names_the_cause(tmp_path, task, cause):
    found = st.verify(config(tmp_path / "run", micro_batch_size=4), task, backends=["fsdp"], steps=2)
    assert not found["passed"] and [own.startswith(cause) for own in found["causes"]] == [True]


@slow
def test_verify_cuts_differently_under_a_token_budget(tmp_path):
    class Summed(Ragged):
        def loss(self, batch, ctx):
            return super().loss(batch, ctx) * len(batch["x"])

    settings = config(tmp_path, micro_batch_size=None, micro_batch_tokens=200)
    found = st.verify(settings, Summed(), backends=["fsdp"], steps=2)
    assert [run["passed"] for run in found["runs"]] == [True, True, True, False]


@slow
def test_verify_passes_a_task_with_dropout_and_counts(tmp_path, capsys):
    job = jobs.LanguageModel(dropout=0.1)
    found = st.verify(config_for(job, tmp_path / "run"), JobTask(job), backends=["zero3"], steps=4)
    assert found["passed"] and len(found["runs"]) == 4 and not (tmp_path / "run").exists()
    (file := tmp_path / "job.json").write_text(json.dumps(config(tmp_path / "run", task=f"{__file__}:Forgetful")))
    assert main(["verify", str(file), "--backends=ddp", "--steps=2", "--nproc=1"]) == 1
    assert "DIFFERS" in capsys.readouterr().out
