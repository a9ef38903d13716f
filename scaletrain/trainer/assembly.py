"""Builds what it takes to train or evaluate a task, in the order that finds mistakes soonest."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from scaletrain.callbacks.ema import Ema
from scaletrain.callbacks.monitors import Monitors
from scaletrain.callbacks.teachers import Teachers
from scaletrain.checkpoint.manifest import Layout, Manifest
from scaletrain.config.schema import Config, watched_metrics
from scaletrain.data.building import build_feeds, feeds_misfits, feeds_state, load_feeds_state
from scaletrain.data.feed import Batches, Feed
from scaletrain.distributed.device import default_workers, peak_flops
from scaletrain.distributed.world import World
from scaletrain.errors import UsageError
from scaletrain.optim.schedules import NEEDS_TOTAL
from scaletrain.reporting.metrics.log import MetricsLog
from scaletrain.run_folder.importing import Import
from scaletrain.run_folder.snapshots import Snapshots
from scaletrain.run_folder.stateful import Stateful
from scaletrain.seeds import seed_all
from scaletrain.spikes.guard import SpikeGuard
from scaletrain.task import Task
from scaletrain.train_module.evaluation import NEEDS, EvaluationInputs, can_evaluate
from scaletrain.train_module.meters import Meters
from scaletrain.train_module.module import TrainModule
from scaletrain.train_module.state import UNKNOWN, TrainState
from scaletrain.train_module.steps import Steps

log = logging.getLogger("scaletrain")


@dataclass(frozen=True)
class Assembly:
    """What `assemble` has built. The trainer and the tools take from it what they need."""

    feeds: Mapping[str, Feed]
    state: TrainState
    module: TrainModule
    steps: Steps
    metrics_log: MetricsLog
    teachers: Teachers
    ema: Ema
    monitors: Monitors
    first_seed: int

    @property
    def guard(self) -> SpikeGuard:
        return self.steps.services.guard

    def snapshots(self, **of_the_loop: Stateful) -> Snapshots:
        """The one list of what a checkpoint holds, in the order of loading. The names are part of the format."""
        module = self.module
        statefuls: dict[str, Stateful] = {
            "models": module.model_state,
            "position": self.state,
            "optimizers": module.optimizer_state,
            "task": module.task,
            "ema": self.ema,
            "monitors": self.monitors,
            "journal": self.metrics_log,
            "spikes": self.guard,
            "feeds": _FeedsState(self.feeds, self.state),
            **of_the_loop,  # "requests" and "callbacks", which only a trainer has
        }
        layout = Layout(
            backend=module.config.backend.name,
            ranks=module.world.size,
            precision=module.precision,
            micro_batch_size=self.feeds["train"].loading.micro_batch_size,
            context=module.world.mesh.context_size,
            tensor=module.world.mesh.tensor_size,
        )
        return Snapshots(statefuls, module.config, layout, self.first_seed, module.world)

    def evaluation_inputs(self) -> EvaluationInputs:
        return EvaluationInputs(self.module, self.state, self.feeds, self.metrics_log)

    def batches(self) -> Batches:
        """The training batches that are left, for the tools."""
        return self.feeds["train"].batches(self.state.position, self.state.place, self.state.steps_left)


@dataclass(frozen=True)
class _FeedsState:
    feeds: Mapping[str, Feed]
    train_state: TrainState  # which is loaded first

    def state_dict(self) -> dict[str, Any]:
        return feeds_state(self.feeds, self.train_state.position)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_feeds_state(self.feeds, state, self.train_state.position)

    def misfits(self, manifest: Manifest, state: dict[str, Any]) -> list[str]:
        return feeds_misfits(self.feeds, state)


def assemble(
    config: Config, task: Task, world: World, resumed_seed: int | None, cleanup: ExitStack, foreign: Path | None = None
) -> Assembly:
    """The data comes first, since it is quick to check, and the models after it.

    `foreign` is another trainer's checkpoint to start from.
    """
    imported = Import(foreign, config) if foreign else None
    first_seed = config.seed
    if resumed_seed is not None:  # a new seed must not redraw a random split, or a frozen model's random weights
        first_seed = resumed_seed

    seed_all(first_seed, world.device)
    feeds = build_feeds(task, config, world, first_seed, _micro_batch_size(config, world), _workers(config, world))
    evaluates = can_evaluate(task, feeds)
    if not evaluates:
        _warn_if_evaluation_is_expected(config, feeds)
    if config.micro_batch_tokens:
        _require_lengths(config, feeds, evaluates)

    seed_all(first_seed, world.device)
    weights = imported.weights if imported else None
    module = TrainModule(task, config, world, first_seed, resumed_seed is not None, feeds["train"], cleanup, weights)
    state = TrainState(config, feeds["train"], world)

    peak = _peak_flops(config, module)
    metrics_log = MetricsLog(Path(config.output_dir).expanduser(), world, peak)
    module.joint_clip.log = metrics_log.log
    meters = Meters(task, feeds["train"].data, metrics_log.throughput, world, bool(peak), config.compile)
    steps = Steps(module, state, metrics_log, meters)
    guard = steps.services.guard
    metrics_log.run_figures = lambda: feeds["train"].figures(state.position) | guard.figures(state.step)
    teachers = Teachers(module, state, steps)
    ema = Ema(config.ema, module, steps)
    monitors = Monitors(module, state, feeds)
    monitors.check_sources(evaluates, NEEDS)
    _check_schedules(module, state)
    if imported:
        imported.finish(module, state, feeds["train"])
    _hide_from_loader_workers(module, ema, cleanup)
    return Assembly(feeds, state, module, steps, metrics_log, teachers, ema, monitors, first_seed)


def _micro_batch_size(config: Config, world: World) -> int:
    assert not isinstance(config.micro_batch_size, str), "st.train resolves this first"
    if config.micro_batch_size:
        return min(config.micro_batch_size, config.batch_size)
    if config.micro_batch_tokens:
        return config.batch_size
    return math.ceil(config.batch_size / world.mesh.data_size)


def _workers(config: Config, world: World) -> int:
    if config.loader.workers is None:
        return default_workers(world.device, world.cores)
    return config.loader.workers


def _peak_flops(config: Config, module: TrainModule) -> float | None:
    if config.peak_tflops:
        return 1e12 * config.peak_tflops
    return peak_flops(module.world.device, module.dtype)


def _warn_if_evaluation_is_expected(config: Config, feeds: Mapping[str, Feed]) -> None:
    scheduled = (config.eval.every_steps or config.eval.every_epochs) and not watched_metrics(config)
    if len(feeds) > 1 or scheduled or config.eval.at_start:
        log.warning("Nothing will be evaluated: %s", NEEDS)


def _require_lengths(config: Config, feeds: Mapping[str, Feed], evaluates: bool) -> None:
    evaluation_is_unbounded = evaluates and not (config.eval.batch_size or config.micro_batch_size)
    for name, feed in feeds.items():
        if feed.data.length:
            continue
        problem = (
            f"micro_batch_tokens needs the examples' sizes in the set {name!r}. Give them: st.Data(..., length=fn)"
        )
        if name == "train":
            raise UsageError(f"{problem}.")
        if evaluation_is_unbounded:
            raise UsageError(f"{problem}, or set eval.batch_size.")


def _check_schedules(module: TrainModule, state: TrainState) -> None:
    for name, updater in module.updaters.items():
        kind = updater.spec.schedule_config.type
        needs_total = kind in NEEDS_TOTAL
        if updater.scheduler:
            kind = updater.scheduler.recipe.title
            needs_total = updater.scheduler.recipe.needs_length
        if needs_total and state.total_steps == UNKNOWN:
            raise UsageError(
                f"The schedule {kind} of {name} needs the run's length, which a stream's epochs don't give. "
                "Set `steps` instead of `epochs`."
            )
        if updater.scheduler:
            updater.scheduler.settings_at(0, state.total_steps)  # the class checks its arguments' values


def _hide_from_loader_workers(module: TrainModule, ema: Ema, cleanup: ExitStack) -> None:
    """A forked worker would keep a copy of each page that the steps rewrite."""

    def rewritten() -> Iterator[torch.Tensor]:
        yield from module.rewritten_tensors()
        yield from (piece.view for piece in ema.pieces())

    module.world.private_state = rewritten
    cleanup.callback(setattr, module.world, "private_state", list)  # a thread may hold the world for a moment longer
