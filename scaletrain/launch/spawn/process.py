"""A spawned rank, as its caller sees it."""

import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from scaletrain.errors import ScaletrainError
from scaletrain.launch.signals import death_message
from scaletrain.launch.spawn.pickling import Parcel

# With -c, __main__ is an empty module that can take the definitions of the caller's.
_START = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from scaletrain.launch.spawn import rank; rank.main(int(sys.argv[1]), int(sys.argv[2]))"
)
_PACKAGE_HOME = str(Path(__file__).parents[3])
_WATCHDOG_CODES = (1, 2)  # with which it ends a rank that can't raise


class Vagueness(IntEnum):
    """One rank's fault makes the others fail too, in ways that say less."""

    CAUSE = 0
    SECONDHAND = 1
    DIAGNOSIS = 2  # of a hang, or of a rank that no longer answers
    BARE_EXIT = 3


class Fault(NamedTuple):
    """Why a rank has no value."""

    vagueness: Vagueness
    error: BaseException


class RankProcess:
    """Starts an interpreter with `environment`, and with the file descriptors in `outputs` as its stdout or stderr."""

    def __init__(self, environment: Mapping[str, str], outputs: Mapping[str, int], parcel: Parcel) -> None:
        self.catches_signals = False  # its run has begun, and would save before it stops
        self.done = False  # it has a value or a fault
        self.gone = False
        self.value: Any = None
        self._rank = int(environment["RANK"])
        self._parcel = parcel
        self._is_ended = False
        self._diagnosis: str | None = None
        self.connection, theirs = multiprocessing.Pipe()
        paths = [path for path in sys.path if isinstance(path, str)]
        if _PACKAGE_HOME not in paths:  # it may have been imported from an earlier working folder
            paths.append(_PACKAGE_HOME)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(os.getpid()), str(theirs.fileno()), *paths],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=outputs.get("stdout"),
                stderr=outputs.get("stderr"),
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # or a Ctrl-C would come twice: from the terminal, and from the caller
            )

    def send_work(self) -> None:
        with suppress(ConnectionError):  # it has died, which `listen` reports
            self.connection.send(sys.argv)
            self.connection.send_bytes(self._parcel.content)

    def listen(self) -> Fault | None:
        """Take in what the rank has sent so far. Returns its fault, once."""
        if self._process.poll() is not None:
            self.kill()  # its children, which hold the connection open
        with suppress(EOFError, OSError):
            while not self.done and self.connection.poll():
                kind, content = self.connection.recv()
                if kind == "catching":
                    self.catches_signals = True
                elif kind == "diagnosis":
                    self._diagnosis = content
                elif kind == "value":
                    self.value = content
                    self.done = True
                else:
                    self.done = True
                    error = content.exception(self._rank, self._parcel.classes)
                    return Fault(Vagueness.SECONDHAND if content.secondhand else Vagueness.CAUSE, error)
        if self.gone and not self.done:
            self.done = True
            return self._cause_of_death()
        return None

    def _cause_of_death(self) -> Fault:
        code = self._process.returncode
        if code == 128 + signal.SIGINT:
            return Fault(Vagueness.CAUSE, KeyboardInterrupt())
        error = ScaletrainError(f"{death_message(self._rank, code)} The same call resumes from the last checkpoint.")
        if not self._is_ended and code not in _WATCHDOG_CODES:
            return Fault(Vagueness.CAUSE, error)
        if self._diagnosis:
            return Fault(Vagueness.DIAGNOSIS, ScaletrainError(self._diagnosis))
        return Fault(Vagueness.BARE_EXIT, error)

    def signal(self, number: int) -> None:
        """Send a signal to the rank alone, if it is still at work."""
        if not self.done:
            self._process.send_signal(number)

    def terminate(self) -> None:
        """Tell it, once, that the job is ending. Its watchdog then waits for nothing but a save."""
        if not self._is_ended:
            self._is_ended = True
            self.signal(signal.SIGTERM)

    def kill(self) -> None:
        """End the rank and the processes that it has started."""
        if not self.gone:
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self.gone = True

    def close(self) -> None:
        self.kill()
        self.connection.close()
