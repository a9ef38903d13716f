"""Puts pydantic's complaints about a config into the words of its user."""

import json
import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from scaletrain.config.files.document import KeyPath
from scaletrain.config.files.origins import Origins
from scaletrain.config.keys import suggest_key
from scaletrain.config.schema import ScheduleConfig
from scaletrain.config.units import NUMBER
from scaletrain.errors import UsageError

_SWITCH_WORDS = ("yes", "no", "on", "off", "y", "n", "true", "false")


def explain(error: ValidationError, key: str = "", origins: Origins | None = None) -> str:
    """A line for each complaint about the section at `key`, with its file and line if `origins` knows them."""
    origins = origins or Origins()
    lines = []
    for fault in error.errors():
        path = tuple(str(part) for part in (key, *fault["loc"]) if part != "")
        lines.append(origins.prefix(_culprit(fault, path)) + _describe(fault, path))
    return "\n".join(lines)


def refuse_switch_word(value: Any, default: Any, key: str) -> None:
    """YAML 1.2 reads `no` as text, which a constructor that expects True or False would take for true."""
    if isinstance(default, bool) and _is_switch_word(value):
        raise UsageError(f"{key}: should be true or false, not the text {json.dumps(value)}.")


def _is_switch_word(value: Any) -> bool:
    return isinstance(value, str) and value.lower() in _SWITCH_WORDS


def _culprit(fault: Mapping[str, Any], path: KeyPath) -> KeyPath:
    """The key to point at. A rule about a whole section names it in its message."""
    if fault["type"] == "missing":
        return path[:-1]
    if fault["type"] == "value_error" and isinstance(fault["input"], dict):
        for word in re.findall(r"\w+", str(fault["ctx"]["error"])):
            if word in fault["input"]:
                return (*path, word)
    return path


def _describe(fault: Mapping[str, Any], path: KeyPath) -> str:
    where = ".".join(path) or "config"
    if fault["type"] == "missing":
        return f"{where}: this key is required."
    if fault["type"] == "extra_forbidden" and path[-2:-1] == ("schedule",):
        return f"unknown key {where!r}. {suggest_key(path[-1], ScheduleConfig.model_fields, path[:-1])}"
    if fault["type"] == "value_error":
        return f"{where}: {fault['ctx']['error']}"

    wanted = fault["msg"].removeprefix("Input ")
    if fault["type"] in ("model_type", "dict_type"):
        wanted = "should be an object"
    given = json.dumps(fault["input"], default=repr)
    return f"{where}: {wanted}, not {given:.80}.{_advice(fault['type'], fault['input'])}"


def _advice(kind: str, given: Any) -> str:
    """For the mistakes that quotes, and YAML's lack of them, invite."""
    if kind == "bool_type" and _is_switch_word(given):
        return " Write true or false, without quotes."
    if kind == "string_type" and isinstance(given, int | float):
        return " Put it in quotes."
    if kind in ("model_type", "dict_type") and given is None:
        return " Give it a value, or remove it."
    if kind in ("int_type", "float_type") and isinstance(given, str) and re.fullmatch(NUMBER, given):
        return " Write it without quotes."
    return ""
