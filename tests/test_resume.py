"""A run stops anywhere, and goes on with any backend and any number of ranks."""

import shutil
from itertools import pairwise

import pytest
import torch
from thinning import thinned

import jobs
from harness import distance, initial, newest, rows, stored, train_job, weights
from ranks import BACKENDS

ADAMW = {"type": "AdamW", "lr": 0.01, "weight_decay": 0.1, "eps": 1e-4}
LANGUAGE = jobs.LanguageModel(optimizer=ADAMW, dropout=0.1)
GAN = jobs.Gan(optimizer=ADAMW)
RING = BACKENDS[0::3] + BACKENDS[2::3] + BACKENDS[1::3]  # by threes, so that most hand-overs change the engine


def noisy(job, folder, backend, workers=0, **changes):
    return train_job(job, folder, backend, noisy=True, loader={"workers": workers}, **changes)


def tour():
    """A walk over the backends that takes every ordered pair, a backend and itself included, exactly once."""
    unused = {name: list(BACKENDS) for name in BACKENDS}
    path, walk = [BACKENDS[0]], []
    while path:
        if unused[path[-1]]:
            path.append(unused[path[-1]].pop())
        else:
            walk.append(path.pop())
    return walk


def assert_same_run(folder, uninterrupted):
    print(f"gap {(gap := distance(stored(newest(folder))[1], stored(newest(uninterrupted))[1])):.1e}")
    assert gap < 1e-5
    assert stored(newest(folder))[0]["counters"] == stored(newest(uninterrupted))[0]["counters"]
    assert rows(folder) == [pytest.approx(row, rel=1e-3) for row in rows(uninterrupted)]


def assert_handed_over(ranks, folder, job, backends, leg=0):
    """Ten hand-overs, with shuffling, dropout, augmentation and loader workers. `leg` shifts the numbers of ranks."""
    settings = {"steps": 13, "micro_batch_size": 4}
    ranks(1).run(noisy, job, folder / "whole", "ddp", **settings)
    for turn, backend in enumerate(backends):
        size = (2, 1, 3, 1, 2, 4, 1)[(turn + leg) % 7]
        # The first stop comes once the GAN's critic has state.
        ranks(size).run(noisy, job, folder / "moved", backend, workers=1, stop_at_step=3 + turn, **settings)
        assert ("Resumed from" in ranks(size).output) == (turn > 0)
    assert distance(weights(folder / "whole"), initial(job)) > 0.01
    assert_same_run(folder / "moved", folder / "whole")


@pytest.mark.parametrize(("job", "ring"), [(LANGUAGE, RING), (GAN, RING[::-1])], ids=["language", "gan"])
def test_a_run_goes_around_a_ring_of_all_backends(ranks, tmp_path, job, ring):
    """Every backend resumes from one other and is resumed by another. The two jobs go in opposite directions."""
    assert sorted(ring) == sorted(BACKENDS)
    assert_handed_over(ranks, tmp_path, job, [*ring, ring[0]])


@pytest.mark.full
@pytest.mark.parametrize("job", [LANGUAGE, GAN], ids=["language", "gan"])
@pytest.mark.parametrize("leg", range(10))
def test_every_backend_resumes_from_every_backend(ranks, tmp_path, leg, job):
    walk = tour()
    assert len(set(pairwise(walk))) == len(BACKENDS) ** 2
    assert_handed_over(ranks, tmp_path, job, walk[10 * leg : 10 * leg + 11], leg)


def assert_bit_for_bit(group, folder, job, backend, **settings):
    group.run(noisy, job, folder / "whole", backend, checkpoint={"milestones": [3]}, **settings)
    shutil.copytree(folder / "whole", folder / "resumed")
    shutil.rmtree(newest(folder / "resumed"))
    group.run(noisy, job, folder / "resumed", backend, **settings)
    assert "at step 3" in group.output
    assert distance(stored(newest(folder / "resumed"))[1], stored(newest(folder / "whole"))[1]) == 0
    assert distance(weights(folder / "whole"), initial(job)) > 0.005
    assert rows(folder / "resumed") == rows(folder / "whole")


SMALL_BUCKETS = {"name": "ddp", "bucket_mb": 0.001}


@pytest.mark.parametrize(
    "backend", thinned([*BACKENDS, SMALL_BUCKETS], ["fsdp", "zero2", "zero3", SMALL_BUCKETS]), ids=str
)
def test_bit_for_bit_in_fp32(ranks, tmp_path, backend):
    """On three ranks, where the order of a sum shows in its last bit."""
    assert_bit_for_bit(ranks(3), tmp_path, LANGUAGE, backend, micro_batch_size=3)


@pytest.mark.parametrize("backend", thinned(BACKENDS, ["ddp-zero1", "fsdp-offload", "zero2-offload"]))
def test_bit_for_bit_in_bf16(ranks, tmp_path, backend):
    sharded = backend if backend.startswith("ddp") else {"name": backend, "half_weights": True}
    assert_bit_for_bit(ranks(2), tmp_path / "language", LANGUAGE, sharded, precision="bf16")
    assert_bit_for_bit(ranks(2), tmp_path / "gan", GAN, backend, precision="bf16", micro_batch_size=4)


@pytest.mark.parametrize("backend", thinned(["ddp", "fsdp", "zero2", "zero3-offload"], ["ddp", "zero3-offload"]))
def test_bit_for_bit_in_fp16(ranks, tmp_path, backend):
    tuned = backend if backend == "ddp" else {"name": backend, "half_weights": True}
    assert_bit_for_bit(ranks(2), tmp_path, LANGUAGE, tuned, precision="fp16")


ELEMENTWISE = [
    {"type": "SGD", "lr": 0.05},
    {"type": "SGD", "lr": 0.05, "momentum": 0.9, "nesterov": True},
    {"type": "SGD", "lr": 0.05, "momentum": 0.9, "dampening": 0.5},
    {"type": "Adam", "lr": 0.01, "eps": 1e-4, "amsgrad": True},
    {"type": "Adamax", "lr": 0.01, "eps": 1e-4},
    {"type": "NAdam", "lr": 0.01, "eps": 1e-4},
    {"type": "RAdam", "lr": 0.05, "eps": 1e-4},
    {"type": "Adagrad", "lr": 0.02, "lr_decay": 0.1, "initial_accumulator_value": 0.01},
    {"type": "Adadelta", "lr": 2.0},
    {"type": "RMSprop", "lr": 0.002, "eps": 1e-3, "momentum": 0.5, "centered": True},
    {"type": "Rprop", "lr": 0.005},
    {"type": "ASGD", "lr": 0.05, "t0": 2},
]


@pytest.mark.parametrize("optimizer", thinned(ELEMENTWISE, ELEMENTWISE[2::3]), ids=lambda optimizer: optimizer["type"])
def test_every_elementwise_optimizer_keeps_its_state(ranks, tmp_path, optimizer):
    job = jobs.LanguageModel(optimizer=optimizer)
    for size, backend, stop in ((2, "zero3", 1), (3, "fsdp", 2), (2, "zero1", 3), (2, "ddp-zero1", 4), (1, "ddp", 6)):
        ranks(size).run(train_job, job, tmp_path, backend, stop_at_step=stop, micro_batch_size=4)
    assert distance(weights(tmp_path), jobs.plain_loop(job)[0]) < 1e-5


@pytest.mark.quick
def test_adams_moments_go_from_two_ranks_to_three(ranks, tmp_path):
    job = jobs.LanguageModel(optimizer=ADAMW)
    ranks(2).run(train_job, job, tmp_path, "zero2", stop_at_step=3)
    ranks(3).run(train_job, job, tmp_path, "zero2", micro_batch_size=3)
    manifest, tensors = stored(newest(tmp_path))
    optimizer = jobs.plain_loop(job)[2]["net"]
    names = [name for group in manifest["optimizers"]["net"]["groups"] for name in group["parameters"]]
    plain = dict(zip(names, (p for group in optimizer.param_groups for p in group["params"]), strict=True))
    for name, parameter in plain.items():
        if "never_used" in name:
            assert f"{name}@exp_avg" not in tensors and name not in manifest["counters"]
            continue
        assert manifest["counters"][name] == {"step": 6}
        for slot in ("exp_avg", "exp_avg_sq"):
            torch.testing.assert_close(
                tensors[f"{name}@{slot}"], optimizer.state[parameter][slot], atol=1e-6, rtol=1e-4
            )


@pytest.mark.parametrize("job", [jobs.OneModuleGan(), jobs.NormalisedCritic()], ids=["parts", "batchnorm"])
def test_parts_and_buffers_move_between_backends(ranks, tmp_path, job):
    for size, backend, stop in ((2, "fsdp", 1), (2, "zero3", 3), (3, "zero2", 4), (2, "ddp", 5), (2, "fsdp", 6)):
        ranks(size).run(train_job, job, tmp_path, backend, stop_at_step=stop, micro_batch_size=jobs.BATCH)
    assert distance(weights(tmp_path), jobs.plain_loop(job)[0]) < 1e-5


def test_precision_may_change(ranks, tmp_path):
    job = jobs.LanguageModel()
    layouts = [("bf16", {"name": "zero3", "half_weights": True}), ("fp16", "fsdp"), ("fp32", "zero2")]
    for turn, (precision, backend) in enumerate(layouts):
        ranks(2).run(train_job, job, tmp_path, backend, precision=precision, stop_at_step=2 * turn + 2)
    exact, ours = jobs.plain_loop(job)[0], weights(tmp_path)
    assert 0 < distance(ours, exact) < distance(initial(job), exact) / 20
    assert torch.equal(ours["net/positions.weight"], exact["net/positions.weight"])
