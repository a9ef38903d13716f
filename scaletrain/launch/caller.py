"""A spawned rank's line to the process that called `st.train`."""

import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Literal

# Its run now catches the stop signals; the watchdog's summary of a hang; the work's value; a Failure.
Kind = Literal["catching", "diagnosis", "value", "failure"]

_connection: Connection | None = None
_sending = threading.Lock()  # the watchdog's thread sends too


def connect(descriptor: int) -> Connection:
    """Make this process a spawned rank, whose line is the file `descriptor`."""
    global _connection
    _connection = Connection(descriptor)
    return _connection


def tell_caller(kind: Kind, content: Any = None) -> None:
    """Does nothing in a rank that was started in another way."""
    if _connection is not None:
        with _sending, suppress(ConnectionError):  # the caller has died, and this rank is about to
            _connection.send((kind, content))
