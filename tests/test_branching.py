"""With `branching=True`, micro-batches and ranks take their own paths, and the training is still plain torch's."""

import pytest
from test_parity import ADAMW, assert_parity, named
from thinning import diagonal, matrix, thinned

import branching_jobs as branching
import jobs
from harness import train_job
from ranks import BACKENDS

SHARDING = ["fsdp", "zero3", "zero2"]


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


@pytest.mark.parametrize(
    ("recompute", "size", "backend"), matrix([False, True], [2, 3, 1], ["zero3", "zero3-offload"])
)
def test_gradient_penalty_on_zero3(ranks, tmp_path, size, backend, recompute):
    ranks(size).run(train_job, jobs.PenaltyGan(), tmp_path, backend, activation_checkpointing=recompute)
    assert_parity(jobs.PenaltyGan(), tmp_path)
