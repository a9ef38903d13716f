"""Collects a stack summary from every rank. It goes through the rank status, so it works while collectives hang."""

import threading
import time
from collections.abc import Callable
from dataclasses import asdict

from scaletrain.distributed.device import is_busy
from scaletrain.distributed.world import World
from scaletrain.health.rank_status import RankStatus
from scaletrain.health.stack_summary import StackSummary, locate

ANSWER_SECONDS = 4.0  # a rank that takes longer counts as lost


class StackRequests:
    """Asks all ranks where their training threads are, and answers for the thread that created it."""

    def __init__(self, status: RankStatus, world: World) -> None:
        self._status = status
        self._world = world
        self._training_thread = threading.get_ident()
        self._answered = 0  # the number of the last request that this rank has answered

    def collect(self, while_waiting: Callable[[], object]) -> dict[int, StackSummary] | None:
        """The summaries of the ranks that answer in time. None if another rank has just asked for them.

        `while_waiting` must call `answer`, or this rank's own would be missing.
        """
        if self._status.add(f"callers/{self._answered}") > 1:
            return None
        request = self._status.add("calls")
        answers: dict[int, StackSummary] = {}
        missing = set(range(self._world.size))
        deadline = time.monotonic() + ANSWER_SECONDS
        while missing and time.monotonic() < deadline:
            while_waiting()
            time.sleep(0.2)
            for rank in missing:
                answer = self._status.read(f"answer/{rank}")
                if answer and answer["call"] >= request:
                    answers[rank] = StackSummary(**answer)
            missing -= answers.keys()
        return answers

    def answer(self) -> None:
        """Post this rank's summary, if there is a new request."""
        request = self._status.add("calls", 0)
        if request > self._answered:
            self._answered = request
            summary = locate(self._training_thread, request, is_busy(self._world.device))
            self._status.post(f"answer/{self._world.rank}", asdict(summary))

    def local_stack(self) -> str:
        """The stack trace of this rank's training thread. It needs no store."""
        return locate(self._training_thread, 0).stack
