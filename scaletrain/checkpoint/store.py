"""A run's checkpoints/ folder. A checkpoint gets its name by a rename, so one that has a name is complete."""

import json
import logging
import os
import re
import secrets
import threading
from collections.abc import Collection
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from scaletrain.checkpoint.disk import sync_folder, write_text
from scaletrain.checkpoint.manifest import FILE_PATTERN, MANIFEST, Manifest
from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.checkpoint.tensorfile import DamagedError
from scaletrain.config.schema import CheckpointConfig
from scaletrain.errors import ScaletrainError, UsageError

log = logging.getLogger("scaletrain")

BEST = "best.json"
_STEP = re.compile(r"step-(\d{8,})")
_LEFTOVER = re.compile(r"\.(partial|pruned)-step-(\d{8,})-[0-9a-f]{8}")


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(name: str) -> int | None:
    return int(match[1]) if (match := _STEP.fullmatch(name)) else None


class Store:
    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"
        self._spared: set[Path] = set()
        self._nominee: dict[str, Any] = {}
        self._lock = threading.Lock()

    def checkpoints(self) -> list[Path]:
        """Newest first."""
        found = {path: step for path in self._entries() if (step := step_of(path.name)) is not None}
        return sorted(found, key=found.__getitem__, reverse=True)

    def damaged(self) -> list[Path]:
        return [path for path in self._entries() if path.name.startswith("damaged-step-")]

    def begin(self, step: int) -> Path:
        """A new folder to write into. Its name is unique, as ranks of a dead run may still be writing to theirs."""
        partial = self._scratch("partial", step_name(step))
        partial.mkdir(parents=True)
        return partial

    def commit(self, partial: Path, manifest: Manifest, displaced: str = "superseded") -> Path:
        write_text(partial / MANIFEST, manifest.encode().decode())
        final = self.folder / step_name(manifest.step)
        if os.path.lexists(final):
            log.warning(
                "%s was in the way of a new checkpoint, and is now %s.", final, self.set_aside(final, displaced)
            )
        partial.rename(final)
        sync_folder(self.folder)
        sync_folder(self.folder.parent)
        return final

    def set_aside(self, path: Path, reason: str) -> Path:
        names = (f"{reason}-{path.name}" + (f"-{turn}" if turn else "") for turn in count())
        return path.rename(next(self.folder / name for name in names if not os.path.lexists(self.folder / name)))

    def spare(self, path: Path) -> None:
        self._spared.add(path)

    def best(self) -> dict[str, Any]:
        """The step, metric, mode and value of the best checkpoint, if the run names one."""
        with suppress(OSError):
            return parse_best((self.folder.parent / BEST).read_bytes())
        return {}

    def nominate(self, best: dict[str, Any] | None = None) -> None:
        """Name a new best checkpoint as soon as it is complete. Until then, the last one keeps the title."""
        with self._lock:
            self._nominee = best or self._nominee
            if self._nominee and (self.folder / step_name(self._nominee["step"])).is_dir():
                write_text(self.folder.parent / BEST, json.dumps(self._nominee) + "\n")
                self._nominee = {}

    def prune(self, settings: CheckpointConfig, busy: Collection[Path] = ()) -> None:
        """Delete all but the newest `keep`, sparing the best, milestones and anything that is not purely ours."""
        best = self.folder / step_name(self.best().get("step", -1))
        for path in self.checkpoints()[settings.keep :] if settings.keep else []:
            if path in (best, *busy) or path in self._spared or settings.is_milestone(step_of(path.name) or 0):
                continue
            try:
                if self._disposable(path):
                    self.remove(path.rename(self._scratch("pruned", path.name)))
                else:
                    self._spared.add(path)
            except (OSError, ScaletrainError) as error:
                log.warning("%s was not pruned: %s", path, error)
                self._spared.add(path)

    def clear_leftovers(self) -> None:
        for path in self._entries():
            if (match := _LEFTOVER.fullmatch(path.name)) and not path.is_symlink():
                if match[1] == "partial":
                    log.warning(
                        "The save of step %d was cut short, so its incomplete files are removed.", int(match[2])
                    )
                self.remove(path)

    def remove(self, scratch: Path) -> None:
        try:
            for file in scratch.iterdir():
                if re.match(FILE_PATTERN, file.name) or file.name in (MANIFEST, f".{MANIFEST}.partial"):
                    file.unlink()
            scratch.rmdir()
        except OSError as error:
            log.warning("%s was not removed: %s.", scratch, error.strerror)

    def _disposable(self, path: Path) -> bool:
        if path.is_symlink() or (manifest := Checkpoint(path).manifest).milestone:
            return False
        if foreign := {file.name for file in path.iterdir()} - {MANIFEST, *(file.name for file in manifest.files)}:
            log.warning("%s is not pruned, because it also holds %s.", path, min(foreign))
        return not foreign

    def _scratch(self, purpose: str, name: str) -> Path:
        return self.folder / f".{purpose}-{name}-{secrets.token_hex(4)}"

    def _entries(self) -> list[Path]:
        return list(self.folder.iterdir()) if self.folder.is_dir() else []


def find_checkpoints(path: Path) -> list[Path]:
    """What `path` stands for, newest first: a checkpoint, its manifest, a run, or a run's checkpoints folder."""
    if not path.exists():
        raise UsageError(f"{str(path)!r} does not exist. Name a run's folder or one of its checkpoints.")
    if path.name == MANIFEST:
        return [path.parent]
    if (path / MANIFEST).exists() or step_of(path.name) is not None:
        return [path]
    if found := Store(path).checkpoints() or (Store(path.parent).checkpoints() if path.name == "checkpoints" else []):
        return found
    raise UsageError(f"{str(path)!r} holds no checkpoint. Name a run's folder or one of its checkpoints.")


def parse_best(raw: bytes) -> dict[str, Any]:
    with suppress(ValueError, TypeError, KeyError):
        if type((best := json.loads(raw))["step"]) is int and best.keys() >= {"metric", "mode", "value"}:
            return best
    return {}


def best_checkpoint(run: Path) -> Path:
    if not (best := (store := Store(run)).best()):
        raise UsageError(
            f"{str(run)!r} is no run with a best checkpoint. Train with checkpoint.best or early_stopping."
        )
    return store.folder / step_name(best["step"])


def open_newest(path: Path) -> Checkpoint:
    """The newest checkpoint under `path`. An older one never stands in for it unasked."""
    newest = find_checkpoints(path)[0]
    try:
        return Checkpoint(newest)
    except DamagedError as error:
        raise damage_report(newest, error) from None


def damage_report(path: Path, error: Exception | str) -> DamagedError:
    return DamagedError(
        f"{path} is damaged: {error}. Name another checkpoint; `scaletrain inspect --verify` lists them."
    )
