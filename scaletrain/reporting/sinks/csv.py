"""The metrics as a CSV file."""

import csv
import re
from pathlib import Path
from typing import Any

from accelerate.tracking import GeneralTracker

from scaletrain.config.schema import Config
from scaletrain.reporting.sinks.sink import Sink, numbers


class CsvTracker(GeneralTracker):
    """An Accelerate tracker that writes a CSV file, and adds a column whenever a new metric appears."""

    name = "csv"
    requires_logging_directory = True

    def __init__(self, path: Path) -> None:
        self.tracker = path
        super().__init__()
        self._columns: list[str] = []

    def log(self, values: dict[str, Any], step: int | None = None) -> None:
        row = {"step": step, **values}
        new_columns = [name for name in row if name not in self._columns]
        if not new_columns:
            self._write("a", [self._cells(row)])
            return
        padding = ["" for _ in new_columns]
        earlier = [cells + padding for cells in self._written_rows()]
        self._columns += new_columns
        header = [_not_a_formula(name) for name in self._columns]
        self._write("w", [header, *earlier, self._cells(row)])

    def _cells(self, row: dict[str, Any]) -> list[Any]:
        return [row.get(name) for name in self._columns]

    def _written_rows(self) -> list[list[str]]:
        """What this tracker has written, without the header."""
        if not self._columns:
            return []
        with self.tracker.open(newline="", encoding="utf-8") as file:
            return list(csv.reader(file))[1:]

    def _write(self, mode: str, rows: list[list[Any]]) -> None:
        with self.tracker.open(mode, newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)


def _not_a_formula(name: str) -> str:
    """A spreadsheet would run a name that begins like a formula."""
    if re.match(r"[-=+@\t\r]", name):
        return f"'{name}"
    return name


class Csv(Sink):
    """metrics.csv in the run's folder. Each start writes it anew, from the first row on."""

    def __init__(self, config: Config, folder: Path, run_id: str, step: int) -> None:
        super().__init__(config, folder, run_id, step)
        self.tracker = CsvTracker(folder / "metrics.csv")

    def log(self, row: dict[str, Any]) -> None:
        self.tracker.log(numbers(row), step=row["step"])
