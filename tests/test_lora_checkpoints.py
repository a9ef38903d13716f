"""A LoRA checkpoint leaves its base model out, and nothing is lost by that."""

import hashlib
import json
import os
import shutil
import tempfile
from functools import partial

import lora_jobs as jobs
import pytest
import torch
from lora_jobs import Tuning, from_path, from_path_on_meta, from_recipe, tune
from safetensors.torch import load_file, save_file
from thinning import thinned
from transformers import ByT5Tokenizer

import architectures
import scaletrain as st
from harness import ROOT, checkpoints, command, distance, newest, weights
from ranks import BACKENDS
from scaletrain.cli import main

pytestmark = pytest.mark.filterwarnings("ignore")

RELEASED = ROOT / "tests/fixtures/released/41d4f0f/lora"
NORM = "base_model.model.model.norm.weight"


@pytest.fixture
def base(tmp_path):
    return jobs.save_base(tmp_path / "base")


def manifest(run):
    return json.loads((newest(run) / "manifest.json").read_text())


def stored_weights(run):
    """The names of the weights in the checkpoint's own files."""
    return {key for key in manifest(run)["tensors"] if "/" in key and "@" not in key}


def whole(model):
    return {f"lm/{name}": tensor for name, tensor in model.state_dict().items()}


def expected(base, steps):
    return jobs.plain_loop(jobs.with_lora(jobs.open_model(base)), steps)


def loaded(run, **options):
    module = jobs.blank()
    assert st.load_weights(module, run, **options) == ([], [])
    return whole(module)


def change_one_element(base):
    tensors = load_file(base / "model.safetensors")
    tensors["model.norm.weight"][3] += 1e-3
    save_file(tensors, base / "model.safetensors", {"format": "pt"})


MOVES = [(backend, BACKENDS[(index + 5) % len(BACKENDS)]) for index, backend in enumerate(BACKENDS)]


@pytest.mark.parametrize("declare", thinned([from_recipe, from_path], [from_recipe]))
@pytest.mark.parametrize(("first", "second"), thinned(MOVES, [("fsdp", "zero3"), ("zero2", "ddp-zero1")]))
def test_it_holds_what_trains_and_resumes_anywhere(ranks, tmp_path, base, declare, first, second):
    run = tmp_path / "run"
    ranks(2).run(tune, run, 2, declare, base, backend=first)
    before = manifest(run)
    ranks(2).run(tune, run, 3, declare, base, backend=second)
    tune(run, 4, declare, base)
    plain = expected(base, 4)
    assert stored_weights(run) == jobs.trainable(plain).keys()
    assert (before["version"], before["base"]) == (2, manifest(run)["base"])
    assert distance(weights(run), whole(plain)) < 1e-5
    assert distance(loaded(run), weights(run)) == 0


@pytest.mark.parametrize("backend", thinned(["fsdp", "zero2", "zero3"], ["zero3"]))
def test_the_fingerprint_is_that_of_the_stored_bytes_in_any_precision(ranks, tmp_path, backend):
    base = jobs.save_base(tmp_path / "base", dtype=torch.bfloat16)
    run = tmp_path / "run"
    ranks(2).run(tune, run, 1, from_recipe, base, backend={"name": backend, "half_weights": True}, precision="bf16")
    tensors = load_file(base / "model.safetensors")
    hashes = {hashlib.sha256(tensor.view(torch.uint8).numpy().tobytes()).hexdigest() for tensor in tensors.values()}
    assert {spec["sha256"] for spec in manifest(run)["base"].values()} == hashes
    tune(run, 2, from_recipe, base)
    assert {spec["sha256"] for spec in manifest(run)["base"].values()} == hashes
    assert torch.equal(loaded(run)[f"lm/{NORM}"], tensors["model.norm.weight"].float())


@pytest.mark.parametrize("declare", [from_recipe, from_path, from_path_on_meta])
def test_a_changed_base_is_refused_and_costs_no_checkpoint(tmp_path, base, capsys, declare):
    run = tmp_path / "run"
    tune(run, 1, declare, base)
    shutil.copytree(base, tmp_path / "original")
    change_one_element(base)
    evaluate = partial(st.evaluate, jobs.config(run, 1), Tuning(declare, base))
    for attempt in (partial(tune, run, 2, declare, base), evaluate, partial(loaded, run)):
        with pytest.raises(st.UsageError, match=r"base model has changed: model\.norm\.weight.*Put the original back"):
            attempt()
    assert main(["inspect", str(run), "--verify"]) == 1
    assert "UNREADABLE: The base model has changed" in capsys.readouterr().out
    assert main(["export", str(run), str(tmp_path / "out")]) != 0
    assert not list(tmp_path.glob("out/lm/*.safetensors"))
    assert checkpoints(run) == ["step-00000001"]
    tune(run, 2, declare, tmp_path / "original")
    assert distance(weights(run), whole(expected(tmp_path / "original", 2))) < 1e-5


def test_another_base_is_refused_though_the_first_is_still_there(tmp_path, base):
    tune(tmp_path / "run", 1, from_recipe, base)
    with pytest.raises(st.UsageError, match=f"base model has changed.*read from {base}"):
        tune(tmp_path / "run", 2, from_recipe, jobs.save_base(tmp_path / "other", seed=1))


def test_a_moved_base_can_be_named_even_in_other_shards(tmp_path, base, capsys):
    run, out, moved = tmp_path / "run", tmp_path / "out", tmp_path / "moved"
    tune(run, 1, from_path, base)
    saved = {name: tensor.clone() for name, tensor in weights(run).items()}
    jobs.open_model(base).save_pretrained(moved, max_shard_size="50KB")
    shutil.rmtree(base)
    for attempt in (partial(tune, run, 2, from_path, base), partial(loaded, run)):
        with pytest.raises(st.UsageError, match=r"model\.safetensors is gone.*--base"):
            attempt()
    assert main(["inspect", str(run)]) == 1
    assert main(["export", str(run), str(out), "--adapter"]) == 0  # which needs no base
    assert main(["inspect", str(run), "--verify", "--base", str(moved)]) == 0
    assert "left to the base model" in capsys.readouterr().out
    assert main(["export", str(run), str(out), "--base", str(moved)]) == 0
    assert distance(loaded(out), saved) == distance(loaded(run, base=moved), saved) == 0
    tune(tmp_path / "next", 1, from_path, {"path": str(run), "base": str(moved)})
    tune(run, 2, from_path, moved)
    assert distance(loaded(run), whole(expected(moved, 2))) < 1e-5


def test_a_hub_model_is_found_in_another_cache_or_its_revision_is_named(tmp_path, monkeypatch):
    snapshot = f"models--some--model/snapshots/{'a1' * 20}"
    base = jobs.save_base(tmp_path / "cache" / snapshot)
    tune(tmp_path / "run", 1, from_path, base)
    saved = loaded(tmp_path / "run")
    (tmp_path / "cache").rename(tmp_path / "elsewhere")
    with pytest.raises(st.UsageError, match=f"hf download some/model --revision {'a1' * 20}"):
        loaded(tmp_path / "run")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "elsewhere"))
    assert distance(loaded(tmp_path / "run"), saved) == 0


def test_other_runs_and_tools_take_it_whole(tmp_path, base):
    run, mirror = tmp_path / "run", str(tmp_path / "mirror")
    tune(run, 2, from_path, base, ema={"decay": 0.5}, checkpoint={"mirror": mirror})
    plain = expected(base, 2)
    metrics = st.evaluate(jobs.config(run, 2), Tuning(from_path, None))
    assert metrics["val/loss"] == pytest.approx(jobs.next_token_loss(plain, jobs.TOKENS).item(), abs=1e-5)
    assert torch.equal(loaded(run, ema=True)[f"lm/{NORM}"], plain.state_dict()[NORM])

    tune(tmp_path / "branch", 3, from_path, None, resume_from=str(run))
    tune(tmp_path / "warm", 1, from_path_on_meta, run, optimizer={"type": "SGD", "lr": 0.0})
    shutil.rmtree(run)  # neither of them may depend on it
    assert distance(loaded(tmp_path / "warm"), whole(plain)) < 1e-5
    tune(run, 3, from_path, base, checkpoint={"mirror": mirror})
    for folder in (run, tmp_path / "branch"):
        assert distance(loaded(folder), whole(expected(base, 3))) < 1e-5
    for folder in (run, tmp_path / "branch", tmp_path / "warm"):
        assert stored_weights(folder) == jobs.trainable(plain).keys()


class Writing(Tuning):
    def train_step(self, step):
        if step.index == 1:
            with torch.no_grad():
                step.models["lm"].get_parameter(NORM)[-1] += 1  # on a sharded backend, in the last rank's piece
        super().train_step(step)


@pytest.mark.parametrize("backend", thinned(["ddp", "fsdp", "zero2", "zero3"], ["fsdp"]))
def test_a_frozen_tensor_that_the_task_writes_to_is_stored_from_then_on(ranks, tmp_path, base, backend):
    run = tmp_path / "run"
    ranks(2).run(tune, run, 2, from_recipe, base, task=Writing, backend=backend, checkpoint={"every_steps": 1})
    tune(run, 3, from_recipe, base)
    plain = jobs.with_lora(jobs.open_model(base))
    assert stored_weights(run) == {*jobs.trainable(plain), f"lm/{NORM}"}
    plain.get_parameter(NORM)[-1] += 1
    assert torch.equal(loaded(run)[f"lm/{NORM}"], plain.get_parameter(NORM))


def with_a_later_builder_that_writes(base):
    module = jobs.blank()

    def build_other():
        module.get_parameter(NORM).detach()[-1] += 1
        return torch.nn.Linear(1, 1)

    return {"lm": st.Model(module, weights=base), "other": st.Model(build_other, frozen=True)}


@pytest.mark.parametrize("backend", thinned(["ddp", "fsdp", "zero2", "zero3"], ["zero3"]))
def test_a_write_between_the_loading_and_the_first_step_is_stored(ranks, tmp_path, base, backend):
    ranks(2).run(tune, tmp_path / "run", 1, with_a_later_builder_that_writes, base, backend=backend)
    plain = jobs.with_lora(jobs.open_model(base))
    assert stored_weights(tmp_path / "run") == {*jobs.trainable(plain), f"lm/{NORM}"}
    plain.get_parameter(NORM)[-1] += 1
    assert torch.equal(loaded(tmp_path / "run")[f"lm/{NORM}"], plain.get_parameter(NORM))


def test_a_file_that_changes_before_the_first_step_is_not_relied_on(tmp_path, base):
    def build_other():
        change_one_element(base)
        return torch.nn.Linear(1, 1)

    plain = expected(shutil.copytree(base, tmp_path / "original"), 1)
    tune(tmp_path / "run", 1, lambda: {"lm": from_path(base), "other": st.Model(build_other, frozen=True)})
    assert distance(loaded(tmp_path / "run"), whole(plain)) < 1e-5


def test_a_base_in_a_temporary_folder_is_stored_unless_told_otherwise(tmp_path, base, capsys):
    with tempfile.TemporaryDirectory() as folder:
        staged = shutil.copytree(base, f"{folder}/base")
        tune(tmp_path / "run", 1, from_path, staged)
        assert f"lies in the temporary folder {folder}" in "".join(capsys.readouterr())
        tune(tmp_path / "small", 1, from_path, staged, checkpoint={"include_base": False})
    plain = expected(base, 1)
    assert distance(loaded(tmp_path / "run"), whole(plain)) < 1e-5
    assert stored_weights(tmp_path / "small") == jobs.trainable(plain).keys()
    assert distance(loaded(tmp_path / "small", base=base), whole(plain)) < 1e-5


def test_a_base_that_has_moved_with_its_run_is_found(tmp_path):
    tune(tmp_path / "project/runs/a", 1, from_path, jobs.save_base(tmp_path / "project/base"))
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    assert distance(loaded(moved / "runs/a"), whole(expected(moved / "base", 1))) < 1e-5


def test_a_name_that_only_contains_lora_is_no_adapter(tmp_path):
    def build():
        module = jobs.llama()
        module.flora_scale = torch.nn.Parameter(torch.ones(1), requires_grad=False)
        return module

    torch.save(build().state_dict(), tmp_path / "base.pt")
    tune(tmp_path / "run", 1, lambda: st.Model(build, weights=tmp_path / "base.pt"))
    assert "base" not in manifest(tmp_path / "run")


def with_the_norm_thawed(base):
    module = jobs.blank()
    module.get_parameter(NORM).requires_grad = True
    return st.Model(module, weights=base)


def test_what_an_earlier_run_trained_in_the_base_is_kept(tmp_path, base):
    tune(tmp_path / "thawed", 1, with_the_norm_thawed, base)
    trained = loaded(tmp_path / "thawed")[f"lm/{NORM}"]
    tune(tmp_path / "run", 1, from_path, tmp_path / "thawed")
    shutil.rmtree(tmp_path / "thawed")
    assert not torch.equal(trained, jobs.open_model(base).model.norm.weight)
    assert torch.equal(loaded(tmp_path / "run")[f"lm/{NORM}"], trained)


class Deleting(Tuning):
    def train_step(self, step):
        if step.index == 1:
            shutil.rmtree(self.arguments[0])
        super().train_step(step)


def test_a_base_that_goes_during_the_run_is_stored(tmp_path, base, capsys):
    plain = expected(base, 2)
    tune(tmp_path / "run", 2, from_path, base, task=Deleting, checkpoint={"every_steps": 1})
    assert "checkpoints now hold its weights too" in "".join(capsys.readouterr())
    assert distance(loaded(tmp_path / "run"), whole(plain)) < 1e-5


def from_function(base, change):
    readers = st.open_weights(jobs.blank(), base)
    return st.Model(
        jobs.blank, weights=lambda name: change(readers[name]()) if name in readers else None, init=jobs.start_adapters
    )


def from_memory(base):
    return st.Model(jobs.blank, weights=jobs.with_lora(jobs.open_model(base)).state_dict().get, meta=True)


@pytest.mark.parametrize("source", ["a function that changes it", "memory", "a run", "a trainer's folder", "asked for"])
def test_a_base_without_a_lasting_address_is_stored(tmp_path, base, source):
    run = tmp_path / "run"
    model, changes = (from_path, base), {}
    if source == "a function that changes it":
        model = from_function, base, lambda values: values.mul_(2)
    elif source == "memory":
        model = from_memory, base
    elif source == "a run":
        tune(tmp_path / "earlier", 1, lambda: jobs.open_model(base))
        model = from_path, tmp_path / "earlier"
    elif source == "a trainer's folder":
        model = from_path, shutil.copytree(base, tmp_path / "checkpoint-300")
    else:
        changes = {"checkpoint": {"include_base": True}}
    tune(run, 1, *model, **changes)
    assert manifest(run)["version"] == 1 and "base" not in manifest(run)
    norm = loaded(run)[f"lm/{NORM}"]
    for folder in tmp_path.iterdir():
        if folder != run:
            shutil.rmtree(folder)
    tune(run, 2, from_path, base)
    assert torch.equal(loaded(run)[f"lm/{NORM}"], norm)


def test_a_small_run_becomes_whole_on_request(tmp_path, base):
    tune(tmp_path / "run", 1, from_path, base)
    tune(tmp_path / "run", 2, from_path, base, checkpoint={"include_base": True})
    plain = expected(base, 2)
    shutil.rmtree(base)
    assert distance(loaded(tmp_path / "run"), whole(plain)) < 1e-5


def test_resized_embeddings_are_stored(tmp_path, base):
    def build():
        return jobs.with_lora(jobs.llama(vocab_size=30))

    tune(tmp_path / "run", 1, lambda: st.Model(build), weights={"lm": {"path": str(base), "strict": False}})
    embedding = "lm/base_model.model.model.embed_tokens.weight"
    assert stored_weights(tmp_path / "run") == {*jobs.trainable(build()), embedding}


def test_a_torch_file_and_adapters_without_peft(tmp_path):
    first = jobs.OwnLora().state_dict()
    torch.save({"state_dict": first, "epoch": 3}, tmp_path / "base.pt")
    for steps in (1, 2):
        tune(tmp_path / "run", steps, lambda: st.Model(jobs.OwnLora, weights=tmp_path / "base.pt"))
    assert stored_weights(tmp_path / "run") == {"lm/lora_A", "lm/lora_B"}
    st.load_weights(module := jobs.OwnLora(), tmp_path / "run")
    assert torch.equal(module.head.weight, first["head.weight"]) and module.lora_B.any()


def test_stacked_experts_are_left_out_too(tmp_path):
    base = jobs.save_base(tmp_path / "base", architectures.qwen3_moe)
    tune(tmp_path / "run", 1, from_recipe, base, {"r": 2})
    module = jobs.with_lora(architectures.qwen3_moe(), target_modules=["q_proj", "v_proj"])
    st.load_weights(module, tmp_path / "run")
    assert stored_weights(tmp_path / "run") == jobs.trainable(module).keys()
    assert distance(module.unload().state_dict(), jobs.open_model(base).state_dict()) == 0


def with_a_teacher(base):
    return {"lm": from_path(base), "teacher": st.Model(jobs.blank, follows="lm", momentum=0.5)}


@pytest.mark.parametrize("backend", thinned(["ddp", "fsdp", "zero3"], ["zero3"]))
def test_a_teacher_shares_the_base(ranks, tmp_path, base, backend):
    tune(tmp_path / "whole", 2, with_a_teacher, base, checkpoint={"include_base": True})
    tune(tmp_path / "run", 1, with_a_teacher, base)
    ranks(2).run(tune, tmp_path / "run", 2, with_a_teacher, base.rename(tmp_path / "moved"), backend=backend)
    assert all("lora_" in name for name in stored_weights(tmp_path / "run"))
    assert distance(weights(tmp_path / "run"), weights(tmp_path / "whole")) < 1e-5


@pytest.mark.parametrize("how", ["read from there", "linked to there", "moved there"])
def test_an_export_never_replaces_the_base(tmp_path, capsys, how):
    place = tmp_path / "out/lm"
    base = jobs.save_base(place)
    if how == "linked to there":
        base = shutil.copytree(place, tmp_path / "base", copy_function=os.symlink)
    elif how == "moved there":
        base = place.rename(tmp_path / "base")
    tune(tmp_path / "run", 1, from_recipe, base)
    saved = loaded(tmp_path / "run")
    if how == "moved there":
        base.rename(place)
    for kind in ("--merge", "--adapter"):
        assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), kind, "--overwrite"]) != 0
        assert "is the base model" in capsys.readouterr().err
    assert distance(loaded(tmp_path / "run", base=place), saved) == 0


def test_an_export_that_is_another_runs_base_is_kept_when_it_is_replaced(tmp_path, base):
    first, second, out = tmp_path / "first", tmp_path / "second", tmp_path / "out"
    tune(first, 1, lambda: jobs.open_model(base))
    assert main(["export", str(first), str(out)]) == 0
    tune(second, 1, from_path, out / "lm")
    plain = expected(shutil.copytree(out / "lm", tmp_path / "copy"), 2)
    assert main(["export", str(first), str(out)]) == 0
    assert not (out / "lm/.earlier-exports").exists()  # the same weights again

    for steps in (2, 3):
        tune(first, steps, lambda: jobs.open_model(base))
        assert main(["export", str(first), str(out)]) == 0
    (kept,) = (out / "lm/.earlier-exports").iterdir()
    with pytest.raises(st.UsageError, match=f"set the original aside, in {kept}"):
        tune(second, 2, from_path, out / "lm")
    tune(second, 2, from_path, kept)
    assert distance(loaded(second), whole(plain)) < 1e-5


class Rescaling(Tuning):
    def train_step(self, step):
        if step.index == 1:
            for layer in step.models["lm"].modules():
                if hasattr(layer, "set_scale"):
                    layer.set_scale("default", 0.5)
        super().train_step(step)


def test_adapters_that_the_task_has_rescaled_are_not_merged_as_they_were_built(tmp_path, base, capsys):
    tune(tmp_path / "run", 2, from_path, base, task=Rescaling)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--merge"]) != 0
    assert "or their scale" in capsys.readouterr().err


def test_the_folder_of_an_adapter_export_loads_as_any_export_does(tmp_path, base):
    tune(tmp_path / "run", 1, from_path, base)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--adapter"]) == 0
    st.load_weights(module := jobs.with_lora(jobs.open_model(base)), tmp_path / "out")
    assert distance(whole(module), loaded(tmp_path / "run")) == 0


def test_a_released_checkpoint_opens_and_resumes_and_becomes_small(tmp_path):
    """41d4f0f trained its two steps."""
    run, base = shutil.copytree(RELEASED / "run", tmp_path / "run"), RELEASED / "base"
    settings = {"r": 2, "target_modules": ["c_attn"]}
    st.load_weights(module := jobs.with_lora(jobs.gpt2(8), **settings), run)
    assert distance(whole(module), whole(jobs.plain_loop(jobs.with_lora(jobs.open_model(base), **settings), 2))) < 1e-5
    assert main(["export", str(run), str(tmp_path / "out"), "--adapter"]) == 0
    tune(run, 4, from_recipe, base, {"r": 2})
    plain = jobs.plain_loop(jobs.with_lora(jobs.open_model(base), **settings), 4)
    assert distance(weights(run), whole(plain)) < 1e-5
    assert stored_weights(run) == jobs.trainable(plain).keys()


@pytest.mark.full
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_verify_compares_small_checkpoints(tmp_path, quantize):
    base = jobs.save_base(tmp_path / "base", partial(jobs.llama, vocab_size=384))
    ByT5Tokenizer().save_pretrained(base)
    (tmp_path / "text.txt").write_text("".join(f"{n} and one is {n + 1}.\n\n" for n in range(30)))
    arguments = {"model": str(base), "data": str(tmp_path / "text.txt"), "lora_rank": 2, "quantize": quantize}
    task = {"task": "scaletrain.recipes.causal_lm:CausalLM", "task_args": arguments | {"cache_dir": str(tmp_path)}}
    (tmp_path / "config.json").write_text(json.dumps(jobs.config(tmp_path / "run", 2, **task)))
    result = command("verify", tmp_path / "config.json", "--backends", "fsdp", "--steps", 2)
    assert result.returncode == 0, result.stdout + result.stderr
