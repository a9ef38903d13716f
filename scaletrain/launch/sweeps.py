"""What a run has to know of the wandb sweep or the Optuna study that it is a trial of."""

import os
import sys
from typing import Any, NoReturn

_TRIAL_MARK = "-wandb-"


class Caller:
    """What a sweep has set up in the process that called `st.train`, for the processes that train in its place.

    Attributes:
        current: Set in such a process. It has copies of the caller's objects.
        wandb_run: The run that the caller has open. A copy of it logs to that same run.
    """

    current: "Caller | None" = None

    def __init__(self, uses_wandb: bool) -> None:
        self.wandb_run: Any = None
        if uses_wandb:
            self.wandb_run = open_wandb_run()
        self._wandb_is_disabled = self.wandb_run is not None and self.wandb_run.disabled
        if self._wandb_is_disabled:  # such a run can't be copied
            self.wandb_run = None

    def apply(self) -> None:
        """Call this in the process that trains."""
        Caller.current = self
        if self._wandb_is_disabled:
            os.environ["WANDB_MODE"] = "disabled"


def open_wandb_run() -> Any:
    """The wandb run that the user's code has opened, here or in the caller, or None."""
    if Caller.current and Caller.current.wandb_run:
        return Caller.current.wandb_run
    return getattr(sys.modules.get("wandb"), "run", None)


def wandb_trial() -> str | None:
    """The id of the wandb run that a sweep's agent has chosen for this process's work, if it works for one."""
    if os.environ.get("WANDB_SWEEP_ID"):
        return os.environ.get("WANDB_RUN_ID")
    return None


def new_run_id(token: str) -> str:
    """A trial's run names the trial in its id, so that its checkpoints say whose they are."""
    trial = wandb_trial()
    if trial:
        return f"{token}{_TRIAL_MARK}{trial}"
    return token


def trial_of(run_id: str) -> str | None:
    """The wandb trial that began a run, if one did."""
    return run_id.partition(_TRIAL_MARK)[2] or None


def is_pruning(error: BaseException | None) -> bool:
    """Whether `error` is `optuna.TrialPruned`, which ends a run and is no failure."""
    optuna = sys.modules.get("optuna")
    return optuna is not None and isinstance(error, optuna.TrialPruned)


def raise_pruned(message: str) -> NoReturn:
    """Raise `optuna.TrialPruned`, also on a rank that hasn't used Optuna."""
    import optuna

    raise optuna.TrialPruned(message)
