"""Notices what a rank's own threads can't: that its process is frozen, or that the next rank's has died."""

import faulthandler
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from scaletrain.distributed.world import World
from scaletrain.launch.signals import held_back

_FROZEN_MARGIN_SECONDS = 15.0  # the other ranks get to name a frozen one first
_DUMP_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2)


class Sentinel:
    """A subprocess, running sentinel.py, that kills this rank unless `extend` is called in time."""

    def __init__(self, world: World) -> None:
        faulthandler.register(_DUMP_SIGNAL, file=2)
        script = Path(__file__).with_name("sentinel.py")
        arguments = [str(os.getpid()), f"rank {world.rank} on {world.host}", str(int(_DUMP_SIGNAL))]
        with held_back():
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", str(script), *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=world.size > 1,  # a lone process may be paused with Ctrl-Z, and its sentinel with it
            )

    def extend(self, seconds: float) -> None:
        """Allow `seconds`, and a margin, until the next call."""
        assert self._process.stdin is not None
        with suppress(OSError, ValueError):
            self._process.stdin.write(f"{seconds + _FROZEN_MARGIN_SECONDS}\n".encode())

    def close(self) -> None:
        with self._process:
            self._process.kill()
        faulthandler.unregister(_DUMP_SIGNAL)


class Neighbour:
    """The next rank on this host. NCCL doesn't notice when it dies, and would wait for the whole limit."""

    def __init__(self, world: World) -> None:
        self._process = _next_process_on_host(world)

    def died(self) -> bool:
        if self._process is None:
            return False
        try:
            return not self._process.is_running() or self._process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True


def _next_process_on_host(world: World) -> psutil.Process | None:
    here = [member for member in world.members if member.host == world.host]
    position = here.index(world.members[world.rank])
    neighbour = here[(position + 1) % len(here)]
    if neighbour.pid == os.getpid():
        return None
    with suppress(psutil.Error):
        process = psutil.Process(neighbour.pid)
        # In a container of its own, its number may be another process's here.
        if abs(process.create_time() - neighbour.started) < 2:
            return process
    return None
