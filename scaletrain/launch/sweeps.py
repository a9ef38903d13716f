"""How a wandb sweep's trial and a pruned Optuna trial show themselves."""

import os
import sys
from typing import NoReturn

_TRIAL_MARK = "-wandb-"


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
