"""From files, runs, dicts and `--set` to a checked Config, and back to JSON."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

from pydantic import ValidationError

from scaletrain.config.adoption.deepspeed_json import adopt_deepspeed_file
from scaletrain.config.adoption.draft import Draft
from scaletrain.config.adoption.launcher import adopt_launcher
from scaletrain.config.environment import launched_ranks
from scaletrain.config.folders import read_run
from scaletrain.config.jsonfile import MAX_DEPTH, parse_json, read_json
from scaletrain.config.keys import suggest_key, takes_text
from scaletrain.config.schema import Config, OpenSection, spell_out_compile
from scaletrain.config.sections import Section
from scaletrain.config.urls import hide_password
from scaletrain.errors import UsageError, suggest

T = TypeVar("T")
Source = str | os.PathLike[str] | Mapping[str, Any] | Config

_WORDS = {"true": True, "false": False, "null": None, "None": None}


def load_config(sources: Source | Sequence[Source], overrides: Sequence[str] = (), ranks: int | None = None) -> Config:
    """Merge `sources` left to right, then the `key=value` overrides, then what the launcher and DeepSpeed's file add.

    `ranks` is the number that the config is meant for, if that is not the number that was launched.
    """
    if isinstance(sources, Config) and sources._adopted is not None and not overrides:
        return sources
    merged: dict[str, Any] = {}
    for source in sources if isinstance(sources, list | tuple) else [sources]:
        merged = _add_layer(merged, _read(source))
    as_typed: dict[str, str] = {}
    for override in overrides:
        layer = _normalise(_parse_override(override), Config, f"--set {override}: ", ())
        merged = _add_layer(merged, layer)
        _note_spelling(override, layer, as_typed)
    draft = Draft(merged, ranks or launched_ranks())
    adopt_launcher(draft)
    adopt_deepspeed_file(draft)
    draft.settle_accumulation()
    try:
        config = Config.model_validate(draft.values)
    except ValidationError as error:
        raise UsageError(explain(error)) from None
    config._adopted = draft.notes
    config._as_typed = as_typed
    return config


def given_values(value: Any) -> Any:
    """A config as a dict of the keys that were set. Unlike a dump, it keeps functions."""
    if isinstance(value, Section):
        return {key: given_values(item) for key, item in value if key in value.model_fields_set}
    if type(value) is dict:
        return {key: given_values(item) for key, item in value.items()}
    return [given_values(item) for item in value] if type(value) is list else value


def to_json(config: Config) -> dict[str, Any]:
    """The resolved config as it is stored, without the mirror's password."""
    stored = config.model_dump(mode="json", fallback=lambda value: f"<{type(value).__name__}>")
    if config.checkpoint.mirror:
        stored["checkpoint"]["mirror"] = hide_password(config.checkpoint.mirror)
    return stored


def differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    """One line for each key whose value differs between two stored configs."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in {**old, **new}:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}" if key else name)
    elif old != new:
        yield f"{key}: {json.dumps(old)} -> {json.dumps(new)}"


def by_name(sections: Mapping[str, T], names: Sequence[str], key: str, kind: str) -> dict[str, T]:
    """The config's `key`, an object of sections, under the task's own `names`."""
    found = {}
    for written, section in sections.items():
        matches = [written] if written in names else [name for name in names if str(name).lower() == written.lower()]
        if len(matches) != 1:
            raise UsageError(f"{key}.{written}: no {kind} has that name. {suggest(written, map(str, names))}")
        if matches[0] in found:
            raise UsageError(f"duplicate key '{key}.{written}': it is also there in another spelling. Keep one.")
        found[matches[0]] = section
    return found


def explain(error: ValidationError, key: str = "") -> str:
    lines = []
    for fault in error.errors():
        where = ".".join(str(part) for part in (key, *fault["loc"]) if part != "") or "config"
        if fault["type"] == "missing":
            lines.append(f"{where}: this key is required.")
        elif fault["type"] == "value_error":
            lines.append(f"{where}: {fault['ctx']['error']}")
        else:
            wanted = "should be an object" if fault["type"] in ("model_type", "dict_type") else fault["msg"]
            lines.append(
                f"{where}: {wanted.removeprefix('Input ')}, not {json.dumps(fault['input'], default=repr):.80}."
            )
    return "\n".join(lines)


def _read(source: Any) -> dict[str, Any]:
    if isinstance(source, Config):
        return given_values(source)
    if isinstance(source, Mapping):
        return _normalise(source, Config, "", ())
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"A config is a file, a run's folder, a dict or an st.Config, not a {type(source).__name__}.")
    path = Path(source)
    if path.expanduser().is_dir():
        return _normalise(read_run(path.expanduser()), Config, f"{path}: ", ())
    layer = _normalise(read_json(path), Config, f"{path}: ", ())
    if isinstance(layer.get("task"), str):
        file = layer["task"].rpartition(":")[0]
        if file.endswith(".py") and not Path(file).exists() and (path.parent / file).exists():
            layer["task"] = str(path.parent / layer["task"])
    file = _backend_keys(layer).get("deepspeed_config")
    if isinstance(file, str) and not os.path.exists(file) and os.path.exists(path.parent / file):
        layer["backend"]["deepspeed_config"] = str(path.parent / file)
    return layer


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    names = key.strip().split(".")
    if not equals or not all(names):
        raise UsageError(f"--set {override}: write key=value, such as --set optimizer.lr=3e-4.")
    value: Any = text
    if text in _WORDS or text.lower() in ("true", "false"):
        value = _WORDS.get(text, text.lower() == "true")
    elif text.startswith(("{", "[", '"')):
        value = parse_json(text, f"--set {key}")
    elif not takes_text(names) and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        value = int(text) if re.fullmatch(r"[-+]?\d{1,30}", text) else float(text)
    for name in reversed(names):
        value = {name: value}
    return value


def _note_spelling(override: str, layer: dict[str, Any], as_typed: dict[str, str]) -> None:
    """Only the task's constructor knows whether `--set task_args.name=007` is a number, so the text is kept for it."""
    key, _, text = override.partition("=")
    arguments = layer.get("task_args")
    if not isinstance(arguments, dict):
        return
    for name, value in arguments.items():
        as_typed.pop(name, None)
        if "." in key and isinstance(value, int | float):
            as_typed[name] = text


def _normalise(value: Any, kind: Any, source: str, path: tuple[str, ...]) -> Any:
    """Spell the keys of `value` as the schema type `kind` does, and refuse the ones that it lacks."""
    if len(path) > MAX_DEPTH:
        raise UsageError(f"{source}{path[0]} is nested deeper than {MAX_DEPTH} levels.")
    kind = _required(kind)
    inner = get_args(kind)[-1] if get_origin(kind) in (dict, list) else Any
    if type(value) is list:
        return [_normalise(item, inner, source, (*path, str(i))) for i, item in enumerate(value)]
    if not isinstance(value, Mapping):
        return value
    if get_origin(kind) is not None or not (isinstance(kind, type) and issubclass(kind, Section)):
        return {key: _normalise(item, inner, source, (*path, str(key))) for key, item in value.items()}
    result: dict[str, Any] = {}
    for written, item in value.items():
        key, where = str(written).strip().lower().replace("-", "_"), ".".join((*path, str(written)))
        if key == "deepspeed_config" and kind is Config:
            raise UsageError(f'{source}{where} belongs in the backend: "backend": {{"deepspeed_config": ...}}.')
        if key not in kind.model_fields:
            if not issubclass(kind, OpenSection):
                raise UsageError(f"{source}unknown key {where!r}. {suggest_key(key, kind.model_fields, path)}")
            key = written
        if key in result:
            raise UsageError(f"{source}duplicate key {where!r}: it is also there in another spelling. Keep one.")
        field = kind.model_fields.get("compile_options" if key == "compile" and kind is Config else key)
        result[key] = _normalise(item, field.annotation if field else Any, source, (*path, key))
    return result


def _required(kind: Any) -> Any:
    """The type that an optional one wraps."""
    return get_args(kind)[0] if isinstance(kind, UnionType) and get_args(kind)[1:] == (NoneType,) else kind


def _backend_keys(layer: dict[str, Any]) -> dict[str, Any]:
    return layer["backend"] if isinstance(layer.get("backend"), dict) else {}


def _add_layer(base: dict[str, Any], layer: dict[str, Any]) -> dict[str, Any]:
    try:
        layer = spell_out_compile(layer)
    except ValueError as error:
        raise UsageError(str(error)) from None
    for given, replaced in (("steps", "epochs"), ("epochs", "steps")):
        if layer.get(given) is not None:
            base = {key: value for key, value in base.items() if key != replaced}
    # A DeepSpeed file stands for a whole backend, so it replaces an earlier one and is replaced by a later one.
    old, new = _backend_keys(base), _backend_keys(layer)
    if new.get("deepspeed_config") or ("name" in new and old.get("deepspeed_config")):
        base = {key: value for key, value in base.items() if key != "backend"}
    return _merge(base, layer, Config)


def _merge(base: Any, layer: Any, kind: Any) -> Any:
    fields = getattr(kind := _required(kind), "model_fields", {})
    if (shorthand := getattr(kind, "shorthand", None)) and isinstance(base, str | float):
        base = {shorthand: base}
    if not (isinstance(base, dict) and isinstance(layer, dict)):
        return layer
    inner = get_args(kind)[-1] if get_origin(kind) is dict else Any
    merged = {k: _merge(base.get(k), v, fields[k].annotation if k in fields else inner) for k, v in layer.items()}
    return base | merged
