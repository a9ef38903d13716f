"""Line charts of a run's metrics, and of a learning rate range test."""

import colorsys
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

_MOST_POINTS = 1000
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#7f7f7f")


@dataclass(frozen=True)
class Line:
    """One run's values of one metric, and how to draw them."""

    steps: Sequence[float]
    values: Sequence[float]
    colour: str
    faint: bool = False


def colours(count: int) -> list[str]:
    """A colour of its own for each of `count` runs."""
    if count <= len(_COLOURS):
        return list(_COLOURS[:count])
    lightness = (0.28, 0.45, 0.62)  # tells neighbouring hues apart
    return [to_hex(colorsys.hls_to_rgb(index / count, lightness[index % 3], 0.75)) for index in range(count)]


def chart(lines: Sequence[Line], marks: Sequence[tuple[int, str, bool]], unit: str | None) -> bytes:
    """An SVG of numbers alone, so users' names stay out of it. A mark is a step, a colour, and whether it is solid."""
    figure = Figure(figsize=(4.6, 2.6))
    figure.subplots_adjust(left=0.17, right=0.97, top=0.95, bottom=0.17)
    axes = figure.subplots()
    for line in lines:
        _draw_line(axes, line)
    for step, colour, solid in marks:
        linestyle = "-" if solid else ":"
        axes.axvline(step, color=colour, linestyle=linestyle, lw=1, alpha=0.7)
    if unit is not None:
        axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
        axes.yaxis.set_major_formatter(EngFormatter(unit))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set_xlabel("step", fontsize=8)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def _draw_line(axes: Axes, line: Line) -> None:
    steps, values = _thinned(np.array(line.steps), np.array(line.values, float))
    alpha = 1.0
    marker = None
    if line.faint:
        alpha = 0.3
    elif len(steps) < 30:
        marker = "o"
    axes.plot(steps, values, color=line.colour, alpha=alpha, lw=1.3, marker=marker, ms=3)


def smoothed(line: Line) -> Line:
    """The mean around each step. A mean of the earlier steps alone would trail a loss that is falling."""
    steps = np.array(line.steps, float)
    values = np.array(line.values, float)
    finite = np.isfinite(values)
    steps = steps[finite]
    values = values[finite]
    if len(steps) < 2:
        return Line(steps.tolist(), values.tolist(), line.colour)
    evenly_spaced = np.linspace(0, len(steps) - 1, _MOST_POINTS).round().astype(int)
    centres = steps[np.unique(evenly_spaced)]
    widest = (steps[-1] - steps[0]) * max(0.02, 2.5 / len(steps))  # two rows on each side, or more
    reach = np.minimum((centres - steps[0]) / 4, widest)  # narrow at first, where a loss bends most
    starts = np.searchsorted(steps, centres - reach)
    ends = np.searchsorted(steps, centres + reach, side="right")
    means = [values[start:end].mean() for start, end in zip(starts, ends, strict=True)]
    return Line(centres.tolist(), means, line.colour)


def _thinned(steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest point of each stretch, so that no spike is lost."""
    if len(steps) <= _MOST_POINTS:
        return steps, values
    stretches = np.array_split(np.arange(len(steps)), _MOST_POINTS // 2)
    extremes = []
    for stretch in stretches:
        extremes.append(stretch[np.argmin(values[stretch])])
        extremes.append(stretch[np.argmax(values[stretch])])
    kept = np.unique(extremes)
    return steps[kept], values[kept]


def draw_range_test(found: dict[str, Any], path: Path) -> None:
    """Save a chart of the loss against the learning rate, as the learning rate finder measured it."""
    rates = [point["lr"] for point in found["curve"]]
    losses = [point["loss"] for point in found["curve"]]
    smoothed_losses = [point["smoothed"] for point in found["curve"]]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(rates, smoothed_losses, color="#0072b2", label="smoothed loss")
    axes.set_ylim(axes.get_ylim())  # the last raw losses would flatten everything else
    axes.plot(rates, losses, color="#0072b2", alpha=0.25, label="loss")
    for key, colour in (("suggestion", "#009e73"), ("minimum", "#d55e00")):
        if found[key]:
            axes.axvline(found[key], color=colour, linestyle="--", label=f"{key}: {found[key]:.2g}")
    axes.set(xscale="log", xlabel=f"learning rate of {found['optimizer']}")
    axes.legend()
    figure.savefig(path)
