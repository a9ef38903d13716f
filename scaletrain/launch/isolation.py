"""Runs a user's code in a forked process that can't disturb this one."""

import os
import signal
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Pipe
from typing import TypeVar

import psutil
import torch

T = TypeVar("T")


def in_isolation(work: Callable[[], Iterable[T]], seconds: float) -> list[T]:
    """What `work` yields until it ends, fails or stands still for `seconds`. For Linux only.

    A child that is busy is left to finish, since it may be writing a cache that a kill would leave torn.
    """
    receiver, sender = Pipe(duplex=False)
    child = os.fork()
    if not child:
        try:
            torch.set_num_threads(1)  # OpenMP's threads didn't come along
            _detach_files(keep=sender.fileno())
            for item in work():
                sender.send(item)
        finally:
            os._exit(0)
    sender.close()
    items = []
    effort: list[object] = []
    try:
        with receiver, suppress(EOFError, OSError, psutil.Error):
            while True:
                if receiver.poll(seconds):
                    items.append(receiver.recv())
                    continue
                earlier = effort
                effort = _effort(child)
                if effort == earlier:
                    break
    finally:
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return items


def _effort(child: int) -> list[object]:
    """It changes while the child, or a program that it has started, computes, reads or writes."""
    root = psutil.Process(child)
    processes = [root, *root.children(recursive=True)]
    return [(process.cpu_times(), process.io_counters()) for process in processes]


def _detach_files(keep: int) -> None:
    """A child shares each open file's position with its parent, and its connections, and must move neither."""
    devnull = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor in (keep, devnull):
            continue
        with suppress(OSError):
            mode = os.fstat(descriptor).st_mode
            if descriptor <= 2 or stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode):
                os.dup2(devnull, descriptor)
            elif stat.S_ISREG(mode):
                position = os.lseek(descriptor, 0, os.SEEK_CUR)
                reopened = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                os.lseek(reopened, position, os.SEEK_SET)
                os.dup2(reopened, descriptor)
                os.close(reopened)
