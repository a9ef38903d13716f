"""verify, the planner and the finders on tasks with a batch_loss, with terms, and with rollouts."""

from dataclasses import replace

import pytest
import torch
from loss_jobs import Contrastive, Detector, NormalisedDetector, Rollouts
from loss_tasks import Generating, Terms, WholeBatch
from thinning import thinned

import scaletrain as st
from harness import JobTask, config_for
from jobs import LanguageModel, PenaltyGan
from scaletrain.backends.footprint import Sizes
from scaletrain.config.loading import load_config
from scaletrain.launch.subprocesses import run_in_subprocesses
from scaletrain.tools.planner import lay_out
from scaletrain.tools.tracing import Survey, survey

pytestmark = pytest.mark.slow

TASKS = {"batch_loss": WholeBatch(Contrastive()), "terms": Terms(Detector()), "rollouts": Generating(Rollouts())}


@pytest.mark.parametrize("kind", thinned(TASKS, ["batch_loss"]))
def test_verify_passes(tmp_path, kind):
    task = TASKS[kind]
    report = st.verify(config_for(task.job, tmp_path), task, backends=["fsdp"], steps=4)
    assert report["passed"], report
    assert report["runs"][-1]["name"].startswith("micro-batches of 1")


@pytest.mark.full
def test_verify_points_a_loss_that_compares_examples_to_batch_loss(tmp_path):
    class InEachMicroBatch(WholeBatch):
        def train_step(self, step):
            step.update("net", lambda batch, ctx: self.job.terms(ctx.models, batch))

    report = st.verify(config_for(Contrastive(), tmp_path), InEachMicroBatch(Contrastive()), backends=[], steps=2)
    assert not report["passed"] and "batch_loss" in report["causes"][0]


@pytest.mark.full
def test_verify_passes_a_gradient_penalty(tmp_path):
    job = PenaltyGan()
    report = st.verify(config_for(job, tmp_path), JobTask(job), backends=["fsdp", "zero3"], steps=4)
    assert report["passed"], report


@pytest.mark.full
def test_verify_passes_another_norm(tmp_path):
    job = LanguageModel(clip=0.4)
    config = config_for(job, tmp_path, optimizer=job.settings() | {"clip_norm_type": 3})
    report = st.verify(config, JobTask(job), backends=["zero2", "zero3"], steps=4)
    assert report["passed"], report


class OwnLayers(NormalisedDetector):
    def modules(self):
        return {"net": torch.nn.SyncBatchNorm.convert_sync_batchnorm(super().modules()["net"])}


@pytest.mark.full
@pytest.mark.parametrize("own_layers", [False, True])
def test_verify_passes_synchronised_batch_norm(tmp_path, own_layers):
    job = OwnLayers() if own_layers else NormalisedDetector()
    config = config_for(job, tmp_path, batch_size=8, sync_batchnorm=not own_layers)
    report = st.verify(config, Terms(job), backends=["fsdp"], steps=2)
    assert report["passed"], report
    assert report["runs"][-1]["name"].startswith("micro-batches of 4 in one process")


def surveyed(task, folder, **changes):
    config = load_config(config_for(task.job, folder, **changes))

    def figures(_):
        return vars(survey(task, config, torch.float32)) | {"optimizers": None, "axes": None}  # which can't be pickled

    return run_in_subprocesses(figures, 1).result()


def test_the_trace_of_a_batch_loss_covers_the_whole_batch(tmp_path):
    small, large = (surveyed(TASKS["batch_loss"], tmp_path, batch_size=size) for size in (1000, 4000))
    logits = 4 * 1000**2
    assert 2 * logits < small["batch_loss_bytes"] < 8 * logits and not small["allocated"]
    assert large["batch_loss_bytes"] == pytest.approx(16 * small["batch_loss_bytes"], rel=0.05)
    assert large["activations"] == small["activations"]


def test_the_trace_of_rollouts_has_their_cache_and_whole_weights(tmp_path):
    found = surveyed(TASKS["rollouts"], tmp_path)
    assert found["gathers_weights"] and found["kept"] == 8 * 8 + 6  # 8 tokens, and whether each new one is trained


def test_the_trace_has_what_a_gradient_free_pass_allocates(tmp_path):
    class WithScratch(Generating):
        def generate(self, batch, ctx):
            scratch = torch.ones(len(batch["prompt"]), 10**6)
            return super().generate(batch, ctx) | {"total": scratch.sum(1)}

    per_example = surveyed(WithScratch(Rollouts()), tmp_path)["activations"][False]
    assert per_example == pytest.approx(4 * 10**6, rel=0.01)


@pytest.mark.parametrize("kind", thinned(TASKS, ["terms"]))
def test_the_plan_and_the_range_test_run(tmp_path, kind):
    task = TASKS[kind]
    config = config_for(task.job, tmp_path)
    assert st.plan(config, task, ranks=2)["fsdp"]["without_checkpointing"]["activation_bytes"] > 0
    assert len(st.find_lr(config, task, max_lr=0.01, steps=5)["curve"]) == 5


def test_the_plan_counts_a_batch_loss_and_whole_weights():
    size = 10**9
    plain = Survey({"net": Sizes(size, size, size // 32, size // 32, size // 128, slot_bytes=8)}, {False: 10**8})

    def peak(backend, **changes):
        return lay_out(replace(plain, **changes), 16, 32, True, None, 1)[backend]["without_checkpointing"]["peak_bytes"]

    for backend in ("ddp", "fsdp", "zero3"):
        assert peak(backend, batch_loss_bytes=10**7) - peak(backend) == 10**7
    assert peak("ddp", gathers_weights=True) == peak("ddp")
    for backend in ("fsdp", "zero3"):
        assert peak(backend, gathers_weights=True) - peak(backend) == pytest.approx(2 * size, rel=0.1)


@pytest.mark.parametrize(("backend", "copies"), [("ddp", 1), ("zero1", 1), ("zero2", 1), ("fsdp", 2), ("zero3", 2)])
def test_the_plan_counts_a_penaltys_whole_gradient_and_gathered_weights(backend, copies):
    size = 10**9
    plain = Sizes(size, size, size // 128, size // 128, size // 512, slot_bytes=8)

    def peak(sizes):
        report = lay_out(Survey({"net": sizes}, {False: 10**8}), 64, 32, False, None, 1)
        return report[backend]["without_checkpointing"]["peak_bytes"]

    assert peak(replace(plain, penalised=True)) - peak(plain) == pytest.approx(copies * 4 * size, rel=0.05)


class NeedsAllRows(WholeBatch):
    """It runs out of memory with more than 5 examples in a micro-batch."""

    def outputs(self, batch, ctx):
        if len(batch["x"]) > 5:
            raise MemoryError
        return super().outputs(batch, ctx)

    def batch_loss(self, outputs, ctx):
        assert len(outputs["label"]) >= 24
        return super().batch_loss(outputs, ctx)


class NeedsAllCaches(Generating):
    def train_step(self, step):
        self.examples = 0
        super().train_step(step)
        assert self.examples >= 12

    def generate(self, batch, ctx):
        if len(batch["prompt"]) > 5:
            raise MemoryError
        self.examples += len(batch["prompt"])
        return super().generate(batch, ctx)


@pytest.mark.parametrize(
    "task", [NeedsAllRows(Contrastive()), pytest.param(NeedsAllCaches(Rollouts()), marks=pytest.mark.full)]
)
def test_the_search_for_a_micro_batch_size_tries_whole_batches(tmp_path, task):
    found = st.find_batch_size(config_for(task.job, tmp_path, "fsdp", batch_size=24), task, nproc=2)
    assert found["largest_fitting"] == 5
