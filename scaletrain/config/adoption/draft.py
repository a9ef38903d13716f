"""One rule for settings from other tools: ours stand, theirs fill the gaps, and a conflict names both."""

import json
import math
from collections.abc import Callable
from typing import Any

from scaletrain.config.backends import BACKENDS, BackendKind
from scaletrain.config.sections.base import bare_name
from scaletrain.errors import UsageError

UNSET: Any = object()
_SHORTHANDS = {"backend": "name", "schedule": "type"}


class Draft:
    """A merged config before it is checked. Keys are dotted paths.

    An `origin` is a clause that says where a value comes from, in the other tool's words. `notes` lists what was
    taken over, for the start-up summary.
    """

    def __init__(self, values: dict[str, Any], ranks: int) -> None:
        self.values = values
        self.notes: list[str] = []
        self._ranks = ranks
        self._origins: dict[str, str] = {}
        self._accumulation: tuple[int, str] | None = None  # the steps, and their origin

    @property
    def adopted_keys(self) -> frozenset[str]:
        return frozenset(self._origins)

    def get(self, key: str) -> Any:
        """The value of `key`, or UNSET."""
        section, name = self._section(key, create=False)
        return section.get(name, UNSET)

    def require(self, key: str, value: Any, origin: str, fits: Callable[[Any], bool] | None = None) -> None:
        """Set `key` if it is open, and refuse another value of ours. With `fits`, other values may do as well."""
        ours = self.get(key)
        if ours is UNSET or _same(ours, "auto"):
            self.put(key, value, origin)
        elif not _same(ours, value) and not (fits and fits(ours)):
            raise self.conflict(origin, key)

    def set_default(self, key: str, value: Any, origin: str) -> None:
        """The other tool's default, which gives way to anything of ours."""
        if self.get(key) is UNSET:
            self.put(key, value, origin)

    def put(self, key: str, value: Any, origin: str) -> None:
        """Set `key`, whatever it was."""
        section, name = self._section(key, create=True)
        section[name] = value
        self._origins[key] = origin
        if not isinstance(value, dict):
            self.notes.append(f"{key} = {json.dumps(value)}, as {origin}")

    def require_accumulation(self, steps: int, origin: str) -> None:
        """Note the other tool's gradient accumulation, for `settle_accumulation`."""
        if steps < 1:
            raise UsageError(f"{origin}, but it should be 1 or more.")
        if self._accumulation is None:
            self._accumulation = (steps, origin)
        earlier_steps, earlier_origin = self._accumulation
        if steps != earlier_steps:
            raise _conflict(origin, earlier_origin)

    def settle_accumulation(self) -> None:
        """Our gradient accumulation is derived, so theirs gives whichever batch size is missing, or has to agree."""
        micro = self.get("micro_batch_size")
        if self._accumulation is not None:
            self._apply_accumulation(*self._accumulation)
        if self.get("batch_size") is UNSET and "micro_batch_size" in self._origins and _is_size(micro):
            self.put("batch_size", micro * self._data_ranks(), self._origins["micro_batch_size"])

    def conflict(self, origin: str, key: str) -> UsageError:
        """The error for an `origin` that disagrees with the present value of `key`."""
        return _conflict(origin, self._origin(key))

    def _data_ranks(self) -> int:
        """The ranks of a group share their micro-batches, so they count as one."""
        sizes = [self.get("parallel.context"), self.get("parallel.tensor")]
        group_size = math.prod(int(size) for size in sizes if _is_size(size))
        return max(1, self._ranks // group_size)

    def _apply_accumulation(self, steps: int, origin: str) -> None:
        batch = self.get("batch_size")
        micro = self.get("micro_batch_size")
        ranks = self._data_ranks()
        if _is_size(batch) and micro in (UNSET, None, "auto"):
            self.put("micro_batch_size", math.ceil(int(batch) / (steps * ranks)), origin)
        elif _is_size(micro) and batch is UNSET:
            self.put("batch_size", int(micro) * steps * ranks, origin)
        elif _is_size(batch) and _is_size(micro):
            our_steps = math.ceil(batch / (micro * ranks))
            their_micro = math.ceil(batch / (steps * ranks))
            if our_steps != steps and micro != their_micro:
                sizes = f"{self._origin('batch_size')} and {self._origin('micro_batch_size')}"
                raise _conflict(origin, f"{sizes}, which is an accumulation of {our_steps} on {ranks} rank(s)")

    def _origin(self, key: str) -> str:
        shown = key.removesuffix(".name")
        return self._origins.get(key) or f"the config's {shown} is {json.dumps(self.get(key), default=repr)}"

    def _section(self, key: str, create: bool) -> tuple[dict[str, Any], str]:
        """The dict that holds `key`, and the key's last name as it is written there."""
        *path, last = key.split(".")
        section = self.values
        for name in path:
            inner = section.get(name, {})
            if name in _SHORTHANDS and (isinstance(inner, str) or callable(inner)):
                inner = {_SHORTHANDS[name]: inner}
            if not isinstance(inner, dict):
                return {}, last  # the schema names this mistake
            if create:
                section[name] = inner
            section = inner
        for written in section:
            if str(written).lower() == last:
                return section, written
        return section, last


def backend_kind(written: Any) -> BackendKind | None:
    """The backend that a draft's unchecked `backend.name` spells, if any."""
    for name, kind in BACKENDS.items():
        if _same(written, name):
            return kind
    return None


def _conflict(one: str, other: str) -> UsageError:
    return UsageError(f"Two settings disagree: {one}, but {other}. Remove one, or make them agree.")


def _is_size(value: Any) -> bool:
    return type(value) in (int, float) and value >= 1


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, str) and isinstance(theirs, str):
        return bare_name(ours) == bare_name(theirs)
    if isinstance(ours, tuple):
        return list(ours) == theirs
    return ours == theirs
