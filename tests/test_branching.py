"""With `branching=True`, micro-batches and ranks take their own paths, and the training is still plain torch's."""

from functools import partial
from unittest.mock import patch

import branching_jobs as branching
import pytest
import torch
from test_guards import refusal
from thinning import matrix, thinned

import harness
import jobs
import scaletrain as st
from harness import JobTask, config_for, distance, initial, newest, stored, weights
from ranks import BACKENDS
from scaletrain.backends.branching import schedule
from test_parity import ADAMW, assert_parity, named

SHARDING = ["fsdp", "zero3", "zero2"]


def train_job(*args, small=0, **kwargs):
    """By default no block counts as small, so each is gathered and reduced by itself, as in a large model."""
    with patch.object(schedule, "SMALL", small):
        return harness.train_job(*args, **kwargs)


def layout(backend, size):
    if backend == "hsdp" and size == 4:
        return {"name": "hsdp", "group_size": 2}
    return backend


@pytest.mark.parametrize(("size", "backend"), matrix([2, 3, 4, 1], BACKENDS))
def test_any_path_through_the_blocks(ranks, tmp_path, size, backend):
    job = branching.Routes(seed=size)
    ranks(size).run(train_job, job, tmp_path, layout(backend, size))
    assert_parity(job, tmp_path)


JOBS = [
    branching.Towers(),
    branching.Towers(unsharded=("tower",)),
    branching.SomePenalties(),
    branching.OwnCheckpointing(),
    branching.WeightsFromOutside(),
    branching.Llava(),
    branching.Mixtral(),
    branching.SideDoors(),
    jobs.LanguageModel(branching=True),
    jobs.Gan(branching=True),
    jobs.OneModuleGan(branching=True),
    jobs.Stock(branching=True),
    jobs.InPlace(branching=True),
    jobs.SometimesConstant(branching=True),
]


@pytest.mark.parametrize(("backend", "job"), matrix(BACKENDS, JOBS), ids=named)
def test_other_shapes_of_job(ranks, tmp_path, backend, job):
    ranks(2).run(train_job, job, tmp_path, backend)
    assert_parity(job, tmp_path)


SETTINGS = {
    "recompute": {"activation_checkpointing": True},
    "gather_once": {"gather_once": True},
    "small_blocks_stay": {"small": 400},
    "all_blocks_stay": {"small": schedule.SMALL},
    "one_example": {"micro_batch_size": 1},
    "one_round": {"micro_batch_size": 4},
}


@pytest.mark.parametrize(("backend", "setting"), matrix(["fsdp", "zero3", "zero2", "zero3-offload"], list(SETTINGS)))
def test_with_other_settings(ranks, tmp_path, backend, setting):
    ranks(2).run(train_job, branching.Routes(), tmp_path, backend, **SETTINGS[setting])
    assert_parity(branching.Routes(), tmp_path)


TUNED = [
    {"name": "fsdp", "reshard_after_forward": False},
    {"name": "zero1", "deepspeed_config": {"zero_optimization": {"stage": 1, "overlap_comm": True}}},
    {"name": "zero2", "deepspeed_config": {"zero_optimization": {"stage": 2, "reduce_bucket_size": 64}}},
    {"name": "zero3", "deepspeed_config": {"zero_optimization": {"stage": 3, "reduce_bucket_size": 64}}},
    {
        "name": "zero3",
        "deepspeed_config": {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 1000}},
    },
]


@pytest.mark.parametrize("backend", thinned(TUNED, TUNED[2:4]), ids=lambda backend: backend["name"])
def test_with_a_tuned_backend(ranks, tmp_path, backend):
    ranks(2).run(train_job, branching.Routes(), tmp_path, backend)
    assert_parity(branching.Routes(), tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("backend", ["fsdp", "zero3"])
def test_compiled(ranks, tmp_path, backend):
    ranks(2).run(train_job, branching.Towers(), tmp_path, backend, compile=True)
    assert_parity(branching.Towers(), tmp_path)


@pytest.mark.parametrize(("backend", "precision"), matrix(["zero3", "fsdp", "zero2"], ["bf16", "fp16"]))
def test_half_weights_stay_near_fp32(ranks, tmp_path, backend, precision):
    job = branching.Towers()
    settings = {"precision": precision, "loss_scale": {"initial": 256.0}}
    ranks(2).run(train_job, job, tmp_path, {"name": backend, "half_weights": True}, **settings)
    expected = jobs.plain_loop(job)[0]
    assert distance(weights(tmp_path), expected) < 0.05 * distance(initial(job), expected)


@pytest.mark.parametrize(("first", "second"), matrix(SHARDING, ["zero2-offload", "ddp", "fsdp"]))
def test_an_unused_block_has_no_state_and_the_run_moves_on(ranks, tmp_path, first, second):
    job = branching.Routes(optimizer=ADAMW)
    ranks(2).run(train_job, job, tmp_path, first, stop_at_step=3)
    ranks(3).run(train_job, job, tmp_path, second)
    assert_parity(job, tmp_path)
    _, tensors = stored(newest(tmp_path))
    assert "net/blocks.4.up.weight@exp_avg" in tensors
    assert not [key for key in tensors if key.startswith("net/blocks.5") and "@" in key]
    assert torch.equal(tensors["net/blocks.5.up.weight"], initial(job)["net/blocks.5.up.weight"])


class Watched(JobTask):
    """Notes how many blocks have their weights, whenever one starts its forward or its backward."""

    def apply(self, loss, batch, ctx):
        blocks = list(ctx.models["net"].blocks)
        if not hasattr(self, "seen"):
            self.seen = []
            self.views = {}
            for block in blocks[:1] + blocks[4:5]:
                block.up.register_forward_hook(self.look)
        return super().apply(loss, batch, ctx)

    def look(self, layer, inputs, output):
        self.views[layer] = layer.weight.untyped_storage()
        self.count_gathered()
        output.register_hook(self.count_gathered)

    def count_gathered(self, *_):
        self.seen.append(sum(storage.nbytes() > 0 for storage in self.views.values()))


def most_gathered(folder, backend):
    task = Watched(branching.Routes())
    train_job(task.job, folder, backend, task=lambda *_: task)
    return len(task.views), max(task.seen)


@pytest.mark.parametrize("backend", ["fsdp", "zero3"])
def test_a_block_is_gathered_only_while_it_runs(ranks, tmp_path, backend):
    assert ranks(2).run(most_gathered, tmp_path, backend) == [(2, 1), (2, 1)]


class Evaluated(JobTask):
    def data(self):
        return super().data() | {"val": st.Data(self.job.examples(), collate=self.job.collate)}

    def evaluate(self, ev):
        ev.mean("val", partial(self.apply, self.job.loss))


@pytest.mark.parametrize(("backend", "whole"), matrix(["fsdp", "zero3"], [False, True], also=[("zero3", False)]))
def test_evaluation_takes_any_path(ranks, tmp_path, backend, whole):
    job = branching.Routes()
    settings = {"eval": {"every_steps": 2, "whole_weights": whole}}
    result, _ = ranks(2).run(train_job, job, tmp_path, backend, task=Evaluated, **settings)
    expected = jobs.plain_loop(job)[0]
    models = job.build()
    models["net"].load_state_dict({key.partition("/")[2]: value for key, value in expected.items()})
    assert result.metrics["val/loss"] == pytest.approx(job.loss(models, job.collate(job.examples()), {}).item(), 1e-5)


@pytest.mark.parametrize("backend", thinned(SHARDING, ["zero2"]))
def test_without_the_flag_the_error_names_it(ranks, tmp_path, backend):
    assert "branching=True" in refusal(ranks(2), train_job, branching.Routes(branching=False), tmp_path, backend)


class ReadsAWeight(branching.Routes):
    def loss(self, models, batch, cache):
        if torch.distributed.get_rank():
            models["net"].blocks[5].up.weight.detach().norm()
        return super().loss(models, batch, cache)


def test_what_needs_all_ranks_is_still_checked(ranks, tmp_path):
    message = refusal(ranks(2), train_job, ReadsAWeight(), tmp_path, "fsdp")
    assert "rank 1 reads net/blocks.5.up.weight" in message


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("job", [branching.Routes(), branching.Llava(), jobs.PenaltyGan()], ids=named)
def test_verify_passes(tmp_path, job):
    assert st.verify(config_for(job, tmp_path), JobTask(job), backends=["fsdp", "zero2", "zero3"])["passed"]


def buffers(job, folder):
    report = st.plan(config_for(job, folder), JobTask(job), memory="1GB", ranks=4)
    return {backend: report[backend]["buffers_bytes"] for backend in ("ddp", "fsdp", "zero3")}


class NoPenalty(jobs.PenaltyGan):
    def critic_loss(self, models, batch, cache):
        return models["d"](batch["x"]).mean()


@pytest.mark.slow
def test_the_plan_counts_what_stays_gathered(tmp_path):
    tensors = [4 * parameter.numel() for parameter in NoPenalty().build()["d"].parameters()]
    critic = sum(tensors)
    usual, penalised = buffers(NoPenalty(), tmp_path), buffers(jobs.PenaltyGan(), tmp_path)
    assert penalised["ddp"] - usual["ddp"] == critic - max(tensors)  # all its gradients wait, in place of one
    assert penalised["zero3"] - usual["zero3"] == critic
    assert penalised["fsdp"] - usual["fsdp"] == critic  # its gradients; two blocks' weights were counted already
    by_blocks = buffers(NoPenalty(branching=True), tmp_path)
    assert by_blocks["fsdp"] == usual["fsdp"] and by_blocks["zero3"] != usual["zero3"]
