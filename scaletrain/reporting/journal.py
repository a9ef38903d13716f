"""A run's metrics, from each update's figures to a row in metrics.jsonl."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scaletrain.cluster.world import World
from scaletrain.errors import explained
from scaletrain.reporting.metrics import Means, combine, fetch
from scaletrain.reporting.pace import FLOPS, Pace, memory_in_use

METRICS = "metrics.jsonl"


_RUNNING_DECAY = 0.98  # for each update, so a running loss reflects about the last fifty
_MOST_UNREAD = 1000  # updates whose metrics are kept on the device


class Journal:
    def __init__(self, folder: Path, world: World, peak_flops: float | None) -> None:
        self._path, self._world, self._peak_flops = folder / METRICS, world, peak_flops
        self._means: dict[str, Means] = {}
        self._facts: dict[str, float] = {}
        # By optimizer, a weight and a weighted sum. Each rank keeps its own share of the sum, so that no step waits.
        self._running: dict[str, tuple[float, float]] = {}
        self._unread: list[tuple[str, Means]] = []  # updates that the running sums still lack
        self.pace = Pace()
        self.last_row: dict[str, Any] = {}

    def note(self, optimizer: str, means: Means, facts: Mapping[str, float]) -> None:
        """Keep an optimizer's latest update for the next row, so that one which updates rarely still shows."""
        self._means[optimizer] = means
        self._facts |= {f"{optimizer}/{name}": value for name, value in facts.items()}
        if math.isfinite(facts["grad_norm"]):
            self._unread.append((optimizer, means))
        if len(self._unread) >= _MOST_UNREAD:
            self._catch_up()

    def _catch_up(self) -> None:
        fetch(means for _, means in self._unread)
        for optimizer, means in self._unread:
            weight, total = self._running.get(optimizer, (0.0, 0.0))
            self._running[optimizer] = _RUNNING_DECAY * weight + 1, _RUNNING_DECAY * total + means.total("loss")
        self._unread = []

    @property
    def unwritten(self) -> bool:
        return bool(self._means)

    def take_loss(self, optimizer: str) -> float | None:
        """The loss of an update since the last call, without writing a row. Every rank must call this."""
        means = self._means.pop(optimizer, None)
        return None if means is None else self._world.sum([means.total("loss")])[0]

    def write(self, step: int, steps_left: int | None) -> dict[str, float | None]:
        self._catch_up()
        totals = {name: means.totals() for name, means in self._means.items()}
        for name in totals.keys() & self._running.keys():
            weight, total = self._running[name]
            totals[name]["loss_running"] = weight / self._world.size, total
        everyone = self._world.collect((totals, self.pace.read(steps_left) | memory_in_use(self._world.device)))

        def row() -> dict[str, float]:
            figures = [theirs for _, theirs in everyone]
            worst = {key: max(own[key] for own in figures) for key in figures[0] if "memory/" in key or "wait" in key}
            metrics = combine([theirs for theirs, _ in everyone]) | self._facts | figures[0] | worst
            if flops := sum(own.get(FLOPS, 0) for own in figures) / metrics["speed/step_seconds"]:
                metrics[FLOPS] = flops
                metrics |= {"speed/mfu": flops / len(figures) / self._peak_flops} if self._peak_flops else {}
            return metrics

        metrics = _storable(self._world.on_main(row))
        self._means, self._facts = {}, {}
        self._put({"step": step, **metrics})
        return metrics

    def state(self) -> dict[str, Any]:
        """Every rank must call this. The shares of the running sums move to rank 0, as they do in a resume."""
        self._catch_up()
        sums = self._world.sum([total for _, total in self._running.values()]) if self._running else []
        running = {
            name: (weight, total) for (name, (weight, _)), total in zip(self._running.items(), sums, strict=True)
        }
        self._share(running)
        return {"running": running, "totals": dict(self.pace.totals)}

    def load(self, state: Mapping[str, Any]) -> None:
        self._share(state.get("running", {}))
        self.pace.totals |= state.get("totals", {})

    def _share(self, running: Mapping[str, tuple[float, float]]) -> None:
        self._running = {
            name: (weight, total if self._world.is_main else 0.0) for name, (weight, total) in running.items()
        }

    def amend(self, step: int, evaluated: Mapping[str, float]) -> dict[str, float | None]:
        """Add to the row of `step`."""
        metrics = _storable(evaluated)
        if self.last_row.get("step") == step:
            self._put(self.last_row | metrics, replacing=len(encode_row(self.last_row)))
        else:
            self._put({"step": step, **metrics})
        return metrics

    def _put(self, row: dict[str, Any], replacing: int = 0) -> None:
        self.last_row = row
        if self._world.is_main:
            with explained(f"write {self._path}"):
                self._path.touch()
                with self._path.open("r+b") as file:
                    file.seek(max(0, file.seek(0, os.SEEK_END) - replacing))
                    file.write(encode_row(row).encode())
                    file.truncate()


def sync_metrics(folder: Path) -> None:
    """Make the rows so far as durable as the checkpoint that follows them."""
    with (folder / METRICS).open("ab") as file:
        os.fsync(file.fileno())


def encode_row(row: Mapping[str, Any]) -> str:
    return json.dumps(row) + "\n"


def _storable(values: Mapping[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in values.items()}  # JSON has no NaN


def rows_up_to(path: Path, step: int) -> list[dict[str, Any]]:
    """The intact rows of a metrics file up to `step`. A crash may have left later or half-written ones."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            if (row := json.loads(line))["step"] <= step:
                rows.append(row)
        except (ValueError, KeyError, TypeError):
            continue
    return rows
