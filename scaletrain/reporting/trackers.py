"""Passes a run's rows and samples on to its trackers, from a thread, so that none can stop or slow the training."""

import logging
import queue
import threading
from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from scaletrain.config.folders import METRICS
from scaletrain.config.schema import Config
from scaletrain.errors import ScaletrainError, UsageError
from scaletrain.launch.sweeps import is_pruning
from scaletrain.reporting.metrics.history import read_rows
from scaletrain.reporting.sinks.csv import Csv
from scaletrain.reporting.sinks.mlflow import Mlflow
from scaletrain.reporting.sinks.sink import Ending, Sink
from scaletrain.reporting.sinks.tensorboard import TensorBoard
from scaletrain.reporting.sinks.wandb import Wandb

log = logging.getLogger("scaletrain")

SINKS: dict[str, type[Sink]] = {"wandb": Wandb, "mlflow": Mlflow, "tensorboard": TensorBoard, "csv": Csv}
_CLOSING_SECONDS = 60.0


def require_mlflow(config: Config) -> None:
    """Refuse a run that asks for MLflow where it isn't installed, before anything is built."""
    if "mlflow" in config.log.trackers and find_spec("mlflow") is None:
        raise UsageError("log.trackers names mlflow, which isn't installed. Run `pip install mlflow`, or remove it.")


class Trackers:
    """A row is sent once it is complete, and what a crash kept from a tracker is sent at the next start.

    As a context manager, it closes the trackers with the ending that an exception stands for.
    """

    def __init__(self, config: Config, folder: Path, run_id: str, step: int, active: bool) -> None:
        self._folder = folder
        self._builders: dict[str, Callable[[int], Sink]] = {}
        if active:
            self._builders = {name: partial(SINKS[name], config, folder, run_id) for name in config.log.trackers}
        self._channels: list[_Channel] = []
        self._open(step)

    def __enter__(self) -> "Trackers":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception) and not is_pruning(error):
            self.close("failed")
        else:
            self.close("stopped")

    def _open(self, step: int) -> None:
        for name, build in self._builders.items():
            earlier = read_rows(self._folder / METRICS, step - 1)  # one by one, as the tracker takes them
            self._channels.append(_Channel(name, partial(build, step), earlier))

    def send(self, row: dict[str, Any]) -> None:
        if not row:
            return
        for channel in self._channels:
            channel.rows.put(row)

    def restart(self, step: int) -> None:
        """Go on from the earlier `step`, as a resume from it does. The metrics log must end there already."""
        self.close()
        self._open(step)

    def close(self, ending: Ending = "stopped") -> None:
        channels, self._channels = self._channels, []
        for channel in channels:
            channel.ending = ending
            channel.rows.put(None)
        for channel in channels:
            channel.thread.join(_CLOSING_SECONDS)
            if channel.thread.is_alive():
                log.warning(
                    "The tracker %s hasn't finished after %.0f s, and is left behind.", channel.name, _CLOSING_SECONDS
                )


class _Channel:
    def __init__(self, name: str, build: Callable[[], Sink], earlier: Iterable[dict[str, Any]]) -> None:
        self.name = name
        self._earlier = earlier
        self.rows: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self.ending: Ending = "stopped"
        self._failed = False
        # Built here, since a login may ask questions, and a worker must not be forked in the middle of an import.
        self._sink = self._guarded(build)
        self.thread = threading.Thread(target=self._work, name=f"scaletrain-{name}", daemon=True)
        self.thread.start()

    def _work(self) -> None:
        sink = self._sink
        if sink:
            self._guarded(sink.open)
        if self._failed:
            for _ in iter(self.rows.get, None):  # or they would pile up
                pass
            return
        for row in self._earlier:
            self._offer(row)
        for row in iter(self.rows.get, None):
            self._offer(row)
            if self.rows.empty():
                self._guarded(sink.flush)
        self._guarded(sink.flush)
        self._guarded(sink.close, self.ending)

    def _offer(self, row: dict[str, Any]) -> None:
        if self._sink.next_step <= row["step"]:
            self._sink.next_step = row["step"] + 1
            self._guarded(self._sink.log, row)

    def _guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:
            if not self._failed:
                cause = str(error)
                if not isinstance(error, ScaletrainError):
                    cause = f"{type(error).__name__}: {error}"
                log.warning(
                    "The tracker %s failed (%s). Training goes on, and %s has every row.", self.name, cause, METRICS
                )
            self._failed = True
            return None
