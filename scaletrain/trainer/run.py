"""Everything that a run is made of, put together in the order that finds mistakes soonest."""

import logging
import sys
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch

from scaletrain.backends import Backend, shards_frozen
from scaletrain.callbacks.monitors import Monitors
from scaletrain.config.schema import Config, is_due, watched_metrics
from scaletrain.data.batches import LocalBatch
from scaletrain.data.building import build_feeds
from scaletrain.data.copies import to_device
from scaletrain.data.dealing import MicroBatch, padded_size
from scaletrain.data.feed import Batches
from scaletrain.data.order import Position
from scaletrain.distributed.agreement import require_same
from scaletrain.distributed.device import DTYPES, default_workers, peak_flops, resolve_precision
from scaletrain.distributed.world import World
from scaletrain.errors import UsageError
from scaletrain.health.stragglers import Stragglers
from scaletrain.models.buffers import Buffers
from scaletrain.models.building import Models
from scaletrain.models.changes.audit import Audit
from scaletrain.models.changes.fixed_tensors import FixedTensors
from scaletrain.models.changes.flags import Flags
from scaletrain.models.changes.task_attributes import KeptViews
from scaletrain.optim.dormant_state import DormantState
from scaletrain.optim.optimizers import plan_optimizers
from scaletrain.optim.schedules import NEEDS_TOTAL
from scaletrain.optim.updater import Updater
from scaletrain.reporting.flops import FlopCounter
from scaletrain.reporting.metrics.log import MetricsLog
from scaletrain.seeds import seed_all
from scaletrain.task import Context, Task, overrides
from scaletrain.train_module.counting import Counting
from scaletrain.train_module.ema import Ema
from scaletrain.train_module.step import Step

log = logging.getLogger("scaletrain")

UNKNOWN = sys.maxsize  # the number of steps in a stream's epochs, until they end
NEEDS = 'evaluation takes an evaluate(ev) method, or a loss() and a "val" set.'


class Run:
    def __init__(self, config: Config, task: Task, world: World, resumed_seed: int | None, cleanup: ExitStack) -> None:
        self.config, self.task, self.world = config, task, world
        self.folder = Path(config.output_dir).expanduser()
        self.precision = resolve_precision(config.precision, world.device)
        self.dtype = DTYPES[self.precision]
        share = config.batch_size if config.micro_batch_tokens else -(-config.batch_size // world.size)
        assert not isinstance(config.micro_batch_size, str), "st.train resolves this first"
        self.micro_batch_size = min(config.micro_batch_size or share, config.batch_size)
        workers = config.loader.workers
        self.workers = default_workers(world.device, world.cores) if workers is None else workers

        # A new seed on resume must not redraw a random split, or a frozen model's random weights.
        self.first_seed = config.seed if resumed_seed is None else resumed_seed
        seed_all(self.first_seed, world.device)
        self.feeds = build_feeds(task, config, world, self.first_seed, self.micro_batch_size, self.workers)
        self.feed = self.feeds["train"]
        self.evaluates = self._can_evaluate()
        self._check_lengths()

        seed_all(self.first_seed, world.device)
        self.models = Models(task, config, self.dtype, resuming=resumed_seed is not None)
        require_same(self.models.shapes(), world, "Every rank must build the same models.")
        specs = plan_optimizers(task, config, self.models, world.device)
        frozen = self.models.frozen_parts(shards_frozen(config.backend, world.size))
        views = KeptViews(task, self.models.modules)
        self.models.prepare(world, frozen, cleanup)
        self.flags = Flags(self.models.modules, world)
        plans = {name: spec.plan for name, spec in specs.items()}
        accumulates = self.rounds > 1 or bool(config.micro_batch_tokens)
        self.backend = Backend(
            config.backend,
            self.models.modules,
            self.models.parts,
            frozen,
            plans,
            world,
            self.dtype,
            accumulates,
            config.gather_once,
            cleanup,
        )
        self.models.fill(self.backend, world, self.first_seed)
        views.refuse_stale_ones(cleanup)
        self.buffers = Buffers(self.models.trained, world)
        self.flags.start(self.backend)
        self.fixed = FixedTensors(self.models, self.backend, self.buffers, world)
        self.audit = Audit(self.models, self.backend, self.fixed, world)
        self.dormant = DormantState(world)
        scaling = config.loss_scale if self.precision == "fp16" else None
        self.updaters = {
            name: Updater(name, engine, specs[name], scaling, task) for name, engine in self.backend.engines.items()
        }
        self.ema = Ema(config.ema, self.backend.engines) if config.ema else None
        self.monitors = Monitors(config, self.updaters, task, self.feeds)
        self.before_optimizer_step: Callable[[], None] = lambda: None  # waits for a save that still reads its state
        self.wait_for_save: Callable[[], None] = lambda: None  # that alone, for a task that holds its optimizer
        self.interruption: Callable[[], str | None] = lambda: None  # asked on all ranks between an evaluation's batches
        self._stragglers = Stragglers(world)
        self.counting = Counting(world)
        peak = 1e12 * config.peak_tflops if config.peak_tflops else peak_flops(world.device, self.dtype)
        self.metrics_log = MetricsLog(self.folder, world, peak)
        self.flops = FlopCounter(enabled=bool(peak) and not overrides(task, "flops"), compiled=config.compile)
        world.private_state = self._private_state
        cleanup.callback(setattr, world, "private_state", list)  # a thread may hold the world for a moment longer
        self.id = world.token
        self.move_to(0, Position(0, 0, config.seed), getattr(self.feed, "first_place", None))
        self._check_plans()

    def move_to(self, step: int, position: Position, place: Any) -> None:
        self.step, self.position, self.place = step, position, place
        self.world.heartbeat.step = step
        left = None if self.config.steps else self.feed.steps_until(self.config.epochs or 0, position)
        self.total_steps = self.config.steps or (UNKNOWN if left is None else step + left)
        self.last_step = min(self.total_steps, self.config.stop_at_step or self.total_steps)

    @property
    def rounds(self) -> int:
        """How many micro-batches a rank runs for a full batch."""
        return -(-self.config.batch_size // (self.micro_batch_size * self.world.size))

    @property
    def known_total_steps(self) -> int | None:
        return None if self.total_steps == UNKNOWN else self.total_steps

    def context(self, cache: MutableMapping[str, Any], epoch: int) -> Context:
        models, device = self.models.modules, self.world.device
        return Context(models, self.step, device, cache, epoch=epoch, total_steps=self.known_total_steps)

    def is_due(self, every_steps: int | None, every_epochs: int | None) -> bool:
        return is_due(self.step, every_steps) or (
            not self.position.offset and is_due(self.position.epoch, every_epochs)
        )

    def batches(self) -> Batches:
        return self.feed.batches(self.position, self.place, max(0, self.last_step - self.step))

    def on_device(self, micro: MicroBatch) -> Any:
        return to_device(micro.content, self.world.device, self.config.channels_last)

    def train_step(self, batch: LocalBatch) -> None:
        start = batch.whole.start
        self.metrics_log.start_step(self.step, start.epoch, begins_epoch=not start.offset)
        if overrides(self.task, "optimizer") and overrides(self.task, "train_step"):
            self.wait_for_save()
        step = Step(self, batch)
        with self.backend.train_step() if overrides(self.task, "train_step") else nullcontext():
            self.task.train_step(step)
        self.backend.end_step()
        self.counting.end_step()
        self.buffers.sync()
        if self.ema:
            self.ema.update(step._stepped, self.step)
        self.move_to(self.step + 1, batch.whole.end, batch.place)
        self.world.heartbeat.enter("training")
        flops = sum(float(self.task.flops(micro.content) or 0) for micro in batch.micro_batches if not micro.filler)
        self.metrics_log.throughput.add(batch.size(), step._tokens, batch.waited, flops + self.flops.read())
        work = sum(padded_size(micro, self.feed.data) for micro in batch.micro_batches)
        self._stragglers.after_step(batch.waited, work)
        self.flags.check_resume()
        self.audit.after_step()

    def _private_state(self) -> Iterator[torch.Tensor]:
        """What every step rewrites, and no dataset can refer to."""
        for engine in self.backend.engines.values():
            for slots in engine.state.values():
                yield from (value for value in slots.values() if isinstance(value, torch.Tensor))
            if engine.offloaded:
                yield from (engine.values[name].view for name in engine.trainable)
        if self.ema:
            yield from (piece.view for piece in self.ema.pieces())

    def _can_evaluate(self) -> bool:
        if overrides(self.task, "evaluate") or (len(self.feeds) > 1 and overrides(self.task, "loss")):
            return True
        settings = self.config.eval
        scheduled = (settings.every_steps or settings.every_epochs) and not watched_metrics(self.config)
        if len(self.feeds) > 1 or scheduled or settings.at_start:
            log.warning("Nothing will be evaluated: %s", NEEDS)
        return False

    def _check_lengths(self) -> None:
        config = self.config
        unbounded = self.evaluates and not (config.eval.batch_size or config.micro_batch_size)
        for name, feed in self.feeds.items() if config.micro_batch_tokens else ():
            if not feed.data.length and (name == "train" or unbounded):
                fix = "st.Data(..., length=fn)" + ", or set eval.batch_size" * (name != "train")
                raise UsageError(f"micro_batch_tokens needs the examples' sizes in the set {name!r}. Give them: {fix}.")

    def _check_plans(self) -> None:
        self.monitors.check_sources(self.evaluates, NEEDS)
        for name, updater in self.updaters.items():
            if self.total_steps == UNKNOWN and (kind := updater.spec.schedule_config.type) in NEEDS_TOTAL:
                raise UsageError(
                    f"The schedule {kind} of {name} needs the run's length, which a stream's epochs don't give. "
                    "Set `steps` instead of `epochs`."
                )
