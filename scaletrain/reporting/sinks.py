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

_BLOCK_BYTES = 32768  # of wandb's files, which are LevelDB logs


class Sink(ABC):
    tracker: Any
    next_step = 0  # the tracker has the rows before this one

    def __init__(self, config: Config, folder: Path, run_id: str, step: int) -> None:
        self.folder = folder

    @abstractmethod
    def log(self, row: dict[str, Any]) -> None: ...

    def samples(self, row: dict[str, Any]) -> Iterator[tuple[str, Path]]:
        for path in sorted(self.folder.glob(f"samples/*-{row['step']:08d}.*")):
            yield f"samples/{path.stem.rpartition('-')[0]}", path


def _numbers(row: dict[str, Any]) -> dict[str, float]:
    return {name: float("nan") if value is None else value for name, value in row.items() if name != "step"}


class Wandb(Sink):
    def __init__(self, config: Config, folder: Path, run_id: str, step: int) -> None:
        super().__init__(config, folder, run_id, step)
        import wandb

        self._wandb, given = wandb, dict(config.log.wandb)
        options: dict[str, Any] = {"id": run_id, "name": folder.absolute().name, "dir": str(folder), "resume": "allow"}
        options |= {"settings": {"console": "off", "quiet": True} | given.pop("settings", {})}
        self.tracker = WandBTracker(given.pop("project", None), **options | given)
        self.tracker.start()
        self.tracker.store_init_configuration(to_json(config))
        run = self.tracker.run
        files = Path(run.dir).parent.parent.glob(f"*/run-{run.id}.wandb")
        # wandb can't take a step back, so steps that a crash made the run repeat keep their first values.
        self.next_step = (
            max((last + 1 for file in files for last in logged_steps(file)), default=0) if run.offline else run.step
        )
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


def logged_steps(path: Path) -> Iterator[int]:
    """The steps in an offline run's file. The client reads none of it back, and a kill may have cut it short."""
    from wandb.proto.wandb_internal_pb2 import Record

    raw, at, body = path.read_bytes(), 7, b""
    while (at := at + left if (left := -at % _BLOCK_BYTES) < 7 else at) + 7 <= len(raw):
        _, length, kind = struct.unpack_from("<IHB", raw, at)
        if (at := at + 7 + length) > len(raw):
            return
        body = (b"" if kind in (1, 2) else body) + raw[at - length : at]  # 1 is whole; 2, 3 and 4 are its parts
        if kind in (1, 4) and (record := Record.FromString(body)).HasField("history"):
            yield record.history.step.num


class TensorBoard(Sink):
    def __init__(self, config: Config, folder: Path, run_id: str, step: int) -> None:
        super().__init__(config, folder, run_id, step)
        self.next_step = step if any(folder.glob("tensorboard/events.*")) else 0
        self.tracker = TensorBoardTracker("tensorboard", folder, purge_step=self.next_step)
        self.tracker.start()
        self.tracker.log({"config": _verbatim(json.dumps(to_json(config), indent=2))}, step=step)

    def log(self, row: dict[str, Any]) -> None:
        values: dict[str, Any] = _numbers(row)
        for name, path in self.samples(row):
            if path.suffix == ".png":
                self.tracker.log_images({name: np.array(Image.open(path))[None]}, step=row["step"], dataformats="NHWC")
            else:
                values[name] = _verbatim(path.read_text("utf-8", "replace"))
        self.tracker.log(values, step=row["step"])


def _verbatim(text: str) -> str:
    """TensorBoard shows text as Markdown, but an indented block as it is."""
    return re.sub(r"(?m)^", "    ", text)


class CsvTracker(GeneralTracker):
    name = "csv"
    requires_logging_directory = True

    def __init__(self, path: Path) -> None:
        self.tracker = path
        super().__init__()
        self._columns: list[str] = []

    def log(self, values: dict[str, Any], step: int | None = None) -> None:
        row, earlier = {"step": step, **values}, []
        if grown := [name for name in row if name not in self._columns]:
            if self._columns:
                with self.tracker.open(newline="", encoding="utf-8") as file:
                    earlier = [cells + [""] * len(grown) for cells in csv.reader(file)][1:]
            self._columns += grown
            # A spreadsheet would run a name that begins like a formula.
            earlier.insert(0, ["'" * bool(re.match(r"[-=+@\t\r]", name)) + name for name in self._columns])
        with self.tracker.open("w" if grown else "a", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([*earlier, [row.get(name) for name in self._columns]])


class Csv(Sink):
    def __init__(self, config: Config, folder: Path, run_id: str, step: int) -> None:
        super().__init__(config, folder, run_id, step)
        self.tracker = CsvTracker(folder / "metrics.csv")

    def log(self, row: dict[str, Any]) -> None:
        self.tracker.log(_numbers(row), step=row["step"])


SINKS: dict[str, type[Sink]] = {"wandb": Wandb, "tensorboard": TensorBoard, "csv": Csv}
