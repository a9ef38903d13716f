"""`st.Result`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Result:
    """How a run ended. It is the same on every rank."""

    step: int
    metrics: dict[str, Any]  # the last row of metrics.jsonl
    output_dir: Path
    checkpoint: Path
    interrupted: str | None  # what stopped it early: a signal, the stop file, a time limit, `stop`'s reason or "break"
    stopped_early: bool  # by early_stopping
    steps_trained: int = field(default=0, compare=False)  # by this start, so 0 if the run was already at its end
