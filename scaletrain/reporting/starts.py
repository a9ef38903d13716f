"""starts.jsonl: the step and the layout of each start of a run."""

from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from scaletrain.reporting.journal import encode_row, rows_up_to

STARTS = "starts.jsonl"


def record_start(folder: Path, step: int, layout: dict[str, Any]) -> None:
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    rows = [*rows_up_to(folder / STARTS, step), {"step": step, "time": now, **layout}]
    (folder / STARTS).write_text("".join(map(encode_row, rows)))
