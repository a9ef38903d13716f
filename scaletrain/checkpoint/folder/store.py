"""A run's checkpoints/ folder. A checkpoint gets its name by a rename, so one that has a name is complete."""

import json
import logging
import os
import re
import secrets
import threading
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from scaletrain.checkpoint.disk import keep_copy, link_or_copy, numbered, require_mounted, sync_folder, write_text
from scaletrain.checkpoint.folder.layout import BEST, parse_best, step_name, step_of, steps_among
from scaletrain.checkpoint.folder.lineage import Saved
from scaletrain.checkpoint.folder.retention import Retention
from scaletrain.checkpoint.manifest import FILE_PATTERN, MANIFEST, Manifest
from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.checkpoint.tensorfile import DamagedError
from scaletrain.config.folders import METRICS
from scaletrain.errors import ScaletrainError, UsageError

log = logging.getLogger("scaletrain")

_SUPERSEDED = "superseded.json"  # from the name of each superseded checkpoint to that of its metrics
_LEFTOVER = re.compile(r"\.(partial|pruned)-step-(\d{8,})-[0-9a-f]{8}")


class Store:
    """A run's checkpoints and the record of its best. Only the holder of the run's lock may change them."""

    def __init__(self, run: Path) -> None:
        self.run = run
        self.folder = run / "checkpoints"
        self._saved: dict[int, Saved | None] = {}
        self._spared: set[int] = set()
        self._nominee: dict[str, Any] = {}
        self._lock = threading.Lock()

    def path(self, step: int) -> Path:
        return self.folder / step_name(step)

    def steps(self) -> list[int]:
        """Newest first."""
        return steps_among(path.name for path in self._entries())

    def checkpoints(self) -> list[Path]:
        """Newest first."""
        return [self.path(step) for step in self.steps()]

    def saved(self, step: int) -> Saved | None:
        """What that step's manifest says, or None if it is damaged. Each is read once."""
        if step not in self._saved:
            self._saved[step] = read_saved(self.path(step))
        return self._saved[step]

    def newest(self) -> Saved | None:
        """The newest checkpoint whose manifest is intact."""
        for step in self.steps():
            saved = self.saved(step)
            if saved:
                return saved
        return None

    def all_saved(self) -> list[Saved]:
        """Every checkpoint whose manifest can be read, newest first."""
        found = [self._saved_if_readable(step) for step in self.steps()]
        return [saved for saved in found if saved]

    def damaged(self) -> list[Path]:
        return self.set_aside_as("damaged")

    def set_aside_as(self, reason: str) -> list[Path]:
        return sorted(path for path in self._entries() if path.name.startswith(f"{reason}-step-"))

    def saved_aside(self, reason: str) -> dict[Path, Saved]:
        """The readable checkpoints that were set aside. The run doesn't need them, so one that isn't is no error."""
        found = {}
        for path in self.set_aside_as(reason):
            with suppress(ScaletrainError):
                found[path] = Saved.of(Checkpoint(path).manifest)
        return found

    def superseded(self) -> list[Saved]:
        return list(self.saved_aside("superseded").values())

    def begin(self, step: int) -> Path:
        """A new folder to write into. Its name is unique, as ranks of a dead run may still be writing to theirs."""
        partial = self._scratch("partial", step_name(step))
        partial.mkdir(parents=True)
        return partial

    def commit(self, partial: Path, manifest: Manifest) -> Path:
        """Write the manifest into a folder from `begin` whose ranks' files are synced, and publish it."""
        write_text(partial / MANIFEST, manifest.encode().decode())
        return self.publish(partial, manifest.step, displaced="superseded")

    def publish(self, partial: Path, step: int, displaced: str) -> Path:
        """Rename a complete folder into place. What has its name is set aside, with `displaced` as the reason."""
        final = self.path(step)
        if os.path.lexists(final):
            aside = self.set_aside(final, displaced)
            log.warning("%s was in the way of a new checkpoint, and is now %s.", final, aside)
        partial.rename(final)
        self._saved.pop(step, None)
        sync_folder(self.folder)
        sync_folder(self.run)
        return final

    def set_aside(self, path: Path, reason: str) -> Path:
        """Rename a checkpoint to <reason>-step-..., where nothing resumes from it or prunes it."""
        self._saved.clear()
        return path.rename(self._free_name(f"{reason}-{path.name}"))

    def supersede(self, steps: list[int]) -> None:
        """Set aside the checkpoints that the run goes back from, with all that it takes to return to them."""
        if not steps:
            return
        index = self._superseded_metrics()
        metrics = keep_copy(self.run / METRICS, f"superseded-{METRICS}")
        for step in steps:
            aside = self._free_name(f"superseded-{step_name(step)}")
            index[aside.name] = metrics
        write_text(self.run / _SUPERSEDED, json.dumps(index, indent=2) + "\n")
        if self.best().get("step") in steps:
            self.retire_best()
        for step in steps:
            aside = self.set_aside(self.path(step), "superseded")
            log.warning("%s is set aside as %s.", self.path(step), aside.name)

    def bring_back(self, path: Path, saved: Saved) -> None:
        """Give a checkpoint that was set aside, and its ancestors, their names again.

        They keep their present names too, since a requeued job will look for `path` again.
        """
        line = {path: saved}
        for aside, other in self.saved_aside("superseded").items():
            if saved.descends_from(other):
                line[aside] = other
        for aside, other in line.items():
            if os.path.lexists(self.path(other.step)):
                continue
            partial = self.begin(other.step)
            for name in (*other.files, MANIFEST):
                with suppress(FileNotFoundError):  # a damaged ancestor comes back as it is
                    link_or_copy(aside / name, partial / name)
            self.publish(partial, other.step, displaced="superseded")

    def metrics_of(self, checkpoint: Path) -> Path:
        """The file with the rows that led up to one of this folder's checkpoints."""
        if not checkpoint.name.startswith("superseded-"):
            return self.run / METRICS
        name = self._superseded_metrics().get(checkpoint.name) or f"superseded-{METRICS}"
        return self.run / Path(str(name)).name

    def best(self) -> dict[str, Any]:
        """The step, metric, mode and value of the best checkpoint, if the run names one."""
        with suppress(OSError):
            return parse_best((self.run / BEST).read_bytes())
        return {}

    def earlier_bests(self) -> list[int]:
        """The steps that were the best when the run changed to another metric."""
        records = [parse_best(path.read_bytes()) for path in self.run.glob("earlier-best*.json")]
        return [record["step"] for record in records if record]

    def retire_best(self) -> None:
        keep_copy(self.run / BEST, f"superseded-{BEST}")
        (self.run / BEST).unlink(missing_ok=True)

    def nominate(self, best: dict[str, Any] | None = None) -> None:
        """Name a new best checkpoint as soon as it is complete. Until then, the last one keeps the title."""
        with self._lock:
            if best:
                self._nominee = best
            if not self._nominee or not self.path(self._nominee["step"]).is_dir():
                return
            holder = self.best()
            if any(holder.get(key) != self._nominee[key] for key in ("metric", "mode")):
                keep_copy(self.run / BEST, f"earlier-{BEST}")
            if holder != self._nominee:
                write_text(self.run / BEST, json.dumps(self._nominee) + "\n")
            self._nominee = {}

    def prune(self, retention: Retention, busy: Collection[Path] = ()) -> None:
        """Delete what `retention` allows, except the best, links, and folders that hold other files as well."""
        spared = {self.best().get("step"), *self._spared}
        for saved in retention.expendable(self.steps(), self._saved_if_readable, spared):
            path = self.path(saved.step)
            if path in busy:  # it goes later, and must not count as kept meanwhile
                continue
            try:
                if self._disposable(path, saved):
                    scratch = path.rename(self._scratch("pruned", path.name))
                    self.remove(scratch)
                    self._saved.pop(saved.step, None)
                else:
                    self._spared.add(saved.step)
            except (OSError, ScaletrainError) as error:
                log.warning("%s was not pruned: %s", path, error)
                self._spared.add(saved.step)

    def clear_leftovers(self) -> None:
        """Remove what a crash left of a save or of a pruning."""
        for path in self._entries():
            match = _LEFTOVER.fullmatch(path.name)
            if not match or path.is_symlink():
                continue
            purpose, step = match.groups()
            if purpose == "partial":
                log.warning("The save of step %d was cut short, so its incomplete files are removed.", int(step))
            self.remove(path)

    def remove(self, scratch: Path) -> None:
        """Delete the checkpoint files in a temporary folder, and the folder if it holds nothing else."""
        try:
            for file in scratch.iterdir():
                if re.match(FILE_PATTERN, file.name) or file.name in (MANIFEST, f".{MANIFEST}.partial"):
                    file.unlink()
            scratch.rmdir()
        except OSError as error:
            log.warning("%s was not removed: %s.", scratch, error.strerror)

    def _saved_if_readable(self, step: int) -> Saved | None:
        with suppress(ScaletrainError):
            return self.saved(step)
        return None

    def _disposable(self, path: Path, saved: Saved) -> bool:
        if path.is_symlink() or read_saved(path) != saved:
            return False
        foreign = {file.name for file in path.iterdir()} - {MANIFEST, *saved.files}
        if foreign:
            log.warning("%s is not pruned, because it also holds %s.", path, min(foreign))
        return not foreign

    def _superseded_metrics(self) -> dict[str, str | None]:
        with suppress(FileNotFoundError, ValueError, TypeError):
            return dict(json.loads((self.run / _SUPERSEDED).read_bytes()))
        return {}

    def _free_name(self, name: str) -> Path:
        paths = (self.folder / candidate for candidate in numbered(name))
        return next(path for path in paths if not os.path.lexists(path))

    def _scratch(self, purpose: str, name: str) -> Path:
        return self.folder / f".{purpose}-{name}-{secrets.token_hex(4)}"

    def _entries(self) -> list[Path]:
        if not self.folder.is_dir():
            return []
        return list(self.folder.iterdir())


def read_saved(checkpoint: Path) -> Saved | None:
    """What a checkpoint's manifest says, or None if it is damaged."""
    try:
        return Saved.of(Checkpoint(checkpoint).manifest)
    except DamagedError:
        return None


def find_checkpoints(path: Path) -> list[Path]:
    """What `path` stands for, newest first: a checkpoint, its manifest, a run, or a run's checkpoints folder."""
    require_mounted(path / "checkpoints")
    if not path.exists():
        raise UsageError(f"{str(path)!r} does not exist. Name a run's folder or one of its checkpoints.")
    if path.name == MANIFEST:
        return [path.parent]
    if (path / MANIFEST).exists() or step_of(path.name) is not None:
        return [path]
    found = Store(path).checkpoints()
    if not found and path.name == "checkpoints":
        found = Store(path.parent).checkpoints()
    if not found:
        raise UsageError(f"{str(path)!r} holds no checkpoint of scaletrain's. Name a run's folder or a checkpoint.")
    return found


def best_checkpoint(run: Path) -> Path:
    store = Store(run)
    best = store.best()
    if not best:
        raise UsageError(
            f"{str(run)!r} is no run with a best checkpoint. Train with checkpoint.best or early_stopping."
        )
    return store.path(best["step"])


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
