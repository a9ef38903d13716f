"""starts.jsonl: the step, the layout and the data position of each start of a run."""

from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from scaletrain.config.folders import STARTS
from scaletrain.reporting.metrics.history import read_rows
from scaletrain.reporting.metrics.log import encode_row


def with_this_start(folder: Path, step: int, facts: dict[str, Any]) -> str:
    """The file's new text: with this start's row, and without those of starts from later steps."""
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    rows = [*read_rows(folder / STARTS, step), {"step": step, "time": now, **facts}]
    return "".join(map(encode_row, rows))
