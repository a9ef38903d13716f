"""The recipes need only the config value for tensor parallelism."""

import json

import lora_jobs
import pytest
import transformers
from thinning import thinned

import scaletrain as st
from harness import distance, rows, weights


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensor-recipes")
    lora_jobs.save_base(folder / "base", lambda: lora_jobs.llama(vocab_size=384, num_attention_heads=4))
    transformers.ByT5Tokenizer().save_pretrained(folder / "base")
    words = ["one", "three", "seventeen", "forty", "six", "a hundred", "two", "ninety", "ten", "zero", "five", "eleven"]
    texts = [{"text": f"{word} comes before {word * 2}"} for word in words]
    pairs = [{"prompt": word, "chosen": f" {word}!", "rejected": " no"} for word in words]
    for name, records in (("texts", texts), ("pairs", pairs)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (folder / "text.txt").write_text(" ".join(words * 5))
    return folder


def task_of(name, files):
    pretrained = {"model": str(files / "base"), "max_length": 48}
    texts = pretrained | {"data": str(files / "texts.jsonl"), "validation_data": str(files / "texts.jsonl")}
    pairs = pretrained | {"data": str(files / "pairs.jsonl"), "validation_data": str(files / "pairs.jsonl")}
    return {
        "gpt": ("gpt:GPT", {"text": str(files / "text.txt"), "layers": 2, "width": 16, "context": 8}),
        "causal-lm": ("causal_lm:CausalLM", texts),
        "lora": ("causal_lm:CausalLM", texts | {"lora_rank": 2}),
        "dpo": ("dpo:DPO", pairs),
        "dpo-lora": ("dpo:DPO", pairs | {"lora_rank": 2}),
    }[name]


@pytest.mark.parametrize("name", thinned(["gpt", "causal-lm", "lora", "dpo", "dpo-lora"], ["gpt", "causal-lm"]))
def test_a_recipe_ends_where_one_process_does(ranks, tmp_path, files, name):
    """Each recipe's own tests compare that process with a plain loop."""
    task, arguments = task_of(name, files)
    config = {"task": f"scaletrain.recipes.{task}", "task_args": arguments, "batch_size": 5, "precision": "fp32"}
    config |= {"optimizer": {"type": "SGD", "lr": 0.05, "momentum": 0.9}, "loader": {"workers": 0}}
    st.train(config | {"output_dir": str(tmp_path / "alone"), "steps": 1})
    first = weights(tmp_path / "alone")
    st.train(config | {"output_dir": str(tmp_path / "alone"), "steps": 3})
    split = {"output_dir": str(tmp_path / "split"), "steps": 3, "backend": "fsdp", "parallel": {"tensor": 2}}
    ranks(4).run(st.train, config | split)

    expected = weights(tmp_path / "alone")
    assert distance(weights(tmp_path / "split"), expected) < 1e-5 < 1e-3 < distance(first, expected)
    validation = [rows(tmp_path / run)[-1]["val/loss"] for run in ("split", "alone")]
    assert validation[0] == pytest.approx(validation[1], rel=1e-4)
