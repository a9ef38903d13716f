"""Tensor parallelism trains as one plain process does."""

import pytest
from parallel_jobs import Llama, train_llama

from harness import distance, initial, weights
from jobs import plain_loop


@pytest.mark.parametrize("backend", ["fsdp", "hsdp", "fsdp-offload"])
def test_a_llama_ends_at_the_plain_loops_weights(ranks, tmp_path, backend):
    job = Llama()
    ranks(4).run(train_llama, job, tmp_path, backend, tensor=2, steps=3)
    ranks(4).run(train_llama, job, tmp_path, backend, tensor=4 if backend != "hsdp" else 2)
    expected = plain_loop(job)[0]
    assert distance(weights(tmp_path), expected) < 1e-5 < 0.01 < distance(initial(job), expected)
