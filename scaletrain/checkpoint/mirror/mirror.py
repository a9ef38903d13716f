"""A second copy of a run on any fsspec filesystem, kept by rank 0. Its failures warn and never stop training."""

import logging
import math
import re
import threading
import time
from pathlib import Path
from typing import NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from scaletrain.checkpoint.disk import require_mounted
from scaletrain.checkpoint.folder.identity import Identity
from scaletrain.checkpoint.folder.layout import step_name
from scaletrain.checkpoint.folder.lineage import Saved
from scaletrain.checkpoint.folder.retention import Retention
from scaletrain.checkpoint.folder.store import Store
from scaletrain.checkpoint.mirror import fetching
from scaletrain.checkpoint.mirror.fetching import Offer
from scaletrain.checkpoint.mirror.remote import Manifests, RemoteFolder
from scaletrain.checkpoint.mirror.uploading import upload
from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.checkpoint.tensorfile import DamagedError
from scaletrain.config.folders import require_password
from scaletrain.config.loading import to_json
from scaletrain.config.schema import Config
from scaletrain.config.urls import hide_password, hide_password_in
from scaletrain.errors import ScaletrainError, UsageError, abridge

log = logging.getLogger("scaletrain")

_SILENT_SECONDS = 120.0  # a mirror that moves no data for this long is not waited for


class _Upload(NamedTuple):
    checkpoint: Path
    milestone: bool


class Mirror:
    """A run's remote copy. It fetches checkpoints at the start of a run, and uploads in the background from then on."""

    def __init__(self, url: str, run: Path, config: Config, fingerprint: str | None = None) -> None:
        self._url = url
        self.title = hide_password(url)
        require_password(url)
        try:
            protocol, _ = fsspec.core.split_protocol(url)
            fsspec.get_filesystem_class(protocol or "file")
        except (ValueError, ImportError) as error:
            raise UsageError(f"checkpoint.mirror {self.title}: {hide_password_in(str(error), url)}") from None
        as_local_path = Path(url.removeprefix("file://")).expanduser()
        if as_local_path.resolve() == run.resolve():
            raise UsageError("checkpoint.mirror is the same folder as output_dir. Name another.")
        self._identity = Identity(run.resolve(), to_json(config), fingerprint)
        self._run = run
        self._manifests: Manifests = {}
        self._lock = threading.Lock()
        self._queue: list[_Upload] = []  # the first is being copied
        self._thread: threading.Thread | None = None
        self._moved_at = time.monotonic()
        self.retention: Retention | None = None  # set once the run knows where it starts, before any upload
        self.passed_over: list[Saved] = []  # the run's copies that are damaged, or that it has gone back from

    def submit(self, checkpoint: Path, milestone: bool) -> None:
        """Copy `checkpoint` in the background. A slow mirror skips to the newest, but misses no milestone."""
        with self._lock:
            idle = not self._queue
            self._queue[1:] = [waiting for waiting in self._queue[1:] if waiting.milestone]
            self._queue.append(_Upload(checkpoint, milestone))
        if idle:
            self._note_progress()
            self._thread = threading.Thread(target=self._upload_queued, name="scaletrain-mirror", daemon=True)
            self._thread.start()

    def busy(self) -> list[Path]:
        """The checkpoints that are being copied or wait to be, and so must not be pruned."""
        with self._lock:
            return [waiting.checkpoint for waiting in self._queue]

    def finish(self, seconds: float = math.inf) -> None:
        """Wait for the copies under way, for `seconds` at most."""
        deadline = time.monotonic() + seconds
        if self._thread is None or self._wait_for(self._thread, deadline):
            return
        if time.monotonic() < deadline:
            cause = "has stopped answering"
        else:
            cause = "can't be waited for any longer"
        log.warning("The mirror %s %s, and lacks the newest checkpoint. The next start copies it.", self.title, cause)

    def catch_up(self, store: Store, local: Saved) -> Path | None:
        """Fetch what the run has saved on other nodes since `local`, if anything."""
        offers = self._list(lowest=local.step) or []
        self.passed_over += [offer.saved for offer in offers if local.follows(offer.saved)]
        later = [offer.saved for offer in offers if offer.saved.follows(local)]
        if not later:
            return None
        latest = max(later, key=lambda saved: saved.order)
        if not self._identity.can_catch_up(local, latest):
            log.warning(
                "Step %d in the mirror went on from this run, but in %s and differently (%s). It is not fetched.",
                latest.step,
                latest.folder,
                abridge(self._identity.differences(latest), 3),
            )
            return None
        wanted = fetching.successors(offers, local, store.superseded(), self._identity)
        return self._fetch_first(wanted, offers, store)

    def restore(self, store: Store) -> Path | None:
        """Bring the run back into a folder that has no intact checkpoint."""
        offers = self._list(lowest=0)
        if offers is None:
            return None
        local = store.newest()
        if local:
            offers = [offer for offer in offers if offer.saved.run_id == local.run_id]
        has_damaged_manifest = None in self._manifests.values()
        if not offers and not has_damaged_manifest:
            log.info("The mirror %s holds no checkpoint of this run.", self.title)
            return None
        line = fetching.own_line(offers, self._identity)
        if offers and not line:
            raise self._refusal(fetching.latest_saves(offers)[0])
        fetched = self._fetch_first(line, offers, store)
        if fetched is None:
            raise DamagedError(
                f"Every checkpoint in the mirror {self.title} is damaged. To start afresh, name another."
            )
        return fetched

    def repair(self, store: Store, step: int) -> bool:
        """Replace a damaged checkpoint with the mirror's copy of it, if that is intact."""
        damaged = store.saved(step)
        if damaged is None:
            return False
        offers = self._list(lowest=step) or []
        copies = [offer for offer in offers if offer.saved == damaged]
        return any(self._fetch(copy, store) for copy in copies)

    def fetch_before(self, step: int, store: Store) -> None:
        """Give the folder the run's newest checkpoint from before `step`, unless it has one that is so early."""
        newest = store.newest()
        if newest is None or any(saved.step < step for saved in store.all_saved()):
            return
        self.finish()
        offers = self._list(lowest=0) or []
        earlier = [offer for offer in offers if offer.saved.step < step and newest.descends_from(offer.saved)]
        for offer in sorted(earlier, key=lambda offer: offer.saved.step, reverse=True):
            if self._fetch(offer, store):
                return

    def _refusal(self, other: Saved) -> UsageError:
        return UsageError(
            f"The mirror {self.title} holds another run, {str(other.folder)!r} "
            f"({abridge(self._identity.objections(other), 3)}). Give each run a mirror of its own. "
            "If you mean to go on with that run, copy its files from the mirror into output_dir."
        )

    def _list(self, lowest: int) -> list[Offer] | None:
        """None if the mirror can't be read."""
        listings = []

        def look() -> None:
            try:
                listings.append(fetching.list_offers(self._connect(), lowest))
            except Exception as error:
                log.warning(
                    "The mirror %s can't be read (%s). Nothing is resumed from it.", self.title, self._explain(error)
                )

        self._note_progress()
        thread = threading.Thread(target=look, daemon=True)
        thread.start()
        if not self._wait_for(thread):
            log.warning("The mirror %s doesn't answer. Nothing is resumed from it.", self.title)
        if not listings:
            return None
        return listings[0]

    def _fetch_first(self, wanted: list[Offer], offers: list[Offer], store: Store) -> Path | None:
        """The first of `wanted` that is intact, with its metrics and the best of its ancestors."""
        for offer in wanted:
            if not self._fetch(offer, store, history_among=offers):
                continue
            self.passed_over += [other.saved for other in offers if offer.saved.follows(other.saved)]
            self._fetch_best_ancestor(offer.saved, store)
            return store.path(offer.saved.step)
        return None

    def _fetch_best_ancestor(self, fetched: Saved, store: Store) -> None:
        """Fetch the checkpoint that best.json names, if the folder lacks it and `fetched` descends from it."""
        best_step = store.best().get("step")
        if best_step is None or store.path(best_step).exists():
            return
        for offer in self._list(lowest=best_step) or []:
            if offer.saved.step == best_step and fetched.descends_from(offer.saved):
                self._fetch(offer, store)
                return

    def _fetch(self, offer: Offer, store: Store, history_among: list[Offer] | None = None) -> bool:
        """False if the copy is damaged. With `history_among`, the folder goes over to the fetched checkpoint's line."""
        name = step_name(offer.saved.step)
        log.info("Fetching %s from the mirror %s.", name, self.title)
        try:
            partial = fetching.download(offer, store)
            if history_among:
                store.supersede(_displaced_steps(offer.saved, store))
                fetching.fetch_history(offer, history_among, store)
            store.publish(partial, offer.saved.step, displaced="damaged")
        except DamagedError as error:
            log.warning("%s in the mirror is damaged: %s.", name, error)
            self.passed_over.append(offer.saved)
            return False
        except Exception as error:
            raise ScaletrainError(f"Can't fetch {name} from the mirror {self.title}: {self._explain(error)}.") from None
        return True

    def _upload_queued(self) -> None:
        while True:
            checkpoint = self._queue[0].checkpoint
            try:
                self._upload(checkpoint)
            except Exception as error:
                log.warning(
                    "%s was not copied to the mirror %s: %s.", checkpoint.name, self.title, self._explain(error)
                )
            with self._lock:
                del self._queue[0]
                if not self._queue:
                    return

    def _upload(self, checkpoint: Path) -> None:
        assert self.retention is not None
        saved = Saved.of(Checkpoint(checkpoint).manifest)
        if self.retention.lineage.owns(saved):  # what a copied folder came with is the original's to mirror
            upload(self._connect(), Store(self._run), checkpoint, saved, self.retention)

    def _connect(self) -> RemoteFolder:
        # A new connection each time: servers drop idle ones, and cached listings go stale.
        fs, root = fsspec.core.url_to_fs(self._url, skip_instance_cache=True)
        # s3fs creates a missing bucket along with a folder, so a misspelt name would become a new bucket.
        bucket = root.partition("/")[0]
        if re.search(r"(^|::)s3a?://", self._url) and not fs.exists(root) and not fs.exists(bucket):
            raise FileNotFoundError(f"there is no bucket {bucket!r}. Correct its name, or create it")
        if isinstance(fs, LocalFileSystem):
            require_mounted(Path(root))
        return RemoteFolder(fs, root.rstrip("/"), self._manifests, self._note_progress)

    def _note_progress(self) -> None:
        self._moved_at = time.monotonic()

    def _wait_for(self, thread: threading.Thread, deadline: float = math.inf) -> bool:
        """Wait until `thread` ends, the deadline passes or the mirror falls silent. True if it has ended."""
        while thread.is_alive():
            left = min(deadline, self._moved_at + _SILENT_SECONDS) - time.monotonic()
            if left <= 0:
                break
            thread.join(min(left, 0.5))
        return not thread.is_alive()

    def _explain(self, error: Exception) -> str:
        return hide_password_in(f"{type(error).__name__}: {error}", self._url)


def _displaced_steps(fetched: Saved, store: Store) -> list[int]:
    """The folder's checkpoints that the run went back from, on another node, before it saved `fetched`."""
    newest = store.newest()
    if newest is None or not fetched.follows(newest) or fetched.descends_from(newest):
        return []
    return [saved.step for saved in store.all_saved() if not fetched.descends_from(saved)]
