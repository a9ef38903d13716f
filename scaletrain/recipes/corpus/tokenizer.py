"""Opens a tokenizer, with the chat template that the user has chosen."""

import hashlib
import logging
import tempfile
from pathlib import Path
from typing import Any

import scaletrain as st
from scaletrain.recipes.corpus.template import FIX, ChatTemplate

log = logging.getLogger("scaletrain")

_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + END + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_TRIAL_TEXT = " Two  words,\n\n\tÉté 1234 字 <s></s>"


def open_tokenizer(model: str, chat_template: str | None = None) -> Any:
    """The tokenizer of `model`. `chat_template` is "chatml", a .jinja file, or another model's name or folder."""
    tokenizer = _load(model, "task_args.model")
    if chat_template is not None:
        tokenizer.chat_template = _template(chat_template, tokenizer)
        ChatTemplate(tokenizer)  # so that a mistake in it shows now
    return tokenizer


def end_of_turn_ids(tokenizer: Any) -> list[int]:
    """The ids at which generation should stop in a chat. There are none without a template."""
    if not tokenizer.chat_template:
        return []
    try:
        return ChatTemplate(tokenizer).end_of_turn_ids()
    except st.UsageError as error:  # plain text still trains, and a chat row raises this again
        log.warning("The end-of-turn token is unknown. %s", error)
        return []


def tokenizer_digest(tokenizer: Any) -> str:
    """Changes with anything that could change the tokens, and is the same for a copy in another folder."""
    trial = tokenizer(_TRIAL_TEXT, verbose=False)["input_ids"]  # first, since a call resets truncation and padding
    digest = hashlib.sha256(repr([type(tokenizer).__name__, trial, tokenizer.eos_token_id]).encode())
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        for file in sorted(Path(folder).rglob("*")):
            if file.is_file():
                digest.update(file.read_bytes())
    return digest.hexdigest()


def _load(model: str, key: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise st.UsageError(f"{key}: can't open {model!r}: {str(error).splitlines()[0]}") from None


def _template(name: str, tokenizer: Any) -> Any:
    if name.lower() == "chatml":
        return _chatml(tokenizer)
    if "{%" in name:
        return name
    path = Path(name).expanduser()
    if path.is_file() or path.suffix.lower() in (".jinja", ".j2"):
        try:
            return path.read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise st.UsageError(f"task_args.chat_template: can't read {path}: {error}") from None
    other = _load(str(path), "task_args.chat_template")
    if not other.chat_template:
        raise st.UsageError(f"task_args.chat_template: {name} has no chat template either. {FIX}")
    return other.chat_template


def _chatml(tokenizer: Any) -> str:
    """No token is added, since the model has no embedding for one."""
    if "<|im_end|>" in tokenizer.get_added_vocab() or tokenizer.eos_token is None:
        template = _CHATML.replace("END", "'<|im_end|>'")
    else:
        log.info("The tokenizer has no <|im_end|> token, so turns end with %s.", tokenizer.eos_token)
        template = _CHATML.replace("END", "eos_token")
    if tokenizer.bos_token_id in tokenizer("")["input_ids"][:1]:
        return "{{ bos_token }}" + template
    return template
