"""Turns a rank's exception, its death or a hang into one error that names the cause, on every rank."""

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

import psutil
import torch.distributed as dist

from scaletrain.config.schema import WatchdogConfig
from scaletrain.distributed.device import is_busy
from scaletrain.distributed.world import World
from scaletrain.errors import ScaletrainError, UsageError
from scaletrain.health.causes import lineage, standing_for
from scaletrain.health.diagnosis import Account, Diagnosis, quit_now, wait_until
from scaletrain.health.rank_status import RankStatus, Unreachable
from scaletrain.health.regrouping import disband, regroup, sever
from scaletrain.health.stack_summary import StackSummary, explain_hang, locate, name_ranks
from scaletrain.launch.signals import held_back, terminated

_TICK_SECONDS = 1.0
_ANSWER_SECONDS = 4.0
_LEAVE_SECONDS = 3.0  # for the training thread to raise by itself, once a dead or hung rank has left
_OWN_ERROR_SECONDS = 0.5  # for it to raise the same error as the first rank, which leaves the groups in step
_CLEANUP_SECONDS = 70.0
_FROZEN_MARGIN_SECONDS = 15.0  # the other ranks get to name a frozen one first
_DUMP_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2)
_LOST_PEER = re.compile(r"gloo|NCCL|Connection (closed|reset)|Broken pipe|pair closure")


def limit_for(phase: str, settings: WatchdogConfig) -> float:
    if settings.seconds is None or phase in ("copying the mirror", "done"):  # a mirror notices a stall by itself
        return math.inf
    longer = {"starting": settings.startup_seconds, "saving": settings.save_seconds, "training": settings.seconds}
    return longer.get(phase) or 3 * settings.seconds


class Watchdog:
    def __init__(self, settings: WatchdogConfig, world: World) -> None:
        self._settings, self._world, self._pulse = settings, world, world.heartbeat
        self._board = RankStatus(world.store("watchdog", own_connection=True) or dist.HashStore())
        self._verdict = Diagnosis(self._board, world)
        self._trainer = threading.get_ident()
        self._raised = False  # by the training thread
        self._out = threading.Event()  # once it has cleaned up
        self._closed = threading.Event()
        self._severing = threading.Lock()
        self._failure: ScaletrainError | None = None  # what this rank raises
        self._shared_error: str | None = None  # one that every rank may have raised by itself
        self._replayed = self._replayed_by_all = 0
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

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._out.set()
        try:
            if self._verdict.account is not None and self._world.size > 1:
                self._part_from_the_others(self._verdict.account)
        finally:
            self._close()
        failure, self._failure = self._failure, None
        if failure is not None and error is not failure and isinstance(error, Exception):
            raise failure  # the cleanup has failed too, for want of the other ranks

    def _part_from_the_others(self, account: Account) -> None:
        with suppress(Unreachable):
            self._board.post("left", True)
        with self._severing:
            shared_error = None if self._pulse.abandoned else self._shared_error
        if account.message is None:
            disband()
        else:
            regroup(self._world, self._board, shared_error)

    def _close(self) -> None:
        self._closed.set()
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
        """Report an exception at once. The other ranks stay until this one has cleaned up, so a save can finish.

        Alone, the exception itself reaches the caller. Several ranks all raise a ScaletrainError with its cause.
        """
        try:
            yield
        except Exception as error:
            self._pulse.beat()
            self._raised = True
            secondhand = self._follows_from_another(error)
            own = self._tell_of(error)
            self._pulse.enter("saving")
            if self._world.size == 1:
                raise
            told = self._verdict.account or own
            if secondhand:
                self._failure = standing_for(told.lineage, told.message or told.summary)
                self._failure.__suppress_context__ = True
            elif isinstance(error, ScaletrainError):
                self._failure, self._shared_error = error, f"{self._pulse.step} {error}"
            else:
                self._failure = standing_for(own.lineage, own.message or own.summary, cause=error)
                self._failure.__cause__ = error
            self._failure.told = told.exit_code  # type: ignore[attr-defined]
            raise self._failure  # noqa: B904

    def _follows_from_another(self, error: Exception) -> bool:
        """Whether `error` only says that some other rank has failed, or has gone."""
        if self._pulse.abandoned:
            return True
        if self._world.size == 1 or isinstance(error, ScaletrainError):
            return False
        if not (isinstance(error, dist.DistError) or _LOST_PEER.search(str(error))):
            return False
        self._investigate("The ranks lost contact", only_losses=True)
        return self._verdict.account is not None

    def _tell_of(self, error: Exception) -> Account:
        world = self._world
        trace = "".join(traceback.format_exception(error))
        cause = f"rank {world.rank} on {world.host} failed {self._when()}: {type(error).__name__}: {error}"
        summary = cause.partition("\n")[0]
        if isinstance(error, ScaletrainError):
            account, shown = Account(summary, error.exit_code, str(error), lineage(error)), f"error: {error}\n"
        else:
            account, shown = Account(summary, 1, cause, lineage(error)), f"{trace}error: {summary}\n"
        if isinstance(error, UsageError) and self._pulse.phase == "starting":
            self._verdict.folder = None  # a start that is refused leaves the folder as it was
        self._verdict.tell(account, trace, shown if world.size > 1 else None)
        error.summary = summary  # type: ignore[attr-defined]
        return account

    def _watch(self) -> None:
        progress, idle, then = None, 0.0, time.monotonic()
        while not self._closed.wait(_TICK_SECONDS):
            now, earlier, progress = time.monotonic(), progress, self._progress()
            # A long gap between ticks means that the whole job was suspended, which is no hang.
            idle = idle + min(now - then, 10 * _TICK_SECONDS) if progress == earlier else 0.0
            then, limit = now, limit_for(self._pulse.phase, self._settings)
            self._reassure_sentinel()
            if self._pulse.phase == "done":
                continue
            with suppress(Unreachable):
                self._attend()
            if self._verdict.account is None and idle >= _LEAVE_SECONDS and self._neighbour_died():
                self._investigate("A rank has died", only_losses=True)
            elif self._verdict.account is None and idle >= limit:
                self._investigate(f"No progress for {idle:.0f} s", may_compile=idle < self._settings.startup_seconds)
            if self._verdict.account is not None:
                self._leave(self._verdict.account)
                return

    def _progress(self) -> tuple[int, int]:
        """This rank's beats and, while streams are replayed, the examples that all ranks have read again."""
        replayed = self._pulse.replayed
        if replayed is not None:
            own = replayed()
            with suppress(Unreachable):
                self._replayed_by_all = self._board.add("replayed", abs(own - self._replayed))
            self._replayed = own
        return self._pulse.beats, self._replayed_by_all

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
        self._verdict.tell(Account(summary), stacks, shown)
        with suppress(Unreachable):
            self._board.post("left", True)

    def _call_roll(self) -> dict[int, StackSummary] | None:
        """None if another rank has just called it."""
        if self._board.add(f"callers/{self._answered}") > 1:
            return None
        call, answers = self._board.add("calls"), dict[int, StackSummary]()
        deadline = time.monotonic() + _ANSWER_SECONDS
        while (missing := set(range(self._world.size)) - answers.keys()) and time.monotonic() < deadline:
            self._attend()
            time.sleep(0.2)
            for rank in missing:
                if (answer := self._board.read(f"answer/{rank}")) and answer["call"] >= call:
                    answers[rank] = StackSummary(**answer)
        return answers

    def _attend(self) -> bool:
        """Answer a roll call, if there is one. Returns whether a failure has been told."""
        if (call := self._board.add("calls", 0)) > self._answered:
            self._answered = call
            whereabouts = locate(self._trainer, call, is_busy(self._world.device))
            self._board.post(f"answer/{self._world.rank}", asdict(whereabouts))
        return self._verdict.listen()

    def _leave(self, account: Account) -> None:
        """Get the training thread out of the run. If it hangs, the process is ended."""
        self._reassure_sentinel(math.inf)
        wait_until(lambda: self._out.is_set() or self._board.read("left"), _CLEANUP_SECONDS)
        if account.message is None:
            came_out = self._out.wait(_LEAVE_SECONDS)
        else:
            self._sever_unless_raised()
            came_out = self._comes_out()
        if not came_out or not self._closed.wait(_CLEANUP_SECONDS):
            quit_now(account.exit_code)

    def _sever_unless_raised(self) -> None:
        self._out.wait(_OWN_ERROR_SECONDS)
        with self._severing:
            if not self._raised and not self._out.is_set():
                self._pulse.abandoned = True
                sever()

    def _comes_out(self) -> bool:
        """A thread that is busy raises at its next collective. A launcher that is ending the job won't wait for it."""
        deadline = time.monotonic() + _LEAVE_SECONDS + limit_for(self._pulse.phase, self._settings)
        while not self._out.wait(_LEAVE_SECONDS):
            if terminated() or time.monotonic() > deadline:
                return False
        return True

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
