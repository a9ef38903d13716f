"""Turns a rank's exception, its death or a hang into one error that names the cause, and ends every rank."""

import faulthandler
import math
import os
import re
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

from scaletrain.cluster.board import Board, Unreachable
from scaletrain.cluster.device import is_busy
from scaletrain.cluster.signals import held_back
from scaletrain.cluster.verdict import Verdict, quit_now, wait_until
from scaletrain.cluster.whereabouts import Whereabouts, explain_hang, locate, name_ranks
from scaletrain.cluster.world import World
from scaletrain.config.schema import WatchdogConfig
from scaletrain.errors import ScaletrainError, UsageError

_TICK_SECONDS = 1.0
_ANSWER_SECONDS = 4.0
_LEAVE_SECONDS = 3.0  # for the training thread to raise by itself, once a failed rank has left
_FROZEN_MARGIN_SECONDS = 15.0  # the other ranks get to name a frozen one first
_DUMP_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2)
_LOST_PEER = re.compile(r"gloo|NCCL|Connection (closed|reset)|Broken pipe")


def limit_for(phase: str, settings: WatchdogConfig) -> float:
    if settings.seconds is None or phase in ("copying the mirror", "done"):  # a mirror notices a stall by itself
        return math.inf
    longer = {"starting": settings.startup_seconds, "saving": settings.save_seconds, "training": settings.seconds}
    return longer.get(phase) or 3 * settings.seconds


class Watchdog:
    def __init__(self, settings: WatchdogConfig, world: World) -> None:
        self._settings, self._world, self._pulse = settings, world, world.pulse
        self._board = Board(world.store("watchdog", own_connection=True) or dist.HashStore())
        self._verdict = Verdict(self._board, world)
        self._trainer = threading.get_ident()
        self._closed = threading.Event()
        self._answered = 0
        self._neighbour = _neighbour(world)
        self._sentinel = _start_sentinel(world) if settings.seconds else None
        self._sentinel_lock = threading.Lock()
        # The next tick would be too late for a rank that freezes at once: it would keep the last phase's limit.
        self._pulse.on_new_phase = self._reassure_sentinel
        self._thread = threading.Thread(target=self._watch, name="scaletrain-watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closed.set()
        if self._verdict.exit_code is not None:
            with suppress(Unreachable):
                self._board.post("left", True)
        self._thread.join(_TICK_SECONDS)
        self._board.close()
        if self._sentinel:
            with self._sentinel:
                self._sentinel.kill()
            faulthandler.unregister(_DUMP_SIGNAL)

    def keep_failures_in(self, folder: Path) -> None:
        self._verdict.folder = folder

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Report an exception at once. The other ranks stay until this one has cleaned up, so a save can finish."""
        try:
            yield
        except Exception as error:
            self._pulse.beat()
            if self._world.size > 1 and (isinstance(error, dist.DistError) or _LOST_PEER.search(str(error))):
                self._investigate("The ranks lost contact", only_losses=True)
            self._tell_of(error)
            self._pulse.enter("saving")
            raise

    def _tell_of(self, error: Exception) -> None:
        world, plain = self._world, isinstance(error, ScaletrainError)
        exit_code = error.exit_code if isinstance(error, ScaletrainError) else 1
        trace = "".join(traceback.format_exception(error))
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        summary = f"rank {world.rank} on {world.host} failed {self._when()}: {cause}"
        shown = f"error: {error}\n" if plain else f"{trace}error: {summary}\n"
        if isinstance(error, UsageError) and self._pulse.phase == "starting":
            self._verdict.folder = None  # a start that is refused leaves the folder as it was
        # Alone, the exception itself reaches the caller, who may want to handle it.
        self._verdict.tell(summary, trace, exit_code, shown if world.size > 1 else None)
        error.summary = summary  # type: ignore[attr-defined]
        if world.size > 1:
            error.told = self._verdict.exit_code  # type: ignore[attr-defined]
            sys.excepthook = _excepthook

    def _watch(self) -> None:
        beats, idle, then = -1, 0.0, time.monotonic()
        while not self._closed.wait(_TICK_SECONDS):
            now = time.monotonic()
            # A long gap between ticks means that the whole job was suspended, which is no hang.
            idle = idle + min(now - then, 10 * _TICK_SECONDS) if beats == self._pulse.beats else 0.0
            beats, then, limit = self._pulse.beats, now, limit_for(self._pulse.phase, self._settings)
            self._reassure_sentinel()
            if self._pulse.phase == "done":
                continue
            with suppress(Unreachable):
                self._attend()
            if self._verdict.exit_code is None and idle >= _LEAVE_SECONDS and self._neighbour_died():
                self._investigate("A rank has died", only_losses=True)
            elif self._verdict.exit_code is None and idle >= limit:
                self._investigate(f"No progress for {idle:.0f} s", may_compile=idle < self._settings.startup_seconds)
            if self._verdict.exit_code is not None:
                self._leave(self._verdict.exit_code)

    def _investigate(self, symptom: str, only_losses: bool = False, may_compile: bool = False) -> None:
        """Call the roll, and tell what it shows. With `only_losses`, only if some rank fails to answer."""
        members = self._world.members
        try:
            if self._verdict.listen() or (answers := self._call_roll()) is None:
                wait_until(self._attend, 2 * _ANSWER_SECONDS)
                return
            excused = only_losses or (may_compile and any(answer.compiling for answer in answers.values()))
            if excused and len(answers) == len(members):
                return
            lines, stacks = explain_hang(answers, members)
        except Unreachable:
            lines = [f"{name_ranks([0], members)}: no answer, so that host has gone or the link to it is cut"]
            stacks = f"\nStack of rank {self._world.rank}:\n{locate(self._trainer, 0).stack}"
        summary = "\n  ".join([f"{symptom} {self._when()}.", *(lines[:1] if only_losses else lines)])
        advice = "" if only_losses else " If this wait is normal, raise the limit in the config's `watchdog`."
        shown = f"{'' if only_losses else stacks}\nerror: {summary}\nThe same command resumes the run.{advice}\n"
        self._verdict.tell(summary, stacks, 1, shown)
        with suppress(Unreachable):
            self._board.post("left", True)

    def _call_roll(self) -> dict[int, Whereabouts] | None:
        """None if another rank has just called it."""
        if self._board.add(f"callers/{self._answered}") > 1:
            return None
        call, answers = self._board.add("calls"), dict[int, Whereabouts]()
        deadline = time.monotonic() + _ANSWER_SECONDS
        while (missing := set(range(self._world.size)) - answers.keys()) and time.monotonic() < deadline:
            self._attend()
            time.sleep(0.2)
            for rank in missing:
                if (answer := self._board.read(f"answer/{rank}")) and answer["call"] >= call:
                    answers[rank] = Whereabouts(**answer)
        return answers

    def _attend(self) -> bool:
        """Answer a roll call, if there is one. Returns whether a failure has been told."""
        if (call := self._board.add("calls", 0)) > self._answered:
            self._answered = call
            whereabouts = locate(self._trainer, call, is_busy(self._world.device))
            self._board.post(f"answer/{self._world.rank}", asdict(whereabouts))
        return self._verdict.listen()

    def _leave(self, exit_code: int) -> None:
        self._reassure_sentinel(math.inf)
        wait_until(lambda: self._closed.is_set() or self._board.read("left"), 70.0)
        if not self._closed.wait(_LEAVE_SECONDS):
            quit_now(exit_code)

    def _neighbour_died(self) -> bool:
        try:
            process = self._neighbour
            return process is not None and (not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return True

    def _reassure_sentinel(self, limit: float | None = None) -> None:
        if self._sentinel and self._sentinel.stdin:
            with self._sentinel_lock, suppress(OSError, ValueError):
                limit = limit or limit_for(self._pulse.phase, self._settings)
                self._sentinel.stdin.write(f"{limit + _FROZEN_MARGIN_SECONDS}\n".encode())

    def _when(self) -> str:
        phase, step = self._pulse.phase, self._pulse.step
        return "while starting" if phase == "starting" else f"after {step} completed step(s)"


def _neighbour(world: World) -> psutil.Process | None:
    """The next rank on this host. NCCL doesn't notice when it dies, and would wait for the whole limit."""
    here = [member for member in world.members if member.host == world.host]
    other = here[(here.index(world.members[world.rank]) + 1) % len(here)]
    with suppress(psutil.Error):
        # In a container of its own, its number may be another process's here.
        if other.pid != os.getpid() and abs((process := psutil.Process(other.pid)).create_time() - other.started) < 2:
            return process
    return None


def _start_sentinel(world: World) -> subprocess.Popen[bytes]:
    faulthandler.register(_DUMP_SIGNAL, file=2)
    arguments = [str(os.getpid()), f"rank {world.rank} on {world.host}", str(int(_DUMP_SIGNAL))]
    with held_back():
        return subprocess.Popen(
            [sys.executable, "-I", "-S", str(Path(__file__).with_name("sentinel.py")), *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=world.size > 1,  # a lone process may be paused with Ctrl-Z, and its sentinel with it
        )


def _excepthook(kind: Any, error: BaseException, trace: Any) -> None:
    """A user's script would otherwise print the traceback again, on every rank."""
    if (exit_code := getattr(error, "told", None)) is not None:
        quit_now(exit_code)
    sys.__excepthook__(kind, error, trace)
