"""The `st.Step` that a task gets. `TrainStep._optimize` is the whole order of an update."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from scaletrain.data.batches import LocalBatch
from scaletrain.errors import UsageError
from scaletrain.optim.updater import finish_update, shared_scale
from scaletrain.reporting.flops import FlopCounter
from scaletrain.reporting.metrics.log import MetricsLog
from scaletrain.reporting.metrics.means import Means
from scaletrain.reporting.metrics.sources import SourceMeans
from scaletrain.reporting.profiling import phase
from scaletrain.seeds import derive, generators_kept, seed_all
from scaletrain.spikes.guard import Measured, SpikeGuard
from scaletrain.task import Context, CountFunction, LossFunction, Step, Update, numbers, overrides
from scaletrain.train_module.batch_loss.outputs import refuse_count
from scaletrain.train_module.batch_loss.replay import Replay
from scaletrain.train_module.context.probe import Probe
from scaletrain.train_module.context.subject import Subject
from scaletrain.train_module.counting import Count, Counting
from scaletrain.train_module.global_loss import GlobalLoss
from scaletrain.train_module.losses import call_loss
from scaletrain.train_module.module import TrainModule
from scaletrain.train_module.passes import Passes
from scaletrain.train_module.state import TrainState
from scaletrain.train_module.terms import Record, add_up, source_means, weighted_means

log = logging.getLogger("scaletrain")

_INFER = "infer"  # the prefix of what is logged in `step.infer`


@dataclass
class StepServices:
    """What the steps of one start share, beside the train module and the state."""

    metrics_log: MetricsLog
    counting: Counting
    flops: FlopCounter
    guard: SpikeGuard
    probe: Probe
    confirm_batch: Callable[[], None] = lambda: None  # precedes an update's first lasting change, and may raise
    on_gradients: Callable[[list[str]], None] | None = None  # the callbacks' `before_optimizer_step`
    sums_loss_at_once: bool = False  # so that a single rank may read `update.loss`
    watches_spikes: bool = False  # never in a tool's trial, where a loss may be meant to diverge
    in_step: bool = False
    told_of_needless_cuts: bool = False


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
        self._passes = Passes(module, state, batch, services.flops, self.seed_for)
        self._turns: Counter[str] = Counter()  # the updates so far, by their optimizers
        self._inferences_made = 0
        self._inferred = Means()
        self._by_source: SourceMeans | None = None  # of the update under way, where each micro-batch has one source
        self.seed_for("between")

    def update(
        self,
        name: str | Sequence[str],
        fn: LossFunction,
        count: CountFunction | None = None,
        *,
        batch_loss: LossFunction | None = None,
    ) -> Update:
        self._require_open("update")
        names = self._module.optimizer_names(name)
        refuse_count(count, batch_loss)
        self.update_failed = True
        with self._module.backend.taking_over():
            update = self._update(names, fn, count, batch_loss)
        self.update_failed = False
        return update

    def infer(self, fn: Callable[[Any, Context], Mapping[str, Any] | None], *, whole_weights: bool = True) -> None:
        self._require_open("infer")
        module = self._module
        with module.backend.taking_over(), generators_kept(module.world.device):
            module.backend.announce("calls step.infer")
            self._test_on_slices(Subject(fn, returns="cache"))
            logged = self._passes.fill_caches(fn, f"infer {self._inferences_made}", whole_weights)
        self._inferences_made += 1
        for values, micro in zip(logged, self._batch.micro_batches, strict=True):
            if micro.size:
                self._inferred.add(values, micro.weight)
        prefix = _INFER
        while prefix in self.optimizers:
            prefix += "_logged"
        self._services.metrics_log.note_means(prefix, self._inferred)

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

    def _update(
        self, names: list[str], fn: LossFunction, count_function: CountFunction | None, batch_loss: LossFunction | None
    ) -> Update:
        module = self._module
        module.backend.announce(f"updates {' and '.join(names)}")
        if count_function is None and batch_loss is None and overrides(module.task, "count"):
            count_function = module.task.count
        if batch_loss is None:
            count_function = self._test_on_slices(Subject(fn, count_function, optimizers=tuple(names)))
        else:
            self._test_on_slices(Subject(fn, returns="rows", optimizers=tuple(names)))
        count = self._services.counting.count(count_function, self._batch, self._passes.context)
        fn = module.models.compiled_loss(fn)
        self._by_source = None
        if count.is_zero():
            update = self._skip(names)
        elif batch_loss is None:
            update = self._optimize(names, count, partial(self._accumulate, names, fn, count))
        else:
            self._tell_of_needless_cuts()
            batch_loss = module.models.compiled_loss(batch_loss)
            replay = Replay(module, self._passes, self._services.metrics_log, fn, batch_loss)
            update = self._optimize(names, count, partial(replay.accumulate, names, count))
        if count_function and count.terms is None and self.counted_tokens is None:
            self.counted_tokens = count.total()
        self.updates_made += 1
        self.seed_for("between")
        return update

    def _test_on_slices(self, subject: Subject) -> CountFunction | None:
        """Returns the count to use."""
        if self._module.world.mesh.context_size == 1:
            return subject.count
        self._services.probe.check(subject, self._batch.micro_batches, self._passes.context(0), inferring=False)
        return self._services.probe.count_for(subject)

    def _tell_of_needless_cuts(self) -> None:
        if self._batch.whole.groups and not self._services.told_of_needless_cuts:
            self._services.told_of_needless_cuts = True
            log.info("A batch_loss has no loss by source. st.Mixture(..., loss_by_source=False) saves micro-batches.")

    def _skip(self, names: list[str]) -> Update:
        log.warning("step %d: the batch's count is zero, so the update of %s is skipped.", self.index + 1, names[0])
        return Update(lambda: math.nan, grad_norm=0.0, stepped=False)

    def _optimize(self, names: list[str], count: Count, accumulate: Callable[[float], Means]) -> Update:
        """`accumulate` takes the loss scale, runs the forwards and backwards, and returns what they logged."""
        module = self._module
        updaters = [module.updaters[name] for name in names]
        loss_scale = shared_scale(updaters)
        module.models.check_still_frozen()
        module.buffers.start_update()
        with module.backend.updating(names):
            means = accumulate(loss_scale)
            at_once = self._services.sums_loss_at_once or self._services.watches_spikes
            loss = GlobalLoss(means, module.world, module.backend.announce, at_once)
            rates = {updater.name: updater.set_rates(self.index, self._state.total_steps) for updater in updaters}
            self._services.confirm_batch()
            count.confirm()
            module.wait_for_save()
            self.seed_for("optimizer")  # hooks and optimizers that draw noise must draw the same on every rank
            excess = self._passes.excess(count)
            with phase("optimizer"), module.backend.stepping(names):
                norms = self._finish_gradients(names, loss_scale * excess)
                if not norms and count.terms and count.terms.any_is_zero():
                    return self._take_back(names)
                if self._is_skipped_as_spike(names, loss, norms):
                    stepped = False
                    self._discard(names)
                else:
                    stepped = finish_update(updaters, norms, excess, self.index, self._services.guard.nonfinite_limit)
        if stepped:
            self.stepped_optimizers.update(norms)
        else:
            module.buffers.undo_update()

        for updater in updaters:
            facts = {"lr": rates[updater.name], "grad_norm": norms.get(updater.name, 0.0)}
            if updater.loss_scale:
                facts["loss_scale"] = loss_scale
            self._services.metrics_log.note(updater.name, means, facts, count.total(), stepped)
            if self._by_source is not None:
                self._services.metrics_log.note_sources(updater.name, self._by_source, stepped)
        return Update(loss.read, math.hypot(*norms.values()), stepped)

    def _is_skipped_as_spike(self, names: list[str], loss: GlobalLoss, norms: Mapping[str, float]) -> bool:
        module = self._module
        if not (self._services.watches_spikes and norms):
            return False
        whole_norm = math.hypot(*norms.values())
        norm: float | None = whole_norm
        if module.precision == "fp16" and not math.isfinite(whole_norm):
            norm = None
        optimizer = "+".join(names)
        turn = self._turns[optimizer]
        self._turns[optimizer] += 1
        measured = Measured(
            step=self.index + 1,
            optimizer=optimizer,
            turn=turn,
            loss=loss.read(),
            norm=norm,
            adversarial=len(names) < len(module.updaters),
            batch_share=max(1, self._batch.size()) / module.config.batch_size,
            nonfinite_before=max(module.updaters[name].skips_in_a_row for name in names),
        )
        return self._services.guard.skips(measured)

    def _discard(self, names: list[str]) -> None:
        for name in names:
            self._module.updaters[name].engine.discard()

    def _take_back(self, names: list[str]) -> Update:
        """Only the forwards could show that every term has a count of zero."""
        self._discard(names)
        self._module.buffers.undo_update()
        return self._skip(names)

    def _accumulate(self, names: list[str], fn: LossFunction, count: Count, loss_scale: float) -> Means:
        """Run every micro-batch's forward and backward."""
        passes = self._passes
        records: list[Record] = []
        for slot in range(len(passes)):
            loss = partial(self._loss, fn, slot, count, records)
            weight = partial(_weight, slot, count, loss_scale)
            passes.accumulate(names, slot, loss, weight, count, loss_scale, live=count.own[slot] > 0)
        passes.end_forwards()
        if self._batch.whole.groups:
            sources = [micro.source for micro in self._batch.micro_batches]
            self._by_source = source_means(records, count.own, count.terms, sources)
        return weighted_means(records, count.shares(), count.terms, self._services.metrics_log)

    def _loss(self, fn: LossFunction, slot: int, count: Count, records: list[Record]) -> torch.Tensor:
        ctx = self._passes.context(slot)
        loss = self._passes.forward(partial(call_loss, fn), slot, ctx)
        records.append(Record.of(loss, ctx))
        if count.terms:
            return count.terms.combine(loss, slot, count.own[slot] / count.total())
        return add_up(loss, self._module.world.device)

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


def _weight(slot: int, count: Count, loss_scale: float) -> float:
    """The micro-batch's share and no more, so that a backward which clamps sees what one plain process would."""
    return count.own[slot] / count.divisor() * loss_scale
