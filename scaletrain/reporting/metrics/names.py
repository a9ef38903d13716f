"""Keeps what a task logs apart from the figures that scaletrain records under the same names."""

import logging
from collections.abc import Collection, Mapping
from typing import TypeVar

T = TypeVar("T")

log = logging.getLogger("scaletrain")


class Names:
    """Adds "_logged" to a name that is taken, and says so once in a run."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def rename_taken(self, taken: Collection[str], logged: Mapping[str, T]) -> dict[str, T]:
        """`logged`, with another name for each that is `taken`."""
        kept: dict[str, T] = {}
        for name, value in logged.items():
            if name in taken:
                kept[self._another(name, {*taken, *logged, *kept})] = value
            else:
                kept[name] = value
        return kept

    def _another(self, name: str, used: set[str]) -> str:
        free = name
        while free in used:
            free += "_logged"
        if name not in self._told:
            self._told.add(name)
            log.warning("The task logs %r, a name that is already in use. Its figure is kept as %r.", name, free)
        return free
