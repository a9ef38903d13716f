"""Looks keys up in the schema: what one takes, and where a misplaced one belongs."""

from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from scaletrain.config.files.document import spell_key
from scaletrain.config.schema import Config
from scaletrain.config.sections.base import Section
from scaletrain.errors import suggest

# Keys that the schema passes on without listing them, and other tools' words for ours.
_UNLISTED = {
    "weight_decay": "optimizer.weight_decay",
    "betas": "optimizer.betas",
    "eps": "optimizer.eps",
    "momentum": "optimizer.momentum",
    "nesterov": "optimizer.nesterov",
    "amsgrad": "optimizer.amsgrad",
    "project": "log.wandb.project",
    "entity": "log.wandb.entity",
    "tags": "log.wandb.tags",
    "lr_scale": "optimizer.groups[].lr_scale",
    "match": "optimizer.groups[].match",
    "learning_rate": "optimizer.lr",
    "max_grad_norm": "optimizer.clip_norm",
    "scheduler": "optimizer.schedule",
    "num_workers": "loader.workers",
}


def suggest_key(key: str, known: Iterable[str], within: Sequence[str] = ()) -> str:
    """A sentence for a `key` that is not among the `known` ones of the section `within`."""
    key = spell_key(key)
    if "." in key:
        section, _, rest = key.partition(".")
        return f'Only --set takes dots. In a file or dict, write {{"{section}": {{"{rest}": ...}}}}.'
    here = suggest(key, known)
    near_here = here.startswith("Did you mean")
    homes = _homes()
    if key not in homes and not near_here:
        close = get_close_matches(key, homes, n=1, cutoff=0.7)
        if close:
            key = close[0]
    if key not in homes:
        return here

    places = homes[key]
    if within:
        in_same_section = [place for place in places if place.startswith(f"{within[0]}.")]
        places = in_same_section or places
    if "." in places[0] or len(places) > 1:
        there = f"Did you mean {' or '.join(map(repr, places))}?"
    else:
        there = f"Did you mean {places[0]!r}, at the top level?"
    if near_here and within:
        return f"{here} {there}"
    return there


def takes_text(names: Sequence[str]) -> bool:
    """Whether the key with this path takes text and no number, so that `--set output_dir=2024` names a folder."""
    kind: Any = Config
    for name in names:
        kind = _inner(kind, spell_key(name))
    section = _section(kind)
    if section and section.shorthand:
        kind = _inner(section, section.shorthand)
    kinds = list(_alternatives(kind))
    return str in kinds and int not in kinds and float not in kinds


def _homes() -> dict[str, list[str]]:
    """The dotted keys that end in each name, outermost first."""
    homes = {name: [place] for name, place in _UNLISTED.items()}
    pending: list[tuple[str, type[Section]]] = [("", Config)]
    while pending:
        prefix, section = pending.pop(0)
        for name, field in section.model_fields.items():
            homes.setdefault(name, []).append(prefix + name)
            inner = _section(field.annotation)
            if inner and name != "resume_mapping":  # a stray `step` or `models` is hardly meant for that
                pending.append((f"{prefix}{name}.", inner))
    return homes


def _inner(kind: Any, name: str) -> Any:
    """The type of the key `name` in a value of the type `kind`."""
    section = _section(kind)
    if section and name in section.model_fields:
        return section.model_fields[name].annotation
    if get_origin(kind) is dict:
        return get_args(kind)[-1]
    return Any


def _section(kind: Any) -> type[Section] | None:
    """The section that a value of the type `kind` may be."""
    for alternative in _alternatives(kind):
        if is_section(alternative):
            return alternative
    return None


def is_section(kind: Any) -> bool:
    """Whether the type `kind` is a section itself, and no union or container of them."""
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Section)


def _alternatives(kind: Any) -> Iterator[Any]:
    """The members of a union, without their annotations."""
    if get_origin(kind) is Annotated:
        yield from _alternatives(get_args(kind)[0])
    elif get_origin(kind) in (Union, UnionType):
        for member in get_args(kind):
            yield from _alternatives(member)
    else:
        yield kind
