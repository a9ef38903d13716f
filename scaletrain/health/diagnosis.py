"""Tells the user once why a job failed, however many ranks notice, and keeps that in the run's folder."""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

from scaletrain.config.environment import shares_output
from scaletrain.distributed.world import World
from scaletrain.health.rank_status import RankStatus, Unreachable

_REPORT_KEY = "verdict"  # in the rank status


@dataclass(frozen=True)
class FailureReport:
    """What every rank learns of a failure."""

    summary: str
    exit_code: int = 1
    message: str | None = None  # of the error that the ranks raise; None after a hang or a death
    lineage: Sequence[str] = ()  # of the exception behind it


class Diagnosis:
    """Lets the ranks settle on one report of a failure: that of the first rank to publish one."""

    def __init__(self, status: RankStatus, world: World) -> None:
        self.folder: Path | None = None  # set once the run holds its run lock
        self.report: FailureReport | None = None  # set once this rank has published a failure, or received one
        self._status = status
        self._world = world
        self._lock = threading.RLock()

    def publish(self, report: FailureReport, details: str, shown: str | None) -> None:
        """The first rank to call this stores its report and prints `shown`. The others wait for that rank's."""
        with self._lock:
            if self.report is not None:
                return
            try:
                first = self._status.add("tellers") == 1
            except Unreachable:
                first = self._first_on_this_host()
            if first:
                self._announce(report, details, shown)
            else:
                wait_until(self.poll, 8.0)
                self.report = self.report or report

    def poll(self) -> bool:
        """Receive another rank's report, if there is one. Returns whether this rank knows of a failure."""
        with self._lock:
            if self.report is None:
                posted = self._status.read(_REPORT_KEY)
                if posted:
                    self._receive(FailureReport(**posted["account"]), posted["host"])
            return self.report is not None

    def _receive(self, report: FailureReport, from_host: str) -> None:
        """Where each host has an output of its own, the first rank on each of the others repeats the summary."""
        self.report = report
        world = self._world
        hosts = [member.host for member in world.members]
        first_here = world.rank == hosts.index(world.host)
        if from_host != world.host and first_here and not shares_output():
            _say(f"error: {report.summary}\n")
        self._status.add("listeners")

    def _announce(self, report: FailureReport, details: str, shown: str | None) -> None:
        self.report = report
        if shown:
            _say(shown)
        # The folder may be on the far side of a cut link.
        writer = threading.Thread(target=self._write_file, args=(f"{report.summary}\n{details}",), daemon=True)
        writer.start()
        writer.join(3.0)
        with suppress(Unreachable):
            self._status.post(_REPORT_KEY, {"account": asdict(report), "host": self._world.host})
        others = self._world.size - 1
        wait_until(lambda: self._status.add("listeners", 0) == others, 2.0)  # the store may die with this rank

    def _write_file(self, text: str) -> None:
        if self.folder is None:
            return
        failures = self.folder / "failures"
        with suppress(OSError):
            failures.mkdir(exist_ok=True)
            stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
            path = failures / f"{stamp}-rank{self._world.rank}.txt"
            path.write_text(text, encoding="utf-8", errors="backslashreplace")

    def _first_on_this_host(self) -> bool:
        """Without the store, a marker file decides which of a host's ranks reports."""
        try:
            marker = Path(tempfile.gettempdir(), f"scaletrain-told-{self._world.token}-{self._world.host}")
            marker.touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True


def wait_until(condition: Callable[[], Any], seconds: float) -> bool:
    """Whether `condition` came true within `seconds`. It gives up at once if the store is unreachable."""
    deadline = time.monotonic() + seconds
    with suppress(Unreachable):
        while time.monotonic() < deadline:
            if condition():
                return True
            time.sleep(0.02)
    return False


def quit_now(exit_code: int) -> NoReturn:
    """An orderly exit would wait for collectives that the other ranks will never join."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(exit_code)


def _say(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
