"""The HTML report on one or more runs: curves, samples, starts and configs. It loads nothing and runs no script."""

import base64
import json
import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import cycle, pairwise
from pathlib import Path
from typing import Any

from scaletrain.config.folders import METRICS, STARTS
from scaletrain.errors import UsageError
from scaletrain.reporting.console import human_bytes
from scaletrain.reporting.metrics.history import read_rows
from scaletrain.reporting.report.charts import Line, chart, smoothed
from scaletrain.reporting.report.titles import optimizers_among, title

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#7f7f7f")
_SECTIONS = {"Throughput": ("speed/", "time/data_wait"), "Memory": ("memory/",)}
_SAMPLES_SHOWN = 4
_SAMPLE_NAME = re.compile(r"(.+)-(\d{8,})\.(png|txt)")
_CURVES_LEGEND = (
    "<p>A dotted line marks a resume, and a solid one a resume on another backend, number of ranks or "
    "precision. A training loss is drawn faintly, with the mean around each step on top.</p>"
)
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff }
body { max-width: 88rem; margin: 0 auto; padding: 1rem }
h2 { border-bottom: 1px solid #ddd; margin-top: 2rem }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(20rem, 100%), 1fr)); gap: 1rem }
figure { margin: 0; min-width: 0 } figcaption { font-weight: 600; overflow-wrap: anywhere }
img { width: 100% } img.sample { image-rendering: pixelated }
.wide { overflow-x: auto } table { border-collapse: collapse }
th, td { text-align: left; padding: .2rem 1.2rem .2rem 0; border-bottom: 1px solid #eee; vertical-align: top }
pre { background: #f5f5f5; padding: .6rem }
pre { white-space: pre-wrap; overflow-wrap: anywhere; max-height: 24rem; overflow: auto }
</style>
"""


@dataclass(frozen=True)
class _Run:
    folder: Path
    colour: str
    rows: list[dict[str, Any]]
    starts: list[dict[str, Any]]

    @property
    def label(self) -> str:
        return f'<span style="color:{self.colour}">&#9632;</span> {escape(str(self.folder))}'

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

    def marks(self) -> list[tuple[int, str, bool]]:
        """For each resume: its step, the run's colour, and whether the layout changed."""
        marks = []
        for previous, start in pairwise(self.starts):
            marks.append((start["step"], self.colour, _layout(start) != _layout(previous)))
        return marks


def page(folders: Sequence[Path]) -> str:
    """The report's HTML, which compares the runs in `folders`."""
    runs = [_read(folder, colour) for folder, colour in zip(folders, cycle(_COLOURS))]
    names = _metric_names(runs)
    optimizers = optimizers_among(names)
    curves = [name for name in names if _is_curve(name)]
    curves.sort(key=lambda name: "/loss" not in name)  # losses first
    run_names = ", ".join(folder.absolute().name for folder in folders)

    parts = [_HEAD, f"<title>{escape(run_names)}</title>", "<h1>Training report</h1>"]
    parts.append(_overview(runs, curves, optimizers))
    if curves:
        parts += ["<h2>Curves</h2>", _CURVES_LEGEND, _charts(curves, runs, optimizers)]
    for heading, prefixes in _SECTIONS.items():
        members = [name for name in names if name.startswith(prefixes)]
        if members:
            parts += [f"<h2>{heading}</h2>", _charts(members, runs, optimizers)]
    samples: list[str] = []
    for run in runs:
        samples += _samples(run)
    if samples:
        parts += ["<h2>Samples</h2>", *samples]
    parts += ["<h2>Starts</h2>", _starts(runs)]
    parts += ["<h2>Configs</h2>", *_configs(runs)]
    parts.append("</html>\n")
    return "\n".join(parts)


def _metric_names(runs: Sequence[_Run]) -> list[str]:
    """In the order in which they first appear."""
    names: dict[str, None] = {}
    for run in runs:
        for row in run.rows:
            names |= dict.fromkeys(row)
    return [name for name in names if name != "step"]


def _is_curve(name: str) -> bool:
    """Whether a metric belongs in the section on training and validation curves."""
    if name == "epoch" or "/loss_running" in name:
        return False
    return not name.startswith(("speed/", "time/", "memory/", "total/"))


def _starts(runs: Sequence[_Run]) -> str:
    rows = []
    for run in runs:
        for start in run.starts:
            rows.append([run.label, _text(start["step"]), _text(_layout(start)), _text(start.get("time", ""))])
    return _table(["run", "from step", "layout", "time"], rows)


def _configs(runs: Sequence[_Run]) -> Iterator[str]:
    for run in runs:
        path = run.folder / "config.json"
        if path.is_file():
            config = escape(path.read_text("utf-8", "replace"))
            yield f"<details><summary>{run.label}</summary><pre>{config}</pre></details>"


def _read(folder: Path, colour: str) -> _Run:
    rows = []
    if folder.is_dir():
        rows = list(read_rows(folder / METRICS, sys.maxsize))
    if not rows:
        raise UsageError(f"{str(folder)!r} holds no {METRICS} with a row in it. Name a run's folder.")
    return _Run(folder, colour, rows, list(read_rows(folder / STARTS, sys.maxsize)))


def _layout(start: dict[str, Any]) -> str:
    return f"{start.get('backend')} on {start.get('ranks')} rank(s), {start.get('precision')}"


def _overview(runs: Sequence[_Run], curves: Sequence[str], optimizers: Sequence[str]) -> str:
    """A table of each run's last values."""
    shown = ["step", "epoch"]
    shown += [name for name in curves if not name.endswith(("/lr", "/grad_norm", "/loss_scale"))]
    shown += [
        "total/examples",
        "total/tokens",
        "time/total_seconds",
        "memory/device_peak_bytes",
        "memory/process_peak_bytes",
    ]
    rows = []
    for name in shown:
        values = [_last_value(run, name) for run in runs]
        if any(values):
            rows.append([_titled(name, optimizers), *values])
    labels = [run.label for run in runs]
    return _table(["last value", *labels], rows)


def _last_value(run: _Run, name: str) -> str:
    _, values = run.series(name)
    if not values:
        return ""
    last = values[-1]
    if name.endswith("_bytes") and math.isfinite(last):
        return human_bytes(last)
    if abs(last) >= 1000:
        return f"{last:,.0f}"
    return f"{last:.4g}"


def _titled(name: str, optimizers: Sequence[str]) -> str:
    """A metric in words. Its key shows under the pointer."""
    return f'<span title="{escape(name)}">{escape(title(name, optimizers))}</span>'


def _charts(names: Sequence[str], runs: Sequence[_Run], optimizers: Sequence[str]) -> str:
    return _grid(_curve(name, runs, optimizers) for name in names)


def _curve(name: str, runs: Sequence[_Run], optimizers: Sequence[str]) -> str:
    is_training_loss = f"{name}/".startswith(tuple(f"{optimizer}/loss/" for optimizer in optimizers))
    lines = []
    marks = []
    for run in runs:
        steps, values = run.series(name)
        lines.append(Line(steps, values, run.colour, faint=is_training_loss))
        if steps:
            marks += run.marks()
    if is_training_loss:
        lines += [smoothed(line) for line in lines]
    svg = chart(lines, marks, _unit(name))
    return _figure(_titled(name, optimizers), _image(svg, "svg+xml", "chart", name))


def _unit(name: str) -> str | None:
    """The unit on a metric's axis. A rate has an empty one, which still gives it prefixes such as k and M."""
    if name.endswith("_bytes"):
        return "B"
    if name.endswith("_seconds"):
        return "s"
    if "_per_" in name:
        return ""
    return None


def _samples(run: _Run) -> Iterator[str]:
    """For each name, a heading and a few samples, evenly spaced from the first to the last."""
    for (name, extension), found in _sample_files(run.folder).items():
        yield f"<h3>{run.label}: {escape(name)}</h3>"
        last = len(found) - 1
        shown = {last * turn // (_SAMPLES_SHOWN - 1) for turn in range(_SAMPLES_SHOWN)}
        figures = []
        for index in sorted(shown):
            step, path = found[index]
            raw = path.read_bytes()
            if extension == "png":
                body = _image(raw, "png", "sample", name)
            else:
                body = f"<pre>\n{escape(raw.decode(errors='replace'))}</pre>"
            figures.append(_figure(f"step {step:,}", body))
        yield _grid(figures)


def _sample_files(folder: Path) -> dict[tuple[str, str], list[tuple[int, Path]]]:
    """The step and file of each sample, by name and extension."""
    files: dict[tuple[str, str], list[tuple[int, Path]]] = {}
    for path in sorted(folder.glob("samples/*")):
        match = _SAMPLE_NAME.fullmatch(path.name)
        if match and not path.is_symlink():
            name, step, extension = match.groups()
            files.setdefault((name, extension), []).append((int(step), path))
    return files


def _image(raw: bytes, media_type: str, css_class: str, name: str) -> str:
    source = f"data:image/{media_type};base64,{base64.b64encode(raw).decode()}"
    return f'<img class="{css_class}" alt="{escape(name)}" src="{source}">'


def _figure(caption: str, body: str) -> str:
    """Both are HTML already."""
    return f"<figure><figcaption>{caption}</figcaption>{body}</figure>"


def _grid(figures: Iterable[str]) -> str:
    return f'<div class="grid">{"".join(figures)}</div>'


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The cells are HTML already."""
    body = "".join(_table_row("td", row) for row in rows)
    return f'<div class="wide"><table>{_table_row("th", header)}{body}</table></div>'


def _table_row(tag: str, cells: Sequence[str]) -> str:
    content = "".join(f"<{tag}>{cell}</{tag}>" for cell in cells)
    return f"<tr>{content}</tr>"


def _text(value: Any) -> str:
    if isinstance(value, str):
        return escape(value)
    return escape(json.dumps(value))
