"""Every backend ends where a plain single-process PyTorch loop does."""

import math
import re
from itertools import product

import pytest
import torch
from thinning import diagonal, matrix, thinned

import jobs
from harness import distance, initial, rows, train_job, weights
from jobs import plain_loop
from ranks import BACKENDS, CUDA, ENGINES

MAIN_JOBS = [jobs.LanguageModel(), jobs.Gan(), jobs.OneModuleGan()]
ADAMW = {"type": "AdamW", "lr": 0.01, "weight_decay": 0.1, "eps": 1e-4}


def named(value):
    return type(value).__name__ if isinstance(value, jobs.Job) else None


def assert_parity(job, folder, **options):
    expected, history, _ = plain_loop(job, **options)
    assert distance(expected, initial(job)) > 0.01
    print(f"gap {(gap := distance(weights(folder), expected)):.1e}")
    assert gap < 1e-5
    logged = rows(folder)
    assert [row.pop("step") for row in logged] == list(range(1, len(history) + 1))
    for row, plain in zip(logged, history, strict=True):
        numbers = {name: math.nan if value is None else value for name, value in row.items()}
        numbers = {name: value for name, value in numbers.items() if not re.search("total/|running|epoch", name)}
        assert numbers == pytest.approx(plain, rel=1e-4, abs=1e-6, nan_ok=True)


def test_the_reference_clips_on_some_steps_only():
    for job, name in ((jobs.LanguageModel(), "net"), (jobs.Gan(), "g"), (jobs.Pipeline(), "second")):
        assert {row[f"{name}/grad_norm"] > job.clip for row in plain_loop(job)[1]} == {True, False}


LAYOUTS = [
    (size, backend, job)
    for size in (1, 2, 3, 4)
    for backend in BACKENDS
    for job in MAIN_JOBS
    if size == 2 or backend in ENGINES or job is MAIN_JOBS[0]
]
USUAL_LAYOUTS = [
    *diagonal([1, 2, 3, 4], BACKENDS, MAIN_JOBS[:1]),
    *diagonal([2], BACKENDS, MAIN_JOBS[1:]),
    *diagonal([4, 1, 3, 2], ENGINES, [jobs.OneModuleGan(), jobs.OneModuleGan(), jobs.Gan(), jobs.Gan()]),
]


@pytest.mark.parametrize(("size", "backend", "job"), thinned(LAYOUTS, USUAL_LAYOUTS), ids=named)
def test_same_weights_and_metrics(ranks, tmp_path, size, backend, job):
    ranks(size).run(train_job, job, tmp_path, backend)
    assert_parity(job, tmp_path)


@pytest.mark.quick
@pytest.mark.parametrize("backend", ENGINES)
def test_adamw_on_two_ranks(ranks, tmp_path, backend):
    job = jobs.LanguageModel(optimizer=ADAMW)
    ranks(2).run(train_job, job, tmp_path, backend)
    assert_parity(job, tmp_path)


@pytest.mark.parametrize(
    ("cpu_adam", "kind", "backend"),
    matrix(
        [True, False], ["Adam", "AdamW"], ["zero2-offload", "zero3-offload"], also=[(True, "AdamW", "zero3-offload")]
    ),
)
def test_offloaded_adam(ranks, tmp_path, backend, kind, cpu_adam):
    job = jobs.LanguageModel(optimizer=ADAMW | {"type": kind})
    ranks(2).run(train_job, job, tmp_path, {"name": backend, "cpu_adam": cpu_adam})
    assert ("CPU Adam)" in ranks(2).output) == cpu_adam
    assert_parity(job, tmp_path)


@pytest.mark.parametrize(
    ("batch", "micro", "backend"), matrix([(2, 1), (5, 1), (9, 4), (23, None), (30, 50)], ENGINES[::-1])
)
def test_any_batch_and_micro_batch(ranks, tmp_path, backend, batch, micro):
    """(2, 1) starts with micro-batches of 1 and 9 tokens. (5, 1) and (9, 4) end on a window that is not full."""
    job = jobs.LanguageModel() if batch > 2 else jobs.LanguageModel(clip=None)
    steps = jobs.STEPS if batch > 2 else 1
    ranks(2).run(train_job, job, tmp_path, backend, batch_size=batch, micro_batch_size=micro, stop_at_step=steps)
    assert_parity(job, tmp_path, batch_size=batch, steps=steps)


OTHER_JOBS = [
    jobs.Pipeline(),
    jobs.Clipped(),
    jobs.InPlace(),
    jobs.Stock(),
    jobs.PenaltyGan(unsharded=("d",)),
    jobs.SometimesConstant(),
]


@pytest.mark.parametrize(
    ("backend", "job"),
    matrix(
        BACKENDS, OTHER_JOBS, also=[("zero3", jobs.PenaltyGan(unsharded=("d",))), ("fsdp", jobs.SometimesConstant())]
    ),
    ids=named,
)
def test_other_shapes_of_job(ranks, tmp_path, backend, job):
    ranks(2).run(train_job, job, tmp_path, backend)
    assert_parity(job, tmp_path)


@pytest.mark.parametrize(
    ("recompute", "size", "backend"),
    matrix(
        [False, True],
        [
            (1, "fsdp"),
            (2, "fsdp"),
            (2, "fsdp-offload"),
            (4, "hsdp"),
            (2, "zero2"),
            (2, "zero3"),
            (1, "zero3"),
            (3, "zero3-offload"),
        ],
    ),
)
def test_gradient_penalty_through_a_sharded_critic(ranks, tmp_path, size, backend, recompute):
    backend = {"name": "hsdp", "group_size": 2} if backend == "hsdp" else backend
    ranks(size).run(train_job, jobs.PenaltyGan(), tmp_path, backend, activation_checkpointing=recompute)
    assert_parity(jobs.PenaltyGan(), tmp_path)


@pytest.mark.parametrize(("backend", "job"), matrix(ENGINES, MAIN_JOBS), ids=named)
def test_activation_checkpointing_changes_nothing(ranks, tmp_path, backend, job):
    ranks(2).run(train_job, job, tmp_path, backend, activation_checkpointing=True)
    assert_parity(job, tmp_path)


@pytest.mark.parametrize("backend", thinned(ENGINES, ["ddp", "zero3"]))
def test_activation_checkpointing_replays_dropout(ranks, tmp_path, backend):
    for recompute in (False, True):
        ranks(1).run(
            train_job, jobs.ByKeyword(), tmp_path / str(recompute), backend, activation_checkpointing=recompute
        )
    assert distance(weights(tmp_path / "True"), weights(tmp_path / "False")) < 1e-6


@pytest.mark.parametrize("backend", thinned(ENGINES, ["fsdp", "zero3"]))
@pytest.mark.xdist_group("compiling")
def test_compile_changes_nothing(ranks, tmp_path, backend):
    job = jobs.Regression()
    ranks(2).run(torch.compiler.reset)
    ranks(2).run(train_job, job, tmp_path, backend, compile=True, micro_batch_size=1, activation_checkpointing=True)
    assert_parity(job, tmp_path)
    assert ranks(2).run(compiled_graphs)[0] > 0


def compiled_graphs():
    return torch._dynamo.utils.counters["stats"].pop("unique_graphs", 0)


TUNED = [
    {"name": "hsdp", "group_size": 2},
    {"name": "hsdp", "group_size": 1},
    {"name": "fsdp", "reshard_after_forward": False},
    *({"name": name, "bucket_mb": 0.001} for name in ("ddp", "zero1", "zero2", "zero3", "zero3-offload")),
]


@pytest.mark.parametrize("backend", thinned(TUNED, TUNED[::2]), ids=str)
def test_tuning_keys_change_nothing(ranks, tmp_path, backend):
    job = jobs.LanguageModel(width=41, optimizer=jobs.SGD | {"lr": 0.05})  # several buckets and ZeRO-3 sub-groups
    ranks(4).run(train_job, job, tmp_path, backend, micro_batch_size=1)
    assert_parity(job, tmp_path)


@pytest.mark.parametrize(("backend", "norm"), matrix(BACKENDS, [1, 3, "inf"]))
def test_other_norms(ranks, tmp_path, backend, norm):
    job = jobs.LanguageModel(clip=0.4)
    ranks(4).run(train_job, job, tmp_path, backend, optimizer=job.settings() | {"clip_norm_type": norm})
    assert_parity(job, tmp_path, norm_type=float(norm))


def test_another_norm_resumes_on_other_backends(ranks, tmp_path):
    job = jobs.LanguageModel(clip=0.4)
    optimizer = job.settings() | {"clip_norm_type": 3}
    ranks(2).run(train_job, job, tmp_path, "zero3", optimizer=optimizer, stop_at_step=2)
    ranks(3).run(train_job, job, tmp_path, "zero2", optimizer=optimizer)
    assert_parity(job, tmp_path, norm_type=3.0)


def test_a_gradient_penalty_resumes_on_other_backends(ranks, tmp_path):
    job = jobs.PenaltyGan()
    ranks(2).run(train_job, job, tmp_path, "fsdp", stop_at_step=2)
    ranks(3).run(train_job, job, tmp_path, "zero3")
    assert_parity(job, tmp_path)


@pytest.mark.parametrize("backend", ["ddp", "ddp-zero1"])
def test_an_optimizer_that_needs_whole_matrices(ranks, tmp_path, backend):
    job = jobs.Regression(optimizer={"type": "Adafactor", "lr": 0.05})
    ranks(2).run(train_job, job, tmp_path, backend, stop_at_step=3)
    ranks(3).run(train_job, job, tmp_path, backend)
    assert_parity(job, tmp_path)


@pytest.mark.parametrize("backend", thinned(BACKENDS, ENGINES))
def test_a_nonfinite_gradient_skips_the_whole_update_on_every_rank(ranks, tmp_path, backend):
    ranks(2).run(train_job, jobs.Poisoned(), tmp_path, backend, stop_at_step=2)
    assert "step 2: the gradient of first and second is non-finite" in ranks(2).output
    assert distance(weights(tmp_path), plain_loop(jobs.Poisoned(), steps=1)[0]) < 1e-5
    ranks(2).run(train_job, jobs.Poisoned(), tmp_path / "whole", backend)
    assert_parity(jobs.Poisoned(), tmp_path / "whole")


@pytest.mark.parametrize(
    "backend", thinned(["ddp", "ddp-zero1", "fsdp", "hsdp", "fsdp-offload"], ["ddp", "ddp-zero1", "fsdp"])
)
def test_a_head_used_on_rank_0_only_gets_its_gradient(ranks, tmp_path, backend):
    ranks(4 if backend == "hsdp" else 2).run(train_job, jobs.TwoHeads(), tmp_path, backend)
    assert_parity(jobs.TwoHeads(), tmp_path)


DIFFERENT_PATHS = [
    *((name, jobs.TwoHeads()) for name in BACKENDS if name.startswith("zero")),
    *((name, jobs.SkippedBlock()) for name in ("fsdp", "zero3")),
    # Here the ranks first agree for two steps, so the one on the usual path no longer asks the other.
    ("zero2", jobs.TwoHeads(rare=(14, 15))),
    ("zero3", jobs.TwoHeads(rare=(16, 17))),
    ("fsdp", jobs.SkippedBlock(rare=(14, 15))),
]


@pytest.mark.parametrize(("backend", "job"), thinned(DIFFERENT_PATHS, DIFFERENT_PATHS[-4:]), ids=named)
def test_ranks_on_different_paths_are_named_promptly(ranks, tmp_path, backend, job):
    errors = [str(outcome.error) for outcome in ranks(2).attempt(train_job, job, tmp_path, backend)]
    ranks(2).stop()
    assert any("took different paths: rank 0" in error and "net/" in error for error in errors), errors


@pytest.mark.parametrize(
    "backend",
    thinned(["zero1", "zero2", "zero3", "zero2-offload", "zero3-offload"], ["zero1", "zero2-offload", "zero3"]),
)
def test_a_head_used_on_some_steps_only(ranks, tmp_path, backend):
    job = jobs.TwoHeads(rare=tuple(range(7, 14)))
    ranks(2).run(train_job, job, tmp_path, backend)
    assert_parity(job, tmp_path)


@pytest.mark.parametrize("backend", thinned(BACKENDS, ["ddp", "fsdp", "zero3"]))
def test_batchnorm_in_a_critic(ranks, tmp_path, backend):
    """With one micro-batch a step, even the running statistics are the plain loop's, recomputed or not."""
    job = jobs.NormalisedCritic()
    ranks(2).run(train_job, job, tmp_path, backend, micro_batch_size=jobs.BATCH, activation_checkpointing=True)
    assert ranks(2).output.count("uses BatchNorm") == 1
    assert_parity(job, tmp_path)


def root_mean_square(ours, theirs):
    return torch.cat([(ours[key] - theirs[key]).flatten() for key in ours]).square().mean().sqrt().item()


def low_precision_error(job, dtype):
    exact = plain_loop(job)[0]
    return exact, root_mean_square(plain_loop(job, autocast=dtype, device="cuda" if CUDA else "cpu")[0], exact)


SHARDED = [name for name in BACKENDS if not name.startswith("ddp")]


@pytest.mark.parametrize(("backend", "job"), matrix(BACKENDS, MAIN_JOBS), ids=named)
def test_bf16_is_as_close_to_fp32_as_plain_autocast(ranks, tmp_path, backend, job):
    ranks(2).run(train_job, job, tmp_path, backend, precision="bf16")
    exact, autocast_error = low_precision_error(job, torch.bfloat16)
    print(f"ratio {root_mean_square(weights(tmp_path), exact) / autocast_error:.2f}")
    assert 1e-6 < root_mean_square(weights(tmp_path), exact) <= 2 * autocast_error


HALVED_JOBS = [jobs.LanguageModel(), jobs.OneModuleGan()]


@pytest.mark.parametrize(
    ("backend", "job"),
    thinned(product(SHARDED, HALVED_JOBS), diagonal(["fsdp", "zero2", "zero3", "zero2-offload"], HALVED_JOBS)),
    ids=named,
)
def test_bf16_working_weights_keep_exact_masters(ranks, tmp_path, backend, job):
    ranks(2).run(train_job, job, tmp_path, {"name": backend, "half_weights": True}, precision="bf16")
    assert "bf16 working weights" in ranks(2).output
    exact, autocast_error = low_precision_error(job, torch.bfloat16)
    ours = weights(tmp_path)
    print(f"ratio {root_mean_square(ours, exact) / autocast_error:.2f}")
    assert root_mean_square(ours, exact) <= 2 * autocast_error
    untouched = [key for key, value in initial(job).items() if torch.equal(value, exact[key])]
    assert untouched and all(torch.equal(ours[key], exact[key]) for key in untouched)


class Faint(jobs.Regression):
    """Its gradients are below what fp16 can hold, unless the loss is scaled."""

    optimizer = jobs.SGD | {"lr": 1e6, "weight_decay": 0.0}

    def loss(self, models, batch, cache):
        return 1e-7 * super().loss(models, batch, cache)


def with_half_weights(*names):
    return [{"name": name, "half_weights": True} for name in names]


FP16_BACKENDS = [*BACKENDS, *with_half_weights(*SHARDED)]


@pytest.mark.parametrize(
    "backend", thinned(FP16_BACKENDS, [*ENGINES, *with_half_weights("fsdp-offload", "zero1", "zero3-offload")]), ids=str
)
def test_fp16_scales_the_loss(ranks, tmp_path, backend):
    ranks(2).run(train_job, Faint(), tmp_path, backend, precision="fp16")
    exact, unscaled_error = low_precision_error(Faint(), torch.float16)
    assert root_mean_square(weights(tmp_path), exact) < unscaled_error / 20
    assert rows(tmp_path)[0]["net/grad_norm"] == pytest.approx(plain_loop(Faint())[1][0]["net/grad_norm"], rel=0.01)


class Loud(jobs.Regression):
    clip = 1.0

    def loss(self, models, batch, cache):
        return 40 * super().loss(models, batch, cache)


@pytest.mark.parametrize(
    "backend", thinned(FP16_BACKENDS, ["ddp", "zero2-offload", *with_half_weights("fsdp", "zero3")]), ids=str
)
def test_fp16_overflow_lowers_the_scale_and_is_no_error(ranks, tmp_path, backend):
    ranks(2).run(train_job, Loud(), tmp_path, backend, precision="fp16", steps=2, nonfinite_limit=1)
    assert distance(weights(tmp_path), initial(Loud())) == 0
    ranks(2).run(train_job, Loud(), tmp_path, backend, precision="fp16", steps=12, nonfinite_limit=1)
    logged = rows(tmp_path)
    assert [row["net/loss_scale"] for row in logged[:3]] == [2**16, 2**15, 2**14]
    assert logged[0]["net/grad_norm"] is None and any(row["net/grad_norm"] for row in logged)
    assert 0.01 < distance(weights(tmp_path), initial(Loud())) < 5
