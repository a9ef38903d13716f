"""Reads JSON as people save it: any Unicode encoding, comments and trailing commas. Duplicate keys are errors."""

import json
import math
import re
from pathlib import Path
from typing import Any

from scaletrain.errors import UsageError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32

# Unclosed strings and comments match too, so that no input makes the scan quadratic.
_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_COMMENT = re.compile(rf"{_STRING}|(//[^\n]*|#[^\n]*|/\*[\s\S]*?(?:\*/|\Z))")
_TRAILING_COMMA = re.compile(rf"{_STRING}|[\[{{,]\s*,|(,)(?=\s*[}}\]])")
_STRUCTURE = re.compile(rf"({_STRING})(\s*:)?|[\[\]{{}}]")


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in the config file at `path`."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Can't read the config {str(path)!r}: {error.strerror}.") from error
    if len(raw) > MAX_BYTES:
        raise UsageError(f"{path} is larger than 1 MB, too large for a config. Keep data in files of its own.")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: not UTF-8 or UTF-16 text. Save the file as UTF-8.") from error
    if not text.strip():
        raise UsageError(f'{path} is empty. A config is a JSON object, such as {{"steps": 100}}.')
    value = parse_json(text, str(path))
    if not isinstance(value, dict):
        raise UsageError(f"{path} must hold one JSON object, {{...}}, at the top.")
    return value


def parse_json(text: str, source: str) -> Any:
    """The value that `text` holds. Errors call the text `source`."""
    text = re.sub(r"\r\n?", "\n", text)
    text = _COMMENT.sub(_blank, text)
    text = _TRAILING_COMMA.sub(_blank, text)
    _check_structure(text, source)

    def finite(number: str) -> float:
        value = float(number)
        if not math.isfinite(value):
            raise UsageError(f"{source}, line {_line(text, text.find(number))}: {number} is not a finite number.")
        return value

    try:
        return json.loads(text, parse_float=finite, parse_constant=finite)
    except json.JSONDecodeError as error:
        near = text[error.pos : error.pos + 30].partition("\n")[0]
        where = "at the end of the line"
        if near:
            where = f"at {near!r}"
        problem = error.msg.removesuffix(" at")
        raise UsageError(f"{source}, line {error.lineno}: not valid JSON {where}: {problem}.") from error
    except ValueError as error:
        raise UsageError(f"{source}: not valid JSON: {error}") from error


def _blank(match: re.Match[str]) -> str:
    """Spaces in place of a comment or comma, so that errors still name the right line."""
    if match[1]:
        return re.sub(r"[^\n]", " ", match[0])
    return match[0]


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _check_structure(text: str, source: str) -> None:
    """Refuse deep nesting and duplicate keys."""
    open_objects: list[dict[str, int]] = []  # for each, the position of its keys so far
    for match in _STRUCTURE.finditer(text):
        if match[0] in ("{", "["):
            open_objects.append({})
            if len(open_objects) > MAX_DEPTH:
                raise UsageError(f"{source}, line {_line(text, match.start())}: nested deeper than {MAX_DEPTH} levels.")
        elif open_objects and match[0] in ("}", "]"):
            open_objects.pop()
        elif open_objects and match[2]:
            try:
                key = json.loads(match[1])
            except ValueError:
                return  # the parser names this fault
            first = open_objects[-1].setdefault(key, match.start())
            if first != match.start():
                raise UsageError(
                    f"{source}, line {_line(text, match.start())}: duplicate key {key!r}, "
                    f"already on line {_line(text, first)}. Keep one."
                )
