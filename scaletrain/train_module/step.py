"""The `st.Step` that a task gets. `TrainStep._optimize` is the whole order of an update."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from scaletrain.backends import MicroPass
from scaletrain.data.batches import LocalBatch
from scaletrain.errors import UsageError
from scaletrain.optim.updater import finish_update, shared_scale
from scaletrain.reporting.flops import FlopCounter
from scaletrain.reporting.metrics.log import MetricsLog
from scaletrain.reporting.metrics.means import Means
from scaletrain.reporting.profiling import phase
from scaletrain.seeds import derive, generators_kept, seed_all
from scaletrain.task import Context, CountFunction, LossFunction, Step, Update, numbers, overrides
from scaletrain.train_module.counting import Count, Counting
from scaletrain.train_module.global_loss import GlobalLoss
from scaletrain.train_module.losses import Cache, call_loss
from scaletrain.train_module.module import TrainModule
from scaletrain.train_module.state import TrainState

log = logging.getLogger("scaletrain")


@dataclass
class StepServices:
    """What the steps of one start share, beside the train module and the state."""

    metrics_log: MetricsLog
    counting: Counting
    flops: FlopCounter
    confirm_batch: Callable[[], None] = lambda: None  # precedes an update's first lasting change, and may raise
    on_gradients: Callable[[list[str]], None] | None = None  # the callbacks' `before_optimizer_step`
    sums_loss_at_once: bool = False  # so that a single rank may read `update.loss`
    in_step: bool = False


class TrainStep(Step):
    """Makes updates on this rank's share of one global batch."""

    def __init__(self, module: TrainModule, state: TrainState, services: StepServices, batch: LocalBatch) -> None:
        self.index = state.step
        self.epoch = batch.whole.start.epoch
        self.total_steps = state.known_total_steps
        self.models = module.models.modules
        self.optimizers = list(module.updaters)
        self.updates_made = 0
        self.is_dropped = False  # it doesn't count, and is to come again
        self.update_failed = False  # the last one raised, so the models may be half way through it
        self.stepped_optimizers: set[str] = set()
        self.counted_tokens: float | None = None  # the first count that the task gave
        self._module = module
        self._state = state
        self._services = services
        self._batch = batch
        self._caches = [Cache() for _ in batch.micro_batches]
        self.seed_for("between")

    def update(self, name: str | Sequence[str], fn: LossFunction, count: CountFunction | None = None) -> Update:
        self._require_open("update")
        names = self._module.optimizer_names(name)
        self.update_failed = True
        with self._module.backend.taking_over():
            update = self._update(names, fn, count)
        self.update_failed = False
        return update

    def log(self, **values: float | torch.Tensor) -> None:
        self._services.metrics_log.log(numbers(values, "step.log"))

    def constrain(self, name: str, fn: Callable[[str, torch.Tensor], object]) -> None:
        self._require_open("constrain")
        engine = self._module.updaters[self._module.optimizer_names(name)[0]].engine
        with self._module.backend.taking_over(), torch.no_grad():
            for key in engine.trainable:
                view = engine.values[key].view
                if view.numel():
                    fn(key.partition("/")[2], view)
            engine.refresh()

    def seed_for(self, place: int | str) -> None:
        """Seed the generators for a micro-batch, by its number, or for a named part of the step."""
        seed = derive(self._module.config.seed, "step", self.index, self.updates_made, place)
        seed_all(seed, self._module.world.device)

    def _require_open(self, method: str) -> None:
        if not self._services.in_step:
            raise UsageError(f"step.{method} was called after its step had ended. Call it in the body of the loop.")

    def _update(self, names: list[str], fn: LossFunction, count_function: CountFunction | None) -> Update:
        module = self._module
        module.backend.announce(f"updates {' and '.join(names)}")
        if count_function is None and overrides(module.task, "count"):
            count_function = module.task.count
        count = self._services.counting.count(count_function, self._batch)
        if count.is_zero():
            log.warning("step %d: the batch's count is zero, so the update of %s is skipped.", self.index + 1, names[0])
            update = Update(lambda: math.nan, grad_norm=0.0, stepped=False)
        else:
            update = self._optimize(names, module.models.compiled_loss(fn), count)
        if count_function and self.counted_tokens is None:
            self.counted_tokens = count.total()
        self.updates_made += 1
        self.seed_for("between")
        return update

    def _optimize(self, names: list[str], fn: LossFunction, count: Count) -> Update:
        module = self._module
        updaters = [module.updaters[name] for name in names]
        loss_scale = shared_scale(updaters)
        module.models.check_still_frozen()
        module.buffers.start_update()
        with module.backend.updating(names):
            logged = self._accumulate(names, fn, count, loss_scale)
            module.buffers.end_forwards(batch_is_cut=len(logged) * module.world.mesh.data_size > 1)
            rates = {updater.name: updater.set_rates(self.index, self._state.total_steps) for updater in updaters}
            self._services.confirm_batch()
            module.wait_for_save()
            self.seed_for("optimizer")  # hooks and optimizers that draw noise must draw the same on every rank
            excess = self._excess(count)
            with phase("optimizer"), module.backend.stepping(names):
                norms = self._finish_gradients(names, loss_scale * excess)
                stepped = finish_update(updaters, norms, excess, self.index, module.config.nonfinite_limit)
        if stepped:
            self.stepped_optimizers.update(norms)
        else:
            module.buffers.undo_update()

        means = _weighted_means(logged, count)
        for updater in updaters:
            facts = {"lr": rates[updater.name], "grad_norm": norms.get(updater.name, 0.0)}
            if updater.loss_scale:
                facts["loss_scale"] = loss_scale
            self._services.metrics_log.note(updater.name, means, facts, count.total())
        loss = GlobalLoss(means, module.world, module.backend.announce, self._services.sums_loss_at_once)
        return Update(loss.read, math.hypot(*norms.values()), stepped)

    def _accumulate(self, names: list[str], fn: LossFunction, count: Count, loss_scale: float) -> list[dict[str, Any]]:
        """Run every micro-batch's forward and backward. Returns what each logged, its loss included."""
        module = self._module
        micro_batches = self._batch.micro_batches
        logged = []
        for slot, micro in enumerate(micro_batches):
            if slot:
                module.buffers.next_micro_batch()
            ctx = module.context(self._state, self._caches[slot], self.epoch)
            micro_pass = MicroPass(
                loss=partial(self._loss, fn, slot, ctx),
                weight=partial(_weight, slot, count, loss_scale),
                unit=lambda: loss_scale * self._excess(count),
                live=count.own[slot] > 0,
                first=slot == 0,
                last=slot == len(micro_batches) - 1,
            )
            with self._services.flops.watching(tuple(names), micro.content, micro.filler), phase("micro-batch"):
                module.backend.accumulate(names, micro_pass)
            logged.append(ctx._logged)
        return logged

    def _loss(self, fn: LossFunction, slot: int, ctx: Context) -> torch.Tensor:
        module = self._module
        micro = self._batch.micro_batches[slot]
        self.seed_for(micro.number)
        module.world.heartbeat.beat()
        with module.forward_of(micro), module.world.stopwatch.running(), phase("forward"):
            loss = call_loss(fn, module.on_device(micro), ctx)
        ctx._logged.update(self._services.metrics_log.with_loss(ctx._logged, loss.detach()))
        return loss

    def _finish_gradients(self, names: list[str], scale: float) -> dict[str, float]:
        """Show the gradients, which are `scale` times too large, to hooks and callbacks. Returns their true norms."""
        on_gradients = None
        if self._services.on_gradients:
            on_gradients = partial(self._call_back, self._services.on_gradients, names)
        may_overflow = self._module.precision == "fp16"
        return self._module.backend.finish_gradients(names, scale, may_overflow, on_gradients)

    def _call_back(self, on_gradients: Callable[[list[str]], None], names: list[str]) -> None:
        """What a callback draws must not change what the optimizer draws."""
        with generators_kept(self._module.world.device):
            self.seed_for("callbacks")
            on_gradients(list(names))

    def _excess(self, count: Count) -> float:
        """What the reduced gradient is too large by, beside the loss scale. Engines average over the ranks."""
        return count.total() / count.divisor() / self._module.world.mesh.data_size


def _weight(slot: int, count: Count, loss_scale: float) -> float:
    """The micro-batch's share and no more, so that a backward which clamps sees what one plain process would."""
    return count.own[slot] / count.divisor() * loss_scale


def _weighted_means(logged: list[dict[str, Any]], count: Count) -> Means:
    means = Means()
    for values, own_count in zip(logged, count.own, strict=True):
        if own_count:
            means.add(values, own_count / count.total())
    return means
