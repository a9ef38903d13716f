"""Saves a checkpoint from all ranks together, in the background or at once."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TypeVar

from scaletrain.checkpoint.columns import ColumnTrade
from scaletrain.checkpoint.folder.retention import Retention
from scaletrain.checkpoint.folder.store import Store
from scaletrain.checkpoint.manifest import Progress
from scaletrain.checkpoint.mirror.mirror import Mirror
from scaletrain.checkpoint.staging import Staging
from scaletrain.checkpoint.writer import Counters, Receipt, build_manifest, own_share, write_share
from scaletrain.distributed.device import synchronize
from scaletrain.distributed.world import World
from scaletrain.errors import OutOfMemory, ScaletrainError, explained, is_out_of_memory
from scaletrain.pieces import Piece

T = TypeVar("T")


class Saver:
    """Writes this rank's share of each checkpoint. Every rank has one, but only rank 0's has a mirror, and prunes."""

    def __init__(self, store: Store, mirror: Mirror | None, world: World, before_commit: Callable[[], None]) -> None:
        self._before_commit = before_commit
        self._store = store
        self._mirror = mirror
        self._world = world
        self.retention: Retention | None = None  # set once the run knows where it starts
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
        error = self._error
        self._thread = None
        self._error = None
        if error is not None:
            raise error

    def prune(self) -> None:
        if not self.retention:
            return
        being_copied: Collection[Path] = ()
        if self._mirror:
            being_copied = self._mirror.busy()
        with explained(f"prune {self._store.folder}"):
            self._store.prune(self.retention, being_copied)

    def _write_quietly(self, share: Sequence[Piece], counters: Counters, progress: Progress) -> None:
        try:
            self._write(share, counters, progress)
        except BaseException as error:
            self._error = error

    def _write(self, share: Sequence[Piece], counters: Counters, progress: Progress) -> None:
        world = self._world
        action = f"save step {progress.step} in {self._store.folder}"

        def begin() -> str:
            with explained(action):
                return self._store.begin(progress.step).name

        def commit() -> str:
            try:
                for outcome in outcomes:
                    if isinstance(outcome, ScaletrainError):
                        raise outcome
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
        outcome: Receipt | ScaletrainError | None = self._attempt(action, self.staging.finish_copy)
        partial = self._store.folder / self._channel.on_main(begin)
        trade = ColumnTrade(share, self._channel, world.rank)
        if outcome is None:
            outcome = self._attempt(action, lambda: write_share(partial, world.rank, share, counters, trade.read))
        trade.finish()
        outcomes = self._channel.gather_on_main(outcome)
        self.latest = self._store.folder / self._channel.on_main(commit)
        self.seconds = time.monotonic() - started

    def _attempt(self, action: str, work: Callable[[], T]) -> T | ScaletrainError:
        """A rank that fails still takes part in the exchanges that follow, or the others would wait for it."""
        action = f"{action} on rank {self._world.rank}"
        try:
            with explained(action):
                return work()
        except ScaletrainError as error:
            return error
        except Exception as error:
            message = f"Can't {action}: {type(error).__name__}: {error}."
            if is_out_of_memory(error):
                return OutOfMemory(message)
            return ScaletrainError(message)
