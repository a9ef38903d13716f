"""Reads a config file: YAML if its name says so, and otherwise JSON."""

import json
import re
from pathlib import Path

from scaletrain.config.files.document import MAX_BYTES, Document
from scaletrain.config.files.json_text import parse_json
from scaletrain.errors import UsageError

_YAML_SUFFIXES = (".yaml", ".yml")
_STARTS_AS_YAML = re.compile(r"([ \t]*(#.*)?\n)*(---|%YAML|[\w$-]+:\s)")


def read_config(path: Path) -> Document:
    """The file at `path`, whose values are a dict."""
    text = _read_text(path)
    if path.suffix.lower() in _YAML_SUFFIXES:
        from scaletrain.config.files.yaml_text import parse_yaml  # here, since most starts don't need the library

        return parse_yaml(text, str(path))

    if not text.strip():
        raise UsageError(f'{path} is empty. A config is a JSON object, such as {{"steps": 100}}.')
    if _STARTS_AS_YAML.match(text):
        raise UsageError(f"{path} is not valid JSON, and looks like YAML. End its name in .yaml to have it read so.")
    document = parse_json(text, str(path))
    if not isinstance(document.values, dict):
        raise UsageError(f"{path} must hold one JSON object, {{...}}, at the top.")
    return document


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Can't read the config {str(path)!r}: {error.strerror}.") from error
    if len(raw) > MAX_BYTES:
        raise UsageError(f"{path} is larger than 1 MB, too large for a config. Keep data in files of its own.")
    try:
        text = raw.decode(json.detect_encoding(raw))  # YAML has the same encodings, and tells them apart the same way
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: not UTF-8 or UTF-16 text. Save the file as UTF-8.") from error
    return re.sub(r"\r\n?", "\n", text)
