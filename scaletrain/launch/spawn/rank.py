"""The whole life of a spawned rank: receive the work, do it, and send back its value or its failure."""

import os
import signal
import sys
from contextlib import suppress
from typing import Any

from scaletrain.launch.caller import connect, tell_caller
from scaletrain.launch.signals import after_death_of


def main(caller: int, descriptor: int) -> None:
    """`descriptor` is a connection to the process `caller`."""
    after_death_of(caller, lambda: os.killpg(0, signal.SIGKILL))  # with its loader workers
    streams: list[Any] = [stream for stream in (sys.stdout, sys.stderr) if stream]
    for stream in streams:
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True, write_through=False)
    os.set_inheritable(descriptor, False)
    connection = connect(descriptor)
    sys.argv[:] = connection.recv()
    received = [connection.recv_bytes()]

    # Only now, since torch takes seconds to import, and the caller waits until all of the above is read.
    from scaletrain.launch.spawn.failures import failure_of
    from scaletrain.launch.spawn.pickling import unpack

    try:
        arguments = unpack(received.pop(), int(os.environ["LOCAL_RANK"]))
        work = arguments.pop("work")
        tell_caller("value", work(**arguments))
    except BaseException as error:
        for stream in streams:
            with suppress(OSError, ValueError):
                stream.flush()
        tell_caller("failure", failure_of(error))
        os._exit(1)  # an orderly exit would wait for collectives that the other ranks will never join
