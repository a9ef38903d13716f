"""Warns of changes to a model that a checkpoint can describe but not restore, such as a new hook."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from scaletrain.errors import abridge

log = logging.getLogger("scaletrain")


class Unrestorable:
    """Compares what `describe` says of each module or parameter with the build, and after a resume with the save.

    The two warnings have a `%s` for the names that differ.
    """

    def __init__(self, describe: Callable[[], Mapping[str, Any]], at_save: str, at_resume: str) -> None:
        self._describe = describe
        self._at_save = at_save
        self._at_resume = at_resume
        self._built = describe()
        self._expected: dict[str, Any] = {}
        self._warned = False

    def state_dict(self) -> dict[str, Any]:
        """What differs from the build. The first time that anything does, it warns."""
        changed = self._changes()
        if changed and not self._warned:
            self._warned = True
            log.warning(self._at_save, abridge(list(changed), 3))
        return changed

    def changed_since(self, state: Mapping[str, Any]) -> list[str]:
        """The names that are neither as they were built, nor as they were when `state` was saved."""
        return [name for name, current in self._changes().items() if current != state.get(name)]

    def _changes(self) -> dict[str, Any]:
        return {name: current for name, current in self._describe().items() if current != self._built[name]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._expected = dict(state)

    def check_resume(self) -> None:
        """After a resume's first step, by when the task should have repeated its changes."""
        if not self._expected:
            return
        current = self._describe()
        differing = [name for name, saved in self._expected.items() if name in current and current[name] != saved]
        self._expected = {}
        if differing:
            log.warning(self._at_resume, abridge(differing, 3))
