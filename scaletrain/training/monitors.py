"""What follows from evaluations: the best step, early stopping, and cuts of the rate on a plateau."""

import logging
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from scaletrain.config.schema import BestConfig, Config, ScheduleConfig
from scaletrain.errors import UsageError, suggest
from scaletrain.training.updater import Updater

log = logging.getLogger("scaletrain")


@dataclass
class Record:
    metric: str
    mode: str
    value: float | None = None
    step: int | None = None
    stale: int = 0  # evaluations since then

    def title(self) -> dict[str, Any]:
        return {"step": self.step, "metric": self.metric, "mode": self.mode, "value": self.value}

    def improves(self, metrics: Mapping[str, float], step: int, min_delta: float) -> bool:
        if self.metric not in metrics:
            raise UsageError(f"The evaluation records no metric {self.metric!r}. {suggest(self.metric, metrics)}")
        value, sign = metrics[self.metric], 1 if self.mode == "max" else -1
        if better := math.isfinite(value) and (self.value is None or sign * (value - self.value) > min_delta):
            self.value, self.step = value, step
        self.stale = 0 if better else self.stale + 1
        return better


class Monitors:
    def __init__(self, config: Config, updaters: Mapping[str, Updater]) -> None:
        self.judged_step = -1
        self._stopping = config.early_stopping
        self._plateaus = {name: u for name, u in updaters.items() if u.spec.schedule_config.type == "plateau"}
        watched: dict[str, BestConfig | ScheduleConfig | None] = {
            "best": config.checkpoint.best or self._stopping,
            "early stopping": self._stopping,
            **{f"plateau {name}": updater.spec.schedule_config for name, updater in self._plateaus.items()},
        }
        self.records = {name: Record(own.metric, own.mode) for name, own in watched.items() if own}

    @property
    def exhausted(self) -> bool:
        return self._stopping is not None and self.records["early stopping"].stale >= self._stopping.patience

    def judge(self, step: int, metrics: Mapping[str, float], regular: bool) -> bool:
        """Returns whether `step` is the best so far. Only `regular` evaluations change the training."""
        best = "best" in self.records and self.records["best"].improves(metrics, step, 0.0)
        if regular and self._stopping:
            self.records["early stopping"].improves(metrics, step, self._stopping.min_delta)
        for name, updater in self._plateaus.items() if regular else ():
            settings, record = updater.spec.schedule_config, self.records[f"plateau {name}"]
            record.improves(metrics, step, settings.min_delta)
            if record.stale > settings.patience and updater.plateau_factor > settings.min_factor:
                updater.plateau_factor = max(updater.plateau_factor * settings.gamma, settings.min_factor)
                record.stale = 0
                log.info(
                    "%s has stalled, so the rate of %s is cut to %g of its peak.",
                    record.metric,
                    name,
                    updater.plateau_factor,
                )
        self.judged_step = step
        return best

    def state(self) -> dict[str, Any]:
        return {
            "judged_step": self.judged_step,
            "records": {name: asdict(record) for name, record in self.records.items()},
            "factors": {name: updater.plateau_factor for name, updater in self._plateaus.items()},
        }

    def load(self, state: Mapping[str, Any]) -> None:
        """A record of another metric is dropped."""
        self.judged_step = state.get("judged_step", -1)
        for name, record in self.records.items():
            stored = state.get("records", {}).get(name)
            if stored and (stored["metric"], stored["mode"]) == (record.metric, record.mode):
                self.records[name] = Record(**stored)
        for name, updater in self._plateaus.items():
            updater.plateau_factor = state.get("factors", {}).get(name, 1.0)
