"""Decides when a run stops early: on a signal, a stop file, or the end of its time."""

import logging
import math
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from scaletrain.config.units import parse_duration
from scaletrain.distributed.world import World
from scaletrain.errors import explained
from scaletrain.launch.signals import Signals

log = logging.getLogger("scaletrain")

REASONS = (None, "SIGTERM", "SIGUSR1", "SIGINT", "stop file", "max_minutes", "SLURM time limit")
STOP_FILE = "STOP"
_FILE_SECONDS = 1.0  # between looks at the stop file; a network filesystem makes each one slow
_SLURM_MARGIN_SECONDS = 60.0
_LONG_STEP_SECONDS = 10.0


class Stopping:
    """Rank 0 decides for all. Other ranks pass their signals to it through the store, so no step waits for a vote."""

    def __init__(self, folder: Path, max_minutes: float | None, signals: Signals, world: World) -> None:
        self._file = folder / STOP_FILE
        self._signals = signals
        self._world = world
        self._store = world.store("stop")
        self._last = now = time.monotonic()
        self._looked = -math.inf
        self._step_seconds = 0.0
        self._budget_end = now + 60 * (max_minutes or math.inf)
        self._job_end = math.inf
        if world.is_main:
            self._job_end = now + _job_seconds_left()
        self._margin = min(_SLURM_MARGIN_SECONDS, (self._job_end - now) / 4)
        self._step: int | None = None  # that the last poll came after
        self._warmed_up = False
        self._evaluating = False  # since the last poll
        self._evaluation_seconds = 0.0  # the longest that an evaluation has gone without a poll
        self._reason: str | None = None
        if not world.is_main:
            signals.on_receipt = self._pass_on_signal  # at once, so that rank 0 knows by the end of this step

    @property
    def steps_are_long(self) -> bool:
        """A scheduler's grace time may then be too short for one more step, and a flag's wait is nothing beside it."""
        return self._step_seconds >= _LONG_STEP_SECONDS

    def poll(self, save_seconds: float, evaluating: bool = False) -> int:
        """On every rank, before a step or a part of an evaluation. Rank 0 gets an index into REASONS, and keeps it."""
        if not self._world.is_main:
            self._pass_on_signal()
            return 0
        self._reason = self._reason or self._signal() or self._other_reason(save_seconds, evaluating)
        return REASONS.index(self._reason)

    def spare_seconds(self) -> float:
        """On rank 0: the time that may still be spent, if the batch script is to get its turn before the job ends."""
        return max(0.0, self._job_end - self._margin / 2 - time.monotonic())

    def record(self, reason: str | None, progressed: bool, by_user: bool = False) -> None:
        """Rank 0 tells the batch script what to do next. A launcher's exit code can't: it is 143 after a clean save.

        `by_user` is for `trainer.stop` and `break`, after which a job must not requeue itself.
        """
        if reason == "stop file":
            self._file.unlink(missing_ok=True)
        path = os.environ.get("SCALETRAIN_OUTCOME_FILE")
        if not path:
            return
        outcome = "stopped"
        if reason is None and not by_user:
            outcome = "finished"
        elif progressed and reason != "SIGINT" and not by_user:
            outcome = "requeue"
        if reason and not progressed:
            log.warning("This start made no progress, so the job is not requeued. Give it more time.")
        with explained(f"write {path}"):
            Path(path).write_text(f"{outcome}\n")

    def _pass_on_signal(self) -> None:
        if self._signals.received:
            with suppress(dist.DistError):  # the job is going down, and the watchdog says why
                self._store.set("signal", self._signals.received.name)

    def _signal(self) -> str | None:
        if self._signals.received:
            return self._signals.received.name
        if self._store is not None and self._store.check(["signal"]):
            return self._store.get("signal").decode()
        return None

    def _measure(self, now: float, evaluating: bool) -> None:
        """Steps and evaluations are timed apart, since neither says how long the other takes."""
        seconds = now - self._last
        step = self._world.heartbeat.step
        if self._step is not None and step != self._step:
            if self._warmed_up:  # the first step says nothing about the later ones
                self._step_seconds = max(seconds, 0.9 * self._step_seconds)
            self._warmed_up = True
        elif self._evaluating:
            self._evaluation_seconds = max(seconds, self._evaluation_seconds)
        self._last = now
        self._step = step
        self._evaluating = evaluating

    def _other_reason(self, save_seconds: float, evaluating: bool) -> str | None:
        now = time.monotonic()
        self._measure(now, evaluating)
        if evaluating:
            ahead = self._evaluation_seconds
        elif self._world.size == 1 or self.steps_are_long:
            ahead = self._step_seconds
        else:
            ahead = 2 * self._step_seconds  # the others read this a step late
        done = now + ahead + 2 * save_seconds  # with a save in progress, and the last save
        if done >= self._budget_end:
            return "max_minutes"
        if done + self._margin >= self._job_end:
            self._job_end = now + _job_seconds_left()  # the limit may have been raised
            if done + self._margin + 5 >= self._job_end:
                return "SLURM time limit"
        if now - self._looked >= _FILE_SECONDS:
            self._looked = now
            if self._file.exists():
                return "stop file"
        return None


def _job_seconds_left() -> float:
    job = os.environ.get("SLURM_JOB_ID")
    if not job:
        return math.inf
    try:
        command = ["squeue", "--noheader", "--jobs", job, "--format", "%L"]
        left = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.split()[0]
        if left == "INVALID":
            return 0.0
        if not left[0].isdigit():  # such as UNLIMITED
            return math.inf
        return parse_duration(left) or 0.0
    except (OSError, subprocess.SubprocessError, IndexError):
        end = os.environ.get("SLURM_JOB_END_TIME")  # a container may lack squeue
        if end:
            return float(end) - time.time()
        log.warning("SLURM doesn't say when this job ends. Set max_minutes, or have it send SIGTERM beforehand.")
        return math.inf
