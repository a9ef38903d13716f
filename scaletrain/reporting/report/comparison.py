"""The table that compares runs: each one's best figure, beside the config keys that differ."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from scaletrain.reporting.console import table
from scaletrain.reporting.metrics.record import Record
from scaletrain.reporting.report.best import best_figures
from scaletrain.reporting.report.runs import Run
from scaletrain.reporting.settings import flattened

ABSENT = "-"
# These say where a run is kept and what it is called, so they differ between any two.
_NAMING_KEYS = ("output_dir", "checkpoint.mirror", "log.wandb.name", "log.wandb.id", "log.mlflow.run_name")
_MOST_ACROSS = 8
_END_CHARACTERS = 30


@dataclass(frozen=True)
class Comparison:
    """Plain text cells, in a row for each run. Runs that are judged by one metric stand together, the best first."""

    runs: list[Run]
    header: list[str]
    rows: list[list[str]]


def compare(runs: Sequence[Run]) -> Comparison:
    """A run whose config can't be read is left out when the keys that differ are chosen."""
    records = best_figures(runs)
    columns = _figure_columns(records)
    columns += _setting_columns([flattened(run.config) for run in runs])
    order = _ranking(records)
    rows = [[cells[index] for _, cells in columns] for index in order]
    return Comparison([runs[index] for index in order], [heading for heading, _ in columns], rows)


def upright(rows: Sequence[Sequence[str]]) -> Sequence[Sequence[str]]:
    """A wide table is turned so that its longer side runs down the page."""
    if len(rows[0]) > max(len(rows), _MOST_ACROSS):
        return list(zip(*rows, strict=True))
    return rows


def as_text(runs: Sequence[Run]) -> str:
    """The comparison for the console."""
    comparison = compare(runs)
    rows = [["run", *comparison.header]]
    for run, cells in zip(comparison.runs, comparison.rows, strict=True):
        rows.append([run.name, *cells])
    return table([[_printable(cell) for cell in row] for row in upright(rows)])


def _printable(text: str) -> str:
    """Line breaks and a terminal's control characters are spelt out. A very long value keeps its two ends."""
    if not text.isprintable():
        text = json.dumps(text)
    if len(text) > 2 * _END_CHARACTERS:
        return f"{text[:_END_CHARACTERS]}...{text[-_END_CHARACTERS:]}"
    return text


def _criterion(record: Record | None) -> str:
    if record is None:
        return ABSENT
    if record.mode == "max":
        return f"highest {record.metric}"
    return f"lowest {record.metric}"


def _ranking(records: Sequence[Record | None]) -> list[int]:
    criteria = [_criterion(record) for record in records]

    def place(index: int) -> tuple[float, float]:
        record = records[index]
        if record is None or record.value is None:
            return math.inf, 0
        group = criteria.index(criteria[index])
        if record.mode == "max":
            return group, -record.value
        return group, record.value

    return sorted(range(len(records)), key=place)


def _figure_columns(records: Sequence[Record | None]) -> list[tuple[str, list[str]]]:
    values = []
    steps = []
    for record in records:
        if record is None or record.value is None:
            values.append("no finite value")
            steps.append(ABSENT)
        else:
            values.append(f"{record.value:.5g}")
            steps.append(f"{record.step:,}")
    criteria = [_criterion(record) for record in records]
    named = set(criteria) - {ABSENT}
    if len(named) == 1:
        return [(named.pop(), values), ("at step", steps)]
    return [("judged by", criteria), ("best", values), ("at step", steps)]


def _setting_columns(configs: Sequence[dict[str, Any]]) -> list[tuple[str, list[str]]]:
    keys = dict.fromkeys(key for config in configs for key in config)
    columns = []
    for key in keys:
        # A section that is null or empty in one run shows as its keys, which that run lacks.
        is_section = any(other.startswith(f"{key}.") for other in keys)
        is_only_section = is_section and all(config.get(key) in (None, {}, []) for config in configs)
        if key in _NAMING_KEYS or is_only_section:
            continue
        exact = [_cell(config, key, rounded=False) for config in configs]
        if len({cell for cell, config in zip(exact, configs, strict=True) if config}) < 2:
            continue
        short = [_cell(config, key, rounded=True) for config in configs]
        if len(set(short)) == len(set(exact)):
            columns.append((key, short))
        else:
            columns.append((key, exact))
    return columns


def _cell(config: dict[str, Any], key: str, rounded: bool) -> str:
    if not config:
        return "no config"
    if key not in config:
        return ABSENT
    value = config[key]
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))  # 1.0 is no other setting than 1
    if isinstance(value, float) and rounded:
        return f"{value:.4g}"
    if isinstance(value, str) and not _looks_like_another_value(value):
        return value
    return json.dumps(value, ensure_ascii=False)


def _looks_like_another_value(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return text in ("", ABSENT) or text != text.strip()
    return True
