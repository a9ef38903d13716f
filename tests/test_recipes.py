"""The recipes run on every engine and on users' own files."""

import gzip
import json
import os

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import scaletrain as st
from architectures import qwen3_moe
from harness import ROOT, distance, rows, weights
from scaletrain.cli import main
from scaletrain.recipes.images import Tiles, labelled_sets, read_image
from scaletrain.recipes.texts import read_documents

SMALL = {"steps": 4, "batch_size": 6, "micro_batch_size": 2, "loader": {"workers": 0}, "eval": {"max_examples": 5}}
SMALL["precision"] = "fp32"  # "auto" depends on the machine
STEADY = {"optimizer": {"eps": 1e-3}}  # Adam would blow rounding up where a gradient is nearly zero


def recipe(name, folder, *layers):
    return st.train([ROOT / f"configs/{name}.json", SMALL, {"output_dir": folder}, *layers])


def picture(mode="RGB", size=(16, 16)):
    return Image.fromarray(np.random.default_rng(0).integers(0, 255, (*size[::-1], 3), np.uint8)).convert(mode)


@pytest.fixture
def photos(tmp_path):
    for name, mode in {"cat/a.png": "RGBA", "cat/b.JPG": "L", "dog/c.gif": "P", "dog/deep/d.jpeg": "CMYK"}.items():
        (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        picture(mode, (24, 16)).save(path)
    for stray in ("notes.txt", "cat/Thumbs.db", "cat/._a.png", ".DS_Store"):
        (tmp_path / "photos" / stray).write_text("no image")
    return tmp_path / "photos"


@pytest.mark.parametrize(
    ("name", "folder", "layer", "logged"),
    [
        ("classifier", "data", STEADY | {"task_args": {"size": 8, "width": 4}}, "net/accuracy"),
        ("pipeline", "data", {"task_args": {"size": 8}, "optimizers": {"denoiser": {"eps": 1e-3}}}, "classifier/lr"),
        pytest.param(
            "contrastive",
            "data",
            STEADY | {"task_args": {"size": 8, "width": 4}, "validation_split": 2},
            "val/loss",
            marks=pytest.mark.full,
        ),
        (
            "super-resolution",
            "images",
            STEADY | {"task_args": {"tile": 8, "width": 4}, "validation_split": 3},
            "val/psnr",
        ),
        (
            "vqgan",
            "images",
            STEADY | {"task_args": {"tile": 8, "width": 4, "discriminator_start": 1}, "validation_split": 3},
            "ae/feature_matching",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image_recipe_moves_between_engines_on_a_users_folder(ranks, tmp_path, photos, name, folder, layer, logged):
    layers = [layer, {"task_args": {folder: str(photos)}}]
    ranks(1).run(recipe, name, tmp_path / "whole", *layers)
    for stop, backend in enumerate(["zero2", "fsdp", "zero3", "ddp"], 1):
        ranks(2).run(recipe, name, tmp_path / "moved", *layers, {"backend": backend, "stop_at_step": stop})
    assert distance(weights(tmp_path / "moved"), weights(tmp_path / "whole")) < 1e-5
    assert rows(tmp_path / "moved")[-1][logged] == pytest.approx(rows(tmp_path / "whole")[-1][logged], rel=1e-3)


@pytest.mark.slow
def test_the_default_data_needs_no_download(tmp_path):
    layer = {"steps": 40, "batch_size": 32, "micro_batch_size": 32, "eval": {"max_examples": None}}
    assert recipe("classifier", tmp_path, layer).metrics["val/accuracy"] > 0.8
    assert [tile.shape for tile in Tiles(None, 32)] == [(3, 32, 32)] * 520


def test_the_contrastive_recipe_learns(tmp_path):
    layer = {"steps": 30, "batch_size": 32, "micro_batch_size": 16, "eval": {"max_examples": 64}}
    recipe("contrastive", tmp_path, layer)
    first, *_, last = rows(tmp_path)
    assert last["val/loss"] < 0.9 * first["val/loss"]


def test_images_as_people_have_them(tmp_path, photos):
    Image.fromarray(np.full((4, 4), 32896, np.uint16)).save(tmp_path / "deep.png")
    Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    assert [read_image(tmp_path / name).unique().item() for name in ("deep.png", "clear.png")] == pytest.approx(
        [128 / 255, 1]
    )
    Image.fromarray(np.full((4, 4), 0.5, np.float32)).save(tmp_path / "float.tif")
    with pytest.raises(st.UsageError, match="floating-point"):
        read_image(tmp_path / "float.tif")
    (exif := Image.Exif())[0x0112] = 6
    picture(size=(24, 8)).save(photos / "dog/turned.jpg", exif=exif)
    assert read_image(photos / "dog/turned.jpg").shape == (3, 24, 8)
    assert {tile.shape for tile in Tiles(photos, 8)} == {(3, 8, 8)}
    sets, classes = labelled_sets(photos, 8)
    assert classes == ["cat", "dog"] and sets["train"].labels == [0, 0, 1, 1, 1]
    (photos / "cat/a.png").write_bytes((photos / "cat/a.png").read_bytes()[:90])
    with pytest.raises(st.UsageError, match=r"cat/a\.png"):
        sets["train"][0]


def test_sets_under_their_usual_names(tmp_path, photos):
    for name in ("Training", "validation"):
        (tmp_path / "sets" / name).mkdir(parents=True)
        for kind in ("cat", "dog"):
            (tmp_path / "sets" / name / kind).symlink_to(photos / kind)
    sets, classes = labelled_sets(tmp_path / "sets", 8)
    assert classes == ["cat", "dog"] and {name: len(own) for name, own in sets.items()} == {"train": 4, "val": 4}


def test_idx_files(tmp_path):
    images = bytes([0, 0, 8, 3, 0, 0, 0, 2, 0, 0, 0, 4, 0, 0, 0, 4, *range(32)])
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
    with pytest.raises(st.UsageError, match="not both"):
        labelled_sets(tmp_path, 8)
    (tmp_path / "train-labels.idx1-ubyte").write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 2, 2, 0]))
    sets, classes = labelled_sets(tmp_path, 8)
    assert len(classes) == 3 and sets["train"][1][1] == 0 and sets["train"][1][0][0, 0, 1] == pytest.approx(17 / 255)
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(images[:-1])
    with pytest.raises(st.UsageError, match=r"train-images.* has 31"):
        labelled_sets(tmp_path, 8)


LINES = '{"prompt": "a\u2028b", "Completion": " c"}\n\n{"text": "é"}\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_people_have_it(tmp_path, encoding):
    for name, text in {"a.JSONL": LINES, "a.txt": "one\nline\n \n\ntwo\n"}.items():
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert read_documents(tmp_path / "a.JSONL") == [("a\u2028b", " c"), ("", "é")]
    assert read_documents(tmp_path / "a.txt") == [("", "one\nline"), ("", "two")]


@pytest.mark.parametrize("line", [b"{oops}", b'{"prompt": "alone"}', b'{"text": 3}', b"[]", b'{"text": "\xe9"}'])
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "a.jsonl").write_bytes(LINES.encode() + line)
    with pytest.raises(st.UsageError, match=r"a\.jsonl, line 4"):
        read_documents(tmp_path / "a.jsonl")


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    """A tiny GPT-2 in a folder, and some pairs."""
    from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

    folder = tmp_path_factory.mktemp("language")
    settings = GPT2Config(vocab_size=384, n_positions=32, n_embd=8, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=1)
    for part in (GPT2LMHeadModel(settings), ByT5Tokenizer()):
        part.save_pretrained(folder)
    pairs = [{"prompt": f"{n} and one:", "completion": f" {n + 1}" * (1 + n % 3)} for n in range(20)]
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    return {
        "task_args": {"model": str(folder), "data": str(folder / "pairs.jsonl"), "max_length": 32},
        "validation_split": 3,
    }


@pytest.mark.parametrize("name", ["causal-lm", "causal-lm-lora"])
def test_the_language_model_generates_when_sharded_and_exports_for_transformers(ranks, tmp_path, language, name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for stop, backend in ((2, "fsdp"), (4, "zero3")):
        layer = {"backend": backend, "stop_at_step": stop, "optimizer": {"lr": 0.05}}
        result = ranks(2).run(recipe, name, tmp_path / "run", language, layer)[0]
    assert len(list(tmp_path.glob("run/samples/*.txt"))) == 3
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    model, tokenizer = (kind.from_pretrained(tmp_path / "out/lm") for kind in (AutoModelForCausalLM, AutoTokenizer))

    from scaletrain.recipes.causal_lm import CausalLM

    task = CausalLM(**language["task_args"], lora_rank=8 * ("lora" in name))
    st.load_weights(ours := task.build().eval(), result.checkpoint)
    original = AutoModelForCausalLM.from_pretrained(language["task_args"]["model"])
    tokens = tokenizer("1 and one:", return_tensors="pt")["input_ids"]
    torch.testing.assert_close(model(tokens).logits, ours(tokens).logits)
    assert not torch.allclose(original(tokens).logits, ours(tokens).logits, atol=1e-3)
    ranks(2).run(
        recipe, name, tmp_path / "untrained", language, {"backend": "zero3", "steps": 1, "optimizer": {"lr": 0.0}}
    )
    st.load_weights(ours, tmp_path / "untrained")
    torch.testing.assert_close(ours(tokens).logits, original(tokens).logits)
    batch = task.collate([task.data()["train"].dataset[0]])
    assert tokenizer.decode(batch["labels"][batch["labels"] >= 0]) == " 1</s>"  # the prompt is masked


def test_pretrained_reads_what_transformers_would(tmp_path, language):
    from transformers import AutoModelForCausalLM

    from scaletrain.recipes.pretrained import Pretrained

    model = AutoModelForCausalLM.from_pretrained(language["task_args"]["model"])
    model.save_pretrained(tmp_path, max_shard_size="2KB")
    save_file({"transformer.wpe.weight": torch.zeros(32, 8)}, tmp_path / "model.fp16.safetensors")
    source = Pretrained(str(tmp_path))
    assert source.complete and all(torch.equal(source(name), value) for name, value in model.named_parameters())
    model.config.quantization_config = {"quant_method": "fp8"}
    model.config.save_pretrained(tmp_path)
    assert not Pretrained(str(tmp_path)).complete


@pytest.mark.parametrize(("name", "backend"), [("causal-lm", "fsdp"), ("causal-lm-lora", "zero3")])
def test_a_mixture_of_experts_is_read_tensor_by_tensor(ranks, tmp_path, language, name, backend):
    from transformers import ByT5Tokenizer

    (model := qwen3_moe()).resize_token_embeddings(384, mean_resizing=False)
    for part in (model, ByT5Tokenizer()):
        part.save_pretrained(tmp_path / "model")
    layer = {"task_args": {"model": str(tmp_path / "model")}, "backend": backend, "steps": 1, "optimizer": {"lr": 0.0}}
    ranks(2).run(recipe, name, tmp_path / "run", language, layer)
    assert "loads it whole" not in ranks(2).output
    stored = {
        key.removeprefix("lm/").removeprefix("base_model.model."): v for key, v in weights(tmp_path / "run").items()
    }
    base = {key.replace(".base_layer", ""): value for key, value in stored.items() if "lora_" not in key}
    assert distance(base, model.state_dict()) == 0


@pytest.mark.slow
@pytest.mark.full
def test_distilgpt2_learns_and_its_export_generates(tmp_path):
    from huggingface_hub import try_to_load_from_cache
    from transformers import pipeline

    if not isinstance(try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors"), str):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("distilgpt2 is not downloaded; `make test` does that")
    (data := tmp_path / "a.txt").write_text("The scale is trained.\n\n" * 8)
    layer = {"task_args": {"data": str(data), "max_length": 8}, "validation_split": 2, "micro_batch_size": 6}
    recipe("causal-lm", tmp_path / "run", layer, {"optimizer": {"schedule": {"warmup_steps": 0}, "lr": 2e-4}})
    first, *_, last = rows(tmp_path / "run")
    assert last["val/loss"] < first["val/loss"] / 2
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    written = pipeline("text-generation", str(tmp_path / "out/lm"))("The scale is", max_new_tokens=1, do_sample=False)
    assert written[0]["generated_text"] == "The scale is trained"
