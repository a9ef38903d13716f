"""Saves a checkpoint from all ranks together, in the background or at once."""

import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from scaletrain.checkpoint.manifest import Progress
from scaletrain.checkpoint.mirror import Mirror
from scaletrain.checkpoint.staging import Staging
from scaletrain.checkpoint.store import Store
from scaletrain.checkpoint.writer import Counters, Receipt, build_manifest, own_share, write_share
from scaletrain.cluster.device import synchronize
from scaletrain.cluster.world import World
from scaletrain.config.schema import CheckpointConfig
from scaletrain.errors import ScaletrainError, explained
from scaletrain.pieces import Piece


class Saver:
    def __init__(
        self,
        store: Store,
        settings: CheckpointConfig,
        mirror: Mirror | None,
        world: World,
        before_commit: Callable[[], None],
    ) -> None:
        self._before_commit = before_commit
        self._store, self._settings, self._mirror, self._world = store, settings, mirror, world
        self._channel = world.channel()
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self.staging = Staging(world.device)
        self.latest: Path | None = None
        self.seconds = 0.0  # that the last save took to write

    @property
    def pending(self) -> bool:
        """Whether a save was started and not yet waited for. The same on every rank."""
        return self._thread is not None

    @property
    def writing(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def save(self, pieces: Sequence[Piece], counters: Counters, progress: Progress, background: bool) -> None:
        self.wait()
        share = own_share(pieces)
        synchronize(self._world.device)  # offloaded state may still be on its way from the device
        if not background:
            self._write(share, counters, progress)
            return
        arguments = (self.staging.start_copy(share), counters, progress)
        self._thread = threading.Thread(target=self._write_quietly, args=arguments, name="scaletrain-save", daemon=True)
        self._thread.start()

    def wait(self, seconds: float | None = None) -> None:
        """Wait for the save in progress, and raise its error."""
        if self._thread is not None:
            self._thread.join(seconds)
        error, self._thread, self._error = self._error, None, None
        if error is not None:
            raise error

    def prune(self) -> None:
        self._store.prune(self._settings, self._mirror.busy() if self._mirror else ())

    def _write_quietly(self, share: Sequence[Piece], counters: Counters, progress: Progress) -> None:
        try:
            self.staging.finish_copy()
            self._write(share, counters, progress)
        except BaseException as error:
            self._error = error

    def _write(self, share: Sequence[Piece], counters: Counters, progress: Progress) -> None:
        world, action = self._world, f"save step {progress.step} in {self._store.folder}"

        def begin() -> str:
            with explained(action):
                return self._store.begin(progress.step).name

        def commit() -> str:
            try:
                if failures := [outcome for outcome in outcomes if isinstance(outcome, ScaletrainError)]:
                    raise failures[0]
                with explained(action):
                    self._before_commit()
                    receipts = [outcome for outcome in outcomes if isinstance(outcome, Receipt)]
                    final = self._store.commit(partial, build_manifest(progress, receipts))
                    self._store.nominate()
            except ScaletrainError as error:
                self._store.remove(partial)
                raise type(error)(f"{error} Earlier checkpoints are intact.") from error
            if self._mirror:
                self._mirror.submit(final, progress.milestone or self._store.best().get("step") == progress.step)
            self.prune()
            return final.name

        started = time.monotonic()
        partial = self._store.folder / self._channel.on_main(begin)
        outcome: Receipt | ScaletrainError
        try:
            with explained(f"{action} on rank {world.rank}"):
                outcome = write_share(partial, world.rank, share, counters)
        except ScaletrainError as error:
            outcome = error
        outcomes = self._channel.collect(outcome)
        self.latest = self._store.folder / self._channel.on_main(commit)
        self.seconds = time.monotonic() - started
