"""What steers a run between its steps: signals and time limits, and what callbacks ask for."""

from dataclasses import dataclass
from typing import Any

from scaletrain.checkpoint.saver import Saver
from scaletrain.distributed.world import World
from scaletrain.launch.stopping import REASONS, Stopping


@dataclass
class Requests:
    """What one rank has asked for, and the others don't know yet."""

    stop_reason: str | None = None
    pruning: str | None = None
    save: bool = False
    evaluation: bool = False


class Control:
    """Decisions that all ranks share. Callbacks read them to know what is due, and the loop to know when to end.

    Attributes:
        interruption: A signal, the stop file or a time limit. The run saves and ends without another evaluation.
        callback_failed: The same, after an exception in a user's callback on any rank.
        stop_reason: From `trainer.stop`. The step's evaluation still runs.
        pruning: The message of an `optuna.TrialPruned` from a callback. The run stops, and all ranks then raise it.
        stopped_early: By `early_stopping`.
        asked_here: This rank's requests, until `agree`.
    """

    def __init__(self, stopping: Stopping, saver: Saver, world: World) -> None:
        self.interruption: str | None = None
        self.callback_failed = False
        self.stop_reason: str | None = None
        self.pruning: str | None = None
        self.stopped_early = False
        self.save_requested = False
        self.evaluation_requested = False
        self.asked_here = Requests()
        self.poll_is_due = True  # at the start and after an evaluation, which may have used up the time
        self.stopping = stopping
        self._saver = saver
        self._world = world

    @property
    def is_cut_short(self) -> bool:
        """Whether nothing but the last save is left to do."""
        return bool(self.interruption) or self.callback_failed

    @property
    def is_ending(self) -> bool:
        is_stopped = self.stop_reason is not None or self.pruning is not None
        return self.is_cut_short or is_stopped or self.stopped_early

    def agree(self, failed_here: bool) -> None:
        """Make every rank's requests, and any failure, known to all. Every rank must call this."""
        asked = self.asked_here
        self.asked_here = Requests()
        stops, prunings, saves, evaluations, failures = self._world.sum(
            [asked.stop_reason is not None, asked.pruning is not None, asked.save, asked.evaluation, failed_here]
        )
        self.save_requested |= saves > 0
        self.evaluation_requested |= evaluations > 0
        self.callback_failed |= failures > 0
        if stops and self.stop_reason is None:
            self.stop_reason = self._first_given(asked.stop_reason)
        if prunings and self.pruning is None:
            self.pruning = self._first_given(asked.pruning)
            self.stop_reason = self.stop_reason or "pruning"

    def _first_given(self, own: str | None) -> str:
        return next(text for text in self._world.all_gather(own) if text is not None)

    def state_dict(self) -> dict[str, Any]:
        """A requested evaluation is still owed if the run ends between the step's save and it."""
        if self.evaluation_requested:
            return {"evaluation": True}
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.evaluation_requested = state.get("evaluation", False)

    def poll(self, evaluating: bool = False) -> str | None:
        """Ask rank 0 now for an interruption, and return it. Every rank must call this."""
        own = self.stopping.poll(self._saver.seconds, evaluating)
        (number,) = self._world.start_broadcast([own]).result()
        self.interruption = REASONS[int(number)]
        self.poll_is_due = False
        return self.interruption
