"""An evaluation, as the task's `evaluate` sees it."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch

from scaletrain.checkpoint.manifest import NAME_PATTERN
from scaletrain.cluster.device import autocast
from scaletrain.data.order import Position
from scaletrain.errors import UsageError, explained, suggest
from scaletrain.reporting.images import write_grid
from scaletrain.reporting.metrics import Means, reduce_means
from scaletrain.seeds import derive, seed_all
from scaletrain.task import Context, CountFunction, LossFunction, describe
from scaletrain.training.losses import Cache, call_count, call_loss

if TYPE_CHECKING:
    from scaletrain.training.run import Run

log = logging.getLogger("scaletrain")


class Evaluation:
    """Every rank must make the same calls, because sharded models communicate as they run."""

    def __init__(self, run: Run) -> None:
        self.step: int = run.step
        self.models: Mapping[str, Any] = run.models.modules
        self.device: torch.device = run.world.device
        self._run = run
        self._metrics: dict[str, float] = {}
        self._seed("between")

    def mean(self, data: str, fn: LossFunction, count: CountFunction | None = None, *, name: str = "loss") -> float:
        """The count-weighted mean of `fn(batch, ctx)` over the set `data`, in which each example counts once.

        It is recorded as "<data>/<name>", and what `fn` passes to `ctx.log` is recorded beside it.
        """
        run, means = self._run, Means()
        if data not in run.data:
            raise UsageError(f"ev.mean({data!r}): data() has no such set. {suggest(data, run.data)}")
        order = run.order_of(data, drop_last=False)
        epoch = islice(order.batches(Position(0, 0, run.config.seed)), order.steps_left_in_epoch(0))
        with autocast(self.device, torch.float32), closing(run.load(data, epoch)) as batches:
            for micro in (micro for batch in batches for micro in batch.micro_batches):
                ctx = Context(self.models, self.step, self.device, Cache())
                self._seed(data, micro.start.offset, micro.number)
                weight = call_count(count or run.task.count, micro)
                run.world.pulse.beat()
                run.backend.start_pass()
                with autocast(self.device, run.dtype):
                    value = call_loss(fn, micro, ctx)
                run.backend.end_pass()
                if weight:
                    means.add({**ctx._logged, name: value}, weight)
        self._seed("between")
        if not (results := reduce_means({data: means}, run.world)):
            log.warning("step %d: the count of the set %r is zero, so it has no mean.", self.step, data)
        self._metrics |= results
        return results.get(f"{data}/{name}", math.nan)

    def log(self, **values: float | torch.Tensor) -> None:
        """Record rank 0's numbers as "val/<name>"."""
        self._metrics |= {f"val/{name}": float(value) for name, value in values.items()}

    def images(self, name: str, images: torch.Tensor, *, columns: int | None = None) -> None:
        """Write rank 0's `images`, (N, 1 or 3, height, width) and from 0 to 1, to samples/<name>-<step>.png."""
        if not re.fullmatch(NAME_PATTERN, name):
            raise UsageError(f"ev.images({name!r}): use letters, digits, '_', '-' and '.' in the name.")
        if not (isinstance(images, torch.Tensor) and images.ndim == 4 and images.shape[1] in (1, 3) and images.numel()):
            raise UsageError(f"ev.images takes a tensor of shape (N, 1 or 3, height, width), not {describe(images)}.")
        if self._run.world.is_main:
            with explained(f"write a sample to {self._run.folder}"):
                write_grid(self._run.folder / "samples" / f"{name}-{self.step:08d}.png", images, columns)

    def _seed(self, *place: int | str) -> None:
        # Not a function of the step, so that samples from different steps show the same noise.
        seed_all(derive(self._run.config.seed, "evaluation", *place), self.device)


def evaluate(run: Run) -> dict[str, float]:
    evaluation = Evaluation(run)
    with run.world.pulse.during("evaluating"), _eval_mode(run), autocast(run.world.device, run.dtype):
        run.backend.infer(lambda: run.task.evaluate(evaluation))
    return run.world.on_main(lambda: evaluation._metrics)


@contextmanager
def _eval_mode(run: Run) -> Iterator[None]:
    modes = {module: module.training for model in run.models.trained.values() for module in model.modules()}
    for model in run.models.trained.values():
        model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
