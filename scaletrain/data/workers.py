"""torch's DataLoader, run so that a worker's death names its example and never interrupts a step."""

import math
import multiprocessing
import signal
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from multiprocessing.connection import wait
from typing import Any

import torch
from torch.utils.data import DataLoader

from scaletrain.distributed.device import pins_memory
from scaletrain.distributed.host import left_out_of_forks
from scaletrain.distributed.world import World
from scaletrain.launch.signals import held_back, obey_parent_only
from scaletrain.torch_internals import (
    LOADER_WAIT_FUNCTION,
    loader_index_queues,
    loader_signals_unwatched,
    loader_workers,
    mark_workers_unwatched,
    shut_down_workers,
)

_DYING_SECONDS = 5.0  # a worker's connections close a moment before it counts as dead


class Activity(IntEnum):
    """What a loader worker is doing."""

    NOTHING = 0
    READING = 1
    COLLATING = 2


class ActivityLog:
    """What each worker is doing, and with which example, in shared memory that outlives it."""

    def __init__(self, workers: int) -> None:
        self._cells: Any = [0, 0]  # an activity and an index for each worker, or for the rank itself
        if workers:
            self._cells = multiprocessing.RawArray("q", 2 * workers)

    def mark(self, activity: Activity, index: int = 0) -> None:
        """Note what the calling worker is about to do."""
        worker = torch.utils.data.get_worker_info()
        first = 0
        if worker and len(self._cells) > 2:
            first = 2 * worker.id
        self._cells[first : first + 2] = activity, index

    def last(self, worker: int = 0) -> tuple[Activity, int]:
        """The activity and the example's index that `worker` marked last."""
        return Activity(self._cells[2 * worker]), self._cells[2 * worker + 1]


class WorkerDied(Exception):
    """A loader worker has exited or been killed. `how` says so in words."""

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
        prefetch_factor = None
        start_method = None
        if workers:
            prefetch_factor = max(2, math.ceil(prefetch / workers))
            if sys.platform == "linux":
                # Forked workers need no pickling, so datasets may hold lambdas or come from a task file.
                start_method = "fork"
        loader = DataLoader(
            dataset,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=workers,
            prefetch_factor=prefetch_factor,
            pin_memory=pins_memory(world.device),
            multiprocessing_context=start_method,
            generator=torch.Generator(),
            worker_init_fn=obey_parent_only,
            **options,
        )
        # torch's SIGCHLD handler would raise wherever the rank happens to be, and stay installed for good.
        with held_back(), left_out_of_forks(_kept_from_workers(world, workers)), loader_signals_unwatched():
            self._iterator = iter(loader)
        mark_workers_unwatched(self._iterator)
        self._workers = loader_workers(self._iterator)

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
        shut_down_workers(self._iterator)
        for queue in loader_index_queues(self._iterator):
            if queue._thread:
                queue._thread.join(0.1)

    def _check_workers(self, cleanly_too: bool = False) -> None:
        """Raise WorkerDied for one that has failed. A stream's worker exits cleanly at its end."""
        exit_codes = [worker.exitcode for worker in self._workers]
        for number, code in enumerate(exit_codes):
            if code:
                raise WorkerDied(number, code) from None
        if cleanly_too and 0 in exit_codes:
            raise WorkerDied(exit_codes.index(0), 0) from None

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        """torch looks for dead workers only every 5 s, and never while it reads a message that one left half sent."""

        def on_exit(number: int, frame: Any) -> None:
            if callable(previous_handler):
                previous_handler(number, frame)
            if any(caller.f_code.co_name == LOADER_WAIT_FUNCTION for caller, _ in traceback.walk_stack(frame)):
                self._check_workers()

        previous_handler = signal.getsignal(signal.SIGCHLD)
        if previous_handler is None or threading.current_thread() is not threading.main_thread():
            yield
            return
        signal.signal(signal.SIGCHLD, on_exit)
        try:
            yield
        finally:
            signal.signal(signal.SIGCHLD, previous_handler)


def _kept_from_workers(world: World, workers: int) -> Iterable[torch.Tensor]:
    if not workers:
        return ()
    return world.private_state()


def _unchanged(content: Any) -> Any:
    return content
