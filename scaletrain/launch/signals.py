"""Turns signals into a request to stop, and keeps them away from loader workers."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_ECHO_SECONDS = 0.05  # one key press can arrive twice: from the terminal, and from a launcher
_active: list["Signals"] = []


class Signals:
    """Python's handlers wait for the main thread, which may sit in a collective, so a thread reads the signals too."""

    def __init__(self, speaks: bool) -> None:
        self.received: signal.Signals | None = None
        self.terminated = False  # known even while the main thread is stuck
        self.on_receipt: Callable[[], None] = lambda: None
        self._speaks, self._impatient = speaks, False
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
        return self

    def __exit__(self, *error: object) -> None:
        if self in _active:
            _active.remove(self)
            self.give_back()
            self._thread.join(1.0)

    def give_back(self) -> None:
        signal.set_wakeup_fd(self._wakeup)
        os.close(self._writer)
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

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
        # torch's launcher answers a second Ctrl-C with SIGTERM.
        again = (signal.SIGINT, signal.SIGTERM)[: 1 + ("TORCHELASTIC_RUN_ID" in os.environ)]
        interrupted_at = None
        while byte := os.read(reader, 1):
            self.terminated = self.terminated or byte[0] == signal.SIGTERM
            if interrupted_at and byte[0] in again and time.monotonic() - interrupted_at > _ECHO_SECONDS:
                os._exit(128 + signal.SIGINT)
            if byte[0] == signal.SIGINT and not interrupted_at:
                interrupted_at = time.monotonic()
                if self._speaks and not self._impatient:
                    os.write(2, b"\nStopping after this step, with a save. Press Ctrl-C again to quit at once.\n")
        os.close(reader)


def terminated() -> bool:
    """Whether SIGTERM has come, and was taken as a request to stop."""
    return any(signals.terminated for signals in _active)


@contextmanager
def held_back() -> Iterator[None]:
    """Workers that are started meanwhile never see these signals, which launchers send to the whole process group."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS if hasattr(signal, "sigwaitinfo") else ())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def obey_parent_only(worker: int) -> None:
    """In such a worker: its own rank must still be able to end it."""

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
