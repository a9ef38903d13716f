"""Parses JSON as people write it, with comments and trailing commas. Duplicate keys are errors."""

import json
import math
import re
from dataclasses import dataclass

from scaletrain.config.files.document import MAX_DEPTH, Document, KeyPath, duplicate_key
from scaletrain.errors import UsageError

# Unclosed strings and comments match too, so that no input makes the scan quadratic.
_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_COMMENT = re.compile(rf"{_STRING}|(//[^\n]*|#[^\n]*|/\*[\s\S]*?(?:\*/|\Z))")
_TRAILING_COMMA = re.compile(rf"{_STRING}|[\[{{,]\s*,|(,)(?=\s*[}}\]])")
_TOKEN = re.compile(rf'({_STRING})(\s*:)?|[\[\]{{}}]|[^\s\[\]{{}},"]+')


@dataclass
class _Open:
    """An object or array that the scan is inside of."""

    path: KeyPath
    is_array: bool
    items: int = 0


def parse_json(text: str, source: str) -> Document:
    """What `text` holds. Errors call the text `source`."""
    text = _COMMENT.sub(_blank, text)
    text = _TRAILING_COMMA.sub(_blank, text)
    lines = _find_lines(text, source)

    def finite(number: str) -> float:
        value = float(number)
        if not math.isfinite(value):
            raise UsageError(f"{source}, line {_line(text, text.find(number))}: {number} is not a finite number.")
        return value

    try:
        return Document(json.loads(text, parse_float=finite, parse_constant=finite), source, lines)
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


def _find_lines(text: str, source: str) -> dict[KeyPath, int]:
    """The line of each key and array item. Refuses deep nesting and duplicate keys."""
    lines: dict[KeyPath, int] = {}
    inside: list[_Open] = []
    path: KeyPath = ()
    line = 1
    position = 0
    for token in _TOKEN.finditer(text):
        line += text.count("\n", position, token.start())
        position = token.start()
        if token[0] in ("}", "]"):
            if len(inside) <= 1:
                break
            inside.pop()
        elif inside and inside[-1].is_array:
            path = (*inside[-1].path, str(inside[-1].items))
            inside[-1].items += 1
            lines[path] = line
        elif inside and token[2]:
            try:
                path = (*inside[-1].path, json.loads(token[1]))
            except ValueError:
                break  # the parser names this fault
            if path in lines:
                raise duplicate_key(source, path[-1], line, lines[path])
            lines[path] = line

        if token[0] in ("{", "["):
            inside.append(_Open(path, is_array=token[0] == "["))
            if len(inside) > MAX_DEPTH:
                raise UsageError(f"{source}, line {line}: nested deeper than {MAX_DEPTH} levels.")
    return lines
