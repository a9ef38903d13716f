"""A run's folder on an fsspec filesystem. Object stores can't rename a folder, so everything goes file by file."""

import json
import logging
import os
import posixpath
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from scaletrain.checkpoint.disk import numbered, replacing
from scaletrain.checkpoint.folder.layout import BEST, parse_best, step_name, steps_among
from scaletrain.checkpoint.folder.lineage import Saved
from scaletrain.checkpoint.manifest import MANIFEST, decode_manifest
from scaletrain.checkpoint.tensorfile import DamagedError

log = logging.getLogger("scaletrain")

Manifests = dict[str, Saved | None]  # by path, with None for a damaged one
_CHUNK_BYTES = 2**23


class RemoteFolder:
    """One run's folder in a mirror, with the same layout as on the local disk.

    `manifests` remembers what earlier connections have read. `on_progress` is called whenever data has moved.
    """

    def __init__(self, fs: Any, root: str, manifests: Manifests, on_progress: Callable[[], None]) -> None:
        self.fs = fs
        self.root = root
        self._manifests = manifests
        self._on_progress = on_progress

    def subfolder(self, name: str) -> "RemoteFolder":
        return RemoteFolder(self.fs, f"{self.root}/{name}", self._manifests, self._on_progress)

    def names(self, folder: str) -> list[str]:
        try:
            paths = self.fs.ls(f"{self.root}/{folder}", detail=False)
        except FileNotFoundError:
            return []
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths)

    def has(self, name: str) -> bool:
        return self.fs.exists(f"{self.root}/{name}")

    def read(self, name: str) -> bytes | None:
        content = None
        if self.has(name):
            content = self.fs.cat_file(f"{self.root}/{name}")
        self._on_progress()
        return content

    def write_json(self, name: str, value: Any) -> None:
        self.fs.makedirs(self.root, exist_ok=True)
        self.fs.pipe_file(f"{self.root}/.{name}.partial", json.dumps(value).encode())
        self._move(f".{name}.partial", name)

    def publish(self, source: Path, folder: str = "") -> None:
        """Copy a file so that it is never seen in part."""
        partial = posixpath.join(folder, f".{source.name}.partial")
        self._send(source, partial)
        self._move(partial, posixpath.join(folder, source.name))

    def fetch(self, name: str, target: Path) -> None:
        if not self.has(name):
            raise DamagedError(f"{target.name} is missing")
        with replacing(target) as temporary:
            self.fs.get_file(f"{self.root}/{name}", str(temporary))

    def set_file_aside(self, name: str) -> None:
        if self.has(name):
            free_names = (candidate for candidate in numbered(f"superseded-{name}") if not self.has(candidate))
            self._move(name, next(free_names))

    def best_step(self) -> int | None:
        return parse_best(self.read(BEST) or b"").get("step")

    def steps(self) -> list[int]:
        """Highest first, with copies that were cut short."""
        return steps_among(self.names("checkpoints"))

    def saved(self, step: int, reread: bool = False) -> Saved | None:
        """None unless a finished copy with an intact manifest is there."""
        if reread:
            self._forget(step)
        key = self._key(step)
        if key not in self._manifests:
            raw = self.read(f"{checkpoint_path(step)}/{MANIFEST}")
            if raw is None:
                return None
            try:
                self._manifests[key] = Saved.of(decode_manifest(raw))
            except DamagedError as error:
                log.warning("%s in the mirror is damaged: %s.", step_name(step), error)
                self._manifests[key] = None
        return self._manifests[key]

    def all_saved(self) -> list[Saved]:
        found = [self.saved(step) for step in self.steps()]
        return [saved for saved in found if saved]

    def newest(self) -> Saved | None:
        for step in self.steps():
            saved = self.saved(step, reread=True)
            if saved:
                return saved
        return None

    def upload(self, checkpoint: Path, saved: Saved) -> None:
        folder = checkpoint_path(saved.step)
        self.fs.makedirs(f"{self.root}/{folder}", exist_ok=True)
        for name in saved.files:
            self._send(checkpoint / name, f"{folder}/{name}")
            if self.fs.size(f"{self.root}/{folder}/{name}") != (checkpoint / name).stat().st_size:
                raise OSError(f"{name} arrived incomplete")
        self.publish(checkpoint / MANIFEST, folder)  # last, since it marks the copy as complete
        self._manifests[self._key(saved.step)] = saved

    def set_aside(self, step: int, reason: str) -> None:
        """The manifest moves last, so that a move that was cut short is taken up again."""
        source = checkpoint_path(step)
        targets = (f"checkpoints/{name}" for name in numbered(f"{reason}-{step_name(step)}"))
        target = next(name for name in targets if not self.has(f"{name}/{MANIFEST}"))
        self.fs.makedirs(f"{self.root}/{target}", exist_ok=True)
        manifest_last = sorted(self.names(source), key=lambda name: name == MANIFEST)
        for name in manifest_last:
            self._move(f"{source}/{name}", f"{target}/{name}")
        self._remove_folder(step)

    def delete(self, saved: Saved) -> None:
        """Delete a copy, unless another has taken its place. The manifest goes first, so no part passes for whole."""
        if self.saved(saved.step, reread=True) != saved:
            return
        for name in (MANIFEST, *saved.files):
            self.fs.rm_file(f"{self.root}/{checkpoint_path(saved.step)}/{name}")
        self._remove_folder(saved.step)

    def _remove_folder(self, step: int) -> None:
        with suppress(Exception):  # it holds someone else's files, or the store has no folders
            self.fs.rmdir(f"{self.root}/{checkpoint_path(step)}")
        self.fs.invalidate_cache()
        self._forget(step)

    def _key(self, step: int) -> str:
        return f"{self.root}/{checkpoint_path(step)}"

    def _forget(self, step: int) -> None:
        self._manifests.pop(self._key(step), None)

    def _move(self, source: str, target: str) -> None:
        self.fs.mv(f"{self.root}/{source}", f"{self.root}/{target}")
        self.fs.invalidate_cache()
        self._on_progress()

    def _send(self, source: Path, target: str) -> None:
        with source.open("rb") as reader, self.fs.open(f"{self.root}/{target}", "wb") as writer:
            for chunk in iter(lambda: reader.read(_CHUNK_BYTES), b""):
                writer.write(chunk)
                self._on_progress()
            if isinstance(self.fs, LocalFileSystem):  # a mounted drive; older copies are pruned on the strength of this
                writer.flush()
                os.fsync(writer.fileno())
        self.fs.invalidate_cache()


def checkpoint_path(step: int) -> str:
    """That step's folder, relative to the run's."""
    return f"checkpoints/{step_name(step)}"
