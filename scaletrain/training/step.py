"""One step, as the task's `train_step` sees it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from scaletrain.cluster.device import autocast
from scaletrain.data.batches import LocalBatch
from scaletrain.errors import UsageError, suggest
from scaletrain.reporting.metrics import Means
from scaletrain.reporting.profiling import phase
from scaletrain.seeds import derive, seed_all
from scaletrain.task import Context, CountFunction, LossFunction, overrides
from scaletrain.training.counting import Count
from scaletrain.training.losses import Cache, call_loss
from scaletrain.training.updater import finish_update, shared_scale

if TYPE_CHECKING:
    from scaletrain.training.run import Run

log = logging.getLogger("scaletrain")


class Step:
    """One global batch. Every rank must make the same updates on it."""

    def __init__(self, run: Run, batch: LocalBatch) -> None:
        self.index: int = run.step  # completed steps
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
        run, names = self._run, self._checked(name)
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

    def constrain(self, name: str, fn: Callable[[str, torch.Tensor], object]) -> None:
        """Change the weights that the optimizer `name` trains, as WGAN's clipping does.

        Args:
            fn: Takes a parameter's name and this rank's range of it, and changes that in place, element by element.
        """
        engine = self._run.updaters[self._checked(name)[0]].engine
        with torch.no_grad():
            for key in engine.trainable:
                if (view := engine.values[key].view).numel():
                    fn(key.partition("/")[2], view)
        engine.refresh()

    def _optimize(self, names: list[str], fn: LossFunction, count: Count) -> None:
        run = self._run
        updaters = [run.updaters[name] for name in names]
        scale = shared_scale(updaters)
        run.models.check_still_frozen()
        run.buffers.start_update()
        with run.backend.updating(names):
            logged = self._accumulate(names, fn, count, scale)
            rates = {updater.name: updater.set_rates(self.index, run.total_steps) for updater in updaters}
            run.before_optimizer_step()
            excess = count.total() / count.divisor()
            with phase("optimizer"), run.backend.stepping(names):
                norms, stepped = finish_update(updaters, excess, self.index, run.config.nonfinite_limit)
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
            run.journal.note(updater.name, means, facts, count.total())

    def _accumulate(self, names: list[str], fn: LossFunction, count: Count, scale: float) -> list[dict[str, Any]]:
        """Run every micro-batch's forward and backward. Returns what each logged, its loss included."""
        run, micro_batches = self._run, self._batch.micro_batches
        logged = []
        for slot, micro in enumerate(micro_batches):
            if slot:
                run.buffers.next_micro_batch()
            ctx = Context(run.models.modules, self.index, run.world.device, self._caches[slot])
            compute = partial(self._weighted_loss, fn, slot, ctx, count, scale)
            with run.flops.watching(tuple(names), micro.content, micro.filler), phase("micro-batch"):
                run.backend.accumulate(names, compute, live=count.own[slot] > 0, last=slot == len(micro_batches) - 1)
            logged.append(ctx._logged)
        return logged

    def _weighted_loss(self, fn: LossFunction, slot: int, ctx: Context, count: Count, scale: float) -> torch.Tensor:
        run, micro = self._run, self._batch.micro_batches[slot]
        self._seed(micro.number)
        run.world.pulse.beat()
        with autocast(run.world.device, run.dtype), run.world.stopwatch.running(), phase("forward"):
            loss = call_loss(fn, run.on_device(micro), ctx)
        ctx._logged.update(run.journal.with_loss(ctx._logged, loss.detach()))
        if not loss.requires_grad:  # a constant; this rank still has to join the backward
            loss = loss.detach().requires_grad_()
        share = count.own[slot] / count.divisor()  # asked for only now, so that it has had the forward to arrive in
        return loss * (share * run.world.size * scale)  # engines average over the ranks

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
