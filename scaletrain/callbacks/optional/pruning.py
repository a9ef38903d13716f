"""`st.OptunaPruning`: lets an Optuna study end a trial that isn't promising."""

from collections.abc import Mapping
from typing import Any

from scaletrain.callback import Callback, Trainer
from scaletrain.errors import UsageError, suggest
from scaletrain.launch.sweeps import Caller


class OptunaPruning(Callback):
    """Reports a metric of each evaluation to an Optuna trial, and raises `optuna.TrialPruned` when its pruner says so.

    It refuses to resume another trial's run, which would be judged as if it had had this trial's values.

    Args:
        trial: The objective's `optuna.Trial`. Rank 0 alone uses it.
        metric: A name that the evaluation records. The study's direction says whether it should fall or rise.
    """

    def __init__(self, trial: Any, metric: str = "val/loss") -> None:
        if not hasattr(trial, "should_prune"):
            raise UsageError(f"OptunaPruning needs the objective's optuna.Trial, not {trial!r}. Pass it from Python.")
        self._trial = trial
        self._metric = metric
        self._owner: str | None = None  # the trial that has trained the run so far

    def on_start(self, trainer: Trainer) -> None:
        import optuna

        if not trainer.is_main:
            return
        if Caller.current and isinstance(self._trial.storage, optuna.storages.InMemoryStorage):
            raise UsageError(
                'With nproc or "micro_batch_size": "auto", other processes train, and their reports can\'t reach a '
                'study in memory. Give it a storage: optuna.create_study(storage="sqlite:///study.db").'
            )
        # The number alone won't do: a study in memory counts from 0 whenever its script is run.
        this_trial = f"trial {self._trial.number}, begun {self._trial.datetime_start}"
        if trainer.step and self._owner != this_trial and not trainer.config.resume_from:
            raise UsageError(
                f"{trainer.config.output_dir} holds the run of {self._owner or 'no trial'}, and trial "
                f"{self._trial.number} would resume it. Give each trial a new output_dir."
            )
        self._owner = this_trial

    def after_evaluation(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        import optuna

        if self._metric not in metrics:
            hint = suggest(self._metric, metrics)
            raise UsageError(f"OptunaPruning: the evaluation records no metric {self._metric!r}. {hint}")
        if not trainer.is_main:
            return
        self._trial.report(metrics[self._metric], trainer.step)
        if self._trial.should_prune():
            raise optuna.TrialPruned(f"{self._metric} is {metrics[self._metric]:.4g} at step {trainer.step}.")

    def state_dict(self) -> dict[str, Any]:
        return {"trial": self._owner}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._owner = state["trial"]
