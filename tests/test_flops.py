"""MFU without a `flops` method. The right counts come from torch's FlopCounterMode or from arithmetic."""

import pytest
import torch
from thinning import thinned
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import jobs
import scaletrain as st
import toy
from harness import distance, train_job, weights, whole_rows
from ranks import ENGINES
from scaletrain.distributed.device import peak_flops
from scaletrain.recipes.gpt import GPT


def operations(row):
    return row["speed/flops_per_second"] * row["speed/step_seconds"]


def counted(model, loss):
    with FlopCounterMode(display=False) as counter:
        loss(model).backward()
    return counter.get_total_flops()


class TracedGPT(GPT):
    flops = st.Task.flops


@pytest.mark.parametrize("backend", thinned(ENGINES, ["fsdp", "zero3"]))
def test_a_transformer_on_any_engine_without_its_recomputation_and_fillers(ranks, tmp_path, backend):
    task = {"task": "test_flops:TracedGPT", "task_args": {"layers": 2, "width": 16, "context": 8}}
    changes = {"steps": 2, "batch_size": 7, "activation_checkpointing": True, "eval": {"max_examples": 1}}
    ranks(2).run(toy.train, tmp_path, backend=backend, peak_tflops=1, **task, **changes)
    by_formula = GPT(**task["task_args"]).flops(torch.zeros(7, 9))
    for row in whole_rows(tmp_path):
        assert operations(row) == pytest.approx(by_formula)
        assert row["speed/mfu"] == pytest.approx(row["speed/flops_per_second"] / 2e12)


def convolutions():
    return nn.Sequential(nn.Conv2d(4, 6, 3, 2), nn.Conv2d(6, 6, 3, padding=1), nn.ConvTranspose2d(6, 2, 4, 2))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=31, num_key_value_heads=2, attn_implementation="eager", **sizes))


WORK = {
    "convolutions": (convolutions, torch.ones(8, 4, 9, 9), lambda net, x: net(x).mean()),
    "blocks": (lambda: jobs.stack(5, 5), torch.ones(8, 5), lambda net, x: net(x).mean()),
    "transformers": (llama, torch.ones(8, 5).long(), lambda net, x: net(input_ids=x, labels=x).loss),
}


@pytest.mark.parametrize(
    ("name", "compiled"),
    [
        ("convolutions", False),
        ("transformers", False),
        pytest.param("blocks", True, marks=pytest.mark.slow),
        pytest.param("transformers", True, marks=[pytest.mark.slow, pytest.mark.full]),
    ],
)
def test_the_count_is_torchs(tmp_path, name, compiled):
    build, examples, loss = WORK[name]
    task = toy.variant(
        models=lambda self: {"net": build},
        data=lambda self: {"train": examples},
        loss=lambda self, batch, ctx: loss(ctx.models["net"], batch),
    )
    torch.compiler.reset()
    toy.train(tmp_path, task, steps=3, micro_batch_size=4, peak_tflops=1, compile=compiled)
    expected = counted(build(), lambda net: loss(net, examples))
    assert operations(whole_rows(tmp_path)[-1]) == pytest.approx(expected, rel=0.01)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_what_cannot_be_counted_is_said_and_trains(tmp_path, capsys):
    def loss(self, batch, ctx):
        nested = torch.nested.nested_tensor([torch.ones(2, 2), torch.ones(3, 3)])
        torch.bmm(nested, nested)
        return ctx.models["net"](batch["x"]).mean()

    assert "speed/mfu" not in toy.train(tmp_path / "tried", toy.variant(loss=loss), peak_tflops=1).metrics
    assert capsys.readouterr().err.count("can't be counted") == 1
    toy.train(tmp_path / "uncounted", toy.variant(loss=loss))
    assert distance(weights(tmp_path / "tried"), weights(tmp_path / "uncounted")) == 0


def test_a_late_optimizer_is_counted_and_tracing_changes_nothing(tmp_path):
    train_job(jobs.Gan(), tmp_path / "traced", peak_tflops=1)
    train_job(jobs.Gan(), tmp_path / "plain")
    assert distance(weights(tmp_path / "traced"), weights(tmp_path / "plain")) == 0
    first, second, third, *_ = map(operations, whole_rows(tmp_path / "traced"))
    assert first == pytest.approx(second) and third > 1.1 * second
    assert "speed/mfu" not in whole_rows(tmp_path / "plain")[-1]


@pytest.mark.parametrize(
    ("name", "tera"),
    [
        *[("NVIDIA A100-SXM4-40GB", 312), ("NVIDIA A100 80GB PCIe", 312), ("NVIDIA H100 80GB HBM3", 989)],
        *[("NVIDIA H100 PCIe", 756), ("NVIDIA GH200 480GB", 989), ("Tesla T4", 65), ("Tesla V100-SXM2-32GB", 125)],
        *[("NVIDIA RTX A1000 Laptop GPU", None), ("NVIDIA T400", None), ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None)],
    ],
)
def test_a_gpus_peak_goes_by_its_whole_model_name(monkeypatch, name, tera):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert peak_flops(torch.device("cuda"), torch.bfloat16) == (tera and tera * 1e12)
