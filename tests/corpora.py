"""Tiny tokenizers, chat templates in the styles of the common model families, and files for the corpus tests."""

import json
from functools import cache
from pydoc_data.topics import topics

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

PROSE = "\n\n".join(topics[name] for name in sorted(topics))
CONTROL = ["<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
CONTROL += ["<start_of_turn>", "<end_of_turn>"]

TEMPLATES = {
    "chatml": """{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}""",
    "marked": """{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}
{% generation %}{{ m.content + '<|im_end|>\n' }}{% endgeneration %}{% else %}{{ m.content + '<|im_end|>\n' -}}
{% endif %}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}""",
    "promptless": """{% for m in messages %}
{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}""",
    "llama2": """{% set s = namespace(text='') %}{% for m in messages %}
{% if m.role == 'system' %}{% set s.text = '<<SYS>>\n' + m.content + '\n<</SYS>>\n\n' %}
{% elif m.role == 'user' %}{{ bos_token + '[INST] ' + s.text + m.content | trim + ' [/INST]' }}{% set s.text = '' %}
{% elif m.role == 'assistant' %}{{ ' ' + m.content | trim + ' ' + eos_token }}{% endif %}{% endfor %}""",
    "llama3": """{{ bos_token }}{% for m in messages %}
{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' + m.content | trim + '<|eot_id|>' }}{% endfor %}
{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}""",
    "gemma": """{{ bos_token }}{% set s = namespace(text='') %}{% for m in messages %}
{% if m.role == 'system' %}{% set s.text = m.content + '\n\n' %}{% else %}
{{ '<start_of_turn>' + m.role | replace('assistant', 'model') + '\n' + s.text + m.content | trim + '<end_of_turn>\n' -}}
{% set s.text = '' %}{% endif %}{% endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}""",
    # The system prompt moves to the last question, and two answers may follow each other only around a tool.
    "mistral": """{{ bos_token }}{% set question = messages | selectattr('role', 'eq', 'user') | list | last %}
{% for m in messages %}{% if m.role == 'user' %}{{ '[INST] ' -}}
{% if m is sameas question and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}
{{ m.content + '[/INST]' }}{% elif m.tool_calls %}{{ '[CALL]' + m.tool_calls[0].function | tojson + eos_token -}}
{% elif m.role == 'tool' %}{% if not loop.previtem.tool_calls %}{{ raise_exception('No call') }}{% endif %}
{{ '[RESULT]' + m.content + '[/RESULT]' }}{% elif m.role == 'assistant' %}{{ ' ' + m.content | trim + eos_token -}}
{% endif %}{% endfor %}""",
    # Only the last turn keeps its reasoning, and it gets an empty one if it has none.
    "qwen3": """{% if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}
{% set parts = m.content.split('</think>') %}{% if loop.last %}
{{ '<think>' + parts[:-1] | join | replace('<think>', '') + '</think>' }}{% endif %}{{ parts[-1] -}}
{% for call in m.tool_calls %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}
{% else %}{{ m.content }}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}""",
}


@cache
def _trained(kind):
    core = Tokenizer(models.BPE(unk_token="<unk>"))
    if kind == "bytes":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
        core.post_processor = processors.ByteLevel(trim_offsets=True)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:  # as Llama 2's: a space goes before the text, tokens may span words, and BOS is added
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        core.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        alphabet = [*map(chr, range(33, 127)), "\n"]
    special = ["<unk>", "<s>", "</s>", *CONTROL]
    trainer = trainers.BpeTrainer(
        vocab_size=500, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(PROSE[:30_000].split("\n\n"), trainer)
    return core.to_str()


def tokenizer_of(kind="bytes", template=None):
    """`kind` is "bytes" as GPT-2's, "pieces" as SentencePiece's, or "slow"."""
    if kind == "slow":
        tokenizer = ByT5Tokenizer(extra_ids=0, bos_token="<s>")
        tokenizer.add_tokens(CONTROL, special_tokens=True)
    else:
        core = Tokenizer.from_str(_trained(kind))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = TEMPLATES.get(template, template)
    return tokenizer


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def listed(corpus):
    return [(tokens.tolist(), labels.tolist()) for tokens, labels in corpus]


def trained_texts(tokenizer, example):
    """The text of each run of labels."""
    runs = [[]]
    for label in example[1].tolist():
        if label == -100:
            runs.append([])
        else:
            runs[-1].append(label)
    return ["".join(_spelled(tokenizer, run)) for run in runs if run]


def _spelled(tokenizer, ids):
    for token in tokenizer.convert_ids_to_tokens(ids):
        yield token.replace("▁", " ").replace("Ġ", " ").replace("Ċ", "\n")
