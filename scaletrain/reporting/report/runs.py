"""What a report reads from the runs' folders."""

import json
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from scaletrain.config.folders import METRICS, STARTS
from scaletrain.config.loading import to_json
from scaletrain.config.schema import Config
from scaletrain.errors import UsageError
from scaletrain.reporting.metrics.history import read_rows
from scaletrain.reporting.report.charts import colours
from scaletrain.reporting.settings import without_secrets
from scaletrain.spikes.record import SpikeRecord, read_record


@dataclass(frozen=True)
class Run:
    """One run in a report.

    Attributes:
        name: Its path from the folder that holds all the runs.
        config: Without secrets. It is empty if the folder has none that can be read.
        best: The content of best.json, if there is one.
    """

    folder: Path
    name: str
    colour: str
    rows: list[dict[str, Any]]
    starts: list[dict[str, Any]]
    config: dict[str, Any]
    best: dict[str, Any]
    spikes: SpikeRecord

    def metric_names(self) -> list[str]:
        """In the order in which they first appear."""
        names: dict[str, None] = {}
        for row in self.rows:
            names |= dict.fromkeys(row)
        return [name for name in names if name != "step"]

    def series(self, name: str) -> tuple[list[int], list[float]]:
        """The steps that logged a metric, and its values. What is not a number becomes NaN."""
        steps = []
        values = []
        for row in self.rows:
            if name not in row:
                continue
            steps.append(row["step"])
            if type(row[name]) in (int, float):
                values.append(row[name])
            else:
                values.append(math.nan)
        return steps, values


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """A folder that is named twice counts once. A run that failed before its first row may stand beside others."""
    distinct = list({folder.resolve(): folder for folder in folders}.values())
    paths = [Path(os.path.abspath(folder)) for folder in distinct]
    common = os.path.commonpath([path.parent for path in paths])
    runs = []
    for folder, path, colour in zip(distinct, paths, colours(len(paths)), strict=True):
        runs.append(_read(folder, str(path.relative_to(common)), colour))
    if not any(run.rows for run in runs):
        raise _no_rows(distinct[0])
    return runs


def _read(folder: Path, name: str, colour: str) -> Run:
    if not folder.is_dir():
        raise _no_rows(folder)
    rows = list(read_rows(folder / METRICS, sys.maxsize))
    starts = list(read_rows(folder / STARTS, sys.maxsize))
    if not rows and not starts:
        raise _no_rows(folder)
    config = without_secrets(_with_defaults(_stored_object(folder / "config.json")))
    best = _stored_object(folder / "best.json")
    return Run(folder, name, colour, rows, starts, config, best, read_record(folder) or SpikeRecord())


def _no_rows(folder: Path) -> UsageError:
    return UsageError(f"{str(folder)!r} holds no {METRICS} with a row in it. Name a run's folder.")


def _stored_object(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged: the curves are worth a report without it."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _with_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    """A key that was added after the run was trained gets its default, which is how that run behaved."""
    try:
        return to_json(Config.model_validate(stored))
    except ValidationError:  # as a later release's is, so it is shown as it was written
        return stored
