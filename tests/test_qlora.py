"""A quantized base trains as it does under peft and bitsandbytes, on every backend."""

import json
import shutil

import lora_jobs as jobs
import peft
import pytest
import torch
from lora_jobs import from_recipe, tune
from thinning import matrix, thinned

import scaletrain as st
from harness import distance, newest, weights
from ranks import BACKENDS
from scaletrain.cli import main

pytestmark = pytest.mark.filterwarnings("ignore")

MODELS = {"llama": (jobs.llama, jobs.TARGETS), "gpt2": (jobs.gpt2, ["c_attn", "c_fc"])}


@pytest.fixture
def base(tmp_path):
    return jobs.save_base(tmp_path / "base")


def adapters(run):
    return {name: tensor for name, tensor in weights(run).items() if "lora_" in name}


def expected(base, kind, steps, targets=jobs.TARGETS):
    return jobs.plain_loop(jobs.with_lora(jobs.open_quantized(base, kind), target_modules=targets), steps)


def as_in_training(model):
    """In eval mode, bitsandbytes may switch to faster kernels of lower precision. These models have no dropout."""
    with torch.no_grad():
        return model.train()(input_ids=jobs.TOKENS, use_cache=False).logits


MOVES = [(backend, BACKENDS[(index + 5) % len(BACKENDS)]) for index, backend in enumerate(BACKENDS)]
CASES = [(*move, kind) for move in MOVES for kind in ("nf4", "8bit")]


@pytest.mark.parametrize(
    ("first", "second", "kind"), thinned(CASES, [("fsdp", "zero3", "nf4"), ("zero2", "ddp-zero1", "8bit")])
)
def test_it_trains_as_plain_qlora_saves_small_and_resumes_anywhere(ranks, tmp_path, base, first, second, kind):
    run = tmp_path / "run"
    ranks(2).run(tune, run, 2, from_recipe, base, None, kind, backend=first)
    ranks(2).run(tune, run, 3, from_recipe, base, None, kind, backend=second, activation_checkpointing=True)
    tune(run, 4, from_recipe, base, None, kind)
    plain = jobs.trainable(expected(base, kind, 4))
    assert distance(adapters(run), plain) < 1e-6
    assert distance(jobs.trainable(jobs.plain_loop(jobs.with_lora(jobs.open_model(base)), 4)), plain) > 1e-5
    stored = json.loads((newest(run) / "manifest.json").read_text())["tensors"]
    assert {key for key in stored if "/" in key and "@" not in key} == plain.keys()


@pytest.mark.parametrize(("model", "kind"), matrix(list(MODELS), ["8bit", "4bit"]))
def test_its_exports_compute_what_was_trained(tmp_path, model, kind):
    build, targets = MODELS[model]
    base = jobs.save_base(tmp_path / "base", build)
    tune(tmp_path / "run", 2, from_recipe, base, {"r": 2, "target_modules": targets}, kind)
    logits = as_in_training(expected(base, kind, 2, targets))
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "merged"), "--merge"]) == 0
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "adapter"), "--adapter"]) == 0
    st.load_weights(unquantized := jobs.with_lora(build(), target_modules=targets), tmp_path / "run")
    reopened = peft.PeftModel.from_pretrained(jobs.open_quantized(base, kind), tmp_path / "adapter/lm")
    for module in (jobs.open_model(tmp_path / "merged/lm"), unquantized, reopened):
        torch.testing.assert_close(as_in_training(module), logits, atol=1e-5, rtol=1e-5)


class Looking(jobs.Tuning):
    def loss(self, batch, ctx):
        model = ctx.models["lm"]
        assert type(model.get_output_embeddings()) is torch.nn.Linear
        assert not [name for name, tensor in model.named_parameters() if "proj" in name and tensor.numel() > 256]
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
            loss = super().loss(batch, ctx)
        assert not [tensor for tensor in saved if tensor.shape in ((64, 128), (128, 64), (64, 64))]
        return loss


@pytest.mark.parametrize("backend", thinned(["ddp", "fsdp", "zero2", "zero3"], ["zero3"]))
def test_in_16_bits_no_full_size_weight_is_kept(ranks, tmp_path, backend):
    base = jobs.save_base(tmp_path / "base", dtype=torch.bfloat16)
    if backend != "ddp":
        backend = {"name": backend, "half_weights": True}
    ranks(2).run(
        tune, tmp_path / "run", 2, from_recipe, base, None, "nf4", task=Looking, backend=backend, precision="bf16"
    )
    start, end = (jobs.trainable(expected(base, "nf4", steps)) for steps in (0, 2))
    assert distance(adapters(tmp_path / "run"), end) < 0.05 * distance(start, end)


@pytest.mark.parametrize("kind", ["nf4", "8bit"])
def test_a_whole_checkpoint_needs_no_base(tmp_path, base, kind):
    plain = jobs.trainable(expected(base, kind, 3))
    tune(tmp_path / "run", 1, from_recipe, base, None, kind, checkpoint={"include_base": True})
    shutil.rmtree(base)
    for steps in (2, 3):
        tune(tmp_path / "run", steps, lambda: st.Model(jobs.blank, weights=base, quantize=kind))
    assert distance(adapters(tmp_path / "run"), plain) < 1e-6


def test_a_run_that_starts_from_a_quantized_one_stays_small(tmp_path, base):
    tune(tmp_path / "first", 1, from_recipe, base, None, "nf4")
    tune(tmp_path / "second", 1, from_recipe, base, None, "nf4", weights={"lm": str(tmp_path / "first")})
    first, second = (json.loads((newest(tmp_path / run) / "manifest.json").read_text()) for run in ("first", "second"))
    assert first["base"] == second["base"]


def test_a_resume_refuses_another_quantization_or_base(tmp_path, base):
    tune(tmp_path / "run", 1, from_recipe, base, None, "nf4")
    for kind in (None, "8bit"):
        with pytest.raises(st.UsageError, match="trained with quantize='nf4'"):
            tune(tmp_path / "run", 2, from_recipe, base, None, kind)
    with pytest.raises(st.UsageError, match="base model has changed"):
        tune(tmp_path / "run", 2, from_recipe, jobs.save_base(base, seed=1), None, "nf4")


def test_a_frozen_model_can_be_quantized(tmp_path, base):
    class Comparing(jobs.Tuning):
        def loss(self, batch, ctx):
            logits = ctx.models["reference"](input_ids=jobs.TOKENS).logits
            torch.testing.assert_close(logits, as_in_training(jobs.open_quantized(base, "nf4")))
            return super().loss(batch, ctx)

    models = {"lm": jobs.blank, "reference": st.Model(jobs.llama, weights=base, frozen=True, quantize="nf4")}
    for steps in (1, 2):
        assert tune(tmp_path / "run", steps, lambda: models, task=Comparing).step == steps


@pytest.mark.parametrize(
    ("models", "message"),
    [
        (lambda base: st.Model(jobs.llama, weights=base, quantize="nf4"), "no frozen linear layer.*Add LoRA"),
        (lambda base: st.Model(jobs.blank, weights=base, quantize=True), 'should be "nf4"'),
        (lambda base: st.Model(jobs.blank(), weights=base, quantize="nf4"), "Pass its builder"),
        (lambda base: st.Model(jobs.blank, quantize="nf4"), "Give it `weights`"),
        (
            lambda base: {
                "lm": st.Model(jobs.blank, weights=base, quantize="nf4"),
                "teacher": st.Model(jobs.blank, follows="lm", momentum=0.5),
            },
            "is a teacher or has one",
        ),
    ],
)
def test_what_cant_be_quantized_says_why(tmp_path, base, models, message):
    with pytest.raises(st.UsageError, match=message):
        tune(tmp_path / "run", 1, models, base)


def test_the_plan_counts_the_quantized_weights_whole_on_every_rank(tmp_path, base):
    report = st.plan(jobs.config(tmp_path / "run", 1), jobs.Tuning(from_recipe, base, None, "nf4"), ranks=4)
    tensors = dict(jobs.blank().named_parameters())
    quantized = sum(t.numel() for name, t in tensors.items() if t.ndim == 2 and "proj" in name and "lora" not in name)
    others = sum(tensor.numel() for tensor in tensors.values()) - quantized
    assert "note" not in report
    assert report["ddp"]["weights_bytes"] == quantized * 4.5 / 8 + others * 4
    assert report["fsdp"]["weights_bytes"] == quantized * 4.5 / 8 + others * 4 / 4


@pytest.mark.parametrize(
    "changes", [{"activation_offload": True}, pytest.param({"compile": True}, marks=pytest.mark.full)]
)
def test_it_trains_alike_with_other_settings(tmp_path, base, changes):
    tune(tmp_path / "run", 2, from_recipe, base, None, "nf4", **changes)
    assert distance(adapters(tmp_path / "run"), jobs.trainable(expected(base, "nf4", 2))) < 1e-6
