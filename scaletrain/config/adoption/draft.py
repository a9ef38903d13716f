"""One rule for settings from other tools: ours stand, theirs fill the gaps, and a conflict names both."""

import json
from collections.abc import Callable
from typing import Any

from scaletrain.config.sections import bare_name
from scaletrain.errors import UsageError

UNSET: Any = object()
_SHORTHANDS = {"backend": "name", "schedule": "type"}


class Draft:
    """A merged config before it is checked. Keys are dotted paths."""

    def __init__(self, values: dict[str, Any], ranks: int) -> None:
        self.values, self.notes = values, list[str]()
        self._ranks = ranks
        self._origins: dict[str, str] = {}
        self._accumulation: list[tuple[int, str]] = []

    def get(self, key: str) -> Any:
        section, name = self._section(key, create=False)
        return section.get(name, UNSET)

    def claim(self, key: str, value: Any, origin: str, fits: Callable[[Any], bool] | None = None) -> None:
        """`origin` says, in the other tool's words, that `key` is `value`. With `fits`, other values may do as well."""
        if (ours := self.get(key)) is UNSET or _same(ours, "auto"):
            self.put(key, value, origin)
        elif not _same(ours, value) and not (fits and fits(ours)):
            raise self.conflict(origin, key)

    def offer(self, key: str, value: Any, origin: str) -> None:
        """The other tool's default, which gives way to anything of ours."""
        if self.get(key) is UNSET:
            self.put(key, value, origin)

    def put(self, key: str, value: Any, origin: str) -> None:
        section, name = self._section(key, create=True)
        section[name], self._origins[key] = value, origin
        if not isinstance(value, dict):
            self.notes.append(f"{key} = {json.dumps(value)}, as {origin}")

    def claim_accumulation(self, steps: int, origin: str) -> None:
        if steps < 1:
            raise UsageError(f"{origin}, but it should be 1 or more.")
        if self._accumulation and self._accumulation[0][0] != steps:
            raise _conflict(origin, self._accumulation[0][1])
        self._accumulation.append((steps, origin))

    def settle_accumulation(self) -> None:
        """Our accumulation is derived, so theirs gives whichever batch size is missing, or has to agree."""
        batch, micro, ranks = self.get("batch_size"), self.get("micro_batch_size"), self._ranks
        for steps, origin in self._accumulation[:1]:
            if _is_size(batch) and micro in (UNSET, None, "auto"):
                self.put("micro_batch_size", -(-int(batch) // (steps * ranks)), origin)
            elif _is_size(micro) and batch is UNSET:
                self.put("batch_size", int(micro) * steps * ranks, origin)
            elif _is_size(batch) and _is_size(micro):
                ours = int(-(-batch // (micro * ranks)))
                if ours != steps and micro != -(-batch // (steps * ranks)):
                    sizes = f"{self.told('batch_size')} and {self.told('micro_batch_size')}"
                    raise _conflict(origin, f"{sizes}, which is an accumulation of {ours} on {ranks} rank(s)")
        if self.get("batch_size") is UNSET and "micro_batch_size" in self._origins and _is_size(micro):
            self.put("batch_size", micro * ranks, self._origins["micro_batch_size"])

    def told(self, key: str) -> str:
        shown = key.removesuffix(".name")
        return self._origins.get(key) or f"the config's {shown} is {json.dumps(self.get(key), default=repr)}"

    def conflict(self, origin: str, key: str) -> UsageError:
        return _conflict(origin, self.told(key))

    def _section(self, key: str, create: bool) -> tuple[dict[str, Any], str]:
        section, (*path, last) = self.values, key.split(".")
        for name in path:
            inner = section.get(name, {})
            if name in _SHORTHANDS and (isinstance(inner, str) or callable(inner)):
                inner = {_SHORTHANDS[name]: inner}
            if not isinstance(inner, dict):
                return {}, last  # the schema names this mistake
            if create:
                section[name] = inner
            section = inner
        return section, next((written for written in section if str(written).lower() == last), last)


def _conflict(one: str, other: str) -> UsageError:
    return UsageError(f"Two settings disagree: {one}, but {other}. Remove one, or make them agree.")


def _is_size(value: Any) -> bool:
    return type(value) in (int, float) and value >= 1


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, str) and isinstance(theirs, str):
        return bare_name(ours) == bare_name(theirs)
    return (list(ours) if isinstance(ours, tuple) else ours) == theirs
