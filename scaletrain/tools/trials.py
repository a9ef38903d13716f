"""The short runs that `verify` makes of a task, and how far two of them end apart."""

import json
import math
import random
import statistics
from collections.abc import Callable
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

import numpy as np
import torch

from scaletrain.backends.optimizers.methods import is_elementwise
from scaletrain.checkpoint.folder.store import open_newest
from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.config.folders import METRICS
from scaletrain.config.loading import given_values, load_config
from scaletrain.config.schema import Config
from scaletrain.launch.subprocesses import Note, run_in_subprocesses
from scaletrain.seeds import seed_all
from scaletrain.task import Context, Task, overrides
from scaletrain.tools.automatic import train
from scaletrain.torch_internals import BatchNormBase, tree_map_only
from scaletrain.trainer.tasks import build_task

_SYNCED = "synchronised BatchNorm"  # a note
_NUDGE = 1 + 2**-21
_CHUNK = 2**22  # values that are compared at a time


class Trials:
    """Named runs of one task, each in subprocesses and with an output folder under `folder`."""

    def __init__(self, config: Config, task: Task | type[Task] | None, folder: Path, steps: int, nproc: int) -> None:
        """`nproc` counts the data-parallel ranks. A run has the config's `parallel` only if it is given that again."""
        self._task = task
        self._folder = folder
        self._steps = steps
        self._nproc = nproc
        self._synced = config.sync_batchnorm  # its statistics are those of all ranks' micro-batches
        self._batch = config.batch_size
        self._micro = math.ceil(config.batch_size / nproc)
        if isinstance(config.micro_batch_size, int):
            self._micro = config.micro_batch_size
        self._base = given_values(config) | {
            "backend": "ddp",
            "parallel": {},
            "micro_batch_size": self._micro,
            "stop_at_step": steps,
            "log": {"every_steps": 1},
            "checkpoint": {"keep": 1},
            "resume_from": None,
            "max_minutes": None,
            "early_stopping": None,
            "profile": [],
            "eval": given_values(config.eval) | {"max_examples": self._micro, "at_start": False},
        }
        self._folders: dict[str, Path] = {}

    def save_first_weights(self) -> None:
        """A run that stops before its first step. `compare` measures from it how far the weights moved."""
        self.run("start", max_minutes=1e-9)

    def run_reference(self) -> tuple[str, list[str]]:
        """Make the run that others are compared with, twice. Returns its name, and its notes.

        It is one process's, unless synchronised BatchNorm makes the training depend on the number of ranks.
        """
        name = "one process"
        nproc = 1
        if self._synced:
            name = f"ddp on {self._nproc}"
            nproc = self._nproc
        notes = self.run(name, nproc)
        if _SYNCED in notes and not self._synced:  # by the model's own layers
            self._synced = True
            return self.run_reference()
        self.run(f"{name}, again", nproc)
        return name, notes

    def run(
        self,
        name: str,
        nproc: int = 1,
        resumed: bool = False,
        no_dropout: bool = False,
        nudged: bool = False,
        **changes: Any,
    ) -> list[str]:
        """Train with `changes` to the config, and return the facts that `_observed` noted.

        With `nudged`, each loss is changed in its last bits.
        """
        self._folders[name] = self._folder / str(len(self._folders))
        config = self._base | changes | {"output_dir": self._folders[name]}

        def train_until(stop: int, note: Note) -> None:
            loaded = load_config(config | {"stop_at_step": stop})
            seed_all(loaded.seed)
            task = _observed(build_task(loaded, self._task), note, no_dropout, loaded.sync_batchnorm)
            if nudged:
                _nudge_losses(task)
            train(loaded, task)

        if resumed:  # in fresh processes, as a real resume is
            run_in_subprocesses(partial(train_until, self._steps // 2), nproc).result()
        outcome = run_in_subprocesses(partial(train_until, self._steps), nproc)
        outcome.result()
        return outcome.notes

    def run_without_dropout(self, reference: str) -> str:
        """Make the reference again with dropout off, and return that run's name."""
        name = f"{reference}, no dropout"
        self.run(name, self._reference_ranks, no_dropout=True)
        return name

    @property
    def _reference_ranks(self) -> int:
        if self._synced:
            return self._nproc
        return 1

    def round_differently(self, reference: str) -> dict[str, Any] | None:
        """What rounding alone does to the training. None for torch's element-wise optimizers."""
        titles = [optimizer.type for optimizer in self._checkpoint(reference).manifest.optimizers.values()]
        if all(is_elementwise(getattr(torch.optim, title, object)) for title in titles):
            return None
        name = f"{reference}, rounded differently"
        self.run(name, self._reference_ranks, nudged=True)
        return self.compare(name, reference)

    def split_differently(self) -> dict[str, Any] | None:
        """Compare two micro-batch sizes, with dropout off. None if the loss still draws noise."""
        if self._synced:
            return self._join_ranks()
        other = min(self._micro, self._batch) // 2 or 2
        if self._base.get("micro_batch_tokens"):
            other = 1
        name = f"micro-batches of {other}, no dropout"
        if "noise" in self.run("no dropout", no_dropout=True):
            return None
        self.run(name, no_dropout=True, micro_batch_size=other)
        return self.compare(name, "no dropout")

    def _join_ranks(self) -> dict[str, Any] | None:
        """The one other split that gives synchronised BatchNorm the same examples: a round as one micro-batch."""
        if "noise" in self.run("no dropout", self._nproc, no_dropout=True):
            return None
        joined: dict[str, Any] = {"micro_batch_size": self._micro * self._nproc}
        if self._base.get("micro_batch_tokens"):
            joined["micro_batch_tokens"] = self._base["micro_batch_tokens"] * self._nproc
        name = f"micro-batches of {joined['micro_batch_size']} in one process, no dropout"
        self.run(name, no_dropout=True, **joined)
        return self.compare(name, "no dropout")

    def compare(self, name: str, reference: str) -> dict[str, Any]:
        """How the run `name` differs from the run `reference`, and what it cost."""
        weights, largest = _weight_differences(
            self._checkpoint(name), self._checkpoint(reference), self._checkpoint("start")
        )
        rows = self._metrics(name)
        return {
            "name": name,
            "weights": weights if math.isfinite(weights) else None,
            "largest_weight_difference": largest,
            "grad_norm": _largest_norm_gap(rows, self._metrics(reference)),
            "step_seconds": statistics.median(row["speed/step_seconds"] for row in rows),
            "memory_bytes": rows[-1].get("memory/device_peak_bytes") or rows[-1]["memory/process_peak_bytes"],
        }

    def precision(self, name: str) -> str:
        """What the run really used, where the config may say "auto"."""
        return self._checkpoint(name).manifest.layout.precision

    def _checkpoint(self, name: str) -> Checkpoint:
        return open_newest(self._folders[name])

    def _metrics(self, name: str) -> list[dict[str, Any]]:
        lines = (self._folders[name] / METRICS).read_text().splitlines()
        return [json.loads(line) for line in lines]


def _weight_differences(trial: Checkpoint, reference: Checkpoint, start: Checkpoint) -> tuple[float, float]:
    """The distance of two runs' weights as a share of how far they moved, and the largest single difference."""
    keys: set[str] = set()
    for model in reference.manifest.models.values():
        keys.update(model.tensors.values())
    squared_distance = squared_movement = largest = 0.0
    for key in keys:
        if key in reference.manifest.base and key in trial.manifest.base:  # no run has changed it
            continue
        stored = reference.manifest.described(key)
        is_float = stored.dtype.startswith(("F", "BF"))
        has_start = key in start.manifest.tensors and start.manifest.tensors[key].numel == stored.numel
        for first in range(0, stored.numel, _CHUNK):
            end = min(first + _CHUNK, stored.numel)
            actual = trial.read_range(key, first, end).double()
            expected = reference.read_range(key, first, end).double()
            squared_distance += float((actual - expected).square().sum())
            largest = max(largest, float((actual - expected).abs().max()))
            origin = expected
            if has_start:
                origin = start.read_range(key, first, end).double()
            if is_float:
                squared_movement += float((expected - origin).square().sum())
    if not squared_movement:
        return float(squared_distance > 0), largest
    return math.sqrt(squared_distance / squared_movement), largest


def _largest_norm_gap(rows: list[dict[str, Any]], reference_rows: list[dict[str, Any]]) -> float:
    gaps = []
    for row, reference in zip(rows, reference_rows, strict=True):
        for key in reference:
            if key.endswith("/grad_norm"):
                gaps.append(_relative_gap(row.get(key), reference[key]))
    return max(gaps, default=0.0)


def _relative_gap(actual: float | None, expected: float | None) -> float:
    if actual == expected:
        return 0.0
    if actual is None or expected is None:
        return 1.0
    return abs(actual - expected) / max(actual, expected)


def _observed(task: Task, note: Note, no_dropout: bool, sync_batchnorm: bool) -> Task:
    """Has each loss report what bears on a difference: BatchNorm of either kind, "noise" and "count"."""
    train_step = task.train_step
    noted = set()

    def note_once(fact: str) -> None:
        if fact not in noted:
            noted.add(fact)
            note(fact)

    def observed_loss(fn: Callable[..., Any], batch: Any, ctx: Context) -> Any:
        for model in ctx.models.values():
            for module in model.modules():
                if isinstance(module, BatchNormBase) and module.training:
                    is_synced = sync_batchnorm or isinstance(module, torch.nn.SyncBatchNorm)
                    note_once(_SYNCED if is_synced else "BatchNorm")
                # cuDNN's RNNs have no backward in eval mode.
                if no_dropout and not isinstance(module, BatchNormBase | torch.nn.RNNBase):
                    module.training = False
        before = _random_state(ctx.device)
        loss = fn(batch, ctx)
        if _random_state(ctx.device) != before:
            note_once("noise")
        return loss

    def observed(fn: Callable[..., Any]) -> Callable[..., Any]:
        return update_wrapper(partial(observed_loss, fn), fn, updated=())  # errors name the task's function

    def observed_step(step: Any) -> None:
        update = step.update
        infer = step.infer

        def observed_update(name: Any, fn: Callable[..., Any], count: Any = None, *, batch_loss: Any = None) -> Any:
            if count or batch_loss or overrides(task, "count"):
                note_once("count")
            # A batch_loss isn't observed: it sees the same rows and draws the same noise however the batch is cut.
            return update(name, observed(fn), count, batch_loss=batch_loss)

        def observed_infer(fn: Callable[..., Any], **options: Any) -> None:
            infer(observed(fn), **options)

        step.update = observed_update
        step.infer = observed_infer
        train_step(step)

    task.train_step = observed_step  # type: ignore[method-assign]
    return task


def _nudge_losses(task: Task) -> None:
    """Scale each loss by a few of its last bits, so that every gradient is rounded anew."""
    train_step = task.train_step

    def nudged(fn: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: tree_map_only(torch.Tensor, lambda loss: loss.float() * _NUDGE, fn(*args))

    def nudged_step(step: Any) -> None:
        update = step.update

        def nudged_update(name: Any, fn: Callable[..., Any], count: Any = None, *, batch_loss: Any = None) -> Any:
            if batch_loss:
                return update(name, fn, count, batch_loss=nudged(batch_loss))
            return update(name, nudged(fn), count)

        step.update = nudged_update
        train_step(step)

    task.train_step = nudged_step  # type: ignore[method-assign]


def _random_state(device: torch.device) -> list[Any]:
    """Changes with any draw from the generators of Python, NumPy or torch."""
    numpy_position = np.random.get_state()[2]  # type: ignore[index]
    state = [random.getstate(), numpy_position, torch.get_rng_state().tolist()]
    if device.type == "cuda":
        state.append(torch.cuda.get_rng_state(device).tolist())
    return state
