"""One step, as the task's `train_step` sees it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch

from scaletrain.cluster.device import autocast
from scaletrain.data.batches import LocalBatch
from scaletrain.errors import UsageError, suggest
from scaletrain.reporting.metrics import Means
from scaletrain.reporting.profiling import phase
from scaletrain.seeds import derive, seed_all
from scaletrain.task import Context, CountFunction, LossFunction, overrides
from scaletrain.training.losses import Cache, call_count, call_loss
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
        self._counted: list[tuple[CountFunction | None, list[float], float]] = []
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
        counts, total = self._counts(count := count or (run.task.count if overrides(run.task, "count") else None))
        if count and self._tokens is None:
            self._tokens = total
        if total:
            self._optimize(names, fn, [own / total for own in counts])
        else:
            log.warning("step %d: the batch's count is zero, so the update of %s is skipped.", self.index + 1, names[0])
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

    def _optimize(self, names: list[str], fn: LossFunction, shares: list[float]) -> None:
        run, means = self._run, Means()
        updaters = [run.updaters[name] for name in names]
        scale = shared_scale(updaters)
        run.models.check_still_frozen()
        run.buffers.start_update()
        with run.backend.updating(names):
            for slot, share in enumerate(shares):
                if slot:
                    run.buffers.next_micro_batch()
                compute = partial(self._weighted_loss, fn, slot, share, scale, means)
                with phase("micro-batch"):
                    run.backend.accumulate(names, compute, live=share > 0, last=slot == len(shares) - 1)
            rates = {updater.name: updater.set_rates(self.index, run.total_steps) for updater in updaters}
            run.before_optimizer_step()
            with phase("optimizer"):
                norms, stepped = finish_update(updaters, self.index, run.config.nonfinite_limit)
        if stepped:
            self._stepped.update(norms)
        else:
            run.buffers.undo_update()
        for updater in updaters:
            facts = {"lr": rates[updater.name], "grad_norm": norms.get(updater.name, 0.0)}
            run.journal.note(updater.name, means, facts | ({"loss_scale": scale} if updater.loss_scale else {}))

    def _weighted_loss(self, fn: LossFunction, slot: int, share: float, scale: float, means: Means) -> torch.Tensor:
        run, micro = self._run, self._batch.micro_batches[slot]
        ctx = Context(run.models.modules, self.index, run.world.device, self._caches[slot])
        self._seed(micro.number)
        run.world.pulse.beat()
        with autocast(run.world.device, run.dtype), run.world.stopwatch.running(), phase("forward"):
            loss = call_loss(fn, run.on_device(micro), ctx)
        if share:
            means.add({**ctx._logged, "loss": loss.detach()}, share)
        if not loss.requires_grad:  # a constant; this rank still has to join the backward
            loss = loss.detach().requires_grad_()
        return loss * (share * run.world.size * scale)  # engines average over the ranks

    def _counts(self, function: CountFunction | None) -> tuple[list[float], float]:
        for known, counts, total in self._counted:
            if known == function:
                return counts, total
        counts = [call_count(function, micro) for micro in self._batch.micro_batches]
        total = len(self._batch.whole.indices) if function is None else self._run.world.sum([sum(counts)])[0]
        self._counted.append((function, counts, total))
        return counts, total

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
