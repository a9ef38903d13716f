"""What rank 0 prints: notes, warnings, and a progress bar on a terminal or plain lines elsewhere."""

import logging
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from tqdm import tqdm

log = logging.getLogger("scaletrain")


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
    def __init__(self, first: int, total: int, speaks: bool) -> None:
        self._total, self._since = total, (first, time.monotonic())
        self._losses: dict[str, float | None] = {}
        shown = speaks and sys.stderr.isatty()
        self._bar = tqdm(initial=first, total=total, unit="step", dynamic_ncols=True) if shown else None

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def show(self, step: int, metrics: Mapping[str, float | None]) -> None:
        if self._bar is not None:
            self._losses |= {name: value for name, value in metrics.items() if name.endswith("/loss")}
            self._bar.set_postfix_str(_words(self._losses), refresh=False)
            return
        (then_step, then), now = self._since, time.monotonic()
        self._since = step, now
        pace = f"  {1000 * (now - then) / (step - then_step):.0f} ms/step" if step > then_step else ""
        if metrics or pace:
            log.info("step %d/%d  %s%s", step, self._total, _words(metrics), pace)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _words(metrics: Mapping[str, float | None]) -> str:
    return "  ".join(f"{name} {'not finite' if value is None else f'{value:.4g}'}" for name, value in metrics.items())


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]) - 1)]
    return "\n".join("  ".join([*map(str.ljust, row, widths), row[-1]]).rstrip() for row in rows)


def human_bytes(size: float) -> str:
    power = min((len(str(int(size))) - 1) // 3, 4)
    return f"{size / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
