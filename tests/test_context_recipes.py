"""The recipes with sequences need only the config value, and the others are refused."""

import pytest
import test_dpo
import test_packing
import torch.nn.functional as F
from test_dpo import files  # noqa: F401
from thinning import thinned

import scaletrain as st
from harness import distance, rows, weights
from scaletrain.recipes import gpt

CASES = [(family, pack) for family in ("llama", "gpt2", "gemma3_text", "qwen3_moe") for pack in (True, False)]


@pytest.mark.parametrize(("family", "pack"), thinned([*CASES, ("gemma2", True)], [("gemma3_text", True)]))
def test_causal_lm(ranks, tmp_path, family, pack):
    arguments = test_packing.task_args(tmp_path, family) | {"pack": pack}
    settings = {"backend": "fsdp", "parallel": {"context": 2}, "activation_checkpointing": True}
    ranks(4).run(st.train, test_packing.config_for(tmp_path, arguments, **settings))
    test_packing.assert_trained_as_the_plain_loop(tmp_path, family)


def assert_as_one_process(ranks, folder, config, context):
    ranks(1).run(st.train, config | {"output_dir": folder / "one"})
    ranks(context).run(st.train, config | {"output_dir": folder / "split", "parallel": {"context": context}})
    assert distance(weights(folder / "one"), weights(folder / "split")) < 1e-5
    assert rows(folder / "split")[-1]["val/loss"] == pytest.approx(rows(folder / "one")[-1]["val/loss"], abs=1e-5)


@pytest.mark.full
@pytest.mark.parametrize("pack", [True, False])
def test_lora(ranks, tmp_path, pack):
    arguments = test_packing.task_args(tmp_path, "llama") | {"pack": pack, "lora_rank": 2}
    assert_as_one_process(ranks, tmp_path, test_packing.config_for(tmp_path, arguments, backend="fsdp"), 2)


GPT = {
    "task": "scaletrain.recipes.gpt:GPT",
    "task_args": {"layers": 2, "width": 16, "context": 21},
    "steps": 3,
    "batch_size": 4,
    "optimizer": {"type": "SGD", "lr": 0.1},
    "eval": {"max_examples": 6},
    "loader": {"workers": 0},
}


def test_gpt(ranks, tmp_path):
    assert_as_one_process(ranks, tmp_path, GPT, 4)


def test_gpt_has_tensors_as_micro_batches_without_the_axis(ranks, tmp_path):
    ranks(1).run(train_gpt_by_another_loss, GPT | {"output_dir": tmp_path})
    assert rows(tmp_path)[-1]["val/loss"] > 0


def train_gpt_by_another_loss(config):
    task = gpt.GPT(**config.pop("task_args"))
    task.loss = lambda batch, ctx: F.cross_entropy(ctx.models["gpt"](batch[:, :-1]).mT, batch[:, 1:])
    st.train(config | {"task": None}, task)


@pytest.mark.parametrize(("shape", "pack"), thinned([("llama", True), ("llama", False), ("gpt2", True)], []))
def test_preferences(ranks, files, tmp_path, shape, pack):  # noqa: F811
    ranks(1).run(test_dpo.train, files, tmp_path / "one", shape, "ddp", {"pack": pack})
    ranks(4).run(test_dpo.train, files, tmp_path / "split", shape, "fsdp", {"pack": pack}, parallel={"context": 2})
    assert distance(weights(tmp_path / "one"), weights(tmp_path / "split")) < 1e-5
    assert rows(tmp_path / "split")[-1] == pytest.approx(rows(tmp_path / "one")[-1], abs=1e-4)


def test_a_recipe_without_sequences(ranks, tmp_path):
    config = {"task": "scaletrain.recipes.gan:DigitsGAN", "output_dir": tmp_path, "steps": 1, "batch_size": 4}
    with pytest.raises(st.UsageError, match="A task without sequences needs"):
        ranks(2).run(st.train, config | {"parallel": {"context": 2}})
