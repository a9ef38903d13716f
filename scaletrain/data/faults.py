"""Examples that can't be loaded: what is noted of each, and whether the ranks leave it out or stop."""

import logging
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from scaletrain.distributed.world import World
from scaletrain.errors import DataError, abridge, is_out_of_memory
from scaletrain.health.causes import lineage, standing_for

log = logging.getLogger("scaletrain")

_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parent.parent))


@dataclass(frozen=True)
class Fault:
    """Why an example can't be loaded. It travels from a loader worker to its rank, and on to the others."""

    indices: Sequence[int]  # one, unless only a whole micro-batch can be blamed
    what: str  # the rest of a sentence about them
    skippable: bool = True
    lineage: Sequence[str] = ()  # the names of the exception's class and its bases
    trace: str = ""
    error: Exception | None = None  # only in the process that caught it
    heading: str = ""  # of its error

    @classmethod
    def of(cls, error: Exception, indices: Sequence[int], what: str, skippable: bool = True) -> "Fault":
        """The fault for an exception, with the innermost line of the user's code that it passed through."""
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
        where = ""
        if user_frames:
            where = f" (at {user_frames[-1].filename}, line {user_frames[-1].lineno})"
        cause = traceback.format_exception_only(error)[0].strip()
        trace = "".join(traceback.format_exception(error))
        skippable = skippable and not is_out_of_memory(error)  # which says nothing about the example
        return cls(indices, f"{what}: {cause}{where}", skippable, lineage(error), trace, error)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"error": None}


class Skips:
    """The examples of one set that have been left out. Each counts once, however many epochs meet it."""

    def __init__(self, name: str, limit: int, world: World, label: Callable[[int], str]) -> None:
        self.indices: set[int] = set()
        self._name = name
        self._limit = limit
        self._world = world
        self._label = label

    def judge(self, local_faults: Sequence[Fault]) -> set[int]:
        """Every rank passes its faults in one batch. All get the indices to leave out, or raise the same error."""
        found = self._all_gather(local_faults)
        new: dict[int, Fault] = {}
        for fault, rank in found:
            index = fault.indices[0]
            if fault.skippable and (index in self.indices or index in new):
                continue
            if not fault.skippable or len(self.indices) + len(new) >= self._limit:
                raise self._error(fault, rank)
            new[index] = fault
        for index, fault in new.items():
            self.indices.add(index)
            log.warning(
                "%s. It is left out, as number %d of the %d that loader.skip_limit allows.",
                self._sentence(fault),
                len(self.indices),
                self._limit,
            )
        return {fault.indices[0] for fault, _ in found}

    def _all_gather(self, local_faults: Sequence[Fault]) -> list[tuple[Fault, int]]:
        """All ranks' faults, each with its rank. Those that can't be skipped come first, then the lowest indices."""
        by_rank = self._world.all_gather(list(local_faults))
        by_rank[self._world.rank] = list(local_faults)  # with their exceptions
        found = []
        for rank, faults in enumerate(by_rank):
            found += [(fault, rank) for fault in faults]
        found.sort(key=lambda pair: (pair[0].skippable, pair[0].indices[0]))
        return found

    def _sentence(self, fault: Fault) -> str:
        noun = "Example"
        if len(fault.indices) != 1:
            noun = "The micro-batch with the examples"
        labels = abridge([self._label(index) for index in fault.indices], 64)
        return f"{noun} {labels} of the set {self._name!r} {fault.what.rstrip('.')}"

    def _error(self, fault: Fault, rank: int) -> Exception:
        message = f"{fault.heading}{self._sentence(fault)}."
        if self._world.size > 1:
            message += f" That was on rank {rank} on {self._world.members[rank].host}."
        if fault.skippable and self._limit:
            message += f" The {self._limit} that loader.skip_limit allows are used up. Mend the data, or raise that."
        elif fault.skippable:
            message += " Mend it, or set loader.skip_limit to leave out so many such examples."
        error = standing_for(fault.lineage, message, DataError, fault.error)
        error.__cause__ = fault.error or _remote_traceback(fault)
        return error


class _Elsewhere(Exception):
    """Holds the traceback from another process."""


def _remote_traceback(fault: Fault) -> _Elsewhere | None:
    if not fault.trace:
        return None
    return _Elsewhere(f"\n{fault.trace}")


def unskippable(fault: Fault, advice: str) -> Fault:
    """The same fault as one that stops the run, with `advice` on what to do."""
    return replace(fault, what=f"{fault.what.rstrip('.')}. {advice}", skippable=False)
