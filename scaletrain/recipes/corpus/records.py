"""What a row means: a document, a chat in any of its spellings, or a preference pair."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import scaletrain as st
from scaletrain.recipes.corpus.files import OnRead, Paragraph, paragraphs, read_rows

Fields = dict[str, Any]
Message = dict[str, Any]

_CHAT_KEYS = ("messages", "conversations", "conversation")
_COLUMNS = {"text", "prompt", "completion", "chosen", "rejected", "system", "tools", *_CHAT_KEYS}
_COLUMNS |= {"instruction", "input", "context", "output", "response", "history", "question"}
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot"], "assistant"),
    **dict.fromkeys(["observation", "ipython", "function"], "tool"),
}


class Document(NamedTuple):
    """A prompt, which is not trained on, and the text that follows it."""

    prompt: str
    text: str
    unfinished: bool = False  # the next document goes on with this text
    hides_chat: bool = False  # its row has a chat's keys too


class Chat(NamedTuple):
    """Messages as chat templates take them. `trained` has the indices of those that are trained on."""

    messages: list[Message]
    trained: list[int]
    tools: list[Any] | None
    where: str


Record = Document | Chat


class _BadRow(Exception):
    pass


def read_records(file: Path, on_read: OnRead) -> Iterator[Record]:
    """The documents and chats of a file."""
    for row in read_rows(file, _COLUMNS, on_read):
        if isinstance(row, Paragraph):
            yield Document("", row.text, row.unfinished)
        else:
            yield from _interpreted(_records, row.value, row.where)


def read_pairs(file: Path, on_read: OnRead) -> Iterator[Record]:
    """Each row's chosen side, and then its rejected one."""
    for row in read_rows(file, _COLUMNS, on_read):
        if isinstance(row, Paragraph):
            raise st.UsageError(f'{file} is plain text. Pairs need JSON or Parquet rows with "chosen" and "rejected".')
        yield from _interpreted(_sides, row.value, row.where)


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """How many items the two have in common at their start."""
    for place, (ours, theirs) in enumerate(zip(one, other, strict=False)):
        if ours != theirs:
            return place
    return min(len(one), len(other))


def default_documents() -> list[Document]:
    """Python's reference text, which every installation has."""
    text = "\n\n".join(topics[name] for name in sorted(topics))
    return [Document("", paragraph.text, paragraph.unfinished) for paragraph in paragraphs([text])]


def default_pairs() -> list[Document]:
    """After a paragraph's first words, its next ones are chosen over the same words backwards."""
    sides = []
    for text in dict.fromkeys(document.text for document in default_documents()):
        words = text.split()[:20]
        if len(words) == 20 and words[0].isalpha():
            prompt = " ".join(words[:4])
            sides.append(Document(prompt, " " + " ".join(words[4:])))
            sides.append(Document(prompt, " " + " ".join(reversed(words[4:]))))
    return sides


def _interpreted(interpret: Callable[[Fields, str], list[Record]], value: Any, where: str) -> list[Record]:
    try:
        records = interpret(_fields(value), where)
        for record in records:
            if isinstance(record, Document):
                (record.prompt + record.text).encode()
            else:
                json.dumps([record.messages, record.tools], ensure_ascii=False, default=str).encode()
    except _BadRow as error:
        raise st.UsageError(f"{where}: {error}") from None
    except UnicodeEncodeError:
        raise st.UsageError(f"{where}: holds half of a surrogate pair, which is no character.") from None
    return records


def _fields(value: Any) -> Fields:
    if not isinstance(value, dict):
        return {}
    return {key.strip().lower(): item for key, item in value.items() if item is not None}


def _records(fields: Fields, where: str) -> list[Record]:
    prompt = fields.get("prompt")
    completion = fields.get("completion")
    has_chat = not fields.keys().isdisjoint([*_CHAT_KEYS, "instruction"])
    # Strings come first, since runs that began before chats were read have trained on them.
    if isinstance(prompt, str) and isinstance(completion, str):
        return [Document(prompt, completion, hides_chat=has_chat)]
    if prompt is None and completion is None and isinstance(fields.get("text"), str):
        return [Document("", fields["text"], hides_chat=has_chat)]
    if prompt is not None and (isinstance(completion, list) or (isinstance(prompt, list) and completion is not None)):
        return [_chat(fields, _messages(prompt, "user"), _messages(completion, "assistant"), where)]
    for key in _CHAT_KEYS:
        if key in fields:
            return [_chat(fields, [], _conversation(fields, key), where)]
    if "instruction" in fields:
        output = fields.get("output", fields.get("response"))
        if not isinstance(output, str):
            raise _BadRow('has an "instruction", so it needs a string under "output".')
        return [_chat(fields, [], _alpaca_prompt(fields) + _messages(output, "assistant"), where)]
    if isinstance(fields.get("text"), str) and isinstance(prompt, str):
        raise _BadRow(
            'has both "prompt" and "text". Remove "prompt" to train on the text alone, or rename "text" to '
            '"completion" to train on it after the prompt.'
        )
    raise _BadRow(
        'needs a string under "text", or under both "prompt" and "completion"; or a chat under "messages" or '
        '"conversations"; or "instruction" and "output".'
    )


def _sides(fields: Fields, where: str) -> list[Record]:
    if "chosen" not in fields or "rejected" not in fields:
        raise _BadRow('needs "chosen" and "rejected", as strings or as lists of messages.')
    chosen = fields["chosen"]
    rejected = fields["rejected"]
    prompt = fields.get("prompt")
    if prompt is None:
        prompt = _chat_prompt(fields)
    if prompt is None:
        parts = [fields.get(key) for key in ("question", "input", "context")]
        prompt = "\n\n".join(part for part in parts if part and isinstance(part, str)) or None
    if isinstance(prompt, str) and "system" in fields:  # only a chat has a place for it
        prompt = _messages(prompt, "user")
    if isinstance(chosen, str) and isinstance(rejected, str) and isinstance(prompt, str | None):
        if prompt is None:
            prompt = _shared_words(chosen, rejected)
            chosen = chosen.removeprefix(prompt)
            rejected = rejected.removeprefix(prompt)
        return [Document(prompt, chosen), Document(prompt, rejected)]

    chosen = _messages(chosen, "assistant")
    rejected = _messages(rejected, "assistant")
    shared = shared_length(chosen[:-1], rejected[:-1])
    answers = [chosen[shared:], rejected[shared:]]
    context = _pair_context(prompt, chosen[:shared], answers)
    return [_chat(fields, context, answer, where) for answer in answers]


def _pair_context(prompt: Any, shared: list[Message], answers: list[list[Message]]) -> list[Message]:
    """The messages before both answers. `shared` are those that "chosen" and "rejected" both begin with."""
    if any(message["role"] == "user" for message in shared):  # "prompt" repeats them, and may go further back
        if isinstance(prompt, list) and _messages(prompt, "user")[-len(shared) :] == shared:
            return _messages(prompt, "user")
        return shared
    if prompt is None:
        raise _BadRow('needs a "prompt", or the same first messages in "chosen" and "rejected".')
    if any(answer and answer[0]["role"] != "assistant" for answer in answers):
        raise _BadRow(
            '"chosen" and "rejected" differ before their answers. Give both the same first messages, or leave those '
            'to "prompt".'
        )
    return _messages(prompt, "user") + shared


def _chat_prompt(fields: Fields) -> list[Message] | None:
    for key in _CHAT_KEYS:
        if key in fields:
            messages = _conversation(fields, key)
            if messages and messages[-1]["role"] != "assistant":  # or else it is a copy of the chosen chat
                return messages
    if "instruction" in fields:
        return _alpaca_prompt(fields)
    return None


def _shared_words(chosen: str, rejected: str) -> str:
    """The texts' common start, up to the space before the first word that differs."""
    shared = chosen[: shared_length(chosen, rejected)]
    words = re.match(r".*\S(?=\s)", shared, re.DOTALL)
    if words:
        return words[0]
    if shared.isascii():  # other scripts may have no spaces
        raise _BadRow('needs a "prompt", or the same first words in "chosen" and "rejected".')
    return shared


def _chat(fields: Fields, context: list[Message], rest: list[Message], where: str) -> Chat:
    """The assistant's turns in `rest` are trained on, unless they have a "weight" of 0."""
    system = _string(fields, "system")
    if system and not any(message["role"] == "system" for message in (context + rest)[:1]):
        context = _messages(system, "system") + context
    trained = []
    for index, message in enumerate(rest, len(context)):
        if message["role"] == "assistant" and message.get("weight") != 0:
            trained.append(index)
    tools = _unpacked(fields.get("tools") or [], '"tools"')
    if not isinstance(tools, list):
        raise _BadRow('"tools" should be a list of JSON schemas.')
    return Chat(context + rest, trained, tools or None, where)


def _alpaca_prompt(fields: Fields) -> list[Message]:
    history = fields.get("history", [])
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise _BadRow('"history" should be a list of [instruction, output] pairs.')
    messages = []
    for question, answer in history:
        messages += _messages(question, "user") + _messages(answer, "assistant")
    parts = [_string(fields, key) for key in ("instruction", "input", "context")]
    return messages + _messages("\n\n".join(filter(None, parts)), "user")


def _string(fields: Fields, key: str) -> str:
    value = fields.get(key, "")
    if not isinstance(value, str):
        raise _BadRow(f'needs a string under "{key}".')
    return value


def _unpacked(value: Any, name: str) -> Any:
    """Tables and APIs keep JSON of a free form in a string."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise _BadRow(f"{name} is a string that holds no JSON.") from None


def _conversation(fields: Fields, key: str) -> list[Message]:
    if not isinstance(fields[key], list):
        raise _BadRow(f'"{key}" should be a list of messages, such as {{"role": "user", "content": "Hi"}}.')
    return _messages(fields[key], "user")


def _messages(value: Any, role: str) -> list[Message]:
    """A string is one message of `role`."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if not isinstance(value, list):
        value = [value]
    return [_message(_fields(item), number) for number, item in enumerate(value, 1)]


def _message(fields: Fields, number: int) -> Message:
    written = fields.pop("role", fields.pop("from", None))
    content = fields.pop("content", fields.pop("value", None))
    if not isinstance(written, str) or (content is None and not fields.get("tool_calls")):
        raise _BadRow(f'message {number} needs "role" and "content", or "from" and "value".')
    role = written.strip().lower()
    if role == "function_call":  # ShareGPT's spelling
        fields["tool_calls"] = _unpacked(content, f"message {number}")
        role = "assistant"
        content = None
    if role not in _ROLES:
        raise _BadRow(
            f"message {number} has the unknown role {written!r}. Rename it to system, user, assistant or tool."
        )
    if fields.get("weight", 1) not in (0, 1):
        raise _BadRow(f'message {number} has a "weight" other than 0 or 1.')
    calls = fields.pop("tool_calls", None)
    if calls:
        if not isinstance(calls, list):
            calls = [calls]
        fields["tool_calls"] = [_tool_call(call, number) for call in calls]
    return {"role": _ROLES[role], "content": _content(content, number), **fields}


def _content(content: Any, number: int) -> str:
    if content is None:
        return ""
    if not isinstance(content, list):
        content = [content]
    texts = []
    for part in content:
        if isinstance(part, dict) and part.get("type", "text") == "text":
            part = part.get("text")
        if not isinstance(part, str):
            raise _BadRow(f"the content of message {number} should be a string, or a list of text parts.")
        texts.append(part)
    return "".join(texts)


def _tool_call(call: Any, number: int) -> dict[str, Any]:
    """In the form that templates take, with the arguments as an object."""
    if not isinstance(call, dict) or "function" not in call:
        call = {"function": call}
    function = call["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise _BadRow(f'a tool call in message {number} needs a "name" and "arguments".')
    arguments = _unpacked(function.get("arguments") or {}, f'"arguments" in message {number}')
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}
