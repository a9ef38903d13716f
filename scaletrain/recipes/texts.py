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
        text, is_json = "\n\n".join(topics[name] for name in sorted(topics)), False
    else:
        text, is_json = _decoded(Path(file).expanduser()), Path(file).suffix.lower() in (".jsonl", ".ndjson", ".json")
    if is_json and text.lstrip().startswith("["):
        raise st.UsageError(f"{file}, line 1: a JSON array. Write one object on each line, as `jq -c '.[]'` does.")
    if is_json:  # not splitlines, which would also cut at characters that JSON allows inside a string
        documents = [_parsed(line, f"{file}, line {at}") for at, line in enumerate(text.split("\n"), 1) if line.strip()]
    else:
        documents = [("", part.strip("\n")) for part in re.split(r"\n\s*\n", text) if part.strip()]
    if not documents:
        raise st.UsageError(f"{file} holds no text.")
    return documents


def _decoded(path: Path) -> str:
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise st.UsageError(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise st.UsageError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    text = re.sub(r"\r\n?", "\n", text)
    if (at := text.find("\0")) >= 0:
        raise st.UsageError(f"{path}, line {text.count(chr(10), 0, at) + 1}: a NUL byte. Save the file as UTF-8 text.")
    return text


def _parsed(line: str, where: str) -> Document:
    try:
        record = json.loads(line.lstrip("\ufeff"))  # files that were joined keep their marks
    except (ValueError, RecursionError) as error:
        raise st.UsageError(
            f"{where}: not one JSON object on one line ({getattr(error, 'msg', 'too deep')})."
        ) from None
    fields = {key.strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
    keys = ("prompt", "completion") if "completion" in fields or "prompt" in fields else ("text",)
    if not all(isinstance(fields.get(key), str) for key in keys):
        raise st.UsageError(f'{where}: needs a string under "text", or under both "prompt" and "completion".')
    if re.search("[\ud800-\udfff]", "".join(fields[key] for key in keys)):
        raise st.UsageError(f"{where}: holds half of a surrogate pair, which is no character.")
    return fields.get("prompt", ""), fields[keys[-1]]
