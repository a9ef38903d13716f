"""What transformers, diffusers and people's own scripts save loads here."""

import argparse
import importlib
import json
import random

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import scaletrain as st
from architectures import LOSSES, TEXT, bert, lora, prompt_tuning, qwen3_moe, unet, vae
from harness import distance
from scaletrain.checkpoint import weight_files
from scaletrain.cli import main
from toy import network, train, variant


def mixtral():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**TEXT, num_key_value_heads=1))


def llava():
    vision = transformers.CLIPVisionConfig(**TEXT, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(vision_config=vision, text_config=transformers.LlamaConfig(**TEXT))
    return transformers.LlavaForConditionalGeneration(config)


def nomic():
    """It stores one tensor for the module's three of query, key and value."""
    return transformers.NomicBertModel(transformers.NomicBertConfig(**TEXT))


WHOLE = [builder for builder in LOSSES if builder not in (lora, prompt_tuning)] + [mixtral, llava, nomic]


def scrambled(builder):
    module = builder()
    for parameter in module.parameters():
        parameter.data.normal_()
    return module


@pytest.mark.parametrize("builder", WHOLE)
def test_a_save_pretrained_folder_loads(tmp_path, builder):
    saved = scrambled(builder)
    saved.save_pretrained(tmp_path / "single")
    saved.save_pretrained(tmp_path / "sharded", max_shard_size="5KB")
    for folder in ("single", "sharded"):
        assert st.load_weights(module := builder(), tmp_path / folder) == ([], [])
        assert distance(module.state_dict(), saved.state_dict()) == 0


def test_a_converted_tensor_reads_only_its_own_parts(tmp_path, monkeypatch):
    (saved := scrambled(qwen3_moe)).save_pretrained(tmp_path)
    read, mapped = [], weight_files._mapped
    monkeypatch.setattr(weight_files, "_mapped", lambda path, name: read.append(name) or mapped(path, name))
    with torch.device("meta"):
        readers = st.open_weights(qwen3_moe(), tmp_path)
    assert readers.keys() == saved.state_dict().keys() and not read
    name = "model.layers.1.mlp.experts.down_proj"
    assert torch.equal(readers[name](), saved.state_dict()[name])
    assert read == [f"model.layers.1.mlp.experts.{expert}.down_proj.weight" for expert in range(12)]


def test_a_missing_expert_is_refused(tmp_path):
    qwen3_moe().save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    for part, message in (("down_proj", "of another shape"), ("up_proj", "can't make .*gate_up_proj")):
        kept = {name: value for name, value in state.items() if f"layers.0.mlp.experts.3.{part}" not in name}
        save_file(kept, tmp_path / "cut.safetensors")
        with pytest.raises(st.UsageError, match=message):
            st.load_weights(qwen3_moe(), tmp_path / "cut.safetensors")


def test_old_names_and_a_base_models_file(tmp_path):
    saved = scrambled(bert)
    old = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma"): value for name, value in saved.bert.state_dict().items()
    }
    torch.save(old | {"embeddings.position_ids": torch.arange(8)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(st.UsageError, match=r"missing: cls\."):
        st.load_weights(bert(), tmp_path)
    missing, unexpected = st.load_weights(module := bert(), tmp_path, strict=False)
    assert all(name.startswith("cls.") for name in missing) and not unexpected
    assert distance(module.bert.state_dict(), saved.bert.state_dict()) == 0


def test_a_head_named_as_a_part_of_the_base_model_keeps_its_weights(tmp_path):
    def build():
        model = bert()
        model.bert.extra, model.extra = nn.Linear(2, 2), nn.Linear(2, 2)
        return model

    torch.save((saved := build()).state_dict(), tmp_path / "own.pt")
    assert st.load_weights(module := build(), tmp_path / "own.pt") == ([], [])
    assert distance(module.state_dict(), saved.state_dict()) == 0


def test_a_diffusers_pipeline_with_variants_and_old_attention_names(tmp_path):
    from diffusers import DDIMScheduler, LDMPipeline

    saved = {"vqvae": scrambled(vae), "unet": scrambled(unet)}
    LDMPipeline(**saved, scheduler=DDIMScheduler()).save_pretrained(tmp_path)
    unet().half().save_pretrained(tmp_path / "unet", variant="fp16")
    file = tmp_path / "vqvae/diffusion_pytorch_model.safetensors"
    save_file({name.replace(".to_q.", ".query."): value.clone() for name, value in load_file(file).items()}, file)
    for name, builder in (("vqvae", vae), ("unet", unet)):
        for options in ({}, {"model": name}):
            assert st.load_weights(module := builder(), tmp_path, **options) == ([], [])
            assert distance(module.state_dict(), saved[name].state_dict()) == 0


OWN_CODE = """
import torch, transformers

class OwnConfig(transformers.PretrainedConfig):
    model_type = "own"

class OwnModel(transformers.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(4, 3)
        self.post_init()

    def forward(self, x):
        return self.layer(x)

OwnConfig.register_for_auto_class()
OwnModel.register_for_auto_class("AutoModel")
"""


def test_a_model_with_code_of_its_own_is_exported_with_it(tmp_path, monkeypatch):
    (tmp_path / "own_model.py").write_text(OWN_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    own = importlib.import_module("own_model")
    train(tmp_path / "run", variant(models=lambda self: {"net": lambda: own.OwnModel(own.OwnConfig())}))
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    own.OwnModel(own.OwnConfig()).save_pretrained(tmp_path / "saved")
    ours, theirs = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("out/net", "saved"))
    assert ours["auto_map"] == theirs["auto_map"] and (tmp_path / "out/net/own_model.py").read_text() == OWN_CODE


class Counting(nn.Linear):
    def __init__(self, kind):
        super().__init__(4, 3)
        self.kind, self.calls = kind, 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(x)

    def get_extra_state(self):
        return torch.tensor(self.calls) if self.kind == "tensor" else {"calls": self.calls, "scale": torch.ones(2)}

    def set_extra_state(self, state):
        self.calls = int(state if self.kind == "tensor" else state["calls"])


@pytest.mark.parametrize("kind", ["tensor", "dict"])
def test_extra_state_loads_from_a_file_a_run_and_an_export(tmp_path, caplog, kind):
    def build():
        return nn.Sequential(Counting(kind))

    (saved := build())[0].calls = 100
    torch.save({"model": saved.state_dict()}, tmp_path / "saved.pt")
    assert st.load_weights(module := build(), tmp_path / "saved.pt") == ([], []) and module[0].calls == 100
    model = st.Model(build, meta=True, weights=tmp_path / "saved.pt")
    train(tmp_path / "run", variant(models=lambda self: {"net": model}), steps=2, micro_batch_size=8)
    for form in ("pt", "safetensors"):
        assert main(["export", str(tmp_path / "run"), str(tmp_path / form), "--format", form]) == 0
    (module := build()).load_state_dict(torch.load(tmp_path / "pt/net/model.pt"))
    assert module[0].calls == 102
    for source in ("run", "pt", "safetensors"):
        assert st.load_weights(module := build(), tmp_path / source) == ([], [])
        held = source != "safetensors" or kind == "tensor"
        assert module[0].calls == (102 if held else 0)
        assert ("lacks 0._extra_state" in caplog.text) != held


@pytest.mark.parametrize(
    "beside",
    [
        np.random.RandomState(0).get_state(),
        np.random.default_rng(0).bit_generator.state,
        np.random.default_rng(0),
        np.random.RandomState(0),
        random.Random(0).getstate(),
        {"best": np.float32(0.5), "step": np.int64(3), "history": np.ones(3, np.float16)},
        argparse.Namespace(lr=0.1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_training_scripts_snapshot_loads(tmp_path, beside):
    saved, allowed = network(), set(torch.serialization.get_safe_globals())
    torch.save({"MODEL_STATE": saved.state_dict(), "OTHER": beside}, tmp_path / "snapshot.pt")
    assert st.load_weights(module := network(), tmp_path / "snapshot.pt") == ([], [])
    assert distance(module.state_dict(), saved.state_dict()) == 0
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_an_array_of_objects_is_still_refused(tmp_path):
    torch.save({"model": network().state_dict(), "other": np.array([print], object)}, tmp_path / "snapshot.pt")
    with pytest.raises(st.UsageError, match="could run code"):
        st.load_weights(network(), tmp_path / "snapshot.pt")
