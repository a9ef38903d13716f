"""Part 1 of the GPU check: the GPT and the GAN train, save, resume on another backend and export, in 16 bits."""

import pytest
import torch
from safetensors.torch import load_file

import scaletrain as st
from harness import ROOT, distance, rows, weights, whole_rows
from ranks import BACKENDS, CUDA
from scaletrain.cli import main

STEPS = 12 if CUDA else 4
SIZES = {
    "gpt": {"layers": 2, "width": 128 if CUDA else 8, "context": 64 if CUDA else 8},
    "gan": {"width": 256 if CUDA else 8},
}


def train(recipe, precision, folder, backend, **changes):
    # Large models compute from 16-bit copies, so the GPT does too. Spectral norm can't.
    if recipe == "gpt" and not backend.startswith("ddp"):
        backend = {"name": backend, "half_weights": True}
    settings = {
        "output_dir": folder,
        "task_args": SIZES[recipe],
        "backend": backend,
        "precision": precision,
        "steps": STEPS,
        "batch_size": 16,
        "micro_batch_size": 8,
        "optimizer": {"eps": 1e-4},  # Adam would blow rounding up where a gradient is nearly zero
        "loss_scale": {"initial": 1024},
        "ema": 0.5,
        "checkpoint": {"every_steps": 1},
        "eval": {"max_examples": 8},
        "log": {"every_steps": 1},
        "loader": {"workers": int(CUDA)},
    }
    return st.train([ROOT / f"configs/{recipe}.json", settings, changes])


@pytest.fixture(scope="module")
def uninterrupted(ranks, tmp_path_factory):
    """The first weights and the folder of a whole run on ddp."""
    known = {}

    def run(recipe, precision):
        if (recipe, precision) not in known:
            folder = tmp_path_factory.mktemp("whole")
            ranks(1).run(train, recipe, precision, folder, "ddp", max_minutes=1e-9)
            first = weights(folder)
            ranks(1).run(train, recipe, precision, folder, "ddp")
            known[recipe, precision] = first, folder
        return known[recipe, precision]

    return run


def length(ours, theirs):
    return torch.cat([(ours[key] - theirs[key]).flatten() for key in ours]).norm()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("recipe", ["gpt", "gan"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_train_save_resume_and_export(ranks, tmp_path, uninterrupted, backend, recipe, precision):
    run, following = tmp_path / "run", BACKENDS[BACKENDS.index(backend) - 1]
    ranks(1).run(train, recipe, precision, run, backend, stop_at_step=STEPS // 2)
    ranks(1).run(train, recipe, precision, run, following)
    assert f"({backend} on 1 rank(s)) at step {STEPS // 2}" in ranks(1).output
    assert ("memory/device_peak_bytes" in whole_rows(run)[-1]) == CUDA

    first, whole = uninterrupted(recipe, precision)
    assert length(weights(run), weights(whole)) < 0.2 * length(first, weights(whole))  # verify's limit for 16 bits
    loss = "gpt/loss" if recipe == "gpt" else "d/loss"
    assert [row[loss] for row in rows(run)] == pytest.approx([row[loss] for row in rows(whole)], rel=0.02)

    assert main(["export", str(run), str(tmp_path / "out")]) == 0
    exported = {
        f"{folder.name}/{key}": tensor
        for folder in (tmp_path / "out").iterdir()
        for key, tensor in load_file(folder / "model.safetensors").items()
    }
    assert distance(exported, weights(run)) == 0
