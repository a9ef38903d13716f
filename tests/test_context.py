"""Context parallelism gives one plain process's training."""

import pytest
from parallel_jobs import Llama, plain_validation, train_llama
from thinning import thinned

from harness import distance, initial, rows, weights
from jobs import plain_loop
from ranks import BACKENDS

LAYOUTS = [(backend, context) for backend in BACKENDS for context in (2, 4)]


def assert_same_training(job, folder):
    expected, history, _ = plain_loop(job)
    assert distance(expected, initial(job)) > 0.01
    print(f"gap {(gap := distance(weights(folder), expected)):.1e}")
    assert gap < 1e-5
    losses = [row["net/loss"] for row in rows(folder) if "net/loss" in row]
    assert losses == pytest.approx([row["net/loss"] for row in history], rel=1e-4)


@pytest.mark.parametrize(("backend", "context"), thinned(LAYOUTS, [("ddp", 4), ("fsdp", 2), ("zero3", 4)]))
def test_a_llama_with_uneven_labels(ranks, tmp_path, backend, context):
    ranks(4).run(train_llama, Llama(), tmp_path, backend, context)
    assert rows(tmp_path)[-1]["val/loss"] == pytest.approx(plain_validation(Llama()), abs=1e-5)
    assert_same_training(Llama(), tmp_path)
