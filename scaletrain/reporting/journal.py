"""A run's metrics, from each update's figures to a row in metrics.jsonl."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scaletrain.cluster.world import World
from scaletrain.errors import explained
from scaletrain.reporting.metrics import Means, reduce_means

METRICS = "metrics.jsonl"


class Journal:
    def __init__(self, folder: Path, world: World) -> None:
        self._path, self._world = folder / METRICS, world
        self._means: dict[str, Means] = {}
        self._facts: dict[str, float] = {}
        self.last_row: dict[str, Any] = {}

    def note(self, optimizer: str, means: Means, facts: Mapping[str, float]) -> None:
        """Keep an optimizer's latest update for the next row, so that one which updates rarely still shows."""
        self._means[optimizer] = means
        self._facts |= {f"{optimizer}/{name}": value for name, value in facts.items()}

    @property
    def unwritten(self) -> bool:
        return bool(self._means)

    def write(self, step: int) -> dict[str, float | None]:
        metrics = _storable(reduce_means(self._means, self._world) | self._facts)
        self._means, self._facts = {}, {}
        self._put({"step": step, **metrics})
        return metrics

    def amend(self, step: int, evaluated: Mapping[str, float]) -> dict[str, float | None]:
        """Add to the row of `step`."""
        metrics = _storable(evaluated)
        if self.last_row.get("step") == step:
            self._put(self.last_row | metrics, replacing=len(encode_row(self.last_row)))
        else:
            self._put({"step": step, **metrics})
        return metrics

    def _put(self, row: dict[str, Any], replacing: int = 0) -> None:
        self.last_row = row
        if self._world.is_main:
            with explained(f"write {self._path}"):
                self._path.touch()
                with self._path.open("r+b") as file:
                    file.seek(max(0, file.seek(0, os.SEEK_END) - replacing))
                    file.write(encode_row(row).encode())
                    file.truncate()


def sync_metrics(folder: Path) -> None:
    """Make the rows so far as durable as the checkpoint that follows them."""
    with (folder / METRICS).open("ab") as file:
        os.fsync(file.fileno())


def encode_row(row: Mapping[str, Any]) -> str:
    return json.dumps(row) + "\n"


def _storable(values: Mapping[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in values.items()}  # JSON has no NaN


def rows_up_to(path: Path, step: int) -> list[dict[str, Any]]:
    """The intact rows of a metrics file up to `step`. A crash may have left later or half-written ones."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            if (row := json.loads(line))["step"] <= step:
                rows.append(row)
        except (ValueError, KeyError, TypeError):
            continue
    return rows
