"""Documents for the language-model recipes, from plain text or JSON Lines."""

import codecs
import json
import re
from pathlib import Path
from pydoc_data.topics import topics

import scaletrain as st

Document = tuple[str, str]  # a prompt, which is not trained on, and the text that follows it


def read_documents(file: str | None) -> list[Document]:
    """Text is cut at blank lines. A JSON line holds "text", or "prompt" and "completion". Default: Python's docs."""
    if file is None:
        return _paragraphs("\n\n".join(topics[name] for name in sorted(topics)))
    text = _decoded(Path(file).expanduser())
    if Path(file).suffix.lower() in (".jsonl", ".ndjson", ".json"):
        documents = _json_lines(text, file)
    else:
        documents = _paragraphs(text)
    if not documents:
        raise st.UsageError(f"{file} holds no text.")
    return documents


def _decoded(path: Path) -> str:
    try:
        raw = path.read_bytes()
        if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            text = raw.decode("utf-16")
        else:
            text = raw.decode("utf-8-sig")
    except OSError as error:
        raise st.UsageError(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise st.UsageError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    text = re.sub(r"\r\n?", "\n", text)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise st.UsageError(f"{path}, line {line}: a NUL byte. Save the file as UTF-8 text.")
    return text


def _paragraphs(text: str) -> list[Document]:
    return [("", part.strip("\n")) for part in re.split(r"\n\s*\n", text) if part.strip()]


def _json_lines(text: str, file: str) -> list[Document]:
    if text.lstrip().startswith("["):
        raise st.UsageError(f"{file}, line 1: a JSON array. Write one object on each line, as `jq -c '.[]'` does.")
    lines = text.split("\n")  # not splitlines, which would also cut at characters that JSON allows inside a string
    return [_parsed(line, f"{file}, line {number}") for number, line in enumerate(lines, 1) if line.strip()]


def _parsed(line: str, where: str) -> Document:
    try:
        record = json.loads(line.lstrip("\ufeff"))  # files that were joined keep their marks
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too deep")
        raise st.UsageError(f"{where}: not one JSON object on one line ({reason}).") from None
    fields = {}
    if isinstance(record, dict):
        fields = {key.strip().lower(): value for key, value in record.items()}
    if "prompt" in fields or "completion" in fields:
        prompt = fields.get("prompt")
        text = fields.get("completion")
    else:
        prompt = ""
        text = fields.get("text")
    if not isinstance(prompt, str) or not isinstance(text, str):
        raise st.UsageError(f'{where}: needs a string under "text", or under both "prompt" and "completion".')
    if re.search("[\ud800-\udfff]", prompt + text):
        raise st.UsageError(f"{where}: holds half of a surrogate pair, which is no character.")
    return prompt, text
