"""A script that kills its parent, a rank, once that is frozen: stopped, or in native code that holds the interpreter.

No thread of such a rank runs, and its launcher would wait for it for ever. The rank writes the seconds that it may take
until its next line. This imports nothing of the package, so it costs a few milliseconds and megabytes.
"""

import os
import select
import signal
import sys
import time


def main(parent: int, name: str, dump_signal: int) -> None:
    """Count down from the last number on stdin, until the rank exits or its time runs out."""
    seconds_left = float("inf")
    while os.getppid() == parent:
        readable, _, _ = select.select([0], [], [], 1.0)
        if readable:
            words = os.read(0, 65536).split()
            if not words:
                return
            seconds_left = float(words[-1])
            continue
        # Counted in turns, not by the clock, so that a job which was suspended as a whole goes on.
        seconds_left -= 1
        if seconds_left < 0:
            _kill(parent, name, dump_signal)
            return


def _kill(parent: int, name: str, dump_signal: int) -> None:
    os.write(2, f"error: {name} is frozen (stopped, or stuck in native code), so it is killed.\n".encode())
    os.kill(parent, dump_signal)  # faulthandler then prints the rank's stacks
    time.sleep(0.5)
    if os.getppid() == parent:
        os.kill(parent, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
