"""A folder of entries that are built once, by whichever process comes first, and are whole or absent."""

import hashlib
import json
import logging
import os
import secrets
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import scaletrain as st

log = logging.getLogger("scaletrain")

Facts = dict[str, Any]

_MANIFEST = "manifest.json"
_POLL_SECONDS = 0.5
_ABANDONED_SECONDS = 3600
_CLOCK_GRAIN_SECONDS = 2  # a file that is written again this soon may keep its time stamps
_HASH_BLOCK = 2**20
_FIX = "Set task_args.cache_dir, or SCALETRAIN_CACHE, to a folder with room that can be written and has file locks."


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def stamp(file: Path) -> list[int]:
    """Changes when the file is written or replaced. No program can put the ctime back."""
    status = file.stat()
    return [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]


class Cache:
    """Each entry is a folder. It is written under another name while its lock is held, and renamed into place."""

    def __init__(self, folder: str | None) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "scaletrain")
        self.folder = Path(folder or os.environ.get("SCALETRAIN_CACHE") or default).expanduser().absolute()

    def entry(self, name: str, build: Callable[[Path], Facts]) -> tuple[Path, Facts]:
        """The entry's folder, and what `build` returned when it filled that."""
        path = self.folder / name
        facts = _facts(path)
        if facts is None:
            with self._explained(), self._locked(name):
                facts = _facts(path) or self._build(path, build)
        return path, facts

    def digest(self, file: Path) -> str:
        """A hash of the file's content, which is remembered for as long as the file's stamp stays."""
        before = stamp(file)
        note = self.folder / "digests" / key_of(str(file.resolve()), before)
        if time.time() - before[-1] / 1e9 < _CLOCK_GRAIN_SECONDS:
            return _hash(file)
        if not _remembered(note):
            with self._explained(), self._locked(note.name):
                if not _remembered(note):
                    note.parent.mkdir(exist_ok=True)
                    note.write_text(_hash(file))
        return _remembered(note) or _hash(file)

    def remove_leftovers(self) -> None:
        """Those of builds that were killed. Some file systems' locks don't reach other hosts, so theirs must be old."""
        for partial in self.folder.glob("partial/*@*@*"):
            name, host, _ = partial.name.split("@", 2)
            with suppress(OSError, NotImplementedError), self._lock(name).acquire(blocking=False):
                if host == socket.gethostname() or time.time() - _last_write(partial) > _ABANDONED_SECONDS:
                    shutil.rmtree(partial)

    def _build(self, path: Path, build: Callable[[Path], Facts]) -> Facts:
        if path.exists():
            log.warning("%s is damaged, so it is built again.", path)
            shutil.rmtree(path)
        for leftover in self.folder.glob(f"partial/{path.name}@{socket.gethostname()}@*"):
            shutil.rmtree(leftover, ignore_errors=True)
        partial = self.folder / "partial" / f"{path.name}@{socket.gethostname()}@{secrets.token_hex(4)}"
        partial.mkdir(parents=True)
        try:
            facts = build(partial)
            sizes = {file.name: file.stat().st_size for file in partial.iterdir()}
            (partial / _MANIFEST).write_text(json.dumps({"sizes": sizes, "facts": facts}))
            for file in partial.iterdir():
                with open(file, "rb") as written:
                    os.fsync(written.fileno())
            if _facts(path) is None:  # or a host that our lock doesn't reach has been quicker
                partial.rename(path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return facts

    def _lock(self, name: str) -> FileLock:
        return FileLock(self.folder / "locks" / name)

    @contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        """Waiting counts as progress only while the holder writes, so the watchdog still sees one that hangs."""
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        lock = self._lock(name)
        seen = 0.0
        while not lock.is_locked:
            try:
                lock.acquire(timeout=_POLL_SECONDS)
            except Timeout:
                latest = max(map(_last_write, self.folder.glob(f"partial/{name}@*")), default=0.0)
                if latest > seen:
                    if not seen:
                        log.info("Waiting for another process, which is tokenizing the data into %s.", self.folder)
                    seen = latest
                    st.report_progress()
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, NotImplementedError) as error:
            reason = getattr(error, "strerror", None) or error
            raise st.UsageError(f"Can't write the token cache in {self.folder}: {reason}. {_FIX}") from None


def _facts(path: Path) -> Facts | None:
    """None unless the entry is whole. A cluster's clean-up may have taken some of its files."""
    with suppress(OSError, ValueError, KeyError):
        manifest = json.loads((path / _MANIFEST).read_bytes())
        if all((path / name).stat().st_size == size for name, size in manifest["sizes"].items()):
            return manifest["facts"]
    return None


def _last_write(folder: Path) -> float:
    try:
        return max(path.stat().st_mtime for path in [folder, *folder.iterdir()])
    except OSError:  # it has just been renamed
        return 0.0


def _remembered(note: Path) -> str | None:
    with suppress(OSError, ValueError):
        digest = note.read_text()
        if len(bytes.fromhex(digest)) == hashlib.sha256().digest_size:  # or its writer was killed
            return digest
    return None


def _hash(file: Path) -> str:
    digest = hashlib.sha256()
    try:
        with open(file, "rb") as stream:
            for block in iter(lambda: stream.read(_HASH_BLOCK), b""):
                digest.update(block)
                st.report_progress()
    except OSError as error:
        raise st.UsageError(f"Can't read {file}: {error.strerror}.") from None
    return digest.hexdigest()
