"""Everything that a run is made of, put together in the order that finds mistakes soonest."""

import logging
import secrets
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

from scaletrain.backends import Backend
from scaletrain.cluster.device import DTYPES, default_workers, resolve_precision
from scaletrain.cluster.stragglers import Stragglers
from scaletrain.cluster.world import World
from scaletrain.config.schema import Config
from scaletrain.data.batches import LocalBatch, load_batches
from scaletrain.data.order import GlobalBatch, Order, Position
from scaletrain.reporting.journal import Journal
from scaletrain.seeds import seed_all
from scaletrain.task import Task, overrides
from scaletrain.training.agreement import require_same, require_same_weights
from scaletrain.training.buffers import Buffers
from scaletrain.training.models import Models
from scaletrain.training.optimizers import plan_optimizers
from scaletrain.training.step import Step
from scaletrain.training.tasks import build_data
from scaletrain.training.updater import Updater

log = logging.getLogger("scaletrain")


class Run:
    def __init__(self, config: Config, task: Task, world: World, resumed_seed: int | None, cleanup: ExitStack) -> None:
        self.config, self.task, self.world = config, task, world
        self.folder = Path(config.output_dir).expanduser()
        self.precision = resolve_precision(config.precision, world.device)
        self.dtype = DTYPES[self.precision]
        self.micro_batch_size = min(config.micro_batch_size or -(-config.batch_size // world.size), config.batch_size)
        workers = config.loader.workers
        self.workers = default_workers(world.device, world.local_size) if workers is None else workers

        # A new seed on resume must not redraw a random split, or a frozen model's random weights.
        self.first_seed = config.seed if resumed_seed is None else resumed_seed
        seed_all(self.first_seed, world.device)
        self.data = build_data(task, config.batch_size)
        sizes = {f"the size of the set {name!r}": len(data.dataset) for name, data in self.data.items()}
        require_same(sizes, world, "Every rank needs the whole dataset; scaletrain deals it out.")
        self.order = self.order_of("train", self.data["train"].drop_last)
        self.evaluates = self._can_evaluate()

        seed_all(self.first_seed, world.device)
        self.models = Models(task, config, self.dtype, resuming=resumed_seed is not None)
        require_same(self.models.shapes(), world, "Every rank must build the same models.")
        specs = plan_optimizers(task, config, self.models.parts, world.device)
        self.models.prepare(world)
        plans = {name: spec.plan for name, spec in specs.items()}
        self.backend = Backend(config.backend, self.models.parts, plans, world, self.dtype, cleanup)
        self.buffers = Buffers(self.models.trained.values(), world)
        self.updaters = {
            name: Updater(name, engine, specs[name], config.loss_scale if self.precision == "fp16" else None)
            for name, engine in self.backend.engines.items()
        }
        self.before_optimizer_step: Callable[[], None] = lambda: None  # waits for a save that still reads its state
        self._stragglers = Stragglers(world)
        self.journal = Journal(self.folder, world)
        self.id = world.on_main(lambda: secrets.token_hex(8))
        self.move_to(0, Position(0, 0, config.seed))

    def move_to(self, step: int, position: Position) -> None:
        self.step, self.position = step, position
        self.world.pulse.step = step
        self.total_steps = self.config.steps or step + self.order.steps_until(self.config.epochs or 0, position)
        self.last_step = min(self.total_steps, self.config.stop_at_step or self.total_steps)

    @property
    def rounds(self) -> int:
        """How many micro-batches a rank runs for a full batch."""
        return -(-self.config.batch_size // (self.micro_batch_size * self.world.size))

    def batches(self) -> Generator[LocalBatch, None, None]:
        return self.load("train", islice(self.order.batches(self.position), max(0, self.last_step - self.step)))

    def train_step(self, batch: LocalBatch) -> None:
        self.task.train_step(Step(self, batch))
        self.buffers.sync()
        self.step, self.position = self.step + 1, batch.whole.end
        self.world.pulse.step = self.step
        self.world.pulse.enter("training")
        self._stragglers.after_step(batch.waited)
        if self.step.bit_count() == 1:  # often at first, and then almost for free
            engines = self.backend.engines.values()
            require_same_weights((piece for engine in engines for piece in engine.values.values()), self.world)

    def order_of(self, name: str, drop_last: bool) -> Order:
        data = self.data[name]
        return Order(len(data.dataset), self.config.batch_size, bool(data.shuffle), drop_last, self.config.seed)

    def load(self, name: str, batches: Iterable[GlobalBatch]) -> Generator[LocalBatch, None, None]:
        prefetch = self.rounds * self.config.loader.prefetch_steps
        return load_batches(self.data[name], batches, self.micro_batch_size, self.world, self.workers, prefetch)

    def _can_evaluate(self) -> bool:
        if overrides(self.task, "evaluate") or ("val" in self.data and overrides(self.task, "loss")):
            return True
        if "val" in self.data or self.config.eval.every_steps:
            log.warning('Nothing will be evaluated: that takes an evaluate(ev) method, or a loss() and a "val" set.')
        return False
