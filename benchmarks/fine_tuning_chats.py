"""The chats and the model of fine_tuning.py, and its judge of the final weights. It uses nothing of scaletrain's."""

import inspect
import math
import random
import statistics
from importlib import import_module
from pathlib import Path
from typing import Any

import tokenizers
import torch
import torch.nn.functional as F
import transformers

Chat = list[dict[str, str]]
Example = dict[str, list[int]]

MEDIAN = 150  # tokens in a chat. The lengths are log-normal, as those of public chat sets roughly are.
SIGMA = 0.9
SHORTEST = 32
LONGEST = 1024  # TRL's default max_length

PAD, START, END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
SMOL = "HuggingFaceTB/SmolLM2-135M"
SHAPES: dict[str, dict[str, Any]] = {
    SMOL: {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152},
    "tiny": {"hidden_size": 36, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 2048},
}
MODULES = """argparse ast asyncio base64 bisect calendar codecs collections configparser contextlib csv dataclasses
datetime decimal difflib email.message enum fractions functools gzip heapq http.client inspect io ipaddress itertools
json logging math operator os pathlib pickle pprint queue random re shutil socket statistics string subprocess tarfile
tempfile textwrap threading time traceback typing unittest urllib.parse uuid warnings weakref zipfile"""
QUESTIONS = ["What does {} do?", "Explain {} to me.", "I came across {} in a Python program. What is it for?"]


def docstrings() -> dict[str, str]:
    """Of the standard library's public functions, classes and methods, by name."""
    found = {}
    for module in MODULES.split():
        for name, member in _public_members(import_module(module)):
            found[f"{module}.{name}"] = member.__doc__
            if inspect.isclass(member):
                found |= {f"{module}.{name}.{key}": method.__doc__ for key, method in _public_members(member)}
    names = {inspect.cleandoc(text).strip(): name for name, text in found.items() if isinstance(text, str)}
    return {name: text for text, name in names.items() if text}  # each text once


def _public_members(owner: Any) -> list[tuple[str, Any]]:
    return [(name, member) for name, member in sorted(vars(owner).items()) if callable(member) and name[0] != "_"]


def make_chats(tokenizer: Any, training: int, validation: int) -> tuple[list[Chat], list[Chat]]:
    """Questions that docstrings answer. The two sets share none."""
    rng = random.Random(0)
    exchanges = []
    for name, text in docstrings().items():
        question = rng.choice(QUESTIONS).format(name)
        chat = [{"role": "user", "content": question}, {"role": "assistant", "content": text}]
        exchanges.append((len(encode(chat, tokenizer)["input_ids"]), chat))
    rng.shuffle(exchanges)
    held_out = len(exchanges) // 5
    return _chats(exchanges[held_out:], training, rng), _chats(exchanges[:held_out], validation, rng)


def _chats(exchanges: list[tuple[int, Chat]], count: int, rng: random.Random) -> list[Chat]:
    """Their lengths aim at evenly spaced quantiles, so that a small set has the spread of a large one."""
    logarithms = statistics.NormalDist(math.log(MEDIAN), SIGMA)
    shortest = min(size for size, _ in exchanges)
    chats = []
    for number in range(count):
        length = math.exp(logarithms.inv_cdf((number + 0.5) / count))
        room = min(max(length, SHORTEST, shortest), LONGEST)
        chat = []
        while room >= shortest:
            fitting = [item for item in exchanges if item[0] <= room]
            ((size, exchange),) = rng.choices(fitting, [size for size, _ in fitting])  # most docstrings are one line
            chat += exchange
            room -= size
        chats.append(chat)
    rng.shuffle(chats)
    return chats


def encode(chat: Chat, tokenizer: Any) -> Example:
    """In ChatML, with labels on the assistant's words and on the token that ends each of its turns."""
    example: Example = {"input_ids": [], "labels": []}
    for message in chat:
        pieces = [(f"{START}{message['role']}\n", False), (message["content"] + END, message["role"] == "assistant")]
        for text, is_trained in [*pieces, ("\n", False)]:
            ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
            example["input_ids"] += ids
            example["labels"] += [token if is_trained else -100 for token in ids]
    return example


def is_cached(name: str) -> bool:
    """Whether transformers can open the model, which it downloads if it may."""
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError:
        return False
    return True


def write_random_model(name: str, folder: Path) -> None:
    """A model of that shape with random weights, and a tokenizer that is trained on the docstrings."""
    shape = SHAPES[name]
    pairs = tokenizers.ByteLevelBPETokenizer()
    special = [PAD, START, END]
    pairs.train_from_iterator(docstrings().values(), shape["vocab_size"], show_progress=False, special_tokens=special)
    tokenizer = tokenizers.Tokenizer.from_str(pairs.to_str())
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=PAD).save_pretrained(folder)

    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(**shape, **heads, tie_word_embeddings=True, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


@torch.no_grad()
def validation_loss(folder: Path | str, examples: list[Example], device: str) -> float:
    """The mean over the labelled tokens, in fp32, from the full logits of one chat at a time."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    total = 0.0
    count = 0
    for example in examples:
        tokens = torch.tensor(example["input_ids"], device=device)
        labels = torch.tensor(example["labels"], device=device)[1:]
        logits = model(input_ids=tokens[None], use_cache=False).logits[0, :-1]
        total += F.cross_entropy(logits, labels, reduction="sum").item()
        count += int((labels != -100).sum())
    return total / count


def answer(folder: Path, question: str, device: str) -> tuple[str, bool]:
    """What an export says, opened as a user would, and whether it stopped at the end of its turn."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device)
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    limit = 100
    said = model.generate(**prompt.to(device), max_new_tokens=limit, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    text = tokenizer.decode(said)
    return text, 1 < len(said) < limit and text.endswith(END) and text.count(END) == 1
