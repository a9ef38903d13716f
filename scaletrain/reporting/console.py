"""What rank 0 prints: notes, warnings, and a progress bar on a terminal or plain lines elsewhere."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from scaletrain.reporting.metrics.throughput import MEASURED

log = logging.getLogger("scaletrain")

_LEAST_WAIT_SECONDS = 0.002  # a batch takes about this long to come from a loader worker, so less can't be saved
_BYTE_UNITS = ("B", "kB", "MB", "GB", "TB")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        stream = sys.stdout
        if record.levelno >= logging.WARNING:
            message = f"warning: {message}"
            stream = sys.stderr
        tqdm.write(message, file=stream)
        stream.flush()


@contextmanager
def console(speaks: bool) -> Iterator[None]:
    """Print the "scaletrain" logger's messages, or silence it on the ranks that would only repeat them."""
    handler = _Handler()
    level = log.level
    propagate = log.propagate
    log.addHandler(handler)
    if speaks:
        log.setLevel(level or logging.INFO)
    else:
        log.setLevel(logging.ERROR)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


class Progress:
    """Shows how training advances: as a progress bar on a terminal, and elsewhere as a line for each logged step."""

    def __init__(self, first: int, total: int | None, speaks: bool) -> None:
        self._total = total
        self._losses: dict[str, float | None] = {}
        self._memory: list[str] = []
        self._bar = None
        if speaks and sys.stderr.isatty():
            self._bar = tqdm(initial=first, total=total, unit="step", dynamic_ncols=True)

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def go_back(self, step: int) -> None:
        if self._bar is not None:
            self._bar.update(step - self._bar.n)

    def show(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Show a row of metrics, beside the bar or as a line."""
        if self._bar is not None:
            self._bar.set_postfix_str(self._update_postfix(metrics), refresh=False)
        else:
            self._print_line(step, metrics)

    def _update_postfix(self, metrics: Mapping[str, Any]) -> str:
        """The latest losses and memory figures. Not every row has them all."""
        self._losses |= {name: value for name, value in metrics.items() if "/loss" in name}
        self._memory = memory_words(metrics) or self._memory
        losses = {name: value for name, value in self._losses.items() if name.endswith(("/loss", "_running"))}
        return "  ".join(_metric_words(losses) + self._memory)

    def _print_line(self, step: int, metrics: Mapping[str, Any]) -> None:
        words = _metric_words(metrics) + _throughput_words(metrics) + memory_words(metrics)
        if not words:
            return
        out_of = ""
        if self._total:
            out_of = f"/{self._total}"
        log.info("step %d%s  %s", step, out_of, "  ".join(words))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _metric_words(metrics: Mapping[str, float | None]) -> list[str]:
    words = []
    for name, value in metrics.items():
        if name.startswith((*MEASURED, "total/")) or name.endswith(("/loss_running", "/loss_epoch")):
            continue
        if "/loss_running/" in name or (name.startswith("mixture/") and name.endswith(("/share", "/passes"))):
            continue  # four figures for each source would bury the rest
        text = f"{name} {_number(value)}"
        running = metrics.get(f"{name}_running")
        if running is not None:
            text += f" (running {running:.4g})"
        words.append(text)
    return words


def _number(value: float | None) -> str:
    if value is None:
        return "not finite"
    if isinstance(value, int):
        return str(value)
    return f"{value:.4g}"


def _throughput_words(metrics: Mapping[str, Any]) -> list[str]:
    seconds = metrics.get("speed/step_seconds")
    if seconds is None:
        return []
    step_time = f"{1000 * seconds:.0f} ms/step"
    waited = metrics["time/data_wait_seconds"]
    if waited >= max(0.1 * seconds, _LEAST_WAIT_SECONDS):
        step_time += f" ({waited / seconds:.0%} waiting for data)"
    words = [step_time]
    if "speed/tokens_per_second" in metrics:
        words.append(f"{metrics['speed/tokens_per_second']:,.0f} tokens/s")
    else:
        words.append(f"{metrics['speed/examples_per_second']:,.0f} examples/s")
    if "speed/mfu" in metrics:
        words.append(f"MFU {metrics['speed/mfu']:.1%}")
    remaining = metrics.get("time/remaining_seconds")
    if remaining:
        words.append(f"{tqdm.format_interval(remaining)} left")
    return words


def memory_words(metrics: Mapping[str, Any], process: str = "process_rss") -> list[str]:
    """Such as ["GPU 1.2 GB", "RSS 800.0 MB"]. `process` names the figure that is shown as RSS."""
    labels = {"device_peak": "GPU", process: "RSS", "system_used": "RAM"}
    words = []
    for name, label in labels.items():
        size = metrics.get(f"memory/{name}_bytes")
        if size:
            words.append(f"{label} {human_bytes(size)}")
    return words


def table(rows: Sequence[Sequence[str]]) -> str:
    """The rows as text, in left-aligned columns."""
    widths = []  # the last column needs no padding
    for column in range(len(rows[0]) - 1):
        widths.append(max(len(row[column]) for row in rows))
    lines = []
    for row in rows:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=False)]
        lines.append("  ".join([*padded, row[-1]]).rstrip())
    return "\n".join(lines)


def human_bytes(size: float) -> str:
    """Such as "1.5 GB", in powers of 1,000."""
    digits = len(str(int(size)))
    power = min((digits - 1) // 3, len(_BYTE_UNITS) - 1)
    if power == 0:
        return f"{size:.0f} B"
    return f"{size / 1000**power:.1f} {_BYTE_UNITS[power]}"
