"""torch's DataLoader, run so that a worker's death names its example and never interrupts a step."""

import multiprocessing
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from multiprocessing.connection import wait
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils import signal_handling

from scaletrain.distributed.device import pins_memory
from scaletrain.distributed.host import left_out_of_forks
from scaletrain.distributed.world import World
from scaletrain.launch.signals import held_back, obey_parent_only

_DYING_SECONDS = 5.0  # a worker's connections close a moment before it counts as dead


class Doing(IntEnum):
    NOTHING = 0
    READING = 1
    COLLATING = 2


class Trail:
    """What each worker is doing, and with which example, in memory that outlives it."""

    def __init__(self, workers: int) -> None:
        self._cells: Any = multiprocessing.RawArray("q", 2 * workers) if workers else [0, 0]

    def mark(self, doing: Doing, index: int = 0) -> None:
        worker = torch.utils.data.get_worker_info()
        first = 2 * worker.id if worker and len(self._cells) > 2 else 0
        self._cells[first : first + 2] = doing, index

    def last(self, worker: int = 0) -> tuple[Doing, int]:
        return Doing(self._cells[2 * worker]), self._cells[2 * worker + 1]


class WorkerDied(Exception):
    def __init__(self, worker: int, exit_code: int) -> None:
        super().__init__(worker, exit_code)
        self.worker = worker
        self.how = f"exit code {exit_code}"
        if exit_code < 0:
            self.how = signal.strsignal(-exit_code) or f"signal {-exit_code}"
        if exit_code == -signal.SIGKILL:
            self.how = "SIGKILL; out of memory?"


class Loader(Iterator[Any]):
    """The items of `dataset`. After a WorkerDied, those that were loaded ahead are lost."""

    def __init__(self, dataset: Any, world: World, workers: int, prefetch: int, **options: Any) -> None:
        loader = DataLoader(
            dataset,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=workers,
            prefetch_factor=max(2, -(-prefetch // workers)) if workers else None,
            pin_memory=pins_memory(world.device),
            # Forked workers need no pickling, so datasets may hold lambdas or come from a task file.
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            generator=torch.Generator(),
            worker_init_fn=obey_parent_only,
            **options,
        )
        with held_back(), left_out_of_forks(world.private_state() if workers else ()), _unwatched_by_torch():
            iterator: Any = iter(loader)
        iterator._worker_pids_set = False
        self._iterator = iterator
        self._workers = getattr(self._iterator, "_workers", [])

    def __next__(self) -> Any:
        if not self._workers:
            return next(self._iterator)
        try:
            with self._interruptible():
                self._check_workers()
                return next(self._iterator)
        except (StopIteration, WorkerDied):
            raise
        except Exception:
            dying = wait([worker.sentinel for worker in self._workers], _DYING_SECONDS)
            for worker in self._workers:
                if worker.sentinel in dying:
                    worker.join()
            self._check_workers(cleanly_too=True)
            raise

    def close(self) -> None:
        if not self._workers:
            return
        if any(worker.exitcode for worker in self._workers):  # it may have died holding a lock that the others need
            for worker in self._workers:
                worker.kill()
        self._iterator._shutdown_workers()
        for queue in self._iterator._index_queues:
            if queue._thread:
                queue._thread.join(0.1)

    def _check_workers(self, cleanly_too: bool = False) -> None:
        """A stream's worker exits cleanly at its end."""
        ended = [(number, worker.exitcode) for number, worker in enumerate(self._workers)]
        for number, code in sorted(ended, key=lambda pair: not pair[1]):
            if code or (code == 0 and cleanly_too):
                raise WorkerDied(number, code) from None

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        """torch looks for dead workers only every 5 s, and never while it reads a message that one left half sent."""

        def on_exit(number: int, frame: Any) -> None:
            if callable(before):
                before(number, frame)
            if any(own.f_code.co_name == "_try_get_data" for own, _ in traceback.walk_stack(frame)):
                self._check_workers()

        before = signal.getsignal(signal.SIGCHLD)
        if before is None or threading.current_thread() is not threading.main_thread():
            yield
            return
        signal.signal(signal.SIGCHLD, on_exit)
        try:
            yield
        finally:
            signal.signal(signal.SIGCHLD, before)


@contextmanager
def _unwatched_by_torch() -> Iterator[None]:
    """Its SIGCHLD handler would raise wherever the rank happens to be, and stay installed for good."""
    with patch.multiple(signal_handling, _set_worker_pids=lambda *_: None, _set_SIGCHLD_handler=lambda: None):
        yield


def _unchanged(content: Any) -> Any:
    return content
