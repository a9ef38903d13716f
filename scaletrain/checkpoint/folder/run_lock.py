"""The run lock on a run's folder: one live run at a time, and every rank sees the same files."""

import errno
import fcntl
import logging
import os
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from scaletrain.checkpoint.disk import require_mounted
from scaletrain.distributed.world import World
from scaletrain.errors import UsageError, abridge, explained

log = logging.getLogger("scaletrain")

_LOCK_SECONDS = 3.0  # a run that was just killed may still be on its way out
_LEASE_SECONDS = 120.0  # NFS keeps the lock of a dead node until its lease ends, usually after 90 s
_VISIBLE_SECONDS = 65.0  # NFS caches a folder's listing for up to a minute
_OWNER_BYTES = 100  # the lock file's text, which names the process that holds it
_held: set[Path] = set()  # a process's own lock never stops it


@contextmanager
def run_lock(folder: Path, world: World) -> Iterator[None]:
    """Hold the folder's lock on rank 0, and check that all ranks share the folder. Every rank must call it."""
    with ExitStack() as stack:
        world.on_main(lambda: stack.enter_context(_locked(folder)))
        if world.size > 1:
            check_shared(folder, world)
        yield


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The kernel frees this lock when its process dies, and forked loader workers don't inherit it."""
    key = folder.resolve()
    if key in _held:
        raise _busy(folder, "this process")
    require_mounted(folder)
    with explained(f"use {str(folder)!r} as output_dir", UsageError):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        _acquire(descriptor, folder)
        _held.add(key)
        with explained(f"write to {folder}"):
            owner = f"process {os.getpid()} on {socket.gethostname()}"
            os.write(descriptor, owner.ljust(_OWNER_BYTES).encode())
            os.fsync(descriptor)  # other hosts need the name even if this one dies
        yield
    finally:
        _held.discard(key)
        os.close(descriptor)


def _acquire(descriptor: int, folder: Path) -> None:
    if _lock_within(_LOCK_SECONDS, descriptor, folder):
        return
    owner = _owner(descriptor)
    host = owner.partition(" on ")[2]
    if host and host != socket.gethostname():
        log.warning(
            "%s is locked by %s. If that node has died, its lock will expire, so this run waits for up to %g s.",
            folder,
            owner,
            _LEASE_SECONDS,
        )
        if _lock_within(_LEASE_SECONDS, descriptor, folder):
            return
    raise _busy(folder, _owner(descriptor))


def _lock_within(seconds: float, descriptor: int, folder: Path) -> bool:
    """False if another process holds the lock for all that time."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                log.warning(
                    "%s can't be locked (%s), so a second run there would go unnoticed.", folder, error.strerror
                )
                return True
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)


def _owner(descriptor: int) -> str:
    return os.pread(descriptor, _OWNER_BYTES, 0).decode(errors="replace").strip()


def _busy(folder: Path, owner: str) -> UsageError:
    return UsageError(f"Another run is using {folder} ({owner}). Stop it, or choose another output_dir.")


def check_shared(folder: Path, world: World) -> None:
    """Raise UsageError unless every rank sees a file that rank 0 writes into `folder`."""

    def write_marker() -> tuple[str, str]:
        with explained(f"write to {folder}"):
            name = f".shared-{secrets.token_hex(8)}"
            (folder / name).touch()
        return name, socket.gethostname()

    name, main_host = world.on_main(write_marker)
    patience = 1.0
    if socket.gethostname() != main_host:
        patience = _VISIBLE_SECONDS
    complaint = None
    if not _appears_within(patience, folder / name):
        complaint = f"rank {world.rank} on {socket.gethostname()}"
    blind = [rank for rank in world.all_gather(complaint) if rank]
    if world.is_main:
        (folder / name).unlink()
    if blind:
        raise UsageError(
            f"output_dir {str(folder)!r} is not shared: {abridge(blind)} can't see what rank 0 writes there. "
            "Choose a folder on a filesystem that all nodes mount."
        )


def _appears_within(seconds: float, path: Path) -> bool:
    deadline = time.monotonic() + seconds
    while not os.path.exists(path):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.2)
    return True
