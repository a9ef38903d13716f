"""Turns a rank's exception, its death or a hang into one error that names the cause, on every rank."""

import math
import re
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch.distributed as dist

from scaletrain.config.schema import WatchdogConfig
from scaletrain.distributed.world import World
from scaletrain.errors import ScaletrainError, UsageError
from scaletrain.health.causes import lineage, standing_for
from scaletrain.health.diagnosis import Diagnosis, FailureReport, quit_now, wait_until
from scaletrain.health.liveness import Neighbour, Sentinel
from scaletrain.health.rank_status import RankStatus, Unreachable
from scaletrain.health.regrouping import disband, regroup, sever
from scaletrain.health.stack_requests import ANSWER_SECONDS, StackRequests
from scaletrain.health.stack_summary import explain_hang, name_ranks
from scaletrain.launch.caller import tell_caller
from scaletrain.launch.signals import terminated
from scaletrain.launch.sweeps import is_pruning

_TICK_SECONDS = 1.0
_LEAVE_SECONDS = 3.0  # for the training thread to raise by itself, once a dead or hung rank has left
_OWN_ERROR_SECONDS = 0.5  # for it to raise the same error as the first rank, which leaves the groups in step
_CLEANUP_SECONDS = 70.0
_LOST_PEER = re.compile(r"gloo|NCCL|Connection (closed|reset)|Broken pipe|pair closure")


def limit_for(phase: str, settings: WatchdogConfig) -> float:
    """The seconds without a heartbeat after which a rank in `phase` counts as hung."""
    if settings.seconds is None or phase in ("copying the mirror", "done"):  # a mirror notices a stall by itself
        return math.inf
    limits = {"starting": settings.startup_seconds, "saving": settings.save_seconds, "training": settings.seconds}
    return limits.get(phase) or 3 * settings.seconds


class Watchdog:
    """A thread beside the training thread, on every rank, for the length of a `with` block.

    Each second it checks the heartbeat, and looks for other ranks' failure reports. After a failure it gets the
    training thread out of its collectives, or else ends the process. Exceptions reach it through `reporting`.
    """

    def __init__(self, settings: WatchdogConfig, world: World) -> None:
        self._settings = settings
        self._world = world
        self._heartbeat = world.heartbeat
        self._status = RankStatus(world.store("watchdog", own_connection=True) or dist.HashStore())
        self._diagnosis = Diagnosis(self._status, world)
        self._stacks = StackRequests(self._status, world)
        self._raised = False  # by the training thread
        self._cleaned_up = threading.Event()  # once the training thread is out of the run
        self._closed = threading.Event()
        self._severing = threading.Lock()
        self._failure: ScaletrainError | None = None  # what this rank raises
        self._shared_error: str | None = None  # one that every rank may have raised by itself
        self._replayed = 0
        self._replayed_by_all = 0
        self._neighbour = Neighbour(world)
        self._sentinel = None
        if settings.seconds:
            self._sentinel = Sentinel(world)
        self._sentinel_lock = threading.Lock()
        # The next tick would be too late for a rank that freezes at once: it would keep the last phase's limit.
        self._heartbeat.on_new_phase = self._extend_sentinel
        self._thread = threading.Thread(target=self._watch, name="scaletrain-watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._cleaned_up.set()
        try:
            if self._diagnosis.report is not None and self._world.size > 1:
                self._leave_process_group(self._diagnosis.report)
        finally:
            self._close()
        failure = self._failure
        self._failure = None
        if failure is not None and error is not failure and isinstance(error, Exception):
            raise failure  # the cleanup has failed too, for want of the other ranks

    def _leave_process_group(self, report: FailureReport) -> None:
        with suppress(Unreachable):
            self._status.post("left", True)
        shared_error = None
        with self._severing:
            if not self._heartbeat.abandoned:
                shared_error = self._shared_error
        if report.message is None:
            disband()
        else:
            regroup(self._world, self._status, shared_error)

    def _close(self) -> None:
        self._closed.set()
        self._thread.join(_TICK_SECONDS)
        self._status.close()
        if self._sentinel:
            self._sentinel.close()

    def keep_failures_in(self, folder: Path) -> None:
        """From here on, write failure reports to failures/ in the run's `folder`."""
        self._diagnosis.folder = folder

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Report an exception at once. The other ranks stay until this one has cleaned up, so a save can finish.

        Alone, the exception itself reaches the caller. Several ranks all raise a ScaletrainError with its cause.
        """
        try:
            yield
        except Exception as error:
            self._heartbeat.beat()
            self._raised = True
            secondhand = self._follows_from_another(error)
            local_report = self._report_exception(error)
            self._heartbeat.enter("saving")
            if self._world.size == 1:
                raise
            first_report = self._diagnosis.report or local_report
            if secondhand:
                self._failure = standing_for(first_report.lineage, first_report.message or first_report.summary)
                self._failure.__suppress_context__ = True
            elif isinstance(error, ScaletrainError):
                self._failure = error
                self._shared_error = f"{self._heartbeat.step} {error}"
            else:
                message = local_report.message or local_report.summary
                self._failure = standing_for(local_report.lineage, message, cause=error)
                self._failure.__cause__ = error
                self._failure.stands_for_cause = True  # type: ignore[attr-defined]
            self._failure.secondhand = secondhand  # type: ignore[attr-defined]
            self._failure.told = first_report.exit_code  # type: ignore[attr-defined]
            raise self._failure  # noqa: B904

    def _follows_from_another(self, error: Exception) -> bool:
        """Whether `error` only says that some other rank has failed, or has gone."""
        if self._heartbeat.abandoned:
            return True
        if self._world.size == 1 or isinstance(error, ScaletrainError):
            return False
        if not (isinstance(error, dist.DistError) or _LOST_PEER.search(str(error))):
            return False
        self._investigate("The ranks lost contact", only_losses=True)
        return self._diagnosis.report is not None

    def _report_exception(self, error: Exception) -> FailureReport:
        world = self._world
        trace = "".join(traceback.format_exception(error))
        cause = f"rank {world.rank} on {world.host} failed {self._when()}: {type(error).__name__}: {error}"
        summary = cause.partition("\n")[0]
        if isinstance(error, ScaletrainError):
            report = FailureReport(summary, error.exit_code, str(error), lineage(error))
            shown = f"error: {error}\n"
        else:
            report = FailureReport(summary, 1, cause, lineage(error))
            shown = f"{trace}error: {summary}\n"
        if isinstance(error, UsageError) and self._heartbeat.phase == "starting":
            self._diagnosis.folder = None  # a start that is refused leaves the folder as it was
        if is_pruning(error):
            self._diagnosis.folder = None
        if world.size == 1 or is_pruning(error):  # the exception itself reaches the caller
            self._diagnosis.publish(report, trace, shown=None)
        else:
            self._diagnosis.publish(report, trace, shown)
        error.summary = summary  # type: ignore[attr-defined]
        return report

    def _watch(self) -> None:
        """The watchdog thread's loop."""
        last_progress = None
        last_tick = time.monotonic()
        idle = 0.0
        while not self._closed.wait(_TICK_SECONDS):
            now = time.monotonic()
            progress = self._progress()
            if progress == last_progress:
                # A long gap between ticks means that the whole job was suspended, which is no hang.
                idle += min(now - last_tick, 10 * _TICK_SECONDS)
            else:
                idle = 0.0
            last_progress = progress
            last_tick = now

            limit = limit_for(self._heartbeat.phase, self._settings)
            self._extend_sentinel()
            if self._heartbeat.phase == "done":
                continue
            with suppress(Unreachable):
                self._answer_other_ranks()
            if self._diagnosis.report is None and idle >= _LEAVE_SECONDS and self._neighbour.died():
                self._investigate("A rank has died", only_losses=True)
            elif self._diagnosis.report is None and idle >= limit:
                self._investigate(f"No progress for {idle:.0f} s", may_compile=idle < self._settings.startup_seconds)
            if self._diagnosis.report is not None:
                self._end_run(self._diagnosis.report)
                return

    def _progress(self) -> tuple[int, int]:
        """This rank's beats and, while streams are replayed, the examples that all ranks have read again."""
        count_replayed = self._heartbeat.replayed
        if count_replayed is not None:
            replayed = count_replayed()
            with suppress(Unreachable):
                self._replayed_by_all = self._status.add("replayed", abs(replayed - self._replayed))
            self._replayed = replayed
        return self._heartbeat.beats, self._replayed_by_all

    def _investigate(self, symptom: str, only_losses: bool = False, may_compile: bool = False) -> None:
        """Collect all ranks' stack summaries, and report what they show.

        With `only_losses`, or with `may_compile` while a rank compiles, only if some rank fails to answer.
        """
        members = self._world.members
        try:
            answers = None
            if not self._diagnosis.poll():
                answers = self._stacks.collect(while_waiting=self._answer_other_ranks)
            if answers is None:  # another rank has reported, or is about to
                wait_until(self._answer_other_ranks, 2 * ANSWER_SECONDS)
                return
            compiling = may_compile and any(answer.compiling for answer in answers.values())
            all_answered = len(answers) == len(members)
            if all_answered and (only_losses or compiling):
                return
            lines, stacks = explain_hang(answers, members, self._world.mesh)
        except Unreachable:
            lines = [f"{name_ranks([0], members)}: no answer, so that host has gone or the link to it is cut"]
            stacks = f"\nStack of rank {self._world.rank}:\n{self._stacks.local_stack()}"
        self._report_findings(symptom, lines, stacks, only_losses)

    def _report_findings(self, symptom: str, lines: list[str], stacks: str, only_losses: bool) -> None:
        heading = f"{symptom} {self._when()}."
        if only_losses:  # the first line names the lost ranks, and where the others are doesn't matter
            summary = "\n  ".join([heading, *lines[:1]])
            shown = f"\nerror: {summary}\nThe same command resumes the run.\n"
        else:
            summary = "\n  ".join([heading, *lines])
            shown = (
                f"{stacks}\nerror: {summary}\nThe same command resumes the run. "
                "If this wait is normal, raise the limit in the config's `watchdog`.\n"
            )
        self._diagnosis.publish(FailureReport(summary), stacks, shown)
        with suppress(Unreachable):
            self._status.post("left", True)

    def _answer_other_ranks(self) -> bool:
        """Answer a request for stacks, if there is one. Returns whether a failure has been reported."""
        self._stacks.answer()
        return self._diagnosis.poll()

    def _end_run(self, report: FailureReport) -> None:
        """Get the training thread out of the run. If it hangs, the process is ended."""
        self._extend_sentinel(math.inf)
        tell_caller("diagnosis", report.summary)
        wait_until(lambda: self._cleaned_up.is_set() or self._status.read("left"), _CLEANUP_SECONDS)
        if report.message is None:
            came_out = self._cleaned_up.wait(_LEAVE_SECONDS)
        else:
            self._sever_unless_raised()
            came_out = self._comes_out()
        if not came_out or not self._closed.wait(_CLEANUP_SECONDS):
            quit_now(report.exit_code)

    def _sever_unless_raised(self) -> None:
        self._cleaned_up.wait(_OWN_ERROR_SECONDS)
        with self._severing:
            if not self._raised and not self._cleaned_up.is_set():
                self._heartbeat.abandoned = True
                sever()

    def _comes_out(self) -> bool:
        """A thread that is busy raises at its next collective. A launcher that is ending the job won't wait for it."""
        deadline = time.monotonic() + _LEAVE_SECONDS + limit_for(self._heartbeat.phase, self._settings)
        while not self._cleaned_up.wait(_LEAVE_SECONDS):
            if terminated() or time.monotonic() > deadline:
                return False
        return True

    def _extend_sentinel(self, limit: float | None = None) -> None:
        """Give this rank `limit` seconds, by default its phase's, before it counts as frozen."""
        if self._sentinel:
            with self._sentinel_lock:
                self._sentinel.extend(limit or limit_for(self._heartbeat.phase, self._settings))

    def _when(self) -> str:
        if self._heartbeat.phase == "starting":
            return "while starting"
        return f"after {self._heartbeat.step} completed step(s)"
