"""Passes a run's rows and samples on to its trackers, from a thread, so that none can stop or slow the training."""

import logging
import queue
import threading
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from scaletrain.config.folders import METRICS
from scaletrain.config.schema import Config
from scaletrain.reporting.metrics.history import read_rows
from scaletrain.reporting.sinks import SINKS, Sink

log = logging.getLogger("scaletrain")

_CLOSING_SECONDS = 60.0


class Trackers:
    """A row is sent once it is complete, and what a crash kept from a tracker is sent at the next start."""

    def __init__(self, config: Config, folder: Path, run_id: str, step: int, active: bool) -> None:
        self._channels: list[_Channel] = []
        if not active:
            return
        for name in dict.fromkeys(config.log.trackers):
            earlier = read_rows(folder / METRICS, step - 1)  # one by one, as the tracker takes them
            self._channels.append(_Channel(name, partial(SINKS[name], config, folder, run_id, step), earlier))

    def send(self, row: dict[str, Any]) -> None:
        if not row:
            return
        for channel in self._channels:
            channel.rows.put(row)

    def close(self) -> None:
        channels, self._channels = self._channels, []
        for channel in channels:
            channel.rows.put(None)
        for channel in channels:
            channel.thread.join(_CLOSING_SECONDS)
            if channel.thread.is_alive():
                log.warning(
                    "The tracker %s hasn't finished after %.0f s, and is left behind.", channel.name, _CLOSING_SECONDS
                )


class _Channel:
    def __init__(self, name: str, start: Callable[[], Sink], earlier: Iterable[dict[str, Any]]) -> None:
        self.name = name
        self._earlier = earlier
        self.rows: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._failed = False
        # Started here, since a login may ask questions, and a worker must not be forked in the middle of an import.
        self._sink = self._guarded(start)
        self.thread = threading.Thread(target=self._work, name=f"scaletrain-{name}", daemon=True)
        self.thread.start()

    def _work(self) -> None:
        sink = self._sink
        for row in chain(self._earlier, iter(self.rows.get, None)):
            if sink and sink.next_step <= row["step"]:
                sink.next_step = row["step"] + 1
                self._guarded(sink.log, row)
        if sink:
            self._guarded(sink.close)

    def _guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:
            if not self._failed:
                cause = f"{type(error).__name__}: {error}"
                log.warning(
                    "The tracker %s failed (%s). Training goes on, and %s has every row.", self.name, cause, METRICS
                )
            self._failed = True
            return None
