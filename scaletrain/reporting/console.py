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


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        tqdm.write(("warning: " if warning else "") + record.getMessage(), file=stream)
        stream.flush()


@contextmanager
def console(speaks: bool) -> Iterator[None]:
    """Print the "scaletrain" logger's messages, or silence it on the ranks that would only repeat them."""
    handler, level, propagate = _Handler(), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel((level or logging.INFO) if speaks else logging.ERROR)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


class Progress:
    def __init__(self, first: int, total: int | None, speaks: bool) -> None:
        self._total = total
        self._losses: dict[str, float | None] = {}
        self._machine: list[str] = []
        shown = speaks and sys.stderr.isatty()
        self._bar = tqdm(initial=first, total=total, unit="step", dynamic_ncols=True) if shown else None

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def show(self, step: int, metrics: Mapping[str, Any]) -> None:
        if self._bar is not None:
            self._losses |= {name: value for name, value in metrics.items() if "/loss" in name}
            self._machine = memory_words(metrics) or self._machine
            losses = {name: value for name, value in self._losses.items() if name.endswith(("/loss", "_running"))}
            self._bar.set_postfix_str("  ".join([*_words(losses), *self._machine]), refresh=False)
        elif words := [*_words(metrics), *_pace_words(metrics), *memory_words(metrics)]:
            log.info("step %d%s  %s", step, f"/{self._total}" if self._total else "", "  ".join(words))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _words(metrics: Mapping[str, float | None]) -> list[str]:
    words = []
    for name, value in metrics.items():
        if not name.startswith((*MEASURED, "total/")) and not name.endswith(("/loss_running", "/loss_epoch")):
            running = metrics.get(f"{name}_running")
            shown = _number(value)
            words.append(f"{name} {shown}" + (f" (running {running:.4g})" if running is not None else ""))
    return words


def _number(value: float | None) -> str:
    if value is None:
        return "not finite"
    return str(value) if isinstance(value, int) else f"{value:.4g}"


def _pace_words(metrics: Mapping[str, Any]) -> list[str]:
    if (seconds := metrics.get("speed/step_seconds")) is None:
        return []
    unit = "tokens" if "speed/tokens_per_second" in metrics else "examples"
    waited, left = metrics["time/data_wait_seconds"], metrics.get("time/remaining_seconds")
    words = [f"{1000 * seconds:.0f} ms/step"]
    if waited >= max(0.1 * seconds, _LEAST_WAIT_SECONDS):
        words[0] += f" ({waited / seconds:.0%} waiting for data)"
    words.append(f"{metrics[f'speed/{unit}_per_second']:,.0f} {unit}/s")
    words += [f"MFU {metrics['speed/mfu']:.1%}"] if "speed/mfu" in metrics else []
    return words + ([f"{tqdm.format_interval(left)} left"] if left else [])


def memory_words(metrics: Mapping[str, Any], process: str = "process_rss") -> list[str]:
    names = {"device_peak": "GPU", process: "RSS", "system_used": "RAM"}
    return [
        f"{label} {human_bytes(size)}" for name, label in names.items() if (size := metrics.get(f"memory/{name}_bytes"))
    ]


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]) - 1)]
    return "\n".join("  ".join([*map(str.ljust, row, widths), row[-1]]).rstrip() for row in rows)


def human_bytes(size: float) -> str:
    power = min((len(str(int(size))) - 1) // 3, 4)
    return f"{size / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
