"""The HTML report on one or more runs: curves, samples, starts and configs. It loads nothing and runs no script."""

import base64
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from itertools import pairwise
from pathlib import Path
from typing import Any

from scaletrain.config.sections.parallel import ranks_in_words
from scaletrain.reporting.console import human_bytes
from scaletrain.reporting.metrics.throughput import MEASURED
from scaletrain.reporting.report.best import RULE
from scaletrain.reporting.report.charts import Line, chart, smoothed
from scaletrain.reporting.report.comparison import ABSENT, compare, upright
from scaletrain.reporting.report.runs import Run
from scaletrain.reporting.report.titles import optimizers_among, title
from scaletrain.spikes import guard
from scaletrain.spikes.record import Rollback, Skip

_SECTIONS = {"Throughput": ("speed/", "time/data_wait"), "Memory": ("memory/",)}
_SAMPLES_SHOWN = 4
_SAMPLE_NAME = re.compile(r"(.+)-(\d{8,})\.(png|txt)")
_CURVES_LEGEND = (
    "<p>A dotted line marks a resume or a rollback, and a solid one a resume on another backend, number of ranks or "
    "precision. A training loss is drawn faintly, with the mean around each step on top.</p>"
)
_COMPARISON_LEGEND = (
    f"<p>{RULE} Beside that are the config keys that differ, with {ABSENT} where a run doesn't have one.</p>"
)
_SPIKES_LEGEND = "<p><code>scaletrain preview RUN --step N</code> prints the examples of a step.</p>"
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
.wide { overflow-x: auto } table { border-collapse: collapse } .run { white-space: nowrap }
td { max-width: 32rem; overflow-wrap: break-word } tr:hover { background: #f5f5f5 }
th, td { text-align: left; padding: .2rem 1.2rem .2rem 0; border-bottom: 1px solid #eee; vertical-align: top }
pre { background: #f5f5f5; padding: .6rem }
pre { white-space: pre-wrap; overflow-wrap: anywhere; max-height: 24rem; overflow: auto }
</style>
"""


def page(runs: Sequence[Run]) -> str:
    """The report's HTML."""
    names = list(dict.fromkeys(name for run in runs for name in run.metric_names()))
    optimizers = optimizers_among(names)
    curves = [name for name in names if _is_curve(name)]
    curves.sort(key=lambda name: "/loss" not in name)  # losses first
    run_names = ", ".join(run.name for run in runs)

    parts = [_HEAD, f"<title>{escape(run_names)}</title>", "<h1>Training report</h1>"]
    if len(runs) > 1:
        parts += ["<h2>Comparison</h2>", _comparison(runs), _COMPARISON_LEGEND, "<h2>Last values</h2>"]
    parts.append(_overview(runs, curves, optimizers))
    if not all(run.spikes.is_empty for run in runs):
        parts += ["<h2>Loss spikes</h2>", _spikes(runs), _SPIKES_LEGEND]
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


def _label(run: Run) -> str:
    square = f'<span style="color:{run.colour}">&#9632;</span>'
    return f'<span class="run" title="{escape(str(run.folder))}">{square} {escape(run.name)}</span>'


def _comparison(runs: Sequence[Run]) -> str:
    comparison = compare(runs)
    table = [["run", *map(escape, comparison.header)]]
    for run, cells in zip(comparison.runs, comparison.rows, strict=True):
        table.append([_label(run), *map(escape, cells)])
    header, *rows = upright(table)
    return _table(header, rows)


def _is_curve(name: str) -> bool:
    """Whether a metric belongs in the section on training and validation curves."""
    if name == "epoch" or "/loss_running" in name:
        return False
    return not name.startswith((*MEASURED, "total/", guard.PREFIX))


def _starts(runs: Sequence[Run]) -> str:
    rows = []
    for run in runs:
        for start in run.starts:
            rows.append([_label(run), _text(start["step"]), _text(_layout(start)), _text(start.get("time", ""))])
    return _table(["run", "from step", "layout", "time"], rows)


def _spikes(runs: Sequence[Run]) -> str:
    rows = []
    for run in runs:
        events: list[Skip | Rollback] = [*run.spikes.skips, *run.spikes.rollbacks]
        for event in sorted(events, key=lambda event: event.step):
            rows.append([_label(run), *map(_text, (event.step, event.optimizer, event.cause, event.action()))])
    return _table(["run", "step", "optimizer", "cause", "what the run did"], rows)


def _configs(runs: Sequence[Run]) -> Iterator[str]:
    for run in runs:
        if run.config:
            config = escape(json.dumps(run.config, indent=2, ensure_ascii=False))
            yield f"<details><summary>{_label(run)}</summary><pre>{config}</pre></details>"


def _resume_marks(run: Run) -> list[tuple[int, str, bool]]:
    """For each resume: its step, the run's colour, and whether the layout changed."""
    marks = []
    for previous, start in pairwise(run.starts):
        marks.append((start["step"], run.colour, _layout(start) != _layout(previous)))
    return marks


def _layout(start: dict[str, Any]) -> str:
    ranks = ranks_in_words(start.get("ranks", 0), start.get("context", 1), start.get("tensor", 1))
    return f"{start.get('backend')} on {ranks}, {start.get('precision')}"


def _overview(runs: Sequence[Run], curves: Sequence[str], optimizers: Sequence[str]) -> str:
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
    labels = [_label(run) for run in runs]
    header, *body = upright([["last value", *labels], *rows])
    return _table(header, body)


def _last_value(run: Run, name: str) -> str:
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


def _charts(names: Sequence[str], runs: Sequence[Run], optimizers: Sequence[str]) -> str:
    return _grid(_curve(name, runs, optimizers) for name in names)


def _curve(name: str, runs: Sequence[Run], optimizers: Sequence[str]) -> str:
    is_training_loss = f"{name}/".startswith(tuple(f"{optimizer}/loss/" for optimizer in optimizers))
    lines = []
    marks = []
    for run in runs:
        steps, values = run.series(name)
        lines.append(Line(steps, values, run.colour, faint=is_training_loss))
        if steps:
            marks += _resume_marks(run)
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


def _samples(run: Run) -> Iterator[str]:
    """For each name, a heading and a few samples, evenly spaced from the first to the last."""
    for (name, extension), found in _sample_files(run.folder).items():
        yield f"<h3>{_label(run)}: {escape(name)}</h3>"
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
