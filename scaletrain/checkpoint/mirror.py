"""A second copy of a run on any fsspec filesystem, kept by rank 0. Its failures warn and never stop training."""

import json
import logging
import math
import os
import posixpath
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from scaletrain.checkpoint.disk import replacing
from scaletrain.checkpoint.manifest import MANIFEST, Manifest, decode_manifest
from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.checkpoint.store import BEST, Store, parse_best, step_name, step_of
from scaletrain.checkpoint.tensorfile import DamagedError
from scaletrain.config.loading import differences, to_json
from scaletrain.config.schema import Config
from scaletrain.config.urls import hide_password, hide_password_in
from scaletrain.errors import ScaletrainError, UsageError, abridge, explained

log = logging.getLogger("scaletrain")

_RUN_FILES = ("config.json", "metrics.jsonl", "starts.jsonl", BEST)
_IDENTITY = ("task", "task_args", "seed", "batch_size", "optimizer", "optimizers", "weights", "resume_from")
_CHUNK_BYTES = 2**23
_SILENT_SECONDS = 120.0  # a mirror that moves no data for this long is not waited for


class Mirror:
    def __init__(self, url: str, run: Path, config: Config) -> None:
        self._url, self._run, self._settings, self._config = url, run, config.checkpoint, to_json(config)
        self.title = hide_password(url)
        try:
            fsspec.get_filesystem_class(fsspec.core.split_protocol(url)[0] or "file")
        except (ValueError, ImportError) as error:
            raise UsageError(f"checkpoint.mirror {self.title}: {error}") from None
        if Path(url.removeprefix("file://")).expanduser().resolve() == run.resolve():
            raise UsageError("checkpoint.mirror is the same folder as output_dir. Name another.")
        self._lock = threading.Lock()
        self._queue: list[tuple[Path, bool]] = []  # the first is being copied
        self._thread: threading.Thread | None = None
        self._moved_at = time.monotonic()

    def submit(self, checkpoint: Path, milestone: bool) -> None:
        """Copy `checkpoint` in the background. A slow mirror skips to the newest, but misses no milestone."""
        with self._lock:
            idle = not self._queue
            self._queue[1:] = [waiting for waiting in self._queue[1:] if waiting[1]]
            self._queue.append((checkpoint, milestone))
        if idle:
            self._moved_at = time.monotonic()
            self._thread = threading.Thread(target=self._work, name="scaletrain-mirror", daemon=True)
            self._thread.start()

    def busy(self) -> list[Path]:
        with self._lock:
            return [path for path, _ in self._queue]

    def finish(self, seconds: float = math.inf) -> None:
        """Wait for the copies under way, for `seconds` at most."""
        deadline = time.monotonic() + seconds
        if self._thread is None or self._await(self._thread, deadline):
            return
        cause = "has stopped answering" if time.monotonic() < deadline else "can't be waited for any longer"
        log.warning("The mirror %s %s, and lacks the newest checkpoint. The next start copies it.", self.title, cause)

    def restore(self, store: Store, local: Manifest | None = None) -> Path | None:
        """Bring back the newest intact checkpoint and the metrics. With `local`, only a later save of that run."""
        if not (listing := self._list()):
            return None
        fs, root, found = listing
        offers = [manifest for manifest in found.values() if manifest]
        if local:
            offers = [
                m for m in offers if m.run_id == local.run_id and m.step > local.step and m.saved_at > local.saved_at
            ]
        reach = {m.run_id: m.step for m in sorted(offers, key=lambda m: m.step)}
        # The run that got furthest, and then its latest save, which after a rewind is not its highest step.
        for manifest in sorted(offers, key=lambda m: (reach[m.run_id], m.saved_at), reverse=True):
            if not local:
                self._refuse_another_run(manifest)
            if self._download(fs, root, manifest, store):
                best = found.get(step_name(store.best().get("step", -1)))
                if best and not (store.folder / step_name(best.step)).exists():
                    self._download(fs, root, best, store)
                return store.folder / step_name(manifest.step)
        if found and not local:
            raise DamagedError(
                f"Every checkpoint in the mirror {self.title} is damaged. To start afresh, name another."
            )
        if not local:
            log.info("The mirror %s holds no checkpoint.", self.title)
        return None

    def _list(self) -> tuple[Any, str, dict[str, Manifest | None]] | None:
        listing = []

        def look() -> None:
            try:
                fs, root = self._connect()
                listing.append((fs, root, self._manifests(fs, root)))
            except Exception as error:
                log.warning(
                    "The mirror %s can't be read (%s). Nothing is resumed from it.", self.title, self._why(error)
                )

        self._moved_at = time.monotonic()
        (thread := threading.Thread(target=look, daemon=True)).start()
        if not self._await(thread):
            log.warning("The mirror %s doesn't answer. Nothing is resumed from it.", self.title)
        return listing[0] if listing else None

    def _refuse_another_run(self, manifest: Manifest) -> None:
        """A new folder alone may be a new machine. With other settings too, it is a sweep that shares one mirror."""
        theirs, ours = ({key: config.get(key) for key in _IDENTITY} for config in (manifest.config, self._config))
        if manifest.config.get("output_dir") != self._config["output_dir"] and theirs != ours:
            raise UsageError(
                f"The mirror {self.title} holds another run, {manifest.config.get('output_dir')!r} "
                f"({abridge(list(differences(theirs, ours)), 3)}). Give each run a mirror of its own."
            )

    def _download(self, fs: Any, root: str, manifest: Manifest, store: Store) -> bool:
        name = step_name(manifest.step)
        log.info("Fetching %s from the mirror %s.", name, self.title)
        with explained(f"write to {store.folder}"):
            partial = store.begin(manifest.step)
        try:
            for file in (*(file.name for file in manifest.files), MANIFEST):
                _fetch(fs, f"{root}/checkpoints/{name}/{file}", partial / file)
            Checkpoint(partial).verify()
            for file in filter(lambda file: fs.exists(f"{root}/{file}"), _RUN_FILES[1:]):
                _fetch(fs, f"{root}/{file}", self._run / file)
            store.commit(partial, manifest, displaced="damaged")
        except DamagedError as error:
            log.warning("%s in the mirror is damaged: %s.", name, error)
            store.remove(partial)
            return False
        except Exception as error:
            store.remove(partial)
            raise ScaletrainError(f"Can't fetch {name} from the mirror {self.title}: {self._why(error)}.") from None
        return True

    def _work(self) -> None:
        while True:
            checkpoint, _ = self._queue[0]
            try:
                self._upload(checkpoint)
            except Exception as error:
                log.warning("%s was not copied to the mirror %s: %s.", checkpoint.name, self.title, self._why(error))
            with self._lock:
                del self._queue[0]
                if not self._queue:
                    return

    def _upload(self, checkpoint: Path) -> None:
        fs, root = self._connect()
        manifest = Checkpoint(checkpoint).manifest
        found = self._manifests(fs, root)
        target, there = f"{root}/checkpoints/{checkpoint.name}", found.get(checkpoint.name)
        if there and there.run_id != manifest.run_id:
            raise FileExistsError("it holds that step of another run, which is never overwritten")
        fs.makedirs(target, exist_ok=True)
        if alone := all(other is None or other.run_id == manifest.run_id for other in found.values()):
            for name in filter(lambda name: name != BEST and (self._run / name).exists(), _RUN_FILES):
                self._publish(fs, self._run / name, root)
        if there != manifest:
            if checkpoint.name in found:
                fs.rm_file(f"{target}/{MANIFEST}")
            for file in manifest.files:
                self._send(fs, checkpoint / file.name, f"{target}/{file.name}")
            # Object stores can't rename a folder, so the manifest goes last and marks the copy as complete.
            self._publish(fs, checkpoint / MANIFEST, target)
        # The mirror's best stays until the run's newer one has arrived.
        named = Store(self._run).best()
        if alone and named and (named["step"] == manifest.step or found.get(step_name(named["step"]))):
            fs.pipe_file(f"{root}/.{BEST}.partial", json.dumps(named).encode())
            fs.mv(f"{root}/.{BEST}.partial", f"{root}/{BEST}")
            fs.invalidate_cache()
        older = [m for m in found.values() if m and m.run_id == manifest.run_id and m.step < manifest.step]
        keep = self._settings.keep
        best = parse_best(fs.cat_file(f"{root}/{BEST}")).get("step") if fs.exists(f"{root}/{BEST}") else None
        for old in sorted(older, key=lambda m: -m.step)[keep - 1 :] if keep else []:
            if not (old.milestone or old.step == best or self._settings.is_milestone(old.step)):
                _delete(fs, f"{root}/checkpoints/{step_name(old.step)}", old)

    def _publish(self, fs: Any, source: Path, folder: str) -> None:
        self._send(fs, source, partial := f"{folder}/.{source.name}.partial")
        fs.mv(partial, f"{folder}/{source.name}")
        fs.invalidate_cache()

    def _send(self, fs: Any, source: Path, target: str) -> None:
        with source.open("rb") as reader, _open_for_writing(fs, target) as writer:
            while chunk := reader.read(_CHUNK_BYTES):
                writer.write(chunk)
                self._moved_at = time.monotonic()
        fs.invalidate_cache()
        if source.name not in _RUN_FILES and fs.size(target) != source.stat().st_size:
            raise OSError(f"{source.name} arrived incomplete")

    def _manifests(self, fs: Any, root: str) -> dict[str, Manifest | None]:
        """Each finished copy by name, with None where its manifest is damaged."""
        try:
            names = [posixpath.basename(path.rstrip("/")) for path in fs.ls(f"{root}/checkpoints", detail=False)]
        except FileNotFoundError:
            self._require_bucket(fs, root)
            return {}
        found: dict[str, Manifest | None] = {}
        for name in names:
            if step_of(name) is not None and fs.exists(path := f"{root}/checkpoints/{name}/{MANIFEST}"):
                try:
                    found[name] = decode_manifest(fs.cat_file(path))
                except DamagedError as error:
                    log.warning("%s in the mirror is damaged: %s.", name, error)
                    found[name] = None
                self._moved_at = time.monotonic()
        return found

    def _require_bucket(self, fs: Any, root: str) -> None:
        """s3fs creates a missing bucket along with a folder, so a misspelt name would become a new bucket."""
        bucket = root.partition("/")[0]
        if re.search(r"(^|::)s3a?://", self._url) and not fs.exists(bucket):
            raise FileNotFoundError(f"there is no bucket {bucket!r}. Correct its name, or create it")

    def _connect(self) -> tuple[Any, str]:
        # A new connection each time: servers drop idle ones, and cached listings go stale.
        fs, root = fsspec.core.url_to_fs(self._url, skip_instance_cache=True)
        return fs, root.rstrip("/")

    def _await(self, thread: threading.Thread, deadline: float = math.inf) -> bool:
        while thread.is_alive():
            left = min(deadline, self._moved_at + _SILENT_SECONDS) - time.monotonic()
            if left <= 0:
                break
            thread.join(min(left, 0.5))
        return not thread.is_alive()

    def _why(self, error: Exception) -> str:
        return hide_password_in(f"{type(error).__name__}: {error}", self._url)


@contextmanager
def _open_for_writing(fs: Any, path: str) -> Iterator[Any]:
    with fs.open(path, "wb") as file:
        yield file
        if isinstance(fs, LocalFileSystem):  # a mounted drive; older copies are pruned on the strength of this one
            file.flush()
            os.fsync(file.fileno())


def _fetch(fs: Any, source: str, target: Path) -> None:
    if not fs.exists(source):
        raise DamagedError(f"{target.name} is missing")
    with replacing(target) as temporary:
        fs.get_file(source, str(temporary))


def _delete(fs: Any, folder: str, manifest: Manifest) -> None:
    for name in (MANIFEST, *(file.name for file in manifest.files)):
        fs.rm_file(f"{folder}/{name}")
    with suppress(Exception):  # it holds someone else's files, or the store has no folders
        fs.rmdir(folder)
