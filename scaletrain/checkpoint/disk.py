"""Writes that survive a crash: written, synced, then renamed into place."""

import errno
import filecmp
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from scaletrain.errors import UsageError


def sync_folder(folder: Path) -> None:
    """Flush a folder's entries to the disk, so that a rename in it survives a crash."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network filesystems can't sync a folder
            raise
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path to write to. It takes the place of `path` once it is on the disk, unless it was removed."""
    temporary = path.with_name(f".{path.name}.partial")
    try:
        yield temporary
        if not temporary.exists():
            return
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(path.parent)


def write_text(path: Path, text: str) -> None:
    """Write a text file atomically."""
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def numbered(name: str) -> Iterator[str]:
    """`name`, and then the names to try if it is taken: a.json, a-1.json, a-2.json and so on."""
    yield name
    stem, extension = os.path.splitext(name)
    for number in count(1):
        yield f"{stem}-{number}{extension}"


def keep_copy(path: Path, name: str) -> str | None:
    """Copy a file to `name` beside it, overwriting nothing. Returns the copy's name, or None if it has no content."""
    if not path.exists() or not path.stat().st_size:
        return None
    for candidate in numbered(name):
        copy = path.with_name(candidate)
        if not os.path.lexists(copy):
            with replacing(copy) as temporary:
                shutil.copyfile(path, temporary)
            break
        if copy.is_file() and filecmp.cmp(path, copy, shallow=False):
            break
    return copy.name


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # not every filesystem has hard links
        with replacing(target) as temporary:
            shutil.copyfile(source, temporary)


def require_mounted(path: Path) -> None:
    """Behind a link that leads nowhere, files aren't gone but out of reach, and nothing can be written."""
    if os.path.exists(path):
        return
    for link in (path, *path.parents):
        if os.path.islink(link) and not os.path.exists(link):
            raise UsageError(
                f"{link} is a link to {os.readlink(link)}, which isn't there. Mount that storage, or remove the link."
            )
