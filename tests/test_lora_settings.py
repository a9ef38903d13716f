"""The recipe's LoRA takes peft's settings, trains as peft does, and merges into a model that needs no peft."""

import json
import re

import lora_jobs as jobs
import peft
import pytest
import torch
from lora_jobs import TARGETS, from_recipe, tune
from safetensors.torch import load_file
from thinning import thinned
from transformers import ByT5Tokenizer, MixtralConfig, MixtralForCausalLM

import architectures
import scaletrain as st
from harness import distance, weights
from scaletrain.cli import main
from scaletrain.recipes.language.model import LanguageModel

pytestmark = pytest.mark.filterwarnings("ignore")

MODELS = {
    "llama": jobs.llama,
    "untied": lambda: jobs.llama(tie_word_embeddings=False),
    "gpt2": jobs.gpt2,
    "gemma": architectures.gemma,
    "moe": architectures.qwen3_moe,
    "mamba": architectures.mamba,
    "mixtral": lambda: MixtralForCausalLM(MixtralConfig(**architectures.TEXT, num_key_value_heads=1)),
}
# By case: the model, and its settings beside the rank.
CASES = {
    "rslora and patterns": (
        "llama",
        {"target_modules": TARGETS, "use_rslora": True, "rank_pattern": {"q_proj": 3}, "alpha_pattern": {"v_proj": 7}},
    ),
    "conv1d": ("gpt2", {"target_modules": "all-linear", "lora_alpha": 5}),
    "biases": ("llama", {"target_modules": ["q_proj"], "bias": "all", "lora_bias": True}),
    "one layer": ("llama", {"target_modules": TARGETS, "layers_to_transform": [1]}),
    "embedding": ("untied", {"target_modules": ["embed_tokens", "lm_head"]}),
    "scaled and tied embedding": ("gemma", {"target_modules": ["embed_tokens", "q_proj"]}),
    "tied head": ("llama", {"target_modules": ["lm_head"]}),
    "saved modules": ("untied", {"target_modules": TARGETS, "modules_to_save": ["lm_head", "input_layernorm"]}),
    "saved tied head": ("llama", {"target_modules": TARGETS, "modules_to_save": ["lm_head"]}),
    "saved and still tied": (
        "llama",
        {"target_modules": TARGETS, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "tokens": ("llama", {"target_modules": TARGETS, "trainable_token_indices": [3, 5]}),
    "dora": ("llama", {"target_modules": TARGETS, "use_dora": True}),
    "dora conv1d": ("gpt2", {"target_modules": ["c_attn", "c_fc"], "use_dora": True}),
    "pissa": ("llama", {"target_modules": TARGETS, "init_lora_weights": "pissa"}),
    "olora": ("llama", {"target_modules": TARGETS, "init_lora_weights": "olora"}),
    "experts": ("moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
    "experts and router": ("mixtral", {"target_modules": "all-linear"}),
    "mamba": ("mamba", {"target_modules": ["in_proj", "x_proj"]}),
}
UNTIED_BY_LORA = ("scaled and tied embedding", "tied head", "saved tied head")


def prepared(tmp_path, case):
    """The base's folder, the settings, and the model after two steps of the plain loop."""
    model, settings = CASES[case]
    base = jobs.save_base(tmp_path / "base", MODELS[model])
    settings = {"r": 2} | settings
    plain = jobs.with_lora(jobs.open_model(base), **json.loads(json.dumps(settings)))
    return base, settings, jobs.plain_loop(plain, 2)


def declare(base, settings):
    """Where the model is loaded whole, no `init` runs."""
    lm = LanguageModel(str(base), lora=settings)
    tokenizer = ByT5Tokenizer()
    return lm.declare(tokenizer, build=lambda: lm.build().apply(jobs.start_adapters), init=jobs.start_adapters)


@pytest.mark.parametrize("case", CASES)
def test_a_setting_trains_and_merges_as_in_peft(tmp_path, case):
    base, settings, plain = prepared(tmp_path, case)
    tune(tmp_path / "run", 1, declare, base, settings)
    tune(tmp_path / "run", 2, declare, base, settings)
    assert distance(weights(tmp_path / "run"), {f"lm/{k}": v for k, v in plain.state_dict().items()}) < 1e-5
    logits = jobs.logits(plain)
    assert not torch.allclose(logits, jobs.logits(jobs.open_model(base)), atol=1e-3)

    assert main(["export", str(tmp_path / "run"), str(tmp_path / "adapter"), "--adapter"]) == 0
    assert not list(tmp_path.glob("adapter/lm/model*"))
    reopened = peft.PeftModel.from_pretrained(jobs.open_model(base), tmp_path / "adapter/lm")
    torch.testing.assert_close(jobs.logits(reopened), logits, atol=1e-5, rtol=1e-5)

    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--merge", "--max-shard-size", "99KB"]) == 0
    merged, report = jobs.open_model(tmp_path / "out/lm", output_loading_info=True)
    assert not any(report.values()) and not hasattr(merged, "peft_config")
    torch.testing.assert_close(jobs.logits(merged), logits, atol=1e-5, rtol=1e-5)
    was_tied = jobs.open_model(base).config.tie_word_embeddings
    assert merged.config.tie_word_embeddings == (was_tied and case not in UNTIED_BY_LORA)
    if case not in UNTIED_BY_LORA:  # there peft adds to the one tensor that both layers use
        assert distance(merged.state_dict(), plain.merge_and_unload().state_dict()) < 1e-5


SHARDED = [(case, backend) for case in CASES for backend in ("fsdp", "zero3")]


@pytest.mark.parametrize(("case", "backend"), thinned(SHARDED, [("saved tied head", "fsdp"), ("experts", "zero3")]))
def test_a_setting_trains_alike_when_sharded(ranks, tmp_path, case, backend):
    base, settings, plain = prepared(tmp_path, case)
    ranks(2).run(tune, tmp_path / "run", 2, declare, base, settings, backend=backend, activation_checkpointing=True)
    assert distance(weights(tmp_path / "run"), {f"lm/{k}": v for k, v in plain.state_dict().items()}) < 1e-5


@pytest.mark.parametrize("model", ["llama", "gpt2", "moe", "mixtral", "mamba"])
def test_the_defaults_start_as_the_base_and_train_every_adapter(tmp_path, model):
    base = jobs.save_base(tmp_path / "base", MODELS[model])
    tune(tmp_path / "still", 1, from_recipe, base, {}, None, None, optimizer={"type": "SGD", "lr": 0.0})
    st.load_weights(module := LanguageModel(str(base), lora_rank=8).build(), tmp_path / "still")
    torch.testing.assert_close(jobs.logits(module), jobs.logits(jobs.open_model(base)))
    assert (module.active_peft_config.r, module.active_peft_config.lora_alpha) == (8, 16)
    tune(tmp_path / "run", 1, from_recipe, base, {}, None, None)
    moved = [bool(tensor.any()) for name, tensor in weights(tmp_path / "run").items() if "lora_B" in name]
    assert moved and all(moved)


def test_dropout_and_the_first_values_are_pefts(tmp_path):
    base = jobs.save_base(tmp_path / "base")
    settings = {"r": 2, "lora_dropout": 0.25, "init_lora_weights": "gaussian"}
    module = LanguageModel(str(base), lora=settings).build()
    assert {layer.p for layer in module.modules() if isinstance(layer, torch.nn.Dropout)} == {0.25}
    tune(tmp_path / "run", 1, from_recipe, base, settings, None, None)
    values = torch.cat([tensor for name, tensor in weights(tmp_path / "run").items() if "lora_A" in name])
    assert values.std() == pytest.approx(1 / 2, rel=0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lora": {"lora_alfa": 4}}, "no setting 'lora_alfa'. Did you mean 'lora_alpha'"),
        ({"lora": {"alpha": 4}}, "no setting 'alpha'.*lora_alpha"),
        ({"lora": {"loftq_config": {}}}, "doesn't take peft's loftq_config"),
        ({"lora": {"init_lora_weights": "eva"}}, "init_lora_weights is 'eva'.*'gaussian'"),
        ({"lora": {"r": 0}}, "lora.r is 0"),
        ({"lora": {"lora_dropout": 1}}, "lora_dropout is 1"),
        ({"lora": {"lora_alpha": "8"}}, "lora_alpha is '8'"),
        ({"lora": {"target_modules": []}}, r"target_modules is \[\]"),
        ({"lora": 8}, "should look like"),
        ({"lora_rank": -1}, "0 or more"),
        ({"lora_rank": 4, "lora": {"r": 2}}, "lora_rank is 4, and lora.r is 2"),
        ({"lora": {"target_modules": ["q_proj", "vproj"]}}, "has no 'vproj'. Did you mean 'v_proj'"),
        ({"lora": {"target_modules": ["c_attn"]}}, "has no 'c_attn'.*q_proj"),
        ({"lora": {"target_modules": "q_proj"}}, "doesn't fit the model"),
        ({"lora": {"target_modules": ["mlp"]}}, "doesn't fit the model"),
        ({"lora": {"modules_to_save": ["head"]}}, "modules_to_save: the model has no 'head'"),
        ({"quantize": "nf4"}, "needs LoRA.*Add lora_rank"),
        ({"lora_rank": 2, "quantize": "int4"}, 'should be "nf4"'),
        ({"lora": {"use_dora": True}, "quantize": "nf4"}, "lora.use_dora needs the base model's values"),
    ],
)
def test_bad_settings_name_the_fault(tmp_path, arguments, message):
    base = jobs.save_base(tmp_path / "base")
    with pytest.raises(st.UsageError, match=message):
        LanguageModel(str(base), **arguments).build()


def test_each_kind_of_export_supersedes_the_last(tmp_path):
    base = jobs.save_base(tmp_path / "base", dtype=torch.bfloat16)
    tune(tmp_path / "run", 1, from_recipe, base)

    def files(*options):
        assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), *options]) == 0
        return {path.name for path in (tmp_path / "out/lm").iterdir()} - {"added_tokens.json"}

    adapter = {"adapter_config.json", "adapter_model.safetensors", "tokenizer_config.json"}
    configs = {"config.json", "generation_config.json", "tokenizer_config.json"}
    assert files() == {*adapter, "model.safetensors"}
    assert files("--merge", "--dtype", "bf16") == {*configs, "model.safetensors"}
    merged = load_file(tmp_path / "out/lm/model.safetensors")
    assert {tensor.dtype for tensor in merged.values()} == {torch.bfloat16}
    assert files("--adapter") == adapter
    assert files("--merge", "--format", "pt", "--dtype", "bf16") == {*configs, "model.pt"}
    assert distance(torch.load(tmp_path / "out/lm/model.pt", weights_only=True), merged) == 0


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (jobs.llama, ["--merge"], "No exported model has peft's adapters"),
        (lambda: peft.get_peft_model(jobs.llama(), peft.IA3Config()), ["--merge"], "is not LoRA.*--adapter instead"),
        (jobs.blank, ["--merge", "--optimizer"], "Remove --optimizer"),
        (jobs.blank, ["--adapter", "--format", "pt"], "Remove --format"),
    ],
)
def test_an_export_that_cant_be_made_says_why(tmp_path, capsys, build, options, message):
    tune(tmp_path / "run", 1, build)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), *options]) != 0
    assert re.search(message, capsys.readouterr().err)
    assert not (tmp_path / "out").exists()
