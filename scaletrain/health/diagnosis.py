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


@dataclass(frozen=True)
class Account:
    """What every rank learns of a failure."""

    summary: str
    exit_code: int = 1
    message: str | None = None  # of the error that the ranks raise; None after a hang or a death
    lineage: Sequence[str] = ()  # of the exception behind it


class Diagnosis:
    def __init__(self, board: RankStatus, world: World) -> None:
        self.folder: Path | None = None  # set once the run has claimed it
        self.account: Account | None = None  # set once this rank has told of a failure, or heard of one
        self._board, self._world = board, world
        self._lock = threading.RLock()

    def tell(self, account: Account, details: str, shown: str | None) -> None:
        """The first rank to call this stores its account and prints `shown`. The others listen to that one."""
        with self._lock:
            if self.account is not None:
                return
            try:
                first = self._board.add("tellers") == 1
            except Unreachable:
                first = self._first_on_this_host()
            if first:
                self._publish(account, details, shown)
            else:
                wait_until(self.listen, 8.0)
                self.account = self.account or account

    def listen(self) -> bool:
        """Whether a failure has been told."""
        with self._lock:
            if self.account is None and (told := self._board.read("verdict")):
                self.account, world = Account(**told["account"]), self._world
                first_here = next(rank for rank, member in enumerate(world.members) if member.host == world.host)
                if told["host"] != world.host and world.rank == first_here and not shares_output():
                    _say(f"error: {self.account.summary}\n")
                self._board.add("listeners")
            return self.account is not None

    def _publish(self, account: Account, details: str, shown: str | None) -> None:
        self.account, world = account, self._world
        if shown:
            _say(shown)
        # The folder may be on the far side of a cut link.
        writer = threading.Thread(target=self._store, args=(f"{account.summary}\n{details}",), daemon=True)
        writer.start()
        writer.join(3.0)
        with suppress(Unreachable):
            self._board.post("verdict", {"account": asdict(account), "host": world.host})
        wait_until(lambda: self._board.add("listeners", 0) == world.size - 1, 2.0)  # the store may die with this rank

    def _store(self, text: str) -> None:
        if self.folder is not None:
            with suppress(OSError):
                (folder := self.folder / "failures").mkdir(exist_ok=True)
                name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-rank{self._world.rank}.txt"
                (folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")

    def _first_on_this_host(self) -> bool:
        try:
            Path(tempfile.gettempdir(), f"scaletrain-told-{self._world.token}-{self._world.host}").touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True


def wait_until(condition: Callable[[], Any], seconds: float) -> bool:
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
