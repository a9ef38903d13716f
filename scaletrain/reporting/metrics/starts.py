"""starts.jsonl: the step and the layout of each start of a run."""

from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from scaletrain.reporting.metrics.history import read_rows
from scaletrain.reporting.metrics.log import encode_row

STARTS = "starts.jsonl"


def record_start(folder: Path, step: int, layout: dict[str, Any]) -> None:
    """Add this start's row, and drop those of starts from later steps."""
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    rows = [*read_rows(folder / STARTS, step), {"step": step, "time": now, **layout}]
    (folder / STARTS).write_text("".join(map(encode_row, rows)))
