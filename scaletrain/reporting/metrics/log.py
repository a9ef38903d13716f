"""A run's metrics, from each update's figures to a row in metrics.jsonl."""

import json
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from scaletrain.config.folders import METRICS
from scaletrain.distributed.world import World
from scaletrain.errors import explained
from scaletrain.reporting.metrics.losses import EPOCH, RUNNING, LossMeans
from scaletrain.reporting.metrics.means import Means, Totals, combine
from scaletrain.reporting.metrics.names import Names
from scaletrain.reporting.metrics.sources import SourceLosses, SourceMeans, SourceTotals
from scaletrain.reporting.metrics.throughput import FLOPS, Throughput, memory_in_use

Figures = dict[str, float]


class _Share(NamedTuple):
    """What a rank sends to rank 0."""

    totals: dict[str, Totals]  # of each optimizer's latest update
    losses: list[float]
    sources: list[SourceTotals]
    machine: Figures


class MetricsLog:
    """Keeps what the steps measure, on the device, until a row is due."""

    def __init__(self, folder: Path, world: World, peak_flops: float | None) -> None:
        self._path = folder / METRICS
        self._world = world
        self._peak_flops = peak_flops
        self._means: dict[str, Means] = {}  # by optimizer, of an update since the last row
        self._facts: dict[str, Figures] = {}
        self._logged: dict[str, float | torch.Tensor] = {}
        self._position: Figures = {}
        self._losses = LossMeans()
        self._sources = SourceLosses()
        self._names = Names()
        # The names in the rows so far, by where they came from.
        self._measured: set[str] = set()
        self._evaluated: set[str] = set()
        self._plain: set[str] = set()
        self.latest: dict[str, Figures] = {}  # by optimizer: the figures of its latest update, as of the last row
        self.throughput = Throughput()
        self.run_figures: Callable[[], Figures] = dict  # such as a mixture's shares
        self.last_row: dict[str, Any] = {}

    def start_step(self, step: int, epoch: int, begins_epoch: bool) -> None:
        """`step` and `epoch` are the completed ones. Rows count both from 1."""
        self._position = {"epoch": epoch + 1}
        self._losses.start_step(step + 1, epoch, begins_epoch)

    def mark(self) -> Callable[[], None]:
        """Returns a function that forgets what has been logged since, for a step that is taken back."""
        logged = dict(self._logged)
        position = self._position

        def go_back() -> None:
            self._logged = logged
            self._position = position

        return go_back

    def note(self, optimizer: str, means: Means, facts: Mapping[str, float], count: float, stepped: bool) -> None:
        """Keep an optimizer's latest update for the next row, so that one which updates rarely still shows."""
        self._means[optimizer] = means
        self._facts[optimizer] = dict(facts)
        self._losses.note(optimizer, means, count, stepped)

    def note_sources(self, optimizer: str, means: SourceMeans, stepped: bool) -> None:
        """Keep that update's loss on each source of a mixture."""
        self._sources.note(optimizer, means, stepped)

    def note_means(self, prefix: str, means: Means) -> None:
        """Keep the means of a pass that is no update for the next row, as "<prefix>/<name>"."""
        self._means[prefix] = means
        self._facts[prefix] = {}

    def log(self, values: Mapping[str, float | torch.Tensor]) -> None:
        """Keep rank 0's `values` for the next row, under their plain names."""
        if self._world.is_main:
            for name, value in values.items():
                if isinstance(value, torch.Tensor):
                    value = value.detach().clone()
                self._logged[name] = value

    def with_loss(self, logged: Mapping[str, Any], loss: torch.Tensor, name: str = "loss") -> dict[str, Any]:
        """What a micro-batch logged, and its `loss` under `name`. Neither replaces the other."""
        return {**self._names.rename_taken([name], logged), name: loss}

    def apart_from(self, taken: Collection[str], logged: Mapping[str, Any]) -> dict[str, Any]:
        """What was `logged`, with another name for each that is `taken`."""
        return self._names.rename_taken(taken, logged)

    @property
    def unwritten(self) -> bool:
        return bool(self._means)

    def take_loss(self, optimizer: str) -> float | None:
        """The loss of an update since the last call, without writing a row. Every rank must call this."""
        means = self._means.pop(optimizer, None)
        if means is None:
            return None
        return self._world.per_loss.sum([means.total("loss")])[0]

    def write(self, step: int, steps_left: int | None) -> dict[str, float | None]:
        """Every rank must call this."""
        everyone = self._collect(steps_left, measure=True)
        updates, of_the_run, plain = self._world.on_main(lambda: self._row(everyone))
        self.latest = self._latest_after(updates)
        self._means = {}
        self._facts = {}
        self._logged = {}
        self._sources.end_row()
        measured = self._position | _flat(updates) | of_the_run
        self._measured |= measured.keys()
        self._plain |= plain.keys()
        metrics = _storable(measured | plain)
        self._put({"step": step, **metrics})
        return metrics

    def _latest_after(self, updates: Mapping[str, Figures]) -> dict[str, Figures]:
        """A rare source's loss stays until there is a newer one, so that it can be watched."""
        latest = dict(self.latest)
        for optimizer, figures in updates.items():
            earlier = self.latest.get(optimizer, {})
            of_sources = {name: earlier[name] for name in earlier if name.startswith(f"{optimizer}/loss/")}
            latest[optimizer] = of_sources | figures
        return latest

    def _collect(self, steps_left: int | None = None, measure: bool = False) -> list[_Share]:
        """All ranks' shares on rank 0, and none elsewhere."""
        losses = self._losses.take_shares()
        sources = self._sources.take_shares()
        totals = {name: means.totals() for name, means in self._means.items()}
        machine: Figures = {}
        if measure:  # last, since the above waits for the device
            machine = self.throughput.read(steps_left) | memory_in_use(self._world.device)
        everyone = self._world.gather_on_main(_Share(totals, losses, sources, machine))
        self._losses.compare_copies([share.losses for share in everyone], self._world.mesh.tensor_size)
        per_loss = self._world.per_loss.pick(everyone)
        self._losses.add([share.losses for share in per_loss])
        self._sources.add([share.sources for share in per_loss])
        return everyone

    def _row(self, everyone: Sequence[_Share]) -> tuple[dict[str, Figures], Figures, Figures]:
        updates = self._updates(everyone)
        of_the_run = self.run_figures() | self._machine([share.machine for share in everyone])
        return updates, of_the_run, self._plain_figures({*_flat(updates), *of_the_run})

    def _plain_figures(self, also_taken: set[str]) -> Figures:
        """What `log` was given, under names that nothing else has."""
        taken = {"step", *self._position, *self._measured, *self._evaluated, *also_taken}
        return self._names.rename_taken(taken, {name: float(value) for name, value in self._logged.items()})

    def _updates(self, everyone: Sequence[_Share]) -> dict[str, Figures]:
        """By optimizer, the figures of its update since the last row."""
        per_loss = self._world.per_loss.pick(everyone)
        updates = {}
        for optimizer in self._means:
            facts = self._facts[optimizer] | self._sources.of(optimizer)
            logged = combine([{optimizer: share.totals[optimizer]} for share in per_loss])
            taken = [f"{optimizer}/{name}" for name in (RUNNING, EPOCH, *facts)]
            ours = {f"{optimizer}/{name}": value for name, value in (self._losses.of(optimizer) | facts).items()}
            updates[optimizer] = self._names.rename_taken(taken, logged) | ours
        return updates

    def _machine(self, everyone: Sequence[Figures]) -> Figures:
        figures = dict(everyone[0])
        for name in figures:
            if "memory/" in name or "wait" in name:
                figures[name] = max(own[name] for own in everyone)
        flops = sum(own.get(FLOPS, 0) for own in everyone) / figures["speed/step_seconds"]
        if flops:
            figures[FLOPS] = flops
        if flops and self._peak_flops:
            figures["speed/mfu"] = flops / len(everyone) / self._peak_flops
        return figures

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this. Rank 0's is the whole state."""
        everyone = self._collect()
        latest = {}
        if everyone:
            latest = self._latest_after(self._updates(everyone))
        names = {"measured": sorted(self._measured), "evaluated": sorted(self._evaluated), "plain": sorted(self._plain)}
        means = self._losses.state() | self._sources.state()
        return means | {"totals": dict(self.throughput.totals), "latest": latest, "names": names}

    def reset(self, manifest: object, state: Mapping[str, Any]) -> list[str]:
        """Drop the figures that wait for a row."""
        self._collect()
        self._means = {}
        self._facts = {}
        self._logged = {}
        return []

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._losses.load(state)
        self._sources.load(state)
        self.throughput.totals |= state.get("totals", {})
        self.latest = dict(state.get("latest", {}))
        names = state.get("names", {})
        self._measured = set(names.get("measured", ()))
        self._evaluated = set(names.get("evaluated", ()))
        self._plain = set(names.get("plain", ()))

    def amend(self, step: int, evaluated: Mapping[str, float]) -> dict[str, float | None]:
        """Add an evaluation's metrics to the row of `step`."""
        metrics = _storable(self._names.rename_taken(self._measured, evaluated))
        if self.last_row.get("step") == step:
            contested = (metrics.keys() & self._plain) - self._evaluated  # step.log gives way to an evaluation
            row = self._names.rename_taken(contested, self.last_row)
            self._put(row | metrics, replacing=len(encode_row(self.last_row)))
        else:
            self._put({"step": step, **metrics})
        self._evaluated |= metrics.keys()
        return metrics

    def add_logged(self, step: int) -> None:
        """Add to the row of `step` what has been logged since it was written. Every rank must call this."""
        plain = self._world.on_main(lambda: self._plain_figures(set()))
        self._logged = {}
        if not plain:
            return
        self._plain |= plain.keys()
        if self.last_row.get("step") == step:
            self._put(self.last_row | _storable(plain), replacing=len(encode_row(self.last_row)))
        else:
            self._put({"step": step, **_storable(plain)})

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


def _flat(updates: Mapping[str, Figures]) -> Figures:
    flat: Figures = {}
    for figures in updates.values():
        flat |= figures
    return flat


def _storable(values: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN, so None stands for what is not finite."""
    storable: dict[str, float | None] = dict(values)
    for name, value in values.items():
        if not math.isfinite(value):
            storable[name] = None
    return storable
