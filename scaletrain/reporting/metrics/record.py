"""The best value of a watched metric so far."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass
class Record:
    """A metric's best value and its step. `mode` is "min" or "max"."""

    metric: str
    mode: str
    value: float | None = None
    step: int | None = None
    stale: int = 0  # checks since then

    def title(self) -> dict[str, Any]:
        """As best.json has it."""
        return {"step": self.step, "metric": self.metric, "mode": self.mode, "value": self.value}

    def improves(self, metrics: Mapping[str, float], step: int, min_delta: float) -> bool:
        """Count one check, and return whether it has set a new record."""
        value = metrics[self.metric]
        if not self._is_beaten_by(value, min_delta):
            self.stale += 1
            return False
        self.value = value
        self.step = step
        self.stale = 0
        return True

    def _is_beaten_by(self, value: float, min_delta: float) -> bool:
        if not math.isfinite(value):
            return False
        if self.value is None:
            return True
        if self.mode == "max":
            return value - self.value > min_delta
        return self.value - value > min_delta
