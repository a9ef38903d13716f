"""The causal-LM recipe, packed or padded and without logits, trains as a plain loop does on one example at a time."""

import json
import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from thinning import matrix, thinned
from transformers import AutoConfig, AutoModelForCausalLM, ByT5Tokenizer

import scaletrain as st
from harness import distance, rows, weights
from ranks import BACKENDS, ENGINES
from scaletrain.recipes.causal_lm import CausalLM
from scaletrain.recipes.language.attention import Documents
from scaletrain.recipes.language.head import Head
from scaletrain.recipes.language.probe import probe

SMALL = {"vocab_size": 384, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3, "max_position_embeddings": 64}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
FAMILIES = {
    "llama": {},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "qwen3": {"tie_word_embeddings": True},
    "gemma2": {"sliding_window": 5, "final_logit_softcapping": 3.0, "attn_logit_softcapping": 1.0},
    "gemma3_text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen2": {},
    "phi": {},  # its head has a bias
    "cohere": {"logit_scale": 0.5},
    "granite": {"logits_scaling": 3.0},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
}
LEAKING = {
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], **LINEAR},
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["full_attention", "full_attention", "conv"]},
    "mamba": {"state_size": 4},
}
STEPS = 3


def blank(family, **changes):
    torch.manual_seed(0)
    settings = SMALL | (FAMILIES | LEAKING).get(family, {}) | changes
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))


def pairs():
    draw = random.Random(0)

    def text(most):
        return "".join(draw.choices("abcdef ", k=draw.randint(1, most)))

    return [(text(9), text(draw.choice([3, 30]))) for _ in range(11)]


def task_args(folder, family, **changes):
    for part in (blank(family, **changes), ByT5Tokenizer()):
        part.save_pretrained(folder / "model")
    lines = [json.dumps({"prompt": prompt, "completion": completion}) for prompt, completion in pairs()]
    (folder / "pairs.jsonl").write_text("\n".join(lines))
    data = str(folder / "pairs.jsonl")
    return {"model": str(folder / "model"), "data": data, "validation_data": data, "max_length": 48}


def plain_loss(model):
    """The mean over all completions' tokens. ByT5 ends every text with 1, and puts the bytes after three other ids."""
    losses = []
    for prompt, completion in pairs():
        prompt_ids, completion_ids = ([byte + 3 for byte in text.encode()] + [1] for text in (prompt, completion))
        tokens = torch.tensor(prompt_ids + completion_ids)
        logits = model(tokens[None], use_cache=False).logits[0]
        losses.append(F.cross_entropy(logits[len(prompt_ids) - 1 : -1], tokens[len(prompt_ids) :], reduction="none"))
    return torch.cat(losses).mean()


def plain_loop(family, dtype=None):
    model = blank(family)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = plain_loss(model)
        loss.backward()
        optimizer.step()
    return model


def config_for(folder, arguments, **changes):
    return {
        "task": "scaletrain.recipes.causal_lm:CausalLM",
        "task_args": arguments,
        "output_dir": str(folder / "run"),
        "steps": STEPS,
        "batch_size": len(pairs()),
        "micro_batch_size": 4,
        "optimizer": {"type": "SGD", "lr": 0.05, "momentum": 0.9},
        "loader": {"workers": 0},
        "log": {"every_steps": 1},
    } | changes


def assert_trained_as_the_plain_loop(folder, family):
    model = plain_loop(family)
    expected, first = ({f"lm/{k}": v for k, v in one.state_dict().items()} for one in (model, blank(family)))
    moved = distance(expected, first)
    assert moved > 0.01
    assert distance(weights(folder / "run"), expected) < 1e-4 * moved
    assert rows(folder / "run")[-1]["val/loss"] == pytest.approx(plain_loss(model).item(), rel=1e-5)


MAIN = ["llama", "gpt2", "qwen3", "gemma2"]
FURTHER = ["gemma3_text", "phi", "cohere", "qwen3_moe"]  # the rest don't take ByT5's tokenizer, and are only probed


@pytest.mark.parametrize(
    ("family", "backend", "pack"),
    [
        *matrix(MAIN, ENGINES, [True, False], also=[("gpt2", "zero3", True), ("gemma2", "fsdp", True)]),
        *thinned([("gemma2", backend, True) for backend in BACKENDS if backend not in ENGINES], []),
        *thinned([(family, "zero3", True) for family in FURTHER], [("phi", "zero3", True)]),
        *thinned([(family, "fsdp", True) for family in FURTHER], [("gemma3_text", "fsdp", True)]),
    ],
)
def test_packed_and_padded_give_the_plain_loops_weights(ranks, tmp_path, family, backend, pack, size=2):
    ranks(size).run(st.train, config_for(tmp_path, task_args(tmp_path, family) | {"pack": pack}, backend=backend))
    assert ("Examples are packed" in ranks(size).output) == pack
    assert "builds all the logits" not in ranks(size).output
    assert_trained_as_the_plain_loop(tmp_path, family)


SETTINGS = {
    "budget": {"micro_batch_size": None, "micro_batch_tokens": 50, "backend": "zero2"},
    "checkpointing": {"activation_checkpointing": True, "backend": "zero3"},
    "offload": {"activation_offload": True, "backend": "fsdp"},
    "workers": {"loader": {"workers": 1}},
    "compile": {"compile": True, "backend": "fsdp"},
    "compile on zero3": {"compile": True, "backend": "zero3"},
}


@pytest.mark.parametrize("name", thinned(SETTINGS, ["budget", "checkpointing"]))
def test_packing_is_the_default_and_goes_with_other_settings(ranks, tmp_path, name):
    group = ranks(2 if "compile" in name else 3)
    group.run(st.train, config_for(tmp_path, task_args(tmp_path, "llama"), **SETTINGS[name]))
    assert "Examples are packed" in group.output
    assert_trained_as_the_plain_loop(tmp_path, "llama")


@pytest.mark.parametrize(("backend", "precision"), matrix(ENGINES[::-1], ["bf16", "fp16"]))
def test_16_bits_stay_near_the_plain_loop(ranks, tmp_path, backend, precision):
    """As near as that loop itself comes under autocast."""
    config = config_for(tmp_path, task_args(tmp_path, "qwen3"), backend=backend, precision=precision)
    if precision == "fp16":
        config["loss_scale"] = {"initial": 256}
    ranks(2).run(st.train, config)
    exact = plain_loop("qwen3").state_dict()
    rounded = plain_loop("qwen3", {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]).state_dict()
    ours = {name.removeprefix("lm/"): value for name, value in weights(tmp_path / "run").items()}
    assert distance(ours, exact) < 3 * distance(rounded, exact)


def test_a_run_goes_from_padded_to_packed_on_another_backend(ranks, tmp_path):
    arguments = task_args(tmp_path, "qwen3")
    ranks(2).run(st.train, config_for(tmp_path, arguments | {"pack": False}, backend="zero3", stop_at_step=1))
    ranks(3).run(st.train, config_for(tmp_path, arguments | {"pack": True}, backend="fsdp"))
    assert_trained_as_the_plain_loop(tmp_path, "qwen3")


@pytest.mark.parametrize("family", thinned(LEAKING, ["qwen3_5_text"]))
def test_a_model_that_leaks_is_refused_if_asked_to_pack_and_padded_otherwise(ranks, tmp_path, family):
    arguments = task_args(tmp_path, family)
    with pytest.raises(st.UsageError, match=r"task_args.pack is true, but .* leak.* Set pack to false"):
        ranks(2).run(st.train, config_for(tmp_path, arguments | {"pack": True}))
    ranks(2).run(st.train, config_for(tmp_path, arguments))
    assert "Examples are padded, not packed, because" in ranks(2).output
    assert_trained_as_the_plain_loop(tmp_path, family)


@pytest.mark.parametrize("family", [*FAMILIES, *LEAKING])
def test_the_probe_finds_the_leaks_and_leaves_the_random_numbers_alone(family):
    config = blank(family).config
    before = torch.get_rng_state()
    findings = probe(lambda: AutoModelForCausalLM.from_config(config), 48)
    assert torch.equal(torch.get_rng_state(), before)
    assert findings.head_problem is None
    assert (findings.packing_problem is not None) == (family in LEAKING)


def test_the_probe_finds_positions_that_are_ignored_and_logits_that_are_changed():
    class Careless(transformers.GPT2LMHeadModel):
        def forward(self, position_ids=None, **inputs):
            output = super().forward(**inputs)
            output.logits = output.logits.clamp(max=2.0)
            return output

    findings = probe(lambda: Careless(blank("gpt2").config), 48)
    assert "leak" in findings.packing_problem
    assert findings.head_problem == "changes its logits after its head"


@pytest.mark.parametrize("seed", range(10))
def test_the_attentions_groups_hold_each_document_alone_in_a_row(seed):
    draw = random.Random(seed)
    lengths = [1 + draw.randrange(5)] + [int(draw.expovariate(0.1)) for _ in range(draw.randrange(30))]
    documents = Documents.of(lengths)
    row = 1 + torch.arange(sum(lengths))  # the padding is 0
    groups = documents.apart(row.view(1, 1, -1, 1))
    found = sorted(tokens[tokens > 0].tolist() for group in groups for tokens in group)
    assert found == [document.tolist() for document in row.split(lengths) if len(document)]
    assert torch.equal(documents.joined([group.transpose(1, 2) for group in groups]).flatten(), row)
    assert sum(group.numel() for group in groups) <= 1.25 * len(row)


def is_packed(task):
    return task.data()["train"].pack


def test_left_to_us_nothing_is_packed_where_that_would_change_dropout_or_save_nothing(tmp_path):
    arguments = task_args(tmp_path / "a", "llama")
    assert is_packed(CausalLM(**arguments, lora_rank=2))
    assert not is_packed(CausalLM(**arguments, lora={"lora_dropout": 0.1}))
    (tmp_path / "even.txt").write_text("abc\n\ndef\n\nghi")
    assert not is_packed(CausalLM(**arguments | {"data": str(tmp_path / "even.txt")}))
    noisy = task_args(tmp_path / "b", "gpt2", resid_pdrop=0.1)
    assert not is_packed(CausalLM(**noisy))
    assert is_packed(CausalLM(**noisy, pack=True))


class OwnLoss(CausalLM):
    """As written for the first release: it reads "tokens", and changes the documents."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.documents = [document for document in self.documents if document[0] != "left out"]

    def loss(self, batch, ctx):
        logits = ctx.models["lm"](input_ids=batch["tokens"]).logits
        return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


def test_a_subclass_of_the_released_recipe_trains_as_it_did(tmp_path):
    arguments = task_args(tmp_path, "llama")
    longer = tmp_path / "longer.jsonl"
    longer.write_text('{"prompt": "left out", "completion": "x"}\n' + (tmp_path / "pairs.jsonl").read_text())
    st.train(config_for(tmp_path, {}, task=None), OwnLoss(**arguments | {"data": str(longer)}))
    assert_trained_as_the_plain_loop(tmp_path, "llama")


@pytest.mark.parametrize(("change", "pack"), [("hook", None), ("config", None), ("config", True)])
def test_what_a_subclass_does_to_the_logits_counts(tmp_path, change, pack):
    def changed(model):
        if change == "hook":
            model.lm_head.register_forward_hook(lambda layer, inputs, logits: logits / 2)
        else:
            model.config.final_logit_softcapping = None
        return model

    class Changing(CausalLM):
        def build(self):
            return changed(super().build())

    st.train(config_for(tmp_path, {}, task=None, steps=1), Changing(**task_args(tmp_path, "gemma2"), pack=pack))
    assert rows(tmp_path / "run")[0]["lm/loss"] == pytest.approx(plain_loss(changed(blank("gemma2"))).item(), rel=1e-5)


def test_a_rotary_embedding_that_follows_the_longest_document_is_a_leak():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    config = blank("llama", rope_parameters=rope | {"original_max_position_embeddings": 16}).config
    short, long = (probe(lambda: AutoModelForCausalLM.from_config(config), length) for length in (17, 18))
    assert short.packing_problem is None
    assert "one of over 16 tokens" in long.packing_problem


def test_a_word_under_a_scales_key_is_no_scale():
    assert Head.from_config(AutoConfig.for_model("mpt", logit_scale="inv_sqrt_d_model")) == Head(1.0, None)


def test_validating_on_training_files_is_pointed_out(ranks, tmp_path):
    arguments = task_args(tmp_path, "llama")
    ranks(1).run(st.train, config_for(tmp_path, arguments, steps=1))
    assert "pairs.jsonl, which is trained on" in ranks(1).output
    (tmp_path / "other.txt").write_text("Held out.")
    ranks(1).run(st.train, config_for(tmp_path, arguments | {"validation_data": str(tmp_path / "other.txt")}))
    assert "which is trained on" not in ranks(1).output


def test_a_model_of_the_tasks_own_is_never_given_packed_rows_unprepared(tmp_path):
    class OwnModel(CausalLM):
        def build(self):
            return self.pretrained.blank()

    with pytest.raises(st.UsageError, match="doesn't keep them apart"):
        st.train(config_for(tmp_path, {}, task=None), OwnModel(**task_args(tmp_path, "llama"), pack=True))


def test_an_adapter_on_the_head_is_trained_through_full_logits(ranks, tmp_path):
    arguments = task_args(tmp_path, "llama") | {"lora": {"r": 2, "target_modules": ["lm_head"]}}
    ranks(2).run(st.train, config_for(tmp_path, arguments, backend="fsdp"))
    assert "builds all the logits" in ranks(2).output
    losses = [row["lm/loss"] for row in rows(tmp_path / "run") if "lm/loss" in row]
    assert losses[0] == pytest.approx(plain_loss(blank("llama")).item(), rel=1e-5)
    assert losses[-1] < losses[0] - 0.01


def test_the_plan_traces_a_packed_step_without_building_the_model(tmp_path):
    from scaletrain.config.loading import load_config
    from scaletrain.tools.tracing import survey

    arguments = task_args(tmp_path, "llama")
    found = survey(CausalLM(**arguments), load_config(config_for(tmp_path, arguments)), torch.float32)
    assert not found.allocated
    assert found.flops > 6 * found.longest / 2 * blank("llama").num_parameters(exclude_embeddings=True)
