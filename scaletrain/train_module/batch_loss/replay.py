"""The gradient of a `batch_loss`, by gradient caching (Gao et al., arXiv 2101.06983).

A first pass without gradients gives every example's outputs. The micro-batches are then replayed with the same noise.
The first one's forward goes on into the loss, whose backward leaves the gradient of every row, and the others each take
their own rows of that. So the loss runs once, inside an ordinary forward, and may use parameters like any other.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from scaletrain.distributed.device import autocast
from scaletrain.errors import UsageError
from scaletrain.models.buffers import Snapshot
from scaletrain.reporting.metrics.log import MetricsLog
from scaletrain.reporting.metrics.means import Means
from scaletrain.reporting.profiling import phase
from scaletrain.task import Context, LossFunction
from scaletrain.train_module.batch_loss.outputs import Columns, as_outputs, call_outputs, layout_of, require_one_layout
from scaletrain.train_module.batch_loss.table import Table
from scaletrain.train_module.counting import Count
from scaletrain.train_module.losses import Cache, call_loss, name_of
from scaletrain.train_module.module import TrainModule
from scaletrain.train_module.passes import Passes
from scaletrain.train_module.terms import Record, add_logged, add_up, weighted_means

# How far the replay's outputs may be from the first pass's, as a share of their size. Kernels may round differently.
_TOLERANCE = 1e-3
_HALF_TOLERANCE = 5e-2
_SMALLEST_SIZE = 1e-3  # an output near zero may be a difference, which has the rounding of larger numbers


class Replay:
    """One update's forwards and backwards, for the loss `batch_loss` of the outputs that `fn` gives."""

    def __init__(
        self, module: TrainModule, passes: Passes, metrics_log: MetricsLog, fn: LossFunction, batch_loss: LossFunction
    ) -> None:
        self._module = module
        self._world = module.world
        self._passes = passes
        self._metrics_log = metrics_log
        self._fn = fn
        self._batch_loss = batch_loss
        self._replays = len(passes) > 1  # a rank's only micro-batch can keep its graph while the outputs are gathered
        self._table: Table
        self._logged: list[tuple[dict[str, Any], float]] = []  # by each micro-batch, with its weight
        self._records: list[Record] = []  # of the loss
        self._differences: list[torch.Tensor] = []  # of the replay from the first pass, in tolerances
        self._around_loss: list[Snapshot] = []  # the buffers just before the loss, and just after

    def accumulate(self, names: Sequence[str], count: Count, loss_scale: float) -> Means:
        """`count` is that of the examples. Returns this rank's part of what was logged."""
        passes = self._passes
        share = 1 / self._world.mesh.loss_size  # every rank computes the same loss
        if self._replays:
            self._first_pass()
        weight = loss_scale * share * count.total() / count.divisor()
        passes.accumulate(names, 0, self._loss, lambda: weight, count, loss_scale, live=True, kind="batch_loss")
        if self._replays:
            self._replay_the_rest(names, count, loss_scale)
            self._require_same_outputs()
        means = weighted_means(self._records, [share], None, self._metrics_log)
        add_logged(means, self._logged, self._metrics_log)
        return means

    def _first_pass(self) -> None:
        """It leaves no trace in the buffers, the caches or the metrics."""
        passes = self._passes
        own: list[Columns] = []

        def visit(slot: int) -> None:
            ctx = passes.context(slot)
            columns = self._outputs(slot, replace(ctx, cache=Cache(ctx.cache)))
            # A view, such as a first token's, would keep its whole tensor alive.
            own.append({name: column.detach().clone() for name, column in columns.items()})

        buffers = self._buffers()
        passes.without_gradients(visit, whole_weights=self._module.config.gather_once)
        passes.end_forwards()
        buffers.restore()
        self._table = Table(own, passes.batch, self._world)

    def _loss(self) -> torch.Tensor:
        """The first micro-batch's forward, and then the whole batch's loss."""
        columns = self._outputs_with_graph(0)
        if self._replays:
            self._around_loss.append(self._buffers())
        else:
            self._passes.end_forwards()
            self._module.backend.runner.end_pass()  # a rank on a longer path may need this one for its blocks first
            self._table = Table([columns], self._passes.batch, self._world)
        outputs = as_outputs(self._table.joined_to(columns))
        ctx = self._passes.batch_context()
        self._passes.seed_for("batch_loss")
        with autocast(self._world.device, self._module.dtype), phase("batch loss"):
            loss = call_loss(self._batch_loss, outputs, ctx)
        self._module.buffers.detach()  # a teacher's outputs have a graph here, so a running mean of them gets one too
        if self._replays:
            self._around_loss.append(self._buffers())
        self._records.append(Record.of(loss, ctx))
        return add_up(loss, self._world.device)

    def _replay_the_rest(self, names: Sequence[str], count: Count, loss_scale: float) -> None:
        """They must find the buffers as the first pass did, so what the loss has changed there comes after them."""
        before_loss, after_loss = self._around_loss
        before_loss.restore()
        for slot in range(1, len(self._passes)):
            loss = partial(self._surrogate_loss, slot)
            self._passes.accumulate(names, slot, loss, lambda: 1.0, count, loss_scale, live=count.own[slot] > 0)
        after_loss.restore_changes_since(before_loss)

    def _surrogate_loss(self, slot: int) -> torch.Tensor:
        return self._table.surrogate_loss(self._outputs_with_graph(slot), slot)

    def _outputs(self, slot: int, ctx: Context) -> Columns:
        size = len(self._passes.batch.micro_batches[slot].indices)
        return self._passes.forward(partial(call_outputs, self._fn, size, self._world.device), slot, ctx)

    def _outputs_with_graph(self, slot: int) -> Columns:
        ctx = self._passes.context(slot)
        columns = self._outputs(slot, ctx)
        self._logged.append((ctx._logged, self._passes.batch.micro_batches[slot].weight))
        if self._replays:
            require_one_layout([self._table.layout, layout_of(columns)])
        if self._replays and not ctx.filler:
            for name, rows in columns.items():
                if rows.requires_grad and rows.numel():
                    self._differences.append(self._difference(rows.detach(), self._table.rows(name, slot)))
        return columns

    def _difference(self, replayed: torch.Tensor, first: torch.Tensor) -> torch.Tensor:
        """As a multiple of what rounding could explain. What is not finite is left to the gradient's own check."""
        tolerance = _TOLERANCE
        if self._module.dtype != torch.float32 or first.itemsize < 4:
            tolerance = _HALF_TOLERANCE
        finite = replayed.isfinite() & first.isfinite()
        distance = torch.where(finite, replayed - first, 0).abs().float().norm()
        size = torch.where(finite, first, 0).abs().float().norm() + _SMALLEST_SIZE * first.numel() ** 0.5
        return distance / size / tolerance

    def _require_same_outputs(self) -> None:
        """On all ranks or on none, and before the weights change."""
        differs = bool(self._differences) and bool((torch.stack(self._differences) > 1).any())
        if self._world.sum([differs])[0]:
            raise UsageError(
                f"{name_of(self._fn)} gave other outputs when it ran again on the same micro-batch, so the gradient of "
                "the batch_loss would be wrong. Draw its noise from torch, NumPy or `random`, not from a generator of "
                "your own, and keep what it changes in persistent buffers, or change that in the batch_loss."
            )

    def _buffers(self) -> Snapshot:
        return self._module.buffers.snapshot(self._module.models.modules)
