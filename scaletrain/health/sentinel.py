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
    seconds_left = float("inf")
    while os.getppid() == parent:
        if select.select([0], [], [], 1.0)[0]:
            if not (words := os.read(0, 65536).split()):
                return
            seconds_left = float(words[-1])
        # Counted in turns, not by the clock, so that a job which was suspended as a whole goes on.
        elif (seconds_left := seconds_left - 1) < 0:
            os.write(2, f"error: {name} is frozen (stopped, or stuck in native code), so it is killed.\n".encode())
            os.kill(parent, dump_signal)
            time.sleep(0.5)
            if os.getppid() == parent:
                os.kill(parent, signal.SIGKILL)
            return


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
