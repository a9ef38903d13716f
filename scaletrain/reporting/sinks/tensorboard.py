"""TensorBoard, through Accelerate's tracker."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.tracking import TensorBoardTracker
from PIL import Image

from scaletrain.config.loading import to_json
from scaletrain.config.schema import Config
from scaletrain.reporting.settings import without_secrets
from scaletrain.reporting.sinks.sink import Ending, Sink, numbers


class TensorBoard(Sink):
    """Event files in the run's tensorboard/ folder. A resume purges the steps that it goes back from."""

    def __init__(self, config: Config, folder: Path, run_id: str, step: int) -> None:
        super().__init__(config, folder, run_id, step)
        if any(folder.glob("tensorboard/events.*")):
            self.next_step = step
        self.tracker = TensorBoardTracker("tensorboard", folder, purge_step=self.next_step)
        self.tracker.start()
        settings = without_secrets(to_json(config))
        self.tracker.log({"config": _verbatim(json.dumps(settings, indent=2))}, step=step)

    def log(self, row: dict[str, Any]) -> None:
        values: dict[str, Any] = numbers(row)
        for name, path in self.samples(row):
            if path.suffix == ".png":
                batch_of_one = np.array(Image.open(path))[None]
                self.tracker.log_images({name: batch_of_one}, step=row["step"], dataformats="NHWC")
            else:
                values[name] = _verbatim(path.read_text("utf-8", "replace"))
        self.tracker.log(values, step=row["step"])

    def close(self, ending: Ending) -> None:
        self.tracker.finish()


def _verbatim(text: str) -> str:
    """TensorBoard shows text as Markdown, but an indented block as it is."""
    return re.sub(r"(?m)^", "    ", text)
