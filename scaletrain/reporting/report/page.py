"""A page about some runs. It loads nothing and runs no script."""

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

from scaletrain.errors import UsageError
from scaletrain.reporting.console import human_bytes
from scaletrain.reporting.metrics.history import read_rows
from scaletrain.reporting.metrics.log import METRICS
from scaletrain.reporting.metrics.starts import STARTS
from scaletrain.reporting.report.charts import Line, chart, smoothed
from scaletrain.reporting.report.titles import optimizers_among, title

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#7f7f7f")
_SECTIONS = {"Throughput": ("speed/", "time/data_wait"), "Memory": ("memory/",)}
_SAMPLES_SHOWN = 4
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
        rows = [row for row in self.rows if name in row]
        return [row["step"] for row in rows], [
            row[name] if type(row[name]) in (int, float) else math.nan for row in rows
        ]

    def marks(self) -> list[tuple[int, str, bool]]:
        return [(now["step"], self.colour, _layout(now) != _layout(then)) for then, now in pairwise(self.starts)]


def page(folders: Sequence[Path]) -> str:
    runs = [_read(folder, colour) for folder, colour in zip(folders, cycle(_COLOURS))]
    names = list(dict.fromkeys(name for run in runs for row in run.rows for name in row if name != "step"))
    optimizers = optimizers_among(names)
    curves = [
        name for name in names if name != "epoch" and not name.startswith(("speed/", "time/", "memory/", "total/"))
    ]
    curves = sorted((name for name in curves if not name.endswith("/loss_running")), key=lambda n: "/loss" not in n)
    groups = {"Curves": curves} | {key: [n for n in names if n.startswith(own)] for key, own in _SECTIONS.items()}
    parts = [_HEAD, f"<title>{escape(', '.join(folder.absolute().name for folder in folders))}</title>"]
    parts += ["<h1>Training report</h1>", _overview(runs, curves, optimizers)]
    for heading, members in filter(lambda group: group[1], groups.items()):
        parts.append(f"<h2>{heading}</h2>")
        if heading == "Curves":
            parts.append(
                "<p>A dotted line marks a resume, and a solid one a resume on another backend, number of ranks or "
                "precision. A training loss is drawn faintly, with the mean around each step on top.</p>"
            )
        parts.append(_grid(_curve(name, runs, optimizers) for name in members))
    if samples := [part for run in runs for part in _samples(run)]:
        parts += ["<h2>Samples</h2>", *samples]
    starts = [
        [run.label, *map(_text, (start["step"], _layout(start), start.get("time", "")))]
        for run in runs
        for start in run.starts
    ]
    parts += ["<h2>Starts</h2>", _table([["run", "from step", "layout", "time"], *starts]), "<h2>Configs</h2>"]
    for run in filter(lambda run: (run.folder / "config.json").is_file(), runs):
        config = escape((run.folder / "config.json").read_text("utf-8", "replace"))
        parts.append(f"<details><summary>{run.label}</summary><pre>{config}</pre></details>")
    return "\n".join([*parts, "</html>\n"])


def _read(folder: Path, colour: str) -> _Run:
    rows = list(read_rows(folder / METRICS, sys.maxsize)) if folder.is_dir() else []
    if not rows:
        raise UsageError(f"{str(folder)!r} holds no {METRICS} with a row in it. Name a run's folder.")
    return _Run(folder, colour, rows, list(read_rows(folder / STARTS, sys.maxsize)))


def _layout(start: dict[str, Any]) -> str:
    return f"{start.get('backend')} on {start.get('ranks')} rank(s), {start.get('precision')}"


def _overview(runs: Sequence[_Run], curves: Sequence[str], optimizers: Sequence[str]) -> str:
    def last(run: _Run, name: str) -> str:
        if not (values := run.series(name)[1]):
            return ""
        if name.endswith("_bytes") and math.isfinite(values[-1]):
            return human_bytes(values[-1])
        return f"{values[-1]:,.0f}" if abs(values[-1]) >= 1000 else f"{values[-1]:.4g}"

    shown = ["step", "epoch", *(name for name in curves if not name.endswith(("/lr", "/grad_norm", "/loss_scale")))]
    shown += [
        "total/examples",
        "total/tokens",
        "time/total_seconds",
        "memory/device_peak_bytes",
        "memory/process_peak_bytes",
    ]
    rows = [[_titled(name, optimizers), *(last(run, name) for run in runs)] for name in shown]
    return _table([["last value", *(run.label for run in runs)], *(row for row in rows if any(row[1:]))])


def _titled(name: str, optimizers: Sequence[str]) -> str:
    """A metric in words. Its key shows under the pointer."""
    return f'<span title="{escape(name)}">{escape(title(name, optimizers))}</span>'


def _curve(name: str, runs: Sequence[_Run], optimizers: Sequence[str]) -> str:
    is_training_loss = name in [f"{optimizer}/loss" for optimizer in optimizers]
    lines = [Line(*run.series(name), run.colour, faint=is_training_loss) for run in runs]
    if is_training_loss:
        lines += [smoothed(line) for line in lines]
    unit = "B" if name.endswith("_bytes") else "s" if name.endswith("_seconds") else "" if "_per_" in name else None
    marks = [mark for run in runs if run.series(name)[0] for mark in run.marks()]
    return _figure(_titled(name, optimizers), _image(chart(lines, marks, unit), "svg+xml", name))


def _samples(run: _Run) -> Iterator[str]:
    by_name: dict[tuple[str, str], list[tuple[int, Path]]] = {}
    for path in sorted(run.folder.glob("samples/*")):
        if (match := re.fullmatch(r"(.+)-(\d{8,})\.(png|txt)", path.name)) and not path.is_symlink():
            by_name.setdefault((match[1], match[3]), []).append((int(match[2]), path))
    for (name, kind), found in by_name.items():
        yield f"<h3>{run.label}: {escape(name)}</h3>"
        figures = []
        for index in sorted({(len(found) - 1) * turn // (_SAMPLES_SHOWN - 1) for turn in range(_SAMPLES_SHOWN)}):
            step, raw = found[index][0], found[index][1].read_bytes()
            body = _image(raw, "png", name) if kind == "png" else f"<pre>\n{escape(raw.decode(errors='replace'))}</pre>"
            figures.append(_figure(f"step {step:,}", body))
        yield _grid(figures)


def _image(raw: bytes, kind: str, name: str) -> str:
    source = f"data:image/{kind};base64,{base64.b64encode(raw).decode()}"
    return f'<img class="{"sample" if kind == "png" else "chart"}" alt="{escape(name)}" src="{source}">'


def _figure(caption: str, body: str) -> str:
    """Both are HTML already."""
    return f"<figure><figcaption>{caption}</figcaption>{body}</figure>"


def _grid(figures: Iterable[str]) -> str:
    return f'<div class="grid">{"".join(figures)}</div>'


def _table(rows: Sequence[Sequence[str]]) -> str:
    """The cells are HTML already."""
    cells = [
        "".join(f"<{tag}>{cell}</{tag}>" for cell in row)
        for tag, row in zip(["th", *["td"] * len(rows)], rows, strict=False)
    ]
    return '<div class="wide"><table>' + "".join(f"<tr>{row}</tr>" for row in cells) + "</table></div>"


def _text(value: Any) -> str:
    return escape(value if isinstance(value, str) else json.dumps(value))
