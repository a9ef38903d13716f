"""An exported adapter is what peft itself would have saved, and what peft saves loads here."""

import copy
import json
import os
import subprocess
import sys
from unittest.mock import patch

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import scaletrain as st
from architectures import llama, vae
from harness import distance
from scaletrain.cli import main
from toy import train, variant

pytestmark = pytest.mark.filterwarnings("ignore")

TOKENS = torch.randint(3, 20, (8, 6), generator=torch.Generator().manual_seed(0))
LINEAR = {"target_modules": ["q_proj", "v_proj"]}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
LORA = LINEAR | {"r": 2, "init_lora_weights": False}
RANK = LINEAR | {"r": 2}

# By peft's name for the method, and after a space, the variant.
METHODS = {
    "LORA": LORA,
    "LORA dora": LORA | {"use_dora": True},
    "LORA bias": LORA | {"bias": "all"},
    "LORA head": LORA | {"modules_to_save": ["lm_head", "input_layernorm"]},
    "LORA embedding": LORA | {"target_modules": ["embed_tokens", "q_proj"]},
    "LORA tokens": LORA | {"trainable_token_indices": [3, 4]},
    "PROMPT_TUNING": PROMPT,
    "MULTITASK_PROMPT_TUNING": PROMPT | {"num_tasks": 2},
    "P_TUNING": PROMPT | {"encoder_hidden_size": 4},
    "P_TUNING lstm": PROMPT | {"encoder_hidden_size": 4, "encoder_reparameterization_type": "LSTM"},
    "PREFIX_TUNING": PROMPT,
    "PREFIX_TUNING projected": PROMPT | {"prefix_projection": True, "encoder_hidden_size": 4},
    "CARTRIDGE": PROMPT,
    "CPT": {"task_type": "CAUSAL_LM", "cpt_token_ids": [3, 4], "cpt_mask": [1, 1], "cpt_tokens_type_mask": [1, 1]},
    "ADAPTION_PROMPT": {"task_type": "CAUSAL_LM", "adapter_len": 2, "adapter_layers": 1},
    "ADALORA": LINEAR | {"init_r": 3, "target_r": 2, "total_step": 10},
    "IA3": LINEAR | {"feedforward_modules": []},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "TRAINABLE_TOKENS": {"token_indices": [3, 4]},
    "BOFT": LINEAR | {"boft_block_size": 4},
    "OFT": LINEAR | {"oft_block_size": 4},
    "C3A": LINEAR | {"block_size": 4},
    "ROAD": LINEAR | {"group_size": 4},
    "FOURIERFT": LINEAR | {"n_frequency": 8},
    "WAVEFT": LINEAR | {"n_frequency": 8},
    "VBLORA": RANK | {"num_vectors": 4, "vector_length": 4},
    "VBLORA top": RANK | {"num_vectors": 4, "vector_length": 4, "save_only_topk_weights": True},
    "VERA unsaved": RANK | {"save_projection": False},
    "SHIRA": RANK | {"random_seed": 1},
    "POLY": RANK | {"n_tasks": 2, "task_type": "CAUSAL_LM"},
    "UNILORA": RANK | {"theta_d_length": 8},
    **dict.fromkeys(["LOHA", "LOKR", "VERA", "PVERA", "HRA", "MISS", "RANDLORA", "HIRA", "DELORA", "GRALORA"], RANK),
    **dict.fromkeys(["LILY", "GLORA", "TINYLORA", "PSOFT", "PEANUT", "DEFT", "PACA", "ADAMSS"], RANK),
    **dict.fromkeys(["BEFT", "FROD", "OSF", "SUPERTUNING"], LINEAR),
    "SHADOW": {},
}


def base():
    torch.manual_seed(0)
    return llama()


@pytest.fixture(autouse=True)
def own_environment():
    """Without CUDA, peft's BOFT leaves CXX=gcc behind, with which later tests would compile."""
    with patch.dict(os.environ):
        yield


def adapted(method, settings=None, name="default", model=None):
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(method.partition(" ")[0])
    if kind is None:
        pytest.skip(f"this peft has no {method}")
    return peft.get_peft_model(model or base(), kind(**copy.deepcopy(settings or METHODS[method])), name)


def trained(build, folder, **changes):
    """The module after two steps that move every trainable parameter. What it computes plays no part in an export."""

    def loss(self, batch, ctx):
        return sum((p - 0.3).square().sum() for p in ctx.models["net"].parameters() if p.requires_grad)

    task = variant(models=lambda self: {"net": build}, loss=loss, evaluate=lambda self, ev: None)
    train(folder / "run", task, steps=2, micro_batch_size=8, **changes)
    assert main(["export", str(folder / "run"), str(folder / "out")]) == 0
    module = build()
    module.load_state_dict(load_file(folder / "out/net/model.safetensors"))
    return module.eval()


def logits(model):
    config = getattr(model, "active_peft_config", None)
    routed = config is not None and config.peft_type in ("POLY", "MULTITASK_PROMPT_TUNING")
    options = {"task_ids": torch.ones(len(TOKENS), dtype=torch.long)} if routed else {}
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS, **options).logits


def assert_same_files(ours, theirs):
    files = sorted(path.relative_to(theirs) for path in theirs.rglob("adapter_*"))
    assert files and files == sorted(path.relative_to(ours) for path in ours.rglob("adapter_*"))
    for file in files:
        if file.suffix == ".json":
            assert settings_in(ours / file) == settings_in(theirs / file)
        else:
            torch.testing.assert_close(load_file(ours / file), load_file(theirs / file), rtol=0, atol=0)


def settings_in(path):
    """peft writes its sets in any order."""
    settings = json.loads(path.read_text())
    return {key: sorted(value) if isinstance(value, list) else value for key, value in settings.items()}


@pytest.mark.parametrize("method", METHODS)
def test_every_method_exports_what_peft_saves_and_loads_it(tmp_path, caplog, method):
    module = trained(lambda: adapted(method), tmp_path)
    assert "peft can't say" not in caplog.text
    module.save_pretrained(tmp_path / "peft")
    assert_same_files(tmp_path / "out/net", tmp_path / "peft")
    reopened = peft.PeftModel.from_pretrained(base(), tmp_path / "out/net")
    # A prompt encoder is saved as its output, which only a model for inference can take.
    inference = {"inference_mode": True} if module.active_peft_config.is_prompt_learning else {}
    fresh = adapted(method, METHODS[method] | inference)
    assert st.load_weights(fresh, tmp_path / "peft") == ([], [])
    torch.testing.assert_close(logits(fresh), logits(reopened))


def with_frozen_a():
    model = adapted("LORA")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_B" in name)
    return model


def with_unfrozen_norm():
    model = adapted("LORA")
    model.get_base_model().model.norm.requires_grad_(True)
    return model


@pytest.mark.parametrize(
    "build",
    [with_frozen_a, with_unfrozen_norm, lambda: adapted("PROMPT_TUNING"), lambda: adapted("P_TUNING")],
    ids=["frozen A", "unfrozen norm", "prompt tuning", "p-tuning"],
)
@pytest.mark.parametrize("first_release", [False, True])
def test_a_reopened_adapter_computes_what_was_trained(tmp_path, monkeypatch, build, first_release):
    def config_alone(module):
        settings = module.peft_config["default"].to_dict() | {"inference_mode": True}
        return {"adapter_config.json": json.dumps(settings, default=sorted).encode()}

    if first_release:
        monkeypatch.setattr("scaletrain.models.building.adapter_files", config_alone)
    module = trained(build, tmp_path)
    other_seed = base()
    torch.manual_seed(5)
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(other_seed, tmp_path / "out/net")), logits(module))


def test_several_adapters_get_a_folder_each(tmp_path):
    def build():
        model = adapted("LORA head", name="first")
        model.add_adapter("second", peft.LoraConfig(**LORA | {"target_modules": ["k_proj"]}))
        model.base_model.set_adapter(["first"])
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(".first." in name or ".second." in name)
        return model

    module = trained(build, tmp_path)
    module.save_pretrained(tmp_path / "peft")
    assert_same_files(tmp_path / "out/net", tmp_path / "peft")
    assert st.load_weights(fresh := build(), tmp_path / "peft") == ([], [])
    assert distance(fresh.state_dict(), module.state_dict()) == 0
    st.load_weights(fresh := build(), tmp_path / "peft/second")
    changed = [name for name, value in build().state_dict().items() if not torch.equal(value, fresh.state_dict()[name])]
    assert changed and all(".second." in name for name in changed)


def test_a_resized_vocabulary_is_exported_with_the_adapter(tmp_path):
    base().save_pretrained(tmp_path / "base")

    def build():
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        torch.manual_seed(0)
        model.resize_token_embeddings(29, mean_resizing=False)
        return adapted("LORA", model=model)

    trained(build, tmp_path).save_pretrained(tmp_path / "peft")
    assert_same_files(tmp_path / "out/net", tmp_path / "peft")
    assert any("embed_tokens" in name for name in load_file(tmp_path / "out/net/adapter_model.safetensors"))


def test_batch_norm_statistics_go_with_the_adapter(tmp_path):
    def plain():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3))

    def build():
        return peft.get_peft_model(plain(), peft.LoraConfig(target_modules=["0"], r=2))

    train(tmp_path / "run", variant(models=lambda self: {"net": build}), micro_batch_size=8)
    assert main(["export", str(tmp_path / "run"), str(tmp_path)]) == 0
    st.load_weights(module := build().eval(), tmp_path / "run")
    x = torch.randn(5, 4)
    torch.testing.assert_close(peft.PeftModel.from_pretrained(plain(), tmp_path / "net")(x), module(x))


def test_an_adapter_added_to_a_transformers_model(tmp_path):
    base().save_pretrained(tmp_path / "base")

    def build():
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        model.add_adapter(peft.LoraConfig(**LORA), "mine")
        return model

    module = trained(build, tmp_path)
    reopened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out/net")
    torch.testing.assert_close(logits(reopened), logits(module))
    module.save_pretrained(tmp_path / "saved")
    assert st.load_weights(fresh := build(), tmp_path / "saved") == ([], [])
    assert distance(fresh.state_dict(), module.state_dict()) == 0


def test_an_adapter_added_to_a_diffusers_model(tmp_path):
    def plain():
        torch.manual_seed(0)
        return vae()

    def build():
        model = plain()
        model.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"], r=2, lora_alpha=5))
        return model

    module, x = trained(build, tmp_path), torch.randn(2, 1, 8, 8)
    reopened = plain().eval()
    reopened.load_lora_adapter(tmp_path / "out/net", prefix=None, weight_name="pytorch_lora_weights.safetensors")
    torch.testing.assert_close(reopened(x).sample, module(x).sample)
    module.save_lora_adapter(tmp_path / "saved")
    assert st.load_weights(fresh := build(), tmp_path / "saved") == ([], [])
    assert distance(fresh.state_dict(), module.state_dict()) == 0


@pytest.mark.slow
def test_only_a_computed_adapter_needs_peft_for_its_export(tmp_path):
    for method in ("LORA", "PROMPT_TUNING", "P_TUNING"):
        trained(lambda method=method: adapted(method), tmp_path / method)
    script = """
import sys
sys.modules.update(dict.fromkeys(["peft", "transformers", "diffusers", "huggingface_hub"]))
from scaletrain.cli import main
print([main(["export", f"{run}/run", f"{run}/again"]) for run in sys.argv[1:]])
"""
    command = [sys.executable, "-c", script, "LORA", "PROMPT_TUNING", "P_TUNING"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert "[0, 0, 2]" in result.stdout and "pip install peft" in result.stderr
    for method in ("LORA", "PROMPT_TUNING"):
        assert_same_files(tmp_path / method / "again/net", tmp_path / method / "out/net")


def test_a_base_models_weights_load_under_its_adapter(tmp_path):
    torch.manual_seed(3)
    (other := llama()).save_pretrained(tmp_path)
    model = adapted("LORA head", METHODS["LORA head"] | {"init_lora_weights": True})
    assert st.load_weights(model, tmp_path) == ([], [])
    torch.testing.assert_close(logits(model), logits(other))
    with pytest.raises(st.UsageError, match="before you add the adapter"):
        st.load_weights(adapted("LORA dora"), tmp_path)


def test_an_adapter_and_the_base_that_it_names_fill_a_meta_model(tmp_path):
    base().save_pretrained(tmp_path / "base")
    saved = adapted("LORA head", model=transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    saved.base_model.lm_head.modules_to_save["default"].weight.data += 1
    saved.save_pretrained(tmp_path / "adapter")
    model = st.Model(lambda: adapted("LORA head"), meta=True, weights=tmp_path / "adapter")
    task = variant(
        models=lambda self: {"net": model},
        loss=lambda self, batch, ctx: ctx.models["net"](input_ids=TOKENS.to(ctx.device)).logits.mean(),
    )
    train(tmp_path / "run", task, steps=1, optimizer={"lr": 0.0})
    st.load_weights(module := adapted("LORA head"), tmp_path / "run")
    assert distance(module.state_dict(), saved.state_dict()) == 0


def test_an_adapter_that_does_not_fit_is_named(tmp_path, caplog):
    adapted("LORA").save_pretrained(tmp_path / "lora")
    for settings, message in [
        ({"r": 3}, "doesn't fit"),
        ({"target_modules": ["q_proj"]}, "unexpected: .*v_proj"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "missing: .*k_proj"),
    ]:
        with pytest.raises(st.UsageError, match=message):
            st.load_weights(adapted("LORA", LORA | settings), tmp_path / "lora")
    st.load_weights(adapted("LORA", LORA | {"lora_alpha": 3}), tmp_path / "lora")
    assert "saved with lora_alpha=8" in caplog.text
    adapted("SHIRA").save_pretrained(tmp_path / "shira")
    with pytest.raises(st.UsageError, match="a resume would lose it"):
        st.load_weights(adapted("SHIRA", RANK | {"random_seed": 2}), tmp_path / "shira")
    torch.save(peft.get_peft_model_state_dict(saved := adapted("LORA", LORA | {"lora_alpha": 8})), tmp_path / "a.pt")
    fresh = adapted("LORA", LORA | {"init_lora_weights": True})
    assert st.load_weights(fresh, tmp_path / "a.pt") == ([], [])
    assert distance(fresh.state_dict(), saved.state_dict()) == 0


@pytest.mark.parametrize(("build", "targets"), [(llama, ["q_proj"]), (vae, ["conv1", "conv_in", "to_q"])])
def test_adapters_added_in_place_merge_into_a_plain_model(tmp_path, build, targets):
    def with_adapter():
        torch.manual_seed(0)
        model = build()
        model.add_adapter(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
        return model

    module = trained(with_adapter, tmp_path)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "merged"), "--merge"]) == 0
    for layer in module.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.merge()
    expected = {name.replace(".base_layer", ""): v for name, v in module.state_dict().items() if "lora_" not in name}
    assert distance(type(module).from_pretrained(tmp_path / "merged/net").state_dict(), expected) < 1e-5
