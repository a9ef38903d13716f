"""Context parallelism gives one plain process's training."""

from functools import partial
from itertools import product
from unittest.mock import patch

import context_jobs as jobs
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from context_jobs import Family, Own, train
from parallel_jobs import Llama, plain_validation, train_llama
from thinning import thinned

import scaletrain as st
from harness import distance, examples_in, initial, rows, weights
from jobs import plain_loop
from ranks import BACKENDS
from scaletrain.context.exchange import Exchange
from scaletrain.context.mode import on_slices
from scaletrain.context.slices import Slices
from scaletrain.distributed.world import World


def assert_same_training(job, folder):
    expected, history, _ = plain_loop(job)
    assert distance(expected, initial(job)) > 0.01
    print(f"gap {(gap := distance(weights(folder), expected)):.1e}")
    assert gap < 1e-5
    losses = [row["net/loss"] for row in rows(folder) if "net/loss" in row]
    assert losses == pytest.approx([row["net/loss"] for row in history], rel=1e-4)


def assert_same_validation(job, folder):
    assert rows(folder)[-1]["val/loss"] == pytest.approx(plain_validation(job), abs=1e-5)


LAYOUTS = [(backend, context) for backend in BACKENDS for context in (2, 4)]


@pytest.mark.parametrize(("backend", "context"), thinned(LAYOUTS, [("fsdp", 2), ("zero3", 4)]))
def test_a_llama_with_uneven_labels(ranks, tmp_path, backend, context):
    ranks(4).run(train_llama, Llama(), tmp_path, backend, context)
    assert_same_training(Llama(), tmp_path)
    assert_same_validation(Llama(), tmp_path)


@pytest.mark.parametrize("checkpointing", thinned([False, True], [True]))
def test_together_with_tensor_parallelism(ranks, tmp_path, checkpointing):
    ranks(4).run(train_llama, Llama(), tmp_path, "fsdp", 2, 2, activation_checkpointing=checkpointing)
    assert_same_training(Llama(), tmp_path)
    assert_same_validation(Llama(), tmp_path)


@pytest.mark.parametrize("backend", thinned(["ddp", "fsdp", "zero3"], ["fsdp"]))
def test_a_late_gap_beside_a_filled_cache(ranks, tmp_path, backend):
    job = jobs.KeepsLogits()
    ranks(4).run(train, job, tmp_path, backend, 2, eval={"batch_size": 1})
    assert_same_training(job, tmp_path)
    assert_same_validation(job, tmp_path)


ALL = ("input_ids", "attention_mask", "position_ids")
MASKED = {"inputs": ALL[:2], "sequence": (*ALL[:2], "labels")}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 12, "factor": 2.0, "rope_theta": 1e4}
LONGROPE |= {"short_factor": [1.0, 1.0], "long_factor": [3.0, 5.0]}
EXPERTS = {"num_key_value_heads": 2, "num_local_experts": 6, "num_experts_per_tok": 2}
GEMMA = {"num_key_value_heads": 1, "head_dim": 4, "sliding_window": 5}
JOBS = {
    "no positions, and fewer key heads than ranks": Family(),
    "right padding": Family(**MASKED),
    "a count of the mask": jobs.CountsItsMask(),
    "left padding": Family(inputs=ALL, sequence=(*ALL, "labels"), padding="left"),
    "left padding, whole mask": Family(inputs=ALL, sequence=("input_ids", "position_ids", "labels"), padding="left"),
    "packed": jobs.Packed(changes={"use_cache": False}),
    "sliding window": Family(family="mistral", changes={"num_key_value_heads": 2, "sliding_window": 7}),
    "some sliding windows": Family(
        family="gemma3_text", changes=GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}
    ),
    "bidirectional": Family(family="bert", auto="AutoModelForMaskedLM", changes=NO_DROPOUT, **MASKED),
    "learned positions": Family(family="gpt2", changes=jobs.GPT2),
    "longrope": jobs.OneLength(changes={"rope_parameters": LONGROPE}),
    "no count": jobs.OneLength(),
    "too short to cut": jobs.Short(),
    "NaN gradient without labels": jobs.MaskedMean(),
    "the model's own loss": jobs.OwnLoss(),
    "chunked loss": jobs.Chunked(),
    "logits in the loss": jobs.OwnLogits(),
    "transformers' checkpointing": Family(reentrant=False),
    "reentrant checkpointing": jobs.MaskedMean(reentrant=True),
    "experts": Family(family="mixtral", changes=EXPERTS),
    "own padding mask": Own(kind="padding"),
    "own checkpointing": Own(kind="checkpoint"),
    "own attention": Own(kind="own"),
    "cross-attention": Own(kind="cross"),
    "a mask on some slices": Own(kind="some padding"),
    "a bias on some slices": Own(kind="some bias"),
    "an expanded mask": Own(kind="expanded"),
    "a memory as long as a slice": Own(kind="short memory"),
    "keys wider than values": Own(kind="wide keys"),
    "no heads": Own(kind="flat"),
    "a memory in the batch": jobs.Remembers(),
    "torch's encoder": jobs.Torch(kind="encoder"),
    "torch's decoder": jobs.Torch(kind="decoder"),
    "torch's decoder with padding": jobs.Torch(kind="padded decoder", reentrant=False),
    "the model shifts": jobs.ModelShifts(),
    "the model shifts, without a count": jobs.OneLength(loss=jobs.loss_of_the_model, sequence=(*ALL, "labels")),
    "pooling": jobs.Classifier(kind="pooled whole"),
}
CASES = [(name, backend) for name in JOBS for backend in ("ddp", "fsdp")]
CASES.remove(("reentrant checkpointing", "ddp"))  # which DDP refuses in any layout
CASES += [("experts", "zero3"), ("NaN gradient without labels", "zero2"), ("chunked loss", "zero3")]
USUAL = ["left padding", "packed", "too short to cut", "NaN gradient without labels", "own checkpointing", "longrope"]
USUAL += ["a mask on some slices", "a memory as long as a slice", "torch's decoder with padding", "the model shifts"]
USUAL += ["keys wider than values", "a count of the mask"]


@pytest.mark.parametrize(("name", "backend"), thinned(CASES, [(name, "ddp") for name in USUAL]))
def test_models_masks_and_losses(ranks, tmp_path, name, backend):
    ranks(4).run(train, JOBS[name], tmp_path, backend)
    assert_same_training(JOBS[name], tmp_path)
    assert_same_validation(JOBS[name], tmp_path)


COINCIDENCES = {
    "one group runs whole": jobs.Short(),
    "and the model shifts": jobs.Tokenized(),
    "a slice as long as the width": jobs.OneLength(length=2 * jobs.WIDTH),
    "a mask on some slices": JOBS["a mask on some slices"],
}


@pytest.mark.full
@pytest.mark.parametrize("backend", ["fsdp", "zero3"])
@pytest.mark.parametrize("name", COINCIDENCES)
def test_two_groups_whose_lengths_differ(ranks, tmp_path, name, backend):
    ranks(4).run(train, COINCIDENCES[name], tmp_path, backend, context=2)
    assert_same_training(COINCIDENCES[name], tmp_path)
    assert_same_validation(COINCIDENCES[name], tmp_path)


SETTINGS = {
    "checkpointing": {"activation_checkpointing": True},
    "offload": {"activation_checkpointing": True, "activation_offload": True},
    "compile": {"compile": True, "activation_checkpointing": True},
    "workers": {"loader": {"workers": 1}},
}


@pytest.mark.full
@pytest.mark.parametrize(
    ("setting", "backend"), [*product(SETTINGS, ["fsdp"]), ("offload", "zero3"), ("workers", "ddp")]
)
def test_with_other_settings(ranks, tmp_path, setting, backend):
    ranks(2).run(train, jobs.MaskedMean(), tmp_path, backend, 2, **SETTINGS[setting])
    assert_same_training(jobs.MaskedMean(), tmp_path)


@pytest.mark.parametrize("backend", thinned(["ddp", "fsdp", "zero3"], []))
def test_bf16_is_as_near_as_rounding(ranks, tmp_path, backend):
    job = Family(**MASKED)
    ranks(2).run(train, job, tmp_path, backend, 2, precision="bf16", activation_checkpointing=True)
    exact, rounded = plain_loop(job)[0], plain_loop(job, autocast=torch.bfloat16)[0]
    assert distance(weights(tmp_path), exact) < 3 * distance(rounded, exact)


def test_a_term_that_some_slices_do_not_count(ranks, tmp_path):
    ranks(4).run(train, jobs.MaskedMean(), tmp_path, task=jobs.TermsTask)
    assert_same_training(jobs.MaskedMean(), tmp_path)


def test_a_count_that_reads_the_cache_and_ignores_the_cut(ranks, tmp_path):
    ranks(4).run(train, jobs.OneLength(), tmp_path, task=jobs.RowsTask)
    assert_same_training(jobs.OneLength(), tmp_path)
    assert_same_validation(jobs.OneLength(), tmp_path)


@pytest.mark.full
def test_noise_may_be_kept_in_the_cache(ranks, tmp_path):
    ranks(4).run(train, Own(), tmp_path, task=jobs.CorruptingTask)
    assert distance(weights(tmp_path), initial(Own())) > 0.01


def train_traced(job, folder):
    """It is the tracing that could pass by the exchanges, so no kernels need be generated."""
    with patch("torch.compile", partial(torch.compile, backend="aot_eager")):
        train(job, folder, context=2, compile=True)


@pytest.mark.full
@pytest.mark.parametrize("name", ["torch's encoder", "torch's decoder with padding", "the model shifts"])
def test_compiled(ranks, tmp_path, name):
    ranks(2).run(train_traced, JOBS[name], tmp_path)
    assert_same_training(JOBS[name], tmp_path)


@pytest.mark.parametrize("micro", thinned([2, 7], [2]))
def test_a_batch_loss_of_pooled_sequences(ranks, tmp_path, micro):
    ranks(4).run(train, jobs.Contrastive(), tmp_path, "fsdp", 2, task=jobs.BatchLossTask, micro_batch_size=micro)
    assert_same_training(jobs.Contrastive(), tmp_path)


def test_inference_sees_slices_and_collect_whole_sequences(ranks, tmp_path):
    job = Family(**MASKED)
    ranks(4).run(train, job, tmp_path, "fsdp", task=jobs.InferringTask, micro_batch_size=7)
    assert_same_training(job, tmp_path)
    assert [row["calls"] for row in rows(tmp_path) if "calls" in row] == [1, 2, 3, 4, 5, 6]  # none from the test
    assert rows(tmp_path)[-1]["val/tokens"] == sum(len(example["labels"]) for example in job.validation())


@pytest.mark.full
def test_synchronised_batch_norm(ranks, tmp_path):
    job = Own(kind="batch_norm")
    ranks(4).run(train, job, tmp_path, sync_batchnorm=True, micro_batch_size=7)
    assert_same_training(job, tmp_path)


def test_dropout_is_the_same_in_a_recomputation(ranks, tmp_path):
    job = Family(family="gpt2", changes={})
    ranks(2).run(train, job, tmp_path / "kept", context=2, steps=2)
    ranks(2).run(train, job, tmp_path / "recomputed", context=2, steps=2, activation_checkpointing=True)
    assert distance(weights(tmp_path / "kept"), weights(tmp_path / "recomputed")) < 1e-6


@pytest.mark.full
def test_a_loss_may_draw_noise_for_each_position(ranks, tmp_path):
    ranks(4).run(train, jobs.Denoising(), tmp_path)
    assert distance(weights(tmp_path), initial(jobs.Denoising())) > 0.01


def train_the_manuals_task(folder, context):
    exec(examples_in("docs/context-parallelism.md", "python"), names := {})
    texts = [example["input_ids"] for example in Family().examples()]
    config = {"output_dir": folder / str(context), "steps": 3, "batch_size": 4, "parallel": {"context": context}}
    st.train(config | {"optimizer": {"type": "SGD", "lr": 0.1}}, names["LongTexts"](folder / "model", texts))


@pytest.mark.full
def test_the_manuals_task(ranks, tmp_path):
    Family().build()["net"].save_pretrained(tmp_path / "model")
    for context in (1, 2):
        ranks(2).run(train_the_manuals_task, tmp_path, context)
    assert distance(weights(tmp_path / "1"), weights(tmp_path / "2")) < 1e-5


def draws():
    world = World()
    torch.manual_seed(0)
    slices = Slices(81, world.rank, world.size)
    ones = torch.ones(1, slices.size, 8, device=world.device)
    states = ones[:, None].expand(1, 2, -1, -1)
    with on_slices(Exchange(slices, dist.group.WORLD, world.side_group("draws"), world.device)):
        attended = F.scaled_dot_product_attention(states, states, states, dropout_p=0.5)
        drawn = {"dropout": F.dropout(ones)[0, :40], "noise": torch.randn_like(ones)[0, :40], "heads": attended[0]}
        drawn["tokens"] = torch.rand(slices.size, 8, device=world.device)[:40]
        drawn["pooled"] = F.dropout(torch.ones(1, 40, device=world.device))
        drawn["example"] = torch.rand(3, device=world.device)
    return {name: value.tolist() for name, value in drawn.items()}


def test_slices_and_heads_have_their_own_noise_and_examples_share_theirs(ranks):
    first, second = ranks(2).run(draws)
    assert first["dropout"] != second["dropout"]
    assert first["noise"] != second["noise"]
    assert first["heads"][0] != first["heads"][1]
    assert first["tokens"] != second["tokens"]
    assert first["pooled"] == second["pooled"]
    assert first["example"] == second["example"]


class WatchesMasks(jobs.SequenceTask):
    def apply(self, loss, batch, ctx):
        def require_none(module, args, kwargs):
            assert kwargs["attention_mask"] is None

        with ctx.models["net"].model.layers[0].register_forward_pre_hook(require_none, with_kwargs=True):
            return super().apply(loss, batch, ctx)


def test_no_square_mask_is_made_where_the_whole_model_makes_none(ranks, tmp_path):
    job = jobs.OneLength(**MASKED)
    ranks(4).run(train, job, tmp_path, task=WatchesMasks)
    assert_same_training(job, tmp_path)
