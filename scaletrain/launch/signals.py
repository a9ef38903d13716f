"""Turns signals into a request to stop, keeps them away from loader workers, and tells of a process's death."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from scaletrain.launch.caller import tell_caller

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
ECHO_SECONDS = 0.05  # one key press can arrive twice: from the terminal, and from a launcher
_active: list["Signals"] = []


class Signals:
    """Catches the stop signals for the length of a `with` block, and notes the first in `received`.

    Python's handlers wait for the main thread, which may sit in a collective, so a thread reads the signals too.
    """

    def __init__(self, speaks: bool) -> None:
        self.received: signal.Signals | None = None
        self.terminated = False  # known even while the main thread is stuck
        self.on_receipt: Callable[[], None] = lambda: None
        self._speaks = speaks
        self._impatient = False
        self._handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            reader, self._writer = os.pipe()
            os.set_blocking(self._writer, False)
            self._wakeup = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
            self._handlers = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}
            self._thread = threading.Thread(target=self._listen, args=(reader,), name="scaletrain-signals", daemon=True)
            self._thread.start()
            _active.append(self)
            tell_caller("catching")
        return self

    def __exit__(self, *error: object) -> None:
        if self in _active:
            _active.remove(self)
            self.give_back()
            self._thread.join(1.0)

    def give_back(self) -> None:
        """Put back the handlers that the process had before."""
        signal.set_wakeup_fd(self._wakeup)
        os.close(self._writer)
        for number, handler in self._handlers.items():
            if handler is None:  # one that wasn't set from Python
                handler = signal.SIG_DFL
            signal.signal(number, handler)

    @contextmanager
    def impatient(self) -> Iterator[None]:
        """Ctrl-C acts at once in here."""
        self._impatient = True
        try:
            yield
        finally:
            self._impatient = False

    def _handle(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and self._impatient:
            raise KeyboardInterrupt
        self.received = self.received or signal.Signals(number)
        self.on_receipt()

    def _listen(self, reader: int) -> None:
        """Notes SIGTERM, and quits on a second Ctrl-C. Python writes each signal's number to the pipe as one byte."""
        second_interrupt = [signal.SIGINT]
        if "TORCHELASTIC_RUN_ID" in os.environ:  # torch's launcher answers a second Ctrl-C with SIGTERM
            second_interrupt.append(signal.SIGTERM)
        interrupted_at = None
        while True:
            byte = os.read(reader, 1)
            if not byte:
                break
            number = byte[0]
            if number == signal.SIGTERM:
                self.terminated = True
            if interrupted_at and number in second_interrupt and time.monotonic() - interrupted_at > ECHO_SECONDS:
                os._exit(128 + signal.SIGINT)
            if number == signal.SIGINT and not interrupted_at:
                interrupted_at = time.monotonic()
                if self._speaks and not self._impatient:
                    os.write(2, b"\nStopping after this step, with a save. Press Ctrl-C again to quit at once.\n")
        os.close(reader)


def terminated() -> bool:
    """Whether SIGTERM has come, and was taken as a request to stop."""
    return any(signals.terminated for signals in _active)


@contextmanager
def stop_signals_handled_by(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """For a process that waits for its ranks. Only the main thread can handle signals, so others do without."""
    before = {}
    if threading.current_thread() is threading.main_thread():
        before = {number: signal.signal(number, handler) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier or signal.SIG_DFL)


def after_death_of(parent: int, end: Callable[[], object]) -> None:
    """Have a thread call `end` once this process's `parent` has gone."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        end()

    threading.Thread(target=watch, daemon=True).start()


def death_message(rank: int, exit_code: int) -> str:
    """What a rank's exit code says. That of a signal is negative."""
    if exit_code >= 0:
        return f"rank {rank} exited with the code {exit_code} before its work was done."
    names = {number.value: number.name for number in signal.Signals}
    message = f"rank {rank} was ended by {names.get(-exit_code, f'signal {-exit_code}')}."
    if exit_code == -signal.SIGKILL:
        message += " It may have run out of memory."
    return message


@contextmanager
def held_back() -> Iterator[None]:
    """Workers that are started meanwhile never see these signals, which launchers send to the whole process group."""
    blocked: tuple[signal.Signals, ...] = ()
    if hasattr(signal, "sigwaitinfo"):  # which `obey_parent_only` needs to see a blocked signal
        blocked = STOP_SIGNALS
    before = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def obey_parent_only(worker: int) -> None:
    """Call this in a worker that was started under `held_back`, so that its own rank can still end it."""

    def wait() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    if hasattr(signal, "sigwaitinfo"):
        threading.Thread(target=wait, daemon=True).start()
    else:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)


def _forget() -> None:
    while _active:
        _active.pop().give_back()


os.register_at_fork(after_in_child=_forget)
