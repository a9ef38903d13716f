"""Shows what the ranks print, also where sys.stdout and sys.stderr are no files, as in a notebook."""

import codecs
import os
import sys
from contextlib import suppress


class Relay:
    """One pipe from all ranks into sys.stdout or sys.stderr. They write whole lines, so these don't mix."""

    def __init__(self, name: str) -> None:
        self._stream = getattr(sys, name)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)

    def fileno(self) -> int:
        """It is readable when there is something to pass on."""
        return self._reader

    def pass_on(self) -> None:
        """Write what the pipe holds."""
        with suppress(BlockingIOError):
            text = self._decoder.decode(os.read(self._reader, 2**20))
            self._stream.write(text)
            self._stream.flush()

    def close(self) -> None:
        try:
            self.pass_on()
        finally:
            os.close(self._reader)
            os.close(self.writer)


def replaced_streams() -> list[str]:
    """Those that need a Relay. The ranks write to the others themselves, and so see whether that is a terminal."""
    names = []
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:
            continue
        stream.flush()  # the caller's earlier lines come first
        if stream is not getattr(sys, f"__{name}__"):
            names.append(name)
    return names
