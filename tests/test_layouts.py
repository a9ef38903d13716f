"""Context and tensor parallelism end where one plain process does, and a run moves between all layouts."""

import pytest
import torch
from parallel_jobs import Llama, plain_validation, train_llama
from thinning import thinned

from harness import distance, initial, newest, rows, stored, weights
from jobs import BATCH, EXAMPLES, STEPS, plain_loop

JOB = Llama()
ADAMW = {"type": "AdamW", "lr": 0.01, "weight_decay": 0.1, "eps": 1e-4}
DECAY = 0.7


def assert_as_plain(job, folder):
    expected, history, _ = plain_loop(job)
    assert distance(expected, initial(job)) > 0.01
    print(f"gap {(gap := distance(weights(folder), expected)):.1e}")
    assert gap < 1e-5

    logged = rows(folder)
    assert [row["net/loss"] for row in logged] == pytest.approx([row["net/loss"] for row in history], abs=1e-5)
    assert [row["net/grad_norm"] for row in logged] == pytest.approx([row["net/grad_norm"] for row in history], 1e-5)
    assert logged[-1]["val/loss"] == pytest.approx(plain_validation(job), abs=1e-5)

    batches = [job.examples()[first : first + BATCH] for first in range(0, EXAMPLES, BATCH)]
    examples = tokens = 0
    for row, batch in zip(logged, 2 * batches, strict=False):
        examples += len(batch)
        tokens += job.count(job.collate(batch))
        assert (row["total/examples"], row["total/tokens"]) == (examples, tokens)


def test_the_reference_clips_on_some_steps_only_and_has_slices_without_labels():
    assert {row["net/grad_norm"] > JOB.clip for row in plain_loop(JOB)[1]} == {True, False}
    pairs = [JOB.collate(JOB.examples()[first : first + 2])["labels"] for first in range(0, 6, 2)]
    assert any((part == -100).all() for labels in pairs for part in labels.tensor_split(4, dim=1))


USUAL = [("zero3", 2, 1), ("ddp", 4, 1), ("fsdp", 1, 2), ("fsdp", 2, 2)]
FURTHER = [("fsdp", 2, 1), ("fsdp", 4, 1), ("hsdp", 1, 2), ("fsdp", 1, 4), ("fsdp-offload", 2, 2)]


@pytest.mark.parametrize(("backend", "context", "tensor"), thinned(USUAL + FURTHER, USUAL))
def test_four_ranks_end_where_one_plain_process_does(ranks, tmp_path, backend, context, tensor):
    ranks(4).run(train_llama, JOB, tmp_path, backend, context, tensor)
    assert_as_plain(JOB, tmp_path)


def hand_over(ranks, job, folder, layouts, **changes):
    """Each layout is (ranks, backend, context, tensor). The third ends the first epoch, on its short batch."""
    for stop, (size, *layout) in zip((1, 3, 4, STEPS), layouts, strict=True):
        ranks(size).run(train_llama, job, folder, *layout, stop_at_step=stop, **changes)
        assert stored(newest(folder))[0]["version"] == 1


TENSOR_FIRST = ((4, "fsdp", 1, 2), (4, "zero2", 1, 1), (4, "fsdp", 2, 1), (4, "ddp", 1, 1))
ROUTES = [
    TENSOR_FIRST,
    ((1, "ddp", 1, 1), (4, "fsdp", 2, 2), (4, "zero3", 4, 1), (2, "fsdp", 1, 2)),
    ((4, "fsdp", 1, 4), (4, "hsdp", 1, 2), (2, "ddp-zero1", 2, 1), (4, "fsdp-offload", 2, 2)),
    ((4, "zero2-offload", 2, 1), (2, "fsdp", 1, 2), (3, "fsdp", 1, 1), (4, "fsdp", 1, 4)),
]


def route_name(route):
    return "-".join(f"{backend}{size}c{context}t{tensor}" for size, backend, context, tensor in route)


@pytest.mark.parametrize(
    "route", [TENSOR_FIRST, *(pytest.param(route, marks=pytest.mark.full) for route in ROUTES[1:])], ids=route_name
)
def test_a_run_is_handed_from_layout_to_layout_with_adam_and_an_ema(ranks, tmp_path, route):
    job = Llama(optimizer=ADAMW)
    hand_over(ranks, job, tmp_path, route, ema={"decay": DECAY, "evaluate": False})
    assert_as_plain(job, tmp_path)

    average = initial(job)
    for step in range(1, STEPS + 1):
        average = {name: torch.lerp(value, average[name], DECAY) for name, value in plain_loop(job, step)[0].items()}
    tensors = stored(newest(tmp_path))[1]
    assert distance({name: tensors[f"{name}@:ema"] for name in average}, average) < 1e-5


def test_a_run_is_handed_from_tensor_to_zero2_to_context_to_ddp(ranks, tmp_path):
    hand_over(ranks, JOB, tmp_path, TENSOR_FIRST)
    assert_as_plain(JOB, tmp_path)
