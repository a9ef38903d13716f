"""Reads the rows that earlier starts logged, one at a time, since a long run's don't fit in memory."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scaletrain.reporting.metrics.log import encode_row


def read_rows(path: Path, last_step: int) -> Iterator[dict[str, Any]]:
    """The intact rows up to `last_step`. A crash may have left later or half-written ones."""
    return (row for row, _ in _rows_and_lines(path, last_step))


def copy_rows(source: Path, target: Path, last_step: int) -> dict[str, Any]:
    """Write the intact rows up to `last_step` to `target`, and return the last."""
    last: dict[str, Any] = {}
    held_back = b""
    with target.open("wb") as file:
        for row, line in _rows_and_lines(source, last_step):
            file.write(held_back)
            last = row
            held_back = line
        if last:
            file.write(encode_row(last).encode())  # an evaluation amends the last row, and goes by this length
    return last


def _rows_and_lines(path: Path, last_step: int) -> Iterator[tuple[dict[str, Any], bytes]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
                wanted = row["step"] <= last_step
            except (ValueError, KeyError, TypeError):
                continue
            if wanted:
                yield row, line
