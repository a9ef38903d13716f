"""Accelerate's trackers, each set up to go on with the same run after a resume."""

import csv
import json
import logging
import re
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.tracking import GeneralTracker, TensorBoardTracker, WandBTracker
from PIL import Image

from scaletrain.config.loading import to_json
from scaletrain.config.schema import Config

log = logging.getLogger("scaletrain")

# wandb's offline files are LevelDB logs: blocks of fragments, each fragment behind a header.
_BLOCK_BYTES = 32768
_HEADER_BYTES = 7  # of a fragment, and of the file
_WHOLE = 1  # the kinds of fragment: a whole record, or its first or last part. Middle parts are of kind 3.
_FIRST = 2
_LAST = 4


class Sink(ABC):
    """Sends rows of the metrics log, and their samples, to one experiment tracker.

    Attributes:
        tracker: Accelerate's object for it. A sink without one overrides `close`.
        next_step: The tracker has the rows before this one. Every start offers it all rows from here on.
    """

    tracker: Any
    next_step = 0

    def __init__(self, config: Config, folder: Path, run_id: str, step: int) -> None:
        self.folder = folder

    @abstractmethod
    def log(self, row: dict[str, Any]) -> None: ...

    def close(self) -> None:
        self.tracker.finish()

    def samples(self, row: dict[str, Any]) -> Iterator[tuple[str, Path]]:
        """The name and file of each sample of the row's step."""
        for path in sorted(self.folder.glob(f"samples/*-{row['step']:08d}.*")):
            yield f"samples/{path.stem.rpartition('-')[0]}", path


def _numbers(row: dict[str, Any]) -> dict[str, float]:
    """A row's metrics. The metrics log has None for a value that isn't finite, and trackers want NaN."""
    numbers = {}
    for name, value in row.items():
        if name == "step":
            continue
        if value is None:
            numbers[name] = float("nan")
        else:
            numbers[name] = value
    return numbers


class Wandb(Sink):
    """Weights & Biases, online or offline. Every start of a run logs to the same wandb run."""

    def __init__(self, config: Config, folder: Path, run_id: str, step: int) -> None:
        super().__init__(config, folder, run_id, step)
        import wandb

        self._wandb = wandb
        given = dict(config.log.wandb)
        project = given.pop("project", None)
        settings = {"console": "off", "quiet": True} | given.pop("settings", {})
        options: dict[str, Any] = {
            "id": run_id,
            "name": folder.absolute().name,
            "dir": str(folder),
            "resume": "allow",
            "settings": settings,
        }
        options.update(given)
        self.tracker = WandBTracker(project, **options)
        self.tracker.start()
        self.tracker.store_init_configuration(to_json(config))
        # wandb can't take a step back, so steps that a crash made the run repeat keep their first values.
        self.next_step = _next_wandb_step(self.tracker.run)
        if self.next_step > step + 1:
            log.info("wandb already has the steps up to %d, and gets the ones after it.", self.next_step - 1)

    def log(self, row: dict[str, Any]) -> None:
        values: dict[str, Any] = _numbers(row)
        for name, path in self.samples(row):
            if path.suffix == ".png":
                values[name] = self._wandb.Image(str(path))
            else:
                values[f"{name}_text"] = self._wandb.Table(["text"], [[path.read_text("utf-8", "replace")]])
        self.tracker.log(values, step=row["step"], commit=True)


def _next_wandb_step(run: Any) -> int:
    if not run.offline:
        return run.step
    next_step = 0
    wandb_folder = Path(run.dir).parent.parent
    for file in wandb_folder.glob(f"*/run-{run.id}.wandb"):  # one for each start
        for step in logged_steps(file):
            next_step = max(next_step, step + 1)
    return next_step


def logged_steps(path: Path) -> Iterator[int]:
    """The steps in an offline run's file. The client reads none of it back, and a kill may have cut it short."""
    from wandb.proto.wandb_internal_pb2 import Record

    for body in _leveldb_records(path.read_bytes()):
        record = Record.FromString(body)
        if record.HasField("history"):
            yield record.history.step.num


def _leveldb_records(raw: bytes) -> Iterator[bytes]:
    """The complete records, each joined from its fragments."""
    position = _HEADER_BYTES
    body = b""
    while True:
        left_in_block = -position % _BLOCK_BYTES
        if left_in_block < _HEADER_BYTES:  # padding, since no header fits
            position += left_in_block
        start = position + _HEADER_BYTES
        if start > len(raw):
            return
        _checksum, length, kind = struct.unpack_from("<IHB", raw, position)
        position = start + length
        if position > len(raw):
            return
        if kind in (_WHOLE, _FIRST):
            body = b""
        body += raw[start:position]
        if kind in (_WHOLE, _LAST):
            yield body


class TensorBoard(Sink):
    """Event files in the run's tensorboard/ folder. A resume purges the steps that it goes back from."""

    def __init__(self, config: Config, folder: Path, run_id: str, step: int) -> None:
        super().__init__(config, folder, run_id, step)
        if any(folder.glob("tensorboard/events.*")):
            self.next_step = step
        self.tracker = TensorBoardTracker("tensorboard", folder, purge_step=self.next_step)
        self.tracker.start()
        self.tracker.log({"config": _verbatim(json.dumps(to_json(config), indent=2))}, step=step)

    def log(self, row: dict[str, Any]) -> None:
        values: dict[str, Any] = _numbers(row)
        for name, path in self.samples(row):
            if path.suffix == ".png":
                batch_of_one = np.array(Image.open(path))[None]
                self.tracker.log_images({name: batch_of_one}, step=row["step"], dataformats="NHWC")
            else:
                values[name] = _verbatim(path.read_text("utf-8", "replace"))
        self.tracker.log(values, step=row["step"])


def _verbatim(text: str) -> str:
    """TensorBoard shows text as Markdown, but an indented block as it is."""
    return re.sub(r"(?m)^", "    ", text)


class CsvTracker(GeneralTracker):
    """An Accelerate tracker that writes a CSV file, and adds a column whenever a new metric appears."""

    name = "csv"
    requires_logging_directory = True

    def __init__(self, path: Path) -> None:
        self.tracker = path
        super().__init__()
        self._columns: list[str] = []

    def log(self, values: dict[str, Any], step: int | None = None) -> None:
        row = {"step": step, **values}
        new_columns = [name for name in row if name not in self._columns]
        if not new_columns:
            self._write("a", [self._cells(row)])
            return
        padding = ["" for _ in new_columns]
        earlier = [cells + padding for cells in self._written_rows()]
        self._columns += new_columns
        header = [_not_a_formula(name) for name in self._columns]
        self._write("w", [header, *earlier, self._cells(row)])

    def _cells(self, row: dict[str, Any]) -> list[Any]:
        return [row.get(name) for name in self._columns]

    def _written_rows(self) -> list[list[str]]:
        """What this tracker has written, without the header."""
        if not self._columns:
            return []
        with self.tracker.open(newline="", encoding="utf-8") as file:
            return list(csv.reader(file))[1:]

    def _write(self, mode: str, rows: list[list[Any]]) -> None:
        with self.tracker.open(mode, newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)


def _not_a_formula(name: str) -> str:
    """A spreadsheet would run a name that begins like a formula."""
    if re.match(r"[-=+@\t\r]", name):
        return f"'{name}"
    return name


class Csv(Sink):
    """metrics.csv in the run's folder. Each start writes it anew, from the first row on."""

    def __init__(self, config: Config, folder: Path, run_id: str, step: int) -> None:
        super().__init__(config, folder, run_id, step)
        self.tracker = CsvTracker(folder / "metrics.csv")

    def log(self, row: dict[str, Any]) -> None:
        self.tracker.log(_numbers(row), step=row["step"])


SINKS: dict[str, type[Sink]] = {"wandb": Wandb, "tensorboard": TensorBoard, "csv": Csv}
