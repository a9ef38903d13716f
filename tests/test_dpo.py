"""The DPO recipe ends where a plain loop with full logits does."""

import copy
import json
import math
import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from thinning import matrix, thinned

import scaletrain as st
from harness import distance, newest, rows, stored, weights
from scaletrain.cli import main
from scaletrain.recipes.dpo import DPO

BETA, RATE, STEPS, BATCH = 0.3, 0.02, 4, 5
SMALL = {"vocab_size": 384, "bos_token_id": 1, "eos_token_id": 1}
SHAPES = {  # both have dropout, which the recipe must turn off
    "gpt2": transformers.GPT2Config(n_positions=64, n_embd=12, n_layer=2, n_head=2, **SMALL),
    "llama": transformers.LlamaConfig(
        hidden_size=12, intermediate_size=19, num_hidden_layers=2, num_attention_heads=2, attention_dropout=0.2, **SMALL
    ),
}
BACKENDS = ["ddp", "fsdp", "zero2", "zero3"]


def make_pairs(count, seed):
    rng = random.Random(seed)

    def text():
        return "".join(rng.choices("abcdefg", k=rng.randint(1, 14)))

    return [{"prompt": text(), "chosen": "y" + text(), "rejected": "n" + text()} for _ in range(count)]


PAIRS = {"train": make_pairs(BATCH, 0), "val": make_pairs(3, 1)}  # a step is an epoch, so the order doesn't matter


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    import tokenizers

    folder = tmp_path_factory.mktemp("dpo")
    letters = ["<unk>", "</s>", *"abcdefgyn"]
    by_letter = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, [], unk_token="<unk>")
    )
    for name, config in SHAPES.items():
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
        transformers.PreTrainedTokenizerFast(tokenizer_object=by_letter, eos_token="</s>").save_pretrained(
            folder / name
        )
    for name, pairs in PAIRS.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return folder


def train(files, folder, shape, backend, arguments=None, **changes):
    task_args = {"model": str(files / shape), "max_length": 64, "beta": BETA, "cache_dir": str(files / "cache")}
    task_args |= {"data": str(files / "train.jsonl"), "validation_data": str(files / "val.jsonl")}
    config = {
        "task": "scaletrain.recipes.dpo:DPO",
        "task_args": task_args | (arguments or {}),
        "output_dir": folder,
        "backend": backend,
        "steps": STEPS,
        "batch_size": BATCH,
        "micro_batch_size": 2,
        "optimizer": {"type": "SGD", "lr": RATE, "momentum": 0.9},
        "log": {"every_steps": 1},
        "loader": {"workers": 0},
    }
    return st.train(config | changes).metrics


def log_probability(model, prompt, answer):
    tokens = torch.tensor([2 + "abcdefgyn".index(letter) for letter in prompt + answer] + [1])
    each = model(tokens[None]).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None])
    return each[len(prompt) - 1 :].sum()


def judge(policy, reference, pairs):
    rewards = {}
    for side in ("chosen", "rejected"):
        ours = torch.stack([log_probability(policy, pair["prompt"], pair[side]) for pair in pairs])
        theirs = torch.stack([log_probability(reference, pair["prompt"], pair[side]) for pair in pairs])
        rewards[side] = BETA * (ours - theirs.detach())
    margin = rewards["chosen"] - rewards["rejected"]
    return {
        "loss": F.softplus(-margin).mean(),
        "chosen_reward": rewards["chosen"].mean(),
        "rejected_reward": rewards["rejected"].mean(),
        "margin": margin.mean(),
        "accuracy": (margin > 0).float().mean(),
    }


def assert_parity(folder, policy, reference):
    """Trains `policy` in a plain loop, and compares the run with it."""
    trained = {f"lm/{name}": parameter for name, parameter in policy.named_parameters() if parameter.requires_grad}
    first = {name: parameter.detach().clone() for name, parameter in trained.items()}
    optimizer = torch.optim.SGD(trained.values(), lr=RATE, momentum=0.9)
    logged = [row for row in rows(folder) if "lm/loss" in row]
    assert len(logged) == STEPS and logged[0]["lm/loss"] == pytest.approx(math.log(2), abs=1e-6)
    for row in logged:
        figures = judge(policy.eval(), reference.eval(), PAIRS["train"])
        if row is logged[0]:
            del figures["accuracy"]  # of margins that are zero but for rounding
        for name, value in figures.items():
            assert row[f"lm/{name}"] == pytest.approx(value.item(), abs=2e-5), name
        optimizer.zero_grad()
        figures["loss"].backward()
        optimizer.step()
    for name, value in judge(policy, reference, PAIRS["val"]).items():
        assert rows(folder)[-1][f"val/{name}"] == pytest.approx(value.item(), abs=2e-5), name
    ours = weights(folder)
    assert distance(trained, first) > 1e-3
    assert distance({name: ours[name] for name in trained}, trained) < 1e-5


def plain_models(files, shape):
    reference = transformers.AutoModelForCausalLM.from_pretrained(files / shape)
    return copy.deepcopy(reference), reference


@pytest.mark.parametrize(
    ("backend", "shape", "pack"), matrix(BACKENDS, list(SHAPES), [True, False], also=[("zero3", "gpt2", True)])
)
def test_same_weights_and_metrics(ranks, tmp_path, files, backend, shape, pack):
    ranks(2).run(train, files, tmp_path, shape, backend, {"pack": pack})
    assert_parity(tmp_path, *plain_models(files, shape))


@pytest.mark.parametrize(("backend", "recompute"), thinned([(b, r) for b in BACKENDS for r in (False, True)], []))
def test_with_activation_offload(ranks, tmp_path, files, backend, recompute):
    changes = {"activation_offload": True, "activation_checkpointing": recompute}
    ranks(2).run(train, files, tmp_path, "llama", backend, {"pack": True}, **changes)
    assert_parity(tmp_path, *plain_models(files, "llama"))


def test_after_chats_the_export_stops_at_the_end_of_a_turn(ranks, tmp_path, files):
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0, additional_special_tokens=["<|im_end|>"])
    tokenizer.save_pretrained(tmp_path / "base")
    plain_models(files, "llama")[0].save_pretrained(tmp_path / "base")
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    chats = [{key: [{"role": role, "content": pair[key]}] for key, role in roles.items()} for pair in PAIRS["train"]]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    arguments = {"data": str(tmp_path / "chats.jsonl"), "validation_data": None, "chat_template": "chatml"}
    (metrics,) = ranks(1).run(train, tmp_path, tmp_path / "run", "base", "ddp", arguments | {"max_length": 128})
    assert metrics["lm/margin"] > 0
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    stops = transformers.GenerationConfig.from_pretrained(tmp_path / "out/lm").eos_token_id
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in stops


def test_it_resumes_on_other_backends_and_stores_no_reference(ranks, tmp_path, files):
    run = tmp_path / "run"
    for size, backend, stop in [(2, "zero3", 1), (1, "ddp", 2), (2, "fsdp", 4)]:
        ranks(size).run(train, files, run, "llama", backend, {"pack": True}, stop_at_step=stop)
    policy, reference = plain_models(files, "llama")
    assert_parity(run, policy, reference)

    manifest, tensors = stored(newest(run))
    assert list(manifest["models"]) == ["lm"] and not [name for name in tensors if "reference" in name]
    assert main(["export", str(run), str(tmp_path / "out")]) == 0
    assert [path.name for path in (tmp_path / "out").iterdir() if path.is_dir()] == ["lm"]
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out/lm")
    assert distance(exported.state_dict(), policy.state_dict()) < 1e-5


@pytest.mark.parametrize("backend", thinned(BACKENDS, ["zero3"]))
def test_lora_across_a_resume(ranks, tmp_path, files, backend):
    import peft

    lora = {"r": 2, "lora_alpha": 64, "lora_dropout": 0.3, "target_modules": ["v_proj", "up_proj"]}
    arguments = {"lora": lora, "pack": True}
    ranks(2).run(train, files, tmp_path, "llama", backend, arguments, max_minutes=1e-9)
    first = {name.removeprefix("lm/"): tensor for name, tensor in weights(tmp_path).items() if "lora_" in name}
    ranks(2).run(train, files, tmp_path, "llama", backend, arguments, stop_at_step=2)
    ranks(1).run(train, files, tmp_path, "llama", "ddp", arguments)

    base, reference = plain_models(files, "llama")
    policy = peft.get_peft_model(base, peft.LoraConfig(**lora))
    assert len(first) == 8 and not policy.load_state_dict(first, strict=False).unexpected_keys
    assert_parity(tmp_path, policy, reference)


@pytest.mark.parametrize("beta", [0, -0.1, math.inf, math.nan])
def test_beta_must_be_positive(beta):
    with pytest.raises(st.UsageError, match="beta must be above 0"):
        DPO(beta=beta)


def test_random_adapters_are_refused_since_the_reference_would_get_others():
    with pytest.raises(st.UsageError, match="init_lora_weights"):
        DPO(lora={"init_lora_weights": False})
