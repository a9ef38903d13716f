"""An evaluation, as the task's `evaluate` sees it."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from scaletrain.checkpoint.manifest import NAME_PATTERN
from scaletrain.data.dealing import MicroBatch
from scaletrain.data.feed import Batches
from scaletrain.data.rows import join_rows, split_rows
from scaletrain.distributed.device import autocast, free_memory
from scaletrain.errors import DataError, UsageError, explained, suggest
from scaletrain.reporting.images import write_grid
from scaletrain.reporting.metrics.means import Means, reduce_means
from scaletrain.seeds import derive, seed_all
from scaletrain.task import Context, CountFunction, LossFunction, describe, overrides
from scaletrain.train_module.losses import Cache, call_count, call_loss

if TYPE_CHECKING:
    from scaletrain.trainer.run import Run

log = logging.getLogger("scaletrain")


class Interrupted(BaseException):
    """The run has to stop, and can't wait for its evaluation. A task's `except Exception` lets this pass."""


class Evaluation:
    """Every rank must call `mean` and `collect` alike, because they combine all ranks' results."""

    def __init__(self, run: Run) -> None:
        self.step: int = run.step
        self.models: Mapping[str, Any] = run.models.modules
        self.device: torch.device = run.world.device
        self.sets: list[str] = [name for name in run.feeds if name != "train"]
        self._run = run
        self._metrics: dict[str, float] = {}
        self._seed("between")

    def mean(self, data: str, fn: LossFunction, count: CountFunction | None = None, *, name: str = "loss") -> float:
        """The count-weighted mean of `fn(batch, ctx)` over the set `data`, in which each example counts once.

        It is recorded as "<data>/<name>", and what `fn` passes to `ctx.log` is recorded beside it.
        """
        means = Means()

        def add(micro: MicroBatch, batch: Any, ctx: Context) -> None:
            value = call_loss(fn, batch, ctx)
            if weight := call_count(count or self._run.task.count, micro):
                means.add(self._run.metrics_log.with_loss(ctx._logged, value, name), weight)

        self._visit(data, add)
        if not (results := reduce_means({data: means.totals()}, self._run.world)):
            log.warning("step %d: the count of the set %r is zero, so it has no mean.", self.step, data)
        self._metrics |= results
        return results.get(f"{data}/{name}", math.nan)

    def collect(self, data: str, fn: Callable[[Any, Context], Any]) -> Any:
        """What `fn(batch, ctx)` gives for each example of the set `data`, in the set's order, on every rank's CPU.

        `fn` returns a tensor or a list with a row for each example, or a tuple or dict of them.
        """
        own: dict[int, Any] = {}

        def add(micro: MicroBatch, batch: Any, ctx: Context) -> None:
            rows = split_rows(fn(batch, ctx), len(micro.indices))
            if not micro.filler:
                own.update(zip(micro.indices, rows, strict=True))

        self._visit(data, add)
        everyone = {index: row for theirs in self._run.world.all_gather(own) for index, row in theirs.items()}
        return join_rows([everyone[index] for index in sorted(everyone)])

    def log(self, **values: float | torch.Tensor) -> None:
        """Record rank 0's numbers as "val/<name>". A name with a slash, from a dict, is kept as it is."""
        self._metrics |= {name if "/" in name else f"val/{name}": float(value) for name, value in values.items()}

    def images(self, name: str, images: torch.Tensor, *, columns: int | None = None) -> None:
        """Write rank 0's `images`, (N, 1 or 3, height, width) and from 0 to 1, to samples/<name>-<step>.png."""
        if not (isinstance(images, torch.Tensor) and images.ndim == 4 and images.shape[1] in (1, 3) and images.numel()):
            raise UsageError(f"ev.images takes a tensor of shape (N, 1 or 3, height, width), not {describe(images)}.")
        self._sample(name, "png", lambda path: write_grid(path, images, columns))

    def text(self, name: str, text: str | Sequence[str]) -> None:
        """Write rank 0's `text`, or several, to samples/<name>-<step>.txt."""
        if not (isinstance(text, str | list | tuple) and all(isinstance(item, str) for item in text)):
            raise UsageError(f"ev.text takes a string or a list of them, not {describe(text)}.")
        joined = text if isinstance(text, str) else "\n\n-----\n\n".join(text)
        self._sample(name, "txt", lambda path: path.write_bytes(joined.encode(errors="backslashreplace")))

    def _sample(self, name: str, suffix: str, write: Callable[[Path], object]) -> None:
        if not re.fullmatch(NAME_PATTERN, name):
            raise UsageError(f"{name!r} can't name a sample: use letters, digits, '_', '-' and '.' in the name.")
        if self._run.world.is_main:
            with explained(f"write a sample to {self._run.folder}"):
                (folder := self._run.folder / "samples").mkdir(parents=True, exist_ok=True)
                write(folder / f"{name}-{self.step:08d}.{suffix}")

    def _visit(self, data: str, visit: Callable[[MicroBatch, Any, Context], None]) -> None:
        run, settings = self._run, self._run.config.eval
        if data not in run.feeds:
            raise UsageError(f"evaluate names {data!r}, but data() has no such set. {suggest(data, run.feeds)}")
        batches = run.feeds[data].once(settings.batch_size or run.micro_batch_size, settings.max_examples)
        with autocast(self.device, torch.float32), closing(batches):
            for micro in self._until_interrupted(batches):
                self._seed(data, micro.indices[0])
                run.world.heartbeat.beat()
                run.backend.start_pass()
                with autocast(self.device, run.dtype):
                    visit(micro, run.on_device(micro), run.context(Cache(), run.position.epoch))
                run.backend.end_pass()
        self._seed("between")

    def _until_interrupted(self, batches: Batches) -> Iterator[MicroBatch]:
        while True:
            self._run.backend.start_batch()  # before the loading, in which the ranks talk too
            batch = next(batches, None)
            if batch is None:
                return
            if reason := self._run.interruption():
                raise Interrupted(reason)
            if batch.size():
                yield from batch.micro_batches

    def _seed(self, *place: int | str) -> None:
        # Not a function of the step, so that samples from different steps show the same noise.
        seed_all(derive(self._run.config.seed, "evaluation", *place), self.device)


def evaluate(run: Run) -> dict[str, float]:
    evaluation = Evaluation(run)
    interruptions: list[BaseException] = []

    def call() -> None:
        try:
            run.task.evaluate(evaluation)
        except (Interrupted, DataError) as interruption:  # raised once the engines and the weights are as they were
            interruptions.append(interruption)

    with run.world.heartbeat.during("evaluating"), ExitStack() as stack:
        if run.ema and run.config.ema and run.config.ema.evaluate:
            run.before_optimizer_step()
            stack.enter_context(run.ema.in_place_of_the_weights())
        with _eval_mode(run), autocast(run.world.device, run.dtype):
            run.backend.infer(call, _gathers_weights(run))
    if interruptions:
        raise interruptions[0]
    return run.world.on_main(lambda: evaluation._metrics)


def _gathers_weights(run: Run) -> bool:
    world, wanted = run.world, run.config.eval.whole_weights
    if not (needed := run.backend.gathered_bytes()) or not overrides(run.task, "evaluate"):
        return False
    # Half of what is free stays for activations and a generation's cache.
    return all(world.all_gather(2 * needed < free_memory(world.device, world.local_size))) if wanted is None else wanted


@contextmanager
def _eval_mode(run: Run) -> Iterator[None]:
    """Buffers are put back too: some modules update them whatever their mode."""
    modes = {module: module.training for model in run.models.trained.values() for module in model.modules()}
    with run.backend.train_step():  # a module's own `train` may change weights, as loralib's merges them
        for model in run.models.trained.values():
            model.eval()
    run.buffers.start_update()
    try:
        yield
        run.buffers.undo_update()
        with run.backend.train_step():
            for model in run.models.trained.values():
                model.train(modes[model])
    finally:
        for module, training in modes.items():
            module.training = training
