"""What the training thread tells its watchers: that it moves, what it is doing, and how long its own work takes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch

Phase = Literal["starting", "warming up", "training", "evaluating", "saving", "copying the mirror", "done"]

_preparing: list["Heartbeat"] = []


def report_progress() -> None:
    """Call this now and then during long work in a task's data(), so that no rank's watchdog takes it for a hang."""
    for heartbeat in _preparing:
        heartbeat.check()
        heartbeat.beat()


class Heartbeat:
    """The training thread's progress and phase. The watchdog reads them to tell a hang from a long wait."""

    def __init__(self) -> None:
        self.beats = 0
        self.step = 0
        self.abandoned = False  # once the watchdog has cut this rank off, because another has failed
        self.phase: Phase = "starting"
        self.on_new_phase: Callable[[], None] = lambda: None
        # Counts work that all ranks wait for: the examples that a resumed stream reads again, or data()'s progress.
        self.replayed: Callable[[], int] | None = None

    def beat(self) -> None:
        self.beats += 1

    def check(self) -> None:
        """For a wait that is no collective, and so wouldn't notice that another rank has failed."""
        if self.abandoned:
            raise ConnectionAbortedError("Connection closed, because another rank has failed.")

    def enter(self, phase: Phase) -> None:
        """Beat, and go over to `phase`, which decides how long the watchdog waits for the next beat."""
        self.beat()
        if phase != self.phase:
            self.phase = phase
            self.on_new_phase()

    @contextmanager
    def preparing_data(self) -> Iterator[None]:
        """In this block, `report_progress` counts for all ranks, and raises once another rank has failed."""
        self.replayed = lambda: self.beats
        _preparing.append(self)
        try:
            yield
        finally:
            _preparing.remove(self)
            self.replayed = None

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        """Be in `phase` for a block. After an exception, the phase stays the one in which that was raised."""
        before = self.phase
        self.enter(phase)
        yield
        self.enter(before)


class Stopwatch:
    """Times a rank's forwards without its waits for other ranks, which would make all ranks look alike."""

    def __init__(self, device: torch.device) -> None:
        self.enabled = False
        self._cuda = device.type == "cuda"
        self._marks: list[Any] = []  # starts and stops in turn
        self._inside = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Time a block, if the stopwatch is enabled. `pause` and `resume` leave out the collectives in it."""
        self._inside = self.enabled
        self.resume()
        try:
            yield
        finally:
            self.pause()
            self._inside = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.pause()
        yield
        self.resume()

    def pause(self) -> None:
        if len(self._marks) % 2:
            self._mark()

    def resume(self) -> None:
        if self._inside and not len(self._marks) % 2:
            self._mark()

    def read(self) -> float:
        """The seconds since the last reading."""
        marks = self._marks
        self._marks = []
        if self._cuda and marks:
            marks[-1].synchronize()
        spans = zip(marks[::2], marks[1::2], strict=True)
        if self._cuda:
            return sum(start.elapsed_time(stop) / 1000 for start, stop in spans)
        return sum(stop - start for start, stop in spans)

    def _mark(self) -> None:
        if self._cuda:
            event = torch.cuda.Event(enable_timing=True)
            self._marks.append(event)
            event.record()
        else:
            self._marks.append(time.perf_counter())
