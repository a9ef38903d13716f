"""From files, runs, dicts and `--set` to a checked Config, and back to JSON."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

from pydantic import ValidationError

from scaletrain.config.adoption.deepspeed_json import adopt_deepspeed_file
from scaletrain.config.adoption.draft import Draft
from scaletrain.config.adoption.launcher import adopt_launcher
from scaletrain.config.environment import launched_ranks
from scaletrain.config.faults import explain
from scaletrain.config.files.document import MAX_DEPTH, Document, KeyPath, spell_key
from scaletrain.config.files.json_text import parse_json
from scaletrain.config.files.origins import Origins
from scaletrain.config.files.reading import read_config
from scaletrain.config.folders import read_run, relocate_code
from scaletrain.config.keys import is_section, suggest_key, takes_text
from scaletrain.config.schema import SCHEMA_KEY, Config, ScheduleConfig, spell_out_compile
from scaletrain.config.sections.base import Section
from scaletrain.config.sections.optimizer import is_own_schedule
from scaletrain.config.sections.spikes import spell_out_switch
from scaletrain.config.units import NUMBER
from scaletrain.config.urls import hide_password
from scaletrain.errors import UsageError, suggest

T = TypeVar("T")
Source = str | os.PathLike[str] | Mapping[str, Any] | Config

_WHOLE_NUMBER = r"[-+]?\d{1,30}"


def load_config(sources: Source | Sequence[Source], overrides: Sequence[str] = (), ranks: int | None = None) -> Config:
    """Merge `sources` left to right, then the `key=value` overrides, then what the launcher and DeepSpeed's file add.

    `ranks` is the number that the config is meant for, if that is not the number that was launched.
    """
    if isinstance(sources, Config) and sources._adopted is not None and not overrides:
        return sources

    merged: dict[str, Any] = {}
    origins = Origins()
    for source in _with_dotted_keys_nested(_as_list(sources)):
        layer = _read(source, origins)
        with origins.located():
            merged = _add_layer(merged, layer)
    as_typed: dict[str, str] = {}
    for override in overrides:
        layer = _layer(Document(_parse_override(override), f"--set {override}"), origins)
        merged = _add_layer(merged, layer)
        _note_spelling(override, layer, as_typed)

    draft = Draft(merged, ranks or launched_ranks())
    adopt_launcher(draft)
    adopt_deepspeed_file(draft)
    draft.settle_accumulation()

    try:
        config = Config.model_validate(draft.values)
    except ValidationError as error:
        raise UsageError(explain(error, origins=origins)) from None
    config._adopted = draft.notes
    config._adopted_keys = draft.adopted_keys
    config._as_typed = as_typed
    config._origins = origins
    return config


def given_values(value: Any) -> Any:
    """A config as a dict of the keys that were set. Unlike a dump, it keeps functions."""
    if isinstance(value, Section):
        return {key: given_values(item) for key, item in value if key in value.model_fields_set}
    if type(value) is dict:
        return {key: given_values(item) for key, item in value.items()}
    if type(value) is list:
        return [given_values(item) for item in value]
    return value


def to_json(config: Config) -> dict[str, Any]:
    """The resolved config as it is stored, without the passwords of its mirror and its MLflow server."""
    stored = _without_iterators(config).model_dump(mode="json", fallback=_placeholder)
    if config.checkpoint.mirror:
        stored["checkpoint"]["mirror"] = hide_password(config.checkpoint.mirror)
    if config.log.mlflow.tracking_uri:
        stored["log"]["mlflow"]["tracking_uri"] = hide_password(config.log.mlflow.tracking_uri)
    return stored


def _placeholder(value: Any) -> str:
    return f"<{type(value).__name__}>"


def _without_iterators(value: Any) -> Any:
    """A dump would read a generator or an open file to its end, and leave nothing of it for the task."""
    if isinstance(value, Iterator):
        return _placeholder(value)
    if isinstance(value, Section):
        given = {key: _without_iterators(item) for key, item in value if key in value.model_fields_set}
        return value.model_copy(update=given)
    if isinstance(value, dict):
        return {key: _without_iterators(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_iterators, value))
    return value


def differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    """One line for each key whose value differs between two stored configs."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in {**old, **new}:
            inner_key = f"{key}.{name}" if key else name
            yield from differences(old.get(name), new.get(name), inner_key)
    elif old != new:
        yield f"{key}: {json.dumps(old)} -> {json.dumps(new)}"


def by_name(sections: Mapping[str, T], names: Sequence[str], key: str, kind: str) -> dict[str, T]:
    """The config's `key`, an object of sections, under the task's own `names`."""
    found = {}
    for written, section in sections.items():
        matches = [written]
        if written not in names:
            matches = [name for name in names if str(name).lower() == written.lower()]
        if len(matches) != 1:
            raise UsageError(f"{key}.{written}: no {kind} has that name. {suggest(written, map(str, names))}")
        if matches[0] in found:
            raise UsageError(f"duplicate key '{key}.{written}': it is also there in another spelling. Keep one.")
        found[matches[0]] = section
    return found


def _as_list(sources: Any) -> Sequence[Any]:
    if isinstance(sources, list | tuple):
        return sources
    return [sources]


def _with_dotted_keys_nested(sources: Sequence[Any]) -> Iterator[Any]:
    """A dict's keys such as "optimizer.lr" follow the rest of it, each as a source of its own."""
    for source in sources:
        if not isinstance(source, Mapping):
            yield source
            continue
        dotted = [key for key in source if "." in str(key)]
        yield {key: value for key, value in source.items() if key not in dotted}
        for key in dotted:
            yield _nested(str(key).split("."), source[key])


def _nested(names: Sequence[str], value: Any) -> dict[str, Any]:
    """From ["a", "b"] and 1 to {"a": {"b": 1}}."""
    for name in reversed(names):
        value = {name: value}
    return value


def _read(source: Any, origins: Origins) -> dict[str, Any]:
    """One source as a layer: a dict with the schema's spelling of its keys."""
    if isinstance(source, Config):
        layer = given_values(source)
        origins.add(layer, Document(layer))
        origins.layers += source._origins.layers
        return layer
    if isinstance(source, Mapping):
        return _layer(Document(source), origins)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"A config is a file, a run's folder, a dict or an st.Config, not a {type(source).__name__}.")
    path = Path(source)
    if path.expanduser().is_dir():
        return _layer(Document(read_run(path.expanduser()), str(path)), origins)
    document = read_config(path)
    _refuse_other_tools_file(document)
    layer = _layer(document, origins)
    _find_files_beside(path, layer)
    return layer


def _layer(document: Document, origins: Origins) -> dict[str, Any]:
    layer = _normalise(document.values, Config, document, ())
    origins.add(layer, document)
    return layer


def _refuse_other_tools_file(document: Document) -> None:
    path = document.source
    if document.values.keys() & {"compute_environment", "distributed_type", "num_processes"}:
        raise UsageError(
            f"{path} holds settings of Accelerate's launcher, and is no scaletrain config. Give it to the launcher:\n"
            f"  accelerate launch --config_file {shlex.quote(path)} -m scaletrain train CONFIG..."
        )
    if "zero_optimization" in document.values:
        raise UsageError(
            f"{path} is a DeepSpeed config. Name it in your own, or add "
            f"--set backend.deepspeed_config={shlex.quote(path)} in its place."
        )


def _find_files_beside(path: Path, layer: dict[str, Any]) -> None:
    """A task's, a callback's or a DeepSpeed file that isn't in the working folder may lie beside the config."""
    relocate_code(layer, path.parent, lambda file: not Path(file).exists() and (path.parent / file).exists())
    file = _backend_keys(layer).get("deepspeed_config")
    if isinstance(file, str) and not os.path.exists(file) and os.path.exists(path.parent / file):
        layer["backend"]["deepspeed_config"] = str(path.parent / file)


def _parse_override(override: str) -> dict[str, Any]:
    """From "a.b=1" to {"a": {"b": 1}}."""
    key, equals, text = override.partition("=")
    names = key.strip().split(".")
    if not equals or not all(names):
        raise UsageError(f"--set {override}: write key=value, such as --set optimizer.lr=3e-4.")
    return _nested(names, _parse_value(text, key, names))


def _parse_value(text: str, key: str, names: list[str]) -> Any:
    if text in ("null", "None"):
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text.startswith(("{", "[", '"')):
        return parse_json(text, f"--set {key}").values
    if takes_text(names) or not re.fullmatch(NUMBER, text):
        return text
    if re.fullmatch(_WHOLE_NUMBER, text):
        return int(text)
    return float(text)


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


def _normalise(value: Any, kind: Any, document: Document, path: KeyPath) -> Any:
    """Spell the keys of `value` as the schema type `kind` does, and refuse the ones that it lacks."""
    if len(path) > MAX_DEPTH:
        raise UsageError(f"{document.prefix(path)}{path[0]} is nested deeper than {MAX_DEPTH} levels.")
    kind = _required(kind)
    item_kind: Any = Any
    if get_origin(kind) in (dict, list):
        item_kind = get_args(kind)[-1]
    if type(value) is list:
        return [_normalise(item, item_kind, document, (*path, str(index))) for index, item in enumerate(value)]
    if not isinstance(value, Mapping):
        return value
    if is_section(kind):
        return _normalise_section(value, kind, document, path)
    return {key: _normalise(item, item_kind, document, (*path, str(key))) for key, item in value.items()}


def _normalise_section(
    value: Mapping[Any, Any], section: type[Section], document: Document, path: KeyPath
) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for written, item in value.items():
        if written == SCHEMA_KEY and section is Config:
            continue
        key = spell_key(written)
        where = ".".join((*path, str(written)))
        if key == "deepspeed_config" and section is Config:
            at = document.prefix((*path, key))
            raise UsageError(f'{at}{where} belongs in the backend: "backend": {{"deepspeed_config": ...}}.')
        if key not in section.model_fields:
            if not _takes_other_keys(section, value):
                at = document.prefix((*path, key))
                raise UsageError(f"{at}unknown key {where!r}. {suggest_key(key, section.model_fields, path)}")
            key = written
        if key in result:
            raise _spelt_twice(document, (*path, str(written)))
        result[key] = _normalise(item, _field_kind(section, key), document, (*path, key))
    return result


def _spelt_twice(document: Document, path: KeyPath) -> UsageError:
    lines = document.lines_of(path)
    first = "there"
    if lines:
        first = f"on line {lines[0]}"
    at = document.prefix(path)
    return UsageError(f"{at}duplicate key {'.'.join(path)!r}: it is also {first} in another spelling. Keep one.")


def _takes_other_keys(section: type[Section], value: Mapping[Any, Any]) -> bool:
    if section is ScheduleConfig:  # without a `type`, another layer may yet name a class
        return not is_own_schedule(value.get("type"))
    return section.model_config["extra"] == "allow"


def _field_kind(section: type[Section], key: str) -> Any:
    if key == "compile" and section is Config:  # an object there stands for the options
        key = "compile_options"
    if key in section.model_fields:
        return section.model_fields[key].annotation
    return Any


def _required(kind: Any) -> Any:
    """The type that an optional one wraps."""
    if isinstance(kind, UnionType) and get_args(kind)[1:] == (NoneType,):
        return get_args(kind)[0]
    return kind


def _backend_keys(layer: dict[str, Any]) -> dict[str, Any]:
    backend = layer.get("backend")
    if isinstance(backend, dict):
        return backend
    return {}


def _add_layer(base: dict[str, Any], layer: dict[str, Any]) -> dict[str, Any]:
    """`layer` on top of `base`, without the keys of `base` that it supersedes."""
    try:
        layer = spell_out_compile(layer)
    except ValueError as error:
        raise UsageError(str(error)) from None
    if "spikes" in layer:
        layer = layer | {"spikes": spell_out_switch(layer["spikes"])}
    base = dict(base)
    if layer.get("steps") is not None:
        base.pop("epochs", None)
    if layer.get("epochs") is not None:
        base.pop("steps", None)
    # A DeepSpeed file stands for a whole backend, so it replaces an earlier one and is replaced by a later one.
    old = _backend_keys(base)
    new = _backend_keys(layer)
    if new.get("deepspeed_config") or ("name" in new and old.get("deepspeed_config")):
        base.pop("backend", None)
    return _merge(base, layer, Config)


def _merge(base: Any, layer: Any, kind: Any) -> Any:
    """Objects merge key by key. Any other value of `layer` replaces that of `base`."""
    kind = _required(kind)
    shorthand = getattr(kind, "shorthand", None)
    if shorthand and isinstance(base, str | float):
        base = {shorthand: base}
    if not (isinstance(base, dict) and isinstance(layer, dict)):
        return layer
    fields = getattr(kind, "model_fields", {})
    merged = dict(base)
    for key, value in layer.items():
        if key in fields:
            inner = fields[key].annotation
        elif get_origin(kind) is dict:
            inner = get_args(kind)[-1]
        else:
            inner = Any
        merged[key] = _merge(base.get(key), value, inner)
    return merged
