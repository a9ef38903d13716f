"""Runs the task's functions on this rank's micro-batches of a step, with a backward or without."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from scaletrain.backends import MicroPass
from scaletrain.data.batches import LocalBatch
from scaletrain.errors import UsageError
from scaletrain.models.compiling import allow_passes_without_gradients
from scaletrain.models.context.idle import silenced
from scaletrain.reporting.flops import FlopCounter
from scaletrain.reporting.profiling import phase
from scaletrain.task import Context, describe
from scaletrain.train_module.counting import Count
from scaletrain.train_module.losses import Cache, name_of
from scaletrain.train_module.module import TrainModule
from scaletrain.train_module.state import TrainState

T = TypeVar("T")

_SAME_FORWARDS = (
    "The models stay sharded in this pass, so every rank must make the same forwards. If they needn't, declare the "
    "model as st.Model(..., branching=True)."
)


class Passes:
    """One step's micro-batches on this rank, each with its cache. A slot is a micro-batch's place among them."""

    def __init__(
        self,
        module: TrainModule,
        state: TrainState,
        batch: LocalBatch,
        flops: FlopCounter,
        seed_for: Callable[[int | str], None],
    ) -> None:
        self.batch = batch
        self.seed_for = seed_for
        self._module = module
        self._state = state
        self._flops = flops
        self._caches = [Cache() for _ in batch.micro_batches]
        self._batch_cache: Cache | None = None

    def __len__(self) -> int:
        return len(self._caches)

    def context(self, slot: int) -> Context:
        ctx = self._module.context(self._state, self._caches[slot], self.batch.whole.start.epoch)
        if self.batch.micro_batches[slot].filler:
            return replace(ctx, filler=True)
        return ctx

    def batch_context(self) -> Context:
        """For a function of the whole global batch, which has a cache of its own."""
        if self._batch_cache is None:
            self._batch_cache = Cache()
        return self._module.context(self._state, self._batch_cache, self.batch.whole.start.epoch)

    def forward(self, function: Callable[[Any, Context], T], slot: int, ctx: Context, purpose: str = "") -> T:
        """Call `function` on a micro-batch. Within an update, it draws the same noise for the same `purpose`."""
        module = self._module
        micro = self.batch.micro_batches[slot]
        self.seed_for(f"{purpose}{micro.number}")
        module.world.heartbeat.beat()
        with module.slices_of(micro), module.forward_of(micro), module.world.stopwatch.running(), phase("forward"):
            return function(module.on_device(micro), ctx)

    def accumulate(
        self,
        names: Sequence[str],
        slot: int,
        loss: Callable[[], torch.Tensor],
        weight: Callable[[], float],
        count: Count,
        loss_scale: float,
        live: bool,
        kind: str = "",
    ) -> None:
        """One forward and backward, as `MicroPass` describes it. Those of one `kind` cost alike for each element."""
        micro = self.batch.micro_batches[slot]
        if slot:
            self._module.buffers.next_micro_batch()
        if micro.slices and not micro.filler and not live:
            loss = partial(_only_for_other_slices, loss)
            live = True
        micro_pass = MicroPass(
            loss=loss,
            weight=weight,
            unit=lambda: loss_scale * self.excess(count),
            live=live,
            first=slot == 0,
            last=slot == len(self._caches) - 1,
        )
        watching = self._flops.watching((*names, kind), micro.content, micro.filler)
        with watching, phase("micro-batch"), self._module.slices_of(micro):
            self._module.backend.runner.accumulate(names, micro_pass)

    def excess(self, count: Count) -> float:
        """What the reduced gradient is too large by, beside the loss scale. Engines average over the losses."""
        return count.total() / count.divisor() / self._module.world.mesh.loss_size

    def end_forwards(self) -> None:
        """Follows an update's forward of each micro-batch."""
        self._module.buffers.end_forwards(batch_is_cut=len(self._caches) * self._module.world.mesh.loss_size > 1)

    def without_gradients(self, visit: Callable[[int], None], whole_weights: bool) -> None:
        """Call `visit` with each slot. Every rank must call this."""
        module = self._module
        errors: list[Exception] = []
        if module.config.compile:
            allow_passes_without_gradients()

        def visit_all() -> None:
            try:
                for slot in range(len(self)):
                    if slot:
                        module.buffers.next_micro_batch()
                    module.backend.runner.start_pass()
                    visit(slot)
                    module.backend.runner.end_pass()
            except Exception as error:
                if not whole_weights:  # the other ranks may be waiting in a collective
                    raise
                errors.append(error)  # raised once the models are sharded again, since the task may catch it

        with module.keeping_gradients(), phase("inference"):
            module.backend.runner.infer(visit_all, whole_weights, _SAME_FORWARDS)
        if errors:
            raise errors.pop()

    def fill_caches(self, fn: Callable[[Any, Context], Any], purpose: str, whole_weights: bool) -> list[dict[str, Any]]:
        """The pass of `step.infer`. Returns what each micro-batch logged."""
        logged = []

        def visit(slot: int) -> None:
            ctx = self.context(slot)
            keep_results(fn, self.forward(fn, slot, ctx, f"{purpose}/"), ctx)
            logged.append(ctx._logged)

        self._module.buffers.start_inference()
        self.without_gradients(visit, whole_weights)
        return logged


def _only_for_other_slices(loss: Callable[[], torch.Tensor]) -> torch.Tensor:
    return silenced(loss())


def keep_results(fn: Callable[..., Any], results: Any, ctx: Context) -> None:
    """Put what the function of `step.infer` has returned into its micro-batch's cache."""
    if results is None:
        return
    if not isinstance(results, Mapping):
        raise UsageError(
            f"{name_of(fn)} should return a dict of what step.infer is to keep in ctx.cache, or None, "
            f"but it returned {describe(results)}."
        )
    ctx.cache.update(results)
