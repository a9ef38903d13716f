"""The planner with context and tensor parallelism, and "auto" with it."""

import json
import re
import shlex

import pytest
import torch
from parallel_jobs import Llama, LlamaTask
from torch import nn

import scaletrain as st
from harness import ROOT, JobTask, config_for, distance, weights
from jobs import plain_loop
from scaletrain.backends.footprint import Sizes
from scaletrain.cli import main
from scaletrain.config.loading import load_config
from scaletrain.recipes.gpt import GPT
from scaletrain.tools.metering.axes import Axes
from scaletrain.tools.metering.stretching import stretched
from scaletrain.tools.planner import lay_out, plan_here
from scaletrain.tools.tracing import Survey
from scaletrain.torch_internals import tree_map
from toy import Toy

slow = pytest.mark.slow
EIGHT_B = {"params": 8.03e9, "precision": "bf16", "memory": "80GB"}


def layout(**arguments):
    return st.plan(**EIGHT_B | arguments)["recommended"].get("parallel")


def test_the_simplest_layout_that_fits_is_recommended():
    assert layout(ranks=64, sequence_length=8192) is None
    assert layout(ranks=64, sequence_length=2**17) == {"context": 2}
    assert layout(ranks=64, sequence_length=2**20) == {"context": 16}
    for smaller in (2, 4, 8):
        report = st.plan(**EIGHT_B, ranks=64, sequence_length=2**20, parallel={"context": smaller})
        assert report["recommended"] is None and '"parallel": {"context": 16}' in report["note"]
    assert layout(ranks=24, sequence_length=2**18) == {"context": 4}  # 3 would fit, but doesn't divide the heads
    assert st.plan(**EIGHT_B, ranks=128, sequence_length=2**22)["recommended"] is None  # 64 would, but 32 heads


def test_a_bare_size_gets_only_a_layout_that_divides_its_heads():
    report = st.plan(**EIGHT_B | {"params": 4e8}, ranks=8, sequence_length=8192, batch_size=1)
    assert "12 heads, 6 of them" in report["note"]
    assert report["recommended"]["parallel"] == {"context": 4}


def test_tensor_parallelism_is_recommended_where_a_gathered_block_is_too_large():
    block = 10**9
    sizes = Sizes(8 * block, 8 * block, block, outside=0, tensor=block, slot_bytes=8, sliced=8 * block)

    def recommended(activations, node_size):
        found = Survey({"net": sizes}, {False: activations}, axes=Axes())
        return lay_out(found, 256, 256, True, 4.5e9, node_size=node_size)["recommended"]

    assert recommended(10**6, node_size=8)["parallel"] == {"tensor": 4}
    assert recommended(10**6, node_size=2) is None
    assert recommended(4 * 10**9, node_size=8)["parallel"].keys() == {"context", "tensor"}


def test_more_ranks_than_examples_get_an_axis():
    assert layout(ranks=64, sequence_length=4096, batch_size=63) is None
    assert layout(ranks=64, sequence_length=4096, batch_size=16) == {"context": 4}
    assert layout(ranks=64, batch_size=16) == {"tensor": 4}
    report = st.plan(**EIGHT_B, ranks=64, batch_size=16, node_size=2)
    assert report["recommended"]["parallel"] == {"tensor": 2} and "leaves 32 of the 64 ranks" in report["note"]


def test_a_given_layout_is_kept_and_divides_what_it_should():
    def planned(**parallel):
        return st.plan(**EIGHT_B, ranks=8, sequence_length=8192, batch_size=1, parallel=parallel)

    def activations(report):
        return report["fsdp"]["without_checkpointing"]["activation_bytes"]

    plain, context, tensor = planned(context=1), planned(context=4), planned(tensor=4)
    assert "parallel" not in plain["recommended"] and context["recommended"]["parallel"] == {"context": 4}
    assert 1 / 4 < activations(context) / activations(plain) < 0.27 < activations(tensor) / activations(plain) < 0.6
    for report in (plain, context, tensor):
        assert report["fsdp"]["state_bytes"] == pytest.approx(16 * 8.03e9 / 8)
    assert tensor["fsdp"]["buffers_bytes"] < context["fsdp"]["buffers_bytes"] == plain["fsdp"]["buffers_bytes"]
    assert "fsdp" in tensor["zero3"]["refused"] and "refused" not in context["zero3"]
    assert tensor["recommended"]["backend"] in ("fsdp", "hsdp")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--ranks 8 --context 3", "don't divide the run's 8"),
        ("--sequence-length 0", "--sequence-length should be 1 or more"),
        ("--sequence-length 1000000000", "2 to 4,194,304 tokens"),
        ("--ranks 12 --node-size 8", "don't fill nodes of 8"),
        ("--context 2", "unless --ranks gives"),
    ],
)
def test_impossible_requests_are_refused(capsys, words, message):
    assert main(["plan", "--params", "8e9", *words.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "note"), [("--set parallel.context=2", "use --context"), ("--memory 80", "with its unit, as in 80GB")]
)
def test_a_likely_slip_gets_a_note(capsys, words, note):
    assert main(["plan", "--params", "8_0e8", "--json", *words.split()]) == 0
    assert note in json.loads(capsys.readouterr().out)["note"]


def test_sizes_may_be_written_as_people_say_them(capsys):
    def printed(params, length):
        assert main(["plan", "--params", params, "--sequence-length", length, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert printed("8B", "128k") == st.plan(params=8e9, sequence_length=131_072)
    assert printed("350m", "128,000") == printed("3.5e8", "1.28e5") == st.plan(params=35e7, sequence_length=128_000)
    for careless in ("1,5k", "2.5", "1e999", "long"):
        with pytest.raises(SystemExit):
            printed("8B", careless)
        assert f"--sequence-length: '{careless}' is not a" in capsys.readouterr().err


def test_a_layout_that_cant_run_is_not_blamed_on_memory(capsys):
    assert main(["plan", "--params", "8B", "--ranks", "6", "--tensor", "3", "--memory", "80GB"]) == 0
    printed = capsys.readouterr().out
    assert "3 doesn't divide the 8 heads" in printed.splitlines()[-1] and "Nothing fits" not in printed


def test_the_manuals_plans_are_the_planners(capsys):
    page = (ROOT / "docs/parallelism.md").read_text()
    sessions = re.findall(r"```console\n\$ scaletrain (.*?)\n(.*?)```", page.replace("\\\n", ""), re.DOTALL)
    assert len(sessions) >= 2
    for command, shown in sessions:
        assert main(shlex.split(command)) == 0
        printed = capsys.readouterr().out.splitlines()
        assert [line for line in shown.splitlines() if line != "..." and line not in printed] == []

    commands = [command for command, _ in sessions]
    tables = re.findall(r"\| Flags \| (.*?) \| Fits \|\n\|[-|]+\n(.*?)\n\n", page, re.DOTALL)
    keys = {"Activations": "activation", "Sent": "communicated"}
    for command, (titles, table) in zip(commands, tables, strict=True):
        for row in table.splitlines():
            flags, *cells, fits = (cell.strip(" `") for cell in row.strip("|").split("|"))
            assert main([*shlex.split(command), *flags.removeprefix("none").split(), "--json"]) == 0
            entry = json.loads(capsys.readouterr().out)["fsdp"]
            figures = entry | entry["with_checkpointing"]
            sizes = [figures[f"{keys.get(title, title.lower())}_bytes"] for title in titles.split(" | ")]
            assert cells == [f"{size / 1e9:.1f}" for size in sizes], row
            assert fits == ("yes" if figures["largest_micro_batch"] else "no"), row
    assert layout(params=70.6e9, ranks=64, sequence_length=8192, batch_size=64) is None


def surveyed(task, ranks, budget=None, length=None, **changes):
    config = load_config(config_for(Llama(), "unused", "fsdp", **changes))
    return plan_here(config, task, ranks, budget, length=length)


class Llama3(LlamaTask):
    """The shape of Llama 3's 8B model, with a loss that holds no logits."""

    def models(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"vocab_size": 128_256, "intermediate_size": 14_336, "num_key_value_heads": 8, "use_cache": False}
        return {"net": lambda: LlamaForCausalLM(LlamaConfig(**sizes))}

    def train_step(self, step):
        step.update("net", self.loss)

    def loss(self, batch, ctx):
        net = ctx.models["net"]
        hidden = net.model(input_ids=batch["input_ids"], position_ids=batch["position_ids"]).last_hidden_state
        return st.chunked_cross_entropy(hidden, net.lm_head.weight, batch["labels"])


@slow
@pytest.mark.parametrize(
    "parallel", [{"context": 2, "tensor": 2}, pytest.param({"context": 1}, marks=pytest.mark.full)]
)
def test_a_bare_size_is_planned_like_a_traced_llama_of_that_size(tmp_path, parallel):
    """It also shows that the trace holds no mask, which at this length would take more than all else."""
    arguments = {"ranks": 8, "precision": "bf16", "sequence_length": 128_000, "batch_size": 2, "parallel": parallel}
    traced = st.plan(config_for(Llama(), tmp_path, optimizer={"type": "AdamW"}), Llama3(Llama()), **arguments)
    bare = st.plan(params=8.03e9, **arguments)
    assert "note" not in traced
    for backend in ("ddp", "fsdp"):
        for variant in ("with_checkpointing", "without_checkpointing"):
            assert bare[backend][variant] == pytest.approx(traced[backend][variant], rel=0.1)
        for figure in ("state_bytes", "buffers_bytes", "communicated_bytes"):
            assert bare[backend][figure] == pytest.approx(traced[backend][figure], rel=0.1)


class Longer(Llama):
    def examples(self):
        return [{"input_ids": torch.arange(200) % 7, "labels": torch.arange(200) % 5}] * 16


class Listed(Llama):
    def examples(self):
        return [{name: row.tolist() for name, row in example.items()} for example in super().examples()]

    def collate(self, examples):
        return super().collate([{name: torch.tensor(row) for name, row in example.items()} for example in examples])


class Truncating(Llama):
    def collate(self, examples):
        return {name: rows[:, :64] for name, rows in super().collate(examples).items()}


@slow
def test_a_sequence_length_gives_the_plan_for_data_of_that_length():
    expected = surveyed(LlamaTask(Longer()), 2)
    assert surveyed(LlamaTask(Llama()), 2, length=200) == surveyed(LlamaTask(Listed()), 2, length=200) == expected
    with pytest.raises(st.UsageError, match="cuts examples of 200 tokens to 64"):
        surveyed(LlamaTask(Truncating()), 2, length=200)
    with pytest.raises(st.UsageError, match="these hold none"):
        surveyed(Toy(), 2, length=200)


def test_both_texts_of_a_pair_get_the_sequence_length():
    def lengths(example, keys=None):
        return tree_map(len, stretched(example, keys, 20))

    long, short = torch.arange(7) % 3, torch.arange(4) % 3
    assert lengths(((long, long), (short, short))) == ((20, 20), (20, 20))
    parts = {"good": {"ids": short}, "bad": {"ids": long}, "classes": short}
    assert lengths(parts) == {"good": {"ids": 20}, "bad": {"ids": 20}, "classes": 4}
    flat = {"good": short, "bad": long, "classes": short}
    assert lengths(flat, ["good", "bad"]) == {"good": 20, "bad": 20, "classes": 4}


class Convolving(Llama):
    def modules(self):
        net = super().modules()["net"]
        net.mixer = nn.Conv1d(4, 4, 3)
        return {"net": net}


@slow
def test_only_axes_that_the_task_can_use_are_recommended():
    assert surveyed(LlamaTask(Llama()), 4, 1e9, batch_size=1)["recommended"]["parallel"] == {"context": 4}
    assert surveyed(LlamaTask(Convolving()), 4, 1e9, batch_size=1)["recommended"]["parallel"] == {"tensor": 4}

    no_keys = surveyed(JobTask(Llama()), 8, 1e9, batch_size=1)  # and 4 heads of keys and values
    assert no_keys["recommended"]["parallel"] == {"tensor": 4} and "sequence=[" in no_keys["note"]
    neither = surveyed(Toy(), 4, 1e9, batch_size=1)
    assert "parallel" not in neither["recommended"] and "tensor_plan=" in neither["note"]
    refused = surveyed(LlamaTask(Llama()), 8, 1e9, parallel={"tensor": 8})
    assert refused["recommended"] is None and "doesn't divide the 4 head(s)" in refused["fsdp"]["refused"]


@slow
def test_heads_that_a_tensor_plan_leaves_whole_are_all_left_to_context():
    both = {"parallel": {"context": 8, "tensor": 2}}
    assert "refused" not in surveyed(GPT(layers=1, heads=8, width=16, context=32), 16, **both)["fsdp"]
    assert "16 ranks can't share an attention's 8 heads" in surveyed(LlamaTask(Llama()), 16, **both)["fsdp"]["refused"]


def planned_from_file(folder, capsys, words, **changes):
    """A small GPT's config file, and the settings that the command recommends for it on 4 ranks."""
    config = {"task": "scaletrain.recipes.gpt:GPT", "task_args": {"layers": 1, "width": 16}, "steps": 1}
    (file := folder / "gpt.json").write_text(json.dumps(config | {"output_dir": str(folder / "run")} | changes))
    assert main(["plan", str(file), "--ranks", "4", "--json", *words.split()]) == 0
    return file, json.loads(capsys.readouterr().out)["recommended"]


@slow
def test_the_settings_to_paste_turn_off_an_axis_that_a_flag_has(tmp_path, capsys):
    changes = {"batch_size": 4, "backend": "fsdp", "parallel": {"tensor": 2}}
    file, recommended = planned_from_file(tmp_path, capsys, "--memory 1GB --tensor 1", **changes)
    assert recommended["backend"] == "ddp"
    assert load_config([file, recommended], ranks=4).parallel.tensor == 1


@slow
def test_a_batch_size_that_follows_from_the_ranks(tmp_path, capsys):
    theirs = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2, "zero_optimization": {"stage": 3}}
    backend = {"deepspeed_config": theirs}
    _, given = planned_from_file(tmp_path, capsys, "--memory 1GB --context 2", backend=backend)
    assert (given["parallel"], given["micro_batch_size"]) == ({"context": 2}, 2)  # a batch of 4 in 2 groups
    _, chosen = planned_from_file(tmp_path, capsys, "--memory 250MB --sequence-length 128000", backend=backend)
    assert "parallel" in chosen and chosen["batch_size"] == 8


class Cumulative(Llama):
    """It mixes positions where only a test of its values can see it."""

    def modules(self):
        net = super().modules()["net"]
        net.model.norm.register_forward_hook(lambda module, inputs, hidden: hidden.cumsum(1) / 8)
        return {"net": net}


def train_automatically(job, folder, **changes):
    st.train(config_for(job, folder, "auto", batch_size=1, micro_batch_size=None, **changes), LlamaTask(job))


@pytest.mark.parametrize(("job", "axis"), [(Llama(), "context"), (Cumulative(), "tensor")], ids=["plain", "refused"])
def test_auto_turns_on_only_an_axis_that_the_run_accepts(ranks, tmp_path, job, axis):
    ranks(2).run(train_automatically, job, tmp_path / "auto", steps=2)
    chosen = json.loads((tmp_path / "auto/config.json").read_text())
    assert chosen["parallel"] == {"context": 1, "tensor": 1, axis: 2}
    assert distance(weights(tmp_path / "auto"), plain_loop(job, 2, batch_size=1)[0]) < 1e-5
