"""Weights out of a run, and into one."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from thinning import thinned
from torch import nn

import jobs
import scaletrain as st
from harness import distance, newest, train_job, weights
from scaletrain.cli import main
from toy import network, train, variant

JOB = jobs.LanguageModel(optimizer={"type": "AdamW", "lr": 0.01, "eps": 1e-4})


@pytest.fixture(scope="module")
def run(ranks, tmp_path_factory):
    ranks(3).run(train_job, JOB, folder := tmp_path_factory.mktemp("run"), "zero3", stop_at_step=4)
    return folder


def export(*arguments):
    assert main(["export", *map(str, arguments)]) == 0


def gap(state, steps=4):
    return distance({f"net/{name}": value for name, value in state.items()}, jobs.plain_loop(JOB, steps=steps)[0])


@pytest.mark.parametrize("file_format", ["safetensors", "pt"])
def test_a_tied_model_loads_into_the_plain_module(run, tmp_path, file_format):
    export(run, tmp_path, "--format", file_format)
    assert os.listdir(tmp_path / "net") == [f"model.{file_format}"]
    path = tmp_path / f"net/model.{file_format}"
    (net := jobs.Decoder()).load_state_dict(
        torch.load(path, weights_only=True) if file_format == "pt" else load_file(path)
    )
    assert gap(net.state_dict()) < 1e-5


def test_shards_have_an_index_and_replace_an_earlier_export(run, tmp_path):
    export(run, tmp_path)
    export(newest(run), tmp_path, "--max-shard-size", "1kB", "--dtype", "bf16")
    index = json.loads((tmp_path / "net/model.safetensors.index.json").read_text())
    files = set(index["weight_map"].values())
    assert len(files) > 2 and set(os.listdir(tmp_path / "net")) == {*files, "model.safetensors.index.json"}
    state = {name: load_file(tmp_path / "net" / file)[name] for name, file in index["weight_map"].items()}
    assert all(torch.equal(state[key.removeprefix("net/")], value.bfloat16()) for key, value in weights(run).items())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in state.values())
    assert st.load_weights(net := jobs.Decoder(), tmp_path) == ([], [])
    assert torch.equal(net.head.weight, state["head.weight"].float())


def test_a_user_can_leave_with_the_optimizer(run, tmp_path):
    export(run, tmp_path, "--optimizer")
    st.load_weights(net := jobs.Decoder(), tmp_path / "net")
    trainable = [(name, p) for name, p in net.named_parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(JOB.groups(trainable))
    optimizer.load_state_dict(torch.load(tmp_path / "net/optimizer.pt", weights_only=True))
    JOB.loss({"net": net}, JOB.collate(JOB.examples()[: jobs.BATCH]), {}).backward()
    nn.utils.clip_grad_norm_(net.parameters(), JOB.clip)
    for group in optimizer.param_groups:
        group["lr"] = group["initial_lr"] * JOB.factor(4)
    optimizer.step()
    assert gap(net.state_dict(), steps=5) < 1e-5


def test_each_trained_model_and_part_is_exported(tmp_path):
    train_job(jobs.Gan(), tmp_path / "gan")
    export(tmp_path / "gan", tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == ["d", "g"]
    jobs.Gan().build()["d"].load_state_dict(load_file(tmp_path / "out/d/model.safetensors"))
    for source in ("gan", "out"):
        with pytest.raises(st.UsageError, match="several models"):
            st.load_weights(jobs.stack(5, 5), tmp_path / source)
        assert st.load_weights(jobs.stack(5, 5), tmp_path / source, model="g") == ([], [])
    train_job(jobs.OneModuleGan(), tmp_path / "parts")
    export(tmp_path / "parts", tmp_path / "out", "--optimizer")
    assert sorted(os.listdir(tmp_path / "out/net")) == ["model.safetensors", "optimizer-ae.pt", "optimizer-disc.pt"]


def test_a_failed_export_says_why_and_leaves_the_earlier_one(tmp_path, capsys):
    def build():
        net = network()
        net.register_buffer("large", torch.tensor(1e6))
        return net

    train(tmp_path / "run", variant(models=lambda self: {"net": build}))
    export(tmp_path / "run", tmp_path)
    before = (tmp_path / "net/model.safetensors").read_bytes()
    assert main(["export", str(tmp_path / "run"), str(tmp_path), "--dtype", "fp16"]) == 2
    os.truncate(newest(tmp_path / "run") / "rank-00000.safetensors", 500)
    assert main(["export", str(tmp_path / "run"), str(tmp_path)]) == 1
    assert main(["export", str(tmp_path / "nothing"), str(tmp_path)]) == 2
    errors = capsys.readouterr().err
    assert "too large for fp16" in errors and "is damaged" in errors and "does not exist" in errors
    assert os.listdir(tmp_path / "net") == ["model.safetensors"]
    assert (tmp_path / "net/model.safetensors").read_bytes() == before


class Transformers(jobs.Job):
    def modules(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        sizes = {"vocab_size": 13, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
        rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
        return {"net": GPT2LMHeadModel(GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0))}

    def examples(self):
        return [
            {"tokens": row} for row in torch.randint(13, (jobs.EXAMPLES, 8), generator=torch.Generator().manual_seed(0))
        ]

    def loss(self, models, batch, cache):
        return models["net"](batch["tokens"], labels=batch["tokens"]).loss


@pytest.mark.parametrize("backend", thinned(["fsdp", "zero3"], ["zero3"]))
def test_from_pretrained_opens_a_transformers_export(ranks, tmp_path, backend):
    from transformers import AutoModelForCausalLM

    job = Transformers(optimizer=jobs.SGD | {"lr": 0.01})
    ranks(2).run(train_job, job, tmp_path / "run", backend, activation_checkpointing=True)
    assert "2 blocks" in ranks(2).output
    export(tmp_path / "run", tmp_path, "--max-shard-size", "4kB")
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "net", output_loading_info=True)
    assert not any(report.values()) and model.lm_head.weight is model.transformer.wte.weight
    assert json.loads((tmp_path / "net/config.json").read_text())["architectures"] == ["GPT2LMHeadModel"]
    assert model.config.use_cache
    assert (
        distance({f"net/{name}": value for name, value in model.state_dict().items()}, jobs.plain_loop(job)[0]) < 1e-5
    )


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


@pytest.mark.parametrize(
    ("file", "wrap", "prefix"),
    [
        ("w.safetensors", dict, ""),
        ("w.pt", dict, ""),
        ("W.PTH", lambda state: {"model": prefixed("module._orig_mod.", state), "epoch": 3}, ""),
        (
            "w.ckpt",
            lambda state: {"state_dict": prefixed("generator.", state) | {"critic.w": torch.ones(1)}},
            "generator",
        ),
        ("w.bin", lambda state: {"MODEL_STATE": prefixed("module.net.", state)}, "net."),
        ("w.pt", lambda state: {"ema": prefixed("module.", state), "model": {"w": torch.ones(1)}}, "ema"),
    ],
)
def test_files_from_other_tools(tmp_path, file, wrap, prefix):
    source = nn.ModuleDict({"inner": nn.ModuleDict({"module": nn.Linear(2, 2)}), "submodule": nn.Linear(2, 2)})
    (save_file if file.endswith("safetensors") else torch.save)(wrap(source.state_dict()), tmp_path / file)
    for path in (tmp_path / file, tmp_path):
        target = nn.ModuleDict({"inner": nn.ModuleDict({"module": nn.Linear(2, 2)}), "submodule": nn.Linear(2, 2)})
        assert st.load_weights(target, path, prefix=prefix) == ([], [])
        assert distance(target.state_dict(), source.state_dict()) == 0


def test_loading_in_part_is_asked_for_and_reported(tmp_path, caplog):
    state = network().state_dict() | {"2.weight": torch.ones(9, 6), "extra": torch.ones(1)}
    del state["2.bias"]
    torch.save(state, path := tmp_path / "w.pt")
    with pytest.raises(st.UsageError, match=r"missing: 2\.bias; unexpected: extra"):
        st.load_weights(network(), path)
    assert st.load_weights(net := network(), path, strict=False) == (["2.weight", "2.bias"], ["extra", "2.weight"])
    assert torch.equal(net[0].weight, state["0.weight"]) and "2.weight (9, 6) for (3, 6)" in caplog.text
    torch.save(prefixed("net.", network().state_dict()), path)
    with pytest.raises(st.UsageError, match=r"Nothing in .* matches .* Try the prefix 'net'"):
        st.load_weights(network(), path, strict=False)


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_bad_files_are_named_and_no_code_in_them_runs(tmp_path):
    torch.save({"state_dict": network().state_dict(), "extra": Planted(tmp_path / "ran")}, tmp_path / "code.ckpt")
    for name in ("cut.pt", "cut.safetensors", "notes.txt"):
        (tmp_path / name).write_bytes(b"PK\x03\x04 and no more")
    (tmp_path / "a.index.json").write_text('{"weight_map": {"0.weight": "../w.safetensors"}}')
    for name, message in {
        "code.ckpt": "could run code",
        "cut.pt": "not a readable torch file",
        "cut.safetensors": "not a readable safetensors file",
        "notes.txt": "not a known kind",
        "a.index.json": "not a weight file in its own folder",
        "absent.pt": "does not exist",
    }.items():
        with pytest.raises(st.UsageError, match=message):
            st.load_weights(network(), tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("backend", thinned(["ddp", "fsdp", "zero3"], ["fsdp", "zero3"]))
def test_a_run_starts_from_weights_and_resumes_without_them(ranks, tmp_path, backend):
    train(tmp_path / "first")
    export(tmp_path / "first", tmp_path)
    still = {"backend": backend, "optimizer": {"lr": 0.0}, "weights": {"net": str(tmp_path / "net/model.safetensors")}}
    ranks(2).run(train, tmp_path / "second", stop_at_step=1, **still)
    (tmp_path / "net/model.safetensors").unlink()
    ranks(2).run(train, tmp_path / "second", **still)
    assert distance(weights(tmp_path / "second"), weights(tmp_path / "first")) == 0


def test_a_frozen_model_gets_its_weights_at_every_start(tmp_path):
    train(tmp_path / "teacher")
    seen = []

    def loss(self, batch, ctx):
        seen.append(ctx.models["teacher"][0].weight.cpu())
        return (ctx.models["net"](batch["x"]) - ctx.models["teacher"](batch["x"])).square().mean()

    teacher = st.Model(network, frozen=True, weights=tmp_path / "teacher")
    for stop in (1, 2):
        train(
            tmp_path / "student",
            variant(models=lambda self: {"net": network, "teacher": teacher}, loss=loss),
            steps=stop,
        )
    assert seen and all(torch.equal(weight, weights(tmp_path / "teacher")["net/0.weight"]) for weight in seen)
