"""One step, as the task's `train_step` sees it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from scaletrain.backends import MicroPass
from scaletrain.data.batches import LocalBatch
from scaletrain.distributed.device import autocast
from scaletrain.errors import UsageError, suggest
from scaletrain.optim.updater import finish_update, shared_scale
from scaletrain.reporting.metrics.means import Means
from scaletrain.reporting.profiling import phase
from scaletrain.seeds import derive, seed_all
from scaletrain.task import Context, CountFunction, LossFunction, numbers, overrides
from scaletrain.train_module.counting import Count
from scaletrain.train_module.losses import Cache, call_loss

if TYPE_CHECKING:
    from scaletrain.trainer.run import Run

log = logging.getLogger("scaletrain")


class Step:
    """One global batch. Every rank must make the same updates on it."""

    def __init__(self, run: Run, batch: LocalBatch) -> None:
        self.index: int = run.step  # completed steps
        self.epoch: int = batch.whole.start.epoch  # completed epochs
        self.total_steps: int | None = run.known_total_steps
        self.models: Mapping[str, Any] = run.models.modules
        self.optimizers: list[str] = list(run.updaters)
        self._run, self._batch = run, batch
        self._updates = 0
        self._tokens: float | None = None  # the first count that the task gave
        self._stepped: set[str] = set()
        self._caches = [Cache() for _ in batch.micro_batches]
        self._seed("between")

    def update(self, name: str | Sequence[str], fn: LossFunction, count: CountFunction | None = None) -> None:
        """Step the optimizer `name`, or several, on the gradient of `fn` over the whole global batch.

        Args:
            name: Every other optimizer's parameters are frozen meanwhile.
            fn: Takes `(batch, ctx)` and returns the mean loss over that micro-batch.
            count: Takes `batch` and returns what that mean is over. The default is the task's `count`.
        """
        names = self._checked(name)
        with self._run.backend.taking_over():
            self._update(names, fn, count)

    def log(self, **values: float | torch.Tensor) -> None:
        """Record rank 0's numbers under these names, in the next row of the metrics."""
        self._run.metrics_log.log(numbers(values, "step.log"))

    def constrain(self, name: str, fn: Callable[[str, torch.Tensor], object]) -> None:
        """Change the weights that the optimizer `name` trains, as WGAN's clipping does.

        Args:
            fn: Takes a parameter's name and this rank's range of it, and changes that in place, element by element.
        """
        engine = self._run.updaters[self._checked(name)[0]].engine
        with self._run.backend.taking_over(), torch.no_grad():
            for key in engine.trainable:
                if (view := engine.values[key].view).numel():
                    fn(key.partition("/")[2], view)
            engine.refresh()

    def _update(self, names: list[str], fn: LossFunction, count: CountFunction | None) -> None:
        run = self._run
        run.backend.announce_update(names)
        if count is None and overrides(run.task, "count"):
            count = run.task.count
        counted = run.counting.count(count, self._batch)
        if counted.is_zero():
            log.warning("step %d: the batch's count is zero, so the update of %s is skipped.", self.index + 1, names[0])
        else:
            self._optimize(names, run.models.compiled_loss(fn), counted)
        if count and self._tokens is None:
            self._tokens = counted.total()
        self._updates += 1
        self._seed("between")

    def _optimize(self, names: list[str], fn: LossFunction, count: Count) -> None:
        run = self._run
        updaters = [run.updaters[name] for name in names]
        scale = shared_scale(updaters)
        run.models.check_still_frozen()
        run.buffers.start_update()
        with run.backend.updating(names):
            logged = self._accumulate(names, fn, count, scale)
            run.buffers.end_forwards(batch_is_cut=len(logged) * run.world.size > 1)
            rates = {updater.name: updater.set_rates(self.index, run.total_steps) for updater in updaters}
            run.before_optimizer_step()
            self._seed("optimizer")  # hooks and optimizers that draw noise must draw the same on every rank
            excess = self._excess(count)
            with phase("optimizer"), run.backend.stepping(names):
                norms = run.backend.gradient_norms(names, scale * excess, may_overflow=run.precision == "fp16")
                stepped = finish_update(updaters, norms, excess, self.index, run.config.nonfinite_limit)
        if stepped:
            self._stepped.update(norms)
        else:
            run.buffers.undo_update()
        means = Means()
        for values, own in zip(logged, count.own, strict=True):
            if own:
                means.add(values, own / count.total())
        for updater in updaters:
            facts = {"lr": rates[updater.name], "grad_norm": norms.get(updater.name, 0.0)}
            if updater.loss_scale:
                facts["loss_scale"] = scale
            run.metrics_log.note(updater.name, means, facts, count.total())

    def _accumulate(self, names: list[str], fn: LossFunction, count: Count, scale: float) -> list[dict[str, Any]]:
        """Run every micro-batch's forward and backward. Returns what each logged, its loss included."""
        run, micro_batches = self._run, self._batch.micro_batches
        logged = []
        for slot, micro in enumerate(micro_batches):
            if slot:
                run.buffers.next_micro_batch()
            ctx = run.context(self._caches[slot], self.epoch)
            micro_pass = MicroPass(
                loss=partial(self._loss, fn, slot, ctx),
                weight=partial(_weight, slot, count, scale),
                unit=lambda: scale * self._excess(count),
                live=count.own[slot] > 0,
                first=slot == 0,
                last=slot == len(micro_batches) - 1,
            )
            with run.flops.watching(tuple(names), micro.content, micro.filler), phase("micro-batch"):
                run.backend.accumulate(names, micro_pass)
            logged.append(ctx._logged)
        return logged

    def _loss(self, fn: LossFunction, slot: int, ctx: Context) -> torch.Tensor:
        run, micro = self._run, self._batch.micro_batches[slot]
        self._seed(micro.number)
        run.world.heartbeat.beat()
        with autocast(run.world.device, run.dtype), run.world.stopwatch.running(), phase("forward"):
            loss = call_loss(fn, run.on_device(micro), ctx)
        ctx._logged.update(run.metrics_log.with_loss(ctx._logged, loss.detach()))
        return loss

    def _excess(self, count: Count) -> float:
        """What the reduced gradient is too large by, beside the loss scale. Engines average over the ranks."""
        return count.total() / count.divisor() / self._run.world.size

    def _checked(self, name: str | Sequence[str]) -> list[str]:
        names = [name] if isinstance(name, str) else list(dict.fromkeys(name))
        for one in names or [""]:
            if one not in self._run.updaters:
                raise UsageError(
                    f"train_step names {one!r}, but there is no such optimizer. {suggest(one, self._run.updaters)}"
                )
        return names

    def _seed(self, place: int | str) -> None:
        seed_all(derive(self._run.config.seed, "step", self.index, self._updates, place), self._run.world.device)


def _weight(slot: int, count: Count, scale: float) -> float:
    """The micro-batch's share and no more, so that a backward which clamps sees what one plain process would."""
    return count.own[slot] / count.divisor() * scale
