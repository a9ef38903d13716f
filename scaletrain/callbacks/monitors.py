"""What follows from a watched metric: the best step, early stopping, and cuts of the rate on a plateau."""

import logging
import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from scaletrain.config.schema import BestConfig, Config, ScheduleConfig
from scaletrain.data.feed import Feed
from scaletrain.data.order import Position
from scaletrain.errors import UsageError, suggest
from scaletrain.optim.updater import Updater
from scaletrain.reporting.metrics.losses import EPOCH, RUNNING
from scaletrain.reporting.metrics.record import Record
from scaletrain.task import overrides
from scaletrain.train_module.module import TrainModule
from scaletrain.train_module.state import TrainState

log = logging.getLogger("scaletrain")

Figures = Mapping[str, float]


class Monitors:
    """Checks the watched metrics on `eval`'s schedule. Without one, those of the training are checked every epoch."""

    def __init__(self, module: TrainModule, state: TrainState, feeds: Mapping[str, Feed]) -> None:
        config = module.config
        updaters = module.updaters
        self._state = state
        self.judged_step = -1
        self._stopping = config.early_stopping
        self._plateaus = {name: updater for name, updater in updaters.items() if _watches_metric(updater)}
        watched: dict[str, BestConfig | ScheduleConfig | None] = {
            "best": config.checkpoint.best or self._stopping,
            "early stopping": self._stopping,
            **{f"plateau {name}": updater.spec.schedule_config for name, updater in self._plateaus.items()},
        }
        self.records = {name: Record(watcher.metric, watcher.mode) for name, watcher in watched.items() if watcher}
        self._optimizers = [name for name in updaters if name == "train" or name not in ("val", *feeds)]
        self._own_evaluation = overrides(module.task, "evaluate")
        self._warned: set[str] = set()
        self._evaluations = config.eval.every_steps, config.eval.every_epochs
        self._checks = self._evaluations
        self._checks_at_start = config.eval.at_start
        self._watches_training = any(self._of_training(record.metric) for record in self.records.values())
        if self._watches_training and not any(self._evaluations):
            self._checks = None, 1
            _warn_of_a_single_epoch(config, feeds["train"])

    def _of_training(self, metric: str) -> bool:
        return metric.partition("/")[0] in self._optimizers

    def check_sources(self, evaluates: bool, needs: str) -> None:
        """Refuse a metric that nothing will record in time. `needs` says what an evaluation takes."""
        losses = " or ".join(repr(f"{name}/{EPOCH}") for name in self._optimizers)
        otherwise = f"For the training loss, watch {losses}."
        for name, record in self.records.items():
            if self._of_training(record.metric):
                continue
            if not evaluates:
                raise UsageError(f"The config watches {record.metric}, but {needs} {otherwise}")
            if name != "best" and not any(self._evaluations):
                raise UsageError(
                    f"Watching {record.metric} needs regular evaluations. Set eval.every_steps or eval.every_epochs. "
                    + otherwise
                )

    @property
    def exhausted(self) -> bool:
        return self._stopping is not None and self.records["early stopping"].stale >= self._stopping.patience

    def checks_training(self) -> bool:
        """Whether the present step still has to be judged by the figures of its row, even if it isn't evaluated."""
        state = self._state
        if not self._watches_training or state.step <= max(self.judged_step, 0):
            return False
        return state.step == state.total_steps or state.is_due(*self._checks)

    def judge(self, trained: Mapping[str, Figures], evaluated: Figures) -> bool:
        """Returns whether the present step is the best so far. Only regular checks change the training.

        Args:
            trained: By optimizer, the figures of its latest update.
        """
        step = self._state.step
        last = step == self._state.total_steps
        regular = self._state.is_due(*self._checks)
        if step == 0:
            regular = regular and self._checks_at_start
        if not self.records or not (regular or last) or step <= self.judged_step:
            return False
        # The evaluation at stop_at_step doesn't count, or stopping there would change the run.
        on_schedule = last or self._state.is_due(*self._evaluations)
        metrics: dict[str, float] = {}
        for figures in trained.values():
            metrics |= figures
        if on_schedule:
            metrics |= evaluated
        due = [name for name in self.records if regular or name == "best"]
        present = [name for name in due if self._is_present(name, metrics, trained, on_schedule)]
        for name in present:
            self._warn_if_not_finite(self.records[name].metric, metrics, step)
        best = "best" in present and self.records["best"].improves(metrics, step, 0.0)
        if self._stopping and "early stopping" in present:
            self.records["early stopping"].improves(metrics, step, self._stopping.min_delta)
        for name, updater in self._plateaus.items():
            if f"plateau {name}" in present:
                _follow_plateau(updater, self.records[f"plateau {name}"], metrics, step)
        self.judged_step = step
        return best

    def _is_present(self, name: str, metrics: Figures, trained: Mapping[str, Figures], evaluated: bool) -> bool:
        """False for a metric that is still to come. One that should have come is an error."""
        metric = self.records[name].metric
        if metric in metrics:
            return True
        if not self._of_training(metric):
            if not evaluated:
                return False
            raise UsageError(f"The evaluation records no metric {metric!r}. {suggest(metric, metrics)}")
        optimizer, _, key = metric.partition("/")
        left_to_evaluate = name == "best" and self._own_evaluation and not evaluated  # ev.log takes any name
        if optimizer not in trained or key in (RUNNING, EPOCH) or left_to_evaluate:
            return False
        raise UsageError(f"The latest update of {optimizer} logged no metric {metric!r}. {suggest(metric, metrics)}")

    def _warn_if_not_finite(self, metric: str, metrics: Figures, step: int) -> None:
        if not math.isfinite(metrics[metric]) and metric not in self._warned:
            self._warned.add(metric)
            kind = "infinite"
            if math.isnan(metrics[metric]):
                kind = "NaN"
            log.warning(
                "step %d: the watched metric %s is %s. Such a value never makes a best checkpoint, and counts as no "
                "improvement for early stopping and for a plateau.",
                step,
                metric,
                kind,
            )

    def state_dict(self) -> dict[str, Any]:
        readings = {name: updater.scheduler.readings for name, updater in self._plateaus.items() if updater.scheduler}
        return {
            "judged_step": self.judged_step,
            "records": {name: asdict(record) for name, record in self.records.items()},
            "factors": {name: updater.plateau_factor for name, updater in self._plateaus.items()},
            "readings": readings,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A record of another metric is dropped."""
        self.judged_step = state.get("judged_step", -1)
        for name, record in self.records.items():
            self.records[name] = Record(record.metric, record.mode)
            stored = state.get("records", {}).get(name)
            if stored and (stored["metric"], stored["mode"]) == (record.metric, record.mode):
                self.records[name] = Record(**stored)
        for name, updater in self._plateaus.items():
            if updater.scheduler:
                updater.scheduler.readings = list(state.get("readings", {}).get(name, ()))
            else:
                updater.plateau_factor = state.get("factors", {}).get(name, 1.0)


def _watches_metric(updater: Updater) -> bool:
    if updater.scheduler:
        return updater.scheduler.recipe.watches_metric
    return updater.spec.schedule_config.type == "plateau"


def _follow_plateau(updater: Updater, record: Record, metrics: Figures, step: int) -> None:
    if updater.scheduler:
        updater.scheduler.readings.append(metrics[record.metric])
        return
    settings = updater.spec.schedule_config
    record.improves(metrics, step, settings.min_delta)
    if record.stale > settings.patience and updater.plateau_factor > settings.min_factor:
        updater.plateau_factor = max(updater.plateau_factor * settings.gamma, settings.min_factor)
        record.stale = 0
        log.info(
            "%s has stalled, so the rate of %s is cut to %g of its peak.",
            record.metric,
            updater.name,
            updater.plateau_factor,
        )


def _warn_of_a_single_epoch(config: Config, feed: Feed) -> None:
    if config.steps is None:
        single = config.epochs == 1
    else:
        length = feed.steps_until(1, Position(0, 0, config.seed))  # None for a stream, which may have no end
        single = length is None or config.steps <= length
    if single:
        log.warning(
            "The watched metric is checked at the end of each epoch, which this run may not reach before its own. "
            "Set eval.every_steps to check it more often."
        )
