"""The `st.Evaluation` that a task gets, and the pass that runs the task's `evaluate` with it."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from scaletrain.checkpoint.manifest import NAME_PATTERN
from scaletrain.data.copies import to_device
from scaletrain.data.dealing import MicroBatch
from scaletrain.data.feed import Batches, Feed
from scaletrain.distributed.device import autocast, free_memory
from scaletrain.errors import DataError, UsageError, explained, suggest
from scaletrain.models.changes.modes import Modes
from scaletrain.reporting.images import write_grid
from scaletrain.reporting.metrics.log import MetricsLog
from scaletrain.reporting.metrics.means import Means, reduce_means
from scaletrain.reporting.metrics.sources import SourceMeans, loss_of, summed, totals_of
from scaletrain.seeds import derive, seed_all
from scaletrain.task import Context, CountFunction, Evaluation, LossFunction, Task, describe, overrides
from scaletrain.train_module.batch_loss.outputs import (
    as_outputs,
    call_outputs,
    layout_of,
    refuse_count,
    require_one_layout,
)
from scaletrain.train_module.context.probe import Probe
from scaletrain.train_module.context.subject import Subject
from scaletrain.train_module.losses import Cache, call_count, call_loss, miscount, miscounted, takes_context
from scaletrain.train_module.module import TrainModule
from scaletrain.train_module.rows import join_rows, split_rows
from scaletrain.train_module.state import TrainState
from scaletrain.train_module.terms import Record, TermCounts, add_logged, mixed_counts, source_means, weighted_means

log = logging.getLogger("scaletrain")

_SAME_FORWARDS = (
    "The models stay sharded in this evaluation, so every rank must make the same forwards. Set eval.whole_weights "
    "to true if they fit, declare the model with branching=True, or give `generate` synced_gpus=True."
)

NEEDS = 'evaluation takes an evaluate(ev) method, or a loss() and a "val" set.'


class Interrupted(BaseException):
    """The run has to stop, and can't wait for its evaluation. A task's `except Exception` lets this pass."""


@dataclass(frozen=True)
class EvaluationInputs:
    """What an evaluation works on."""

    module: TrainModule
    state: TrainState
    feeds: Mapping[str, Feed]
    metrics_log: MetricsLog

    @cached_property
    def is_possible(self) -> bool:
        return can_evaluate(self.module.task, self.feeds)

    @cached_property
    def probes(self) -> Mapping[str, Probe]:
        """For context parallelism, by the set's name."""
        return defaultdict(partial(Probe, self.module))


def can_evaluate(task: Task, feeds: Mapping[str, Feed]) -> bool:
    """Whether the task has what `NEEDS` names."""
    return overrides(task, "evaluate") or (len(feeds) > 1 and overrides(task, "loss"))


class SetEvaluation(Evaluation):
    """Runs the task's functions over its sets. `interruption` is asked on all ranks between two batches."""

    def __init__(self, inputs: EvaluationInputs, interruption: Callable[[], str | None]) -> None:
        self.step = inputs.state.step
        self.models = inputs.module.models.modules
        self.device = inputs.module.world.device
        self.sets = [name for name in inputs.feeds if name != "train"]
        self.recorded: dict[str, float] = {}
        self._inputs = inputs
        self._module = inputs.module
        self._world = inputs.module.world
        self._interruption = interruption
        self._seed("between")

    def mean(
        self,
        data: str,
        fn: LossFunction,
        count: CountFunction | None = None,
        *,
        name: str = "loss",
        batch_loss: LossFunction | None = None,
    ) -> float:
        refuse_count(count, batch_loss)
        by_source: SourceMeans = {}
        if batch_loss is None:
            means, by_source = self._means(data, fn, count or self._module.task.count, name)
        else:
            means = self._batch_means(data, fn, batch_loss, name)
        results = reduce_means({data: means.totals()}, self._world)
        if not results:
            log.warning("step %d: the count of the set %r is zero, so it has no mean.", self.step, data)
        self.recorded |= results
        if self._inputs.feeds[data].sources:
            totals = summed(self._world.per_loss.all_gather(totals_of(by_source)))
            self.recorded |= {f"{data}/{name}/{source}": loss_of(totals[source]) for source in sorted(totals)}
        return results.get(f"{data}/{name}", math.nan)

    def _means(self, data: str, fn: LossFunction, count: CountFunction, name: str) -> tuple[Means, SourceMeans]:
        records = []
        counts = []
        sizes = []
        sources = []
        wrong = []
        with_context = takes_context(count)
        subject = Subject(fn, count)

        def add(micro: MicroBatch, batch: Any, ctx: Context) -> None:
            loss = call_loss(fn, batch, ctx)
            if micro.filler:
                return
            records.append(Record.of(loss, ctx))
            sizes.append(micro.weight)
            sources.append(micro.source)
            counter = self._inputs.probes[data].count_for(subject)
            if with_context:
                counts.append(call_count(counter, micro, ctx))
            else:
                counts.append(call_count(counter, micro))
                wrong.append(miscount(counter, micro) is not None)

        self._visit(data, add, subject)
        numbers = [one for one in counts if not isinstance(one, dict)]
        tally = [len(counts) - len(numbers), len(numbers), sum(sizes), sum(wrong)]
        by_term, plain, examples, wrong_anywhere = self._world.per_loss.sum(tally)
        if by_term and plain:
            raise mixed_counts()
        if wrong_anywhere:
            raise miscounted(count)
        weights = numbers
        terms = None
        if by_term:
            weights = [size / examples for size in sizes]
            terms = TermCounts.summed(counts, self._world)
        means = weighted_means(records, weights, terms, self._inputs.metrics_log, name)
        return means, source_means(records, weights, terms, sources)

    def _batch_means(self, data: str, fn: LossFunction, batch_loss: LossFunction, name: str) -> Means:
        """The batches have the size of training's, on which such a loss depends, whatever the number of ranks."""
        metrics_log = self._inputs.metrics_log
        own_rows: dict[int, Any] = {}
        layouts = []
        logged = []

        def add(micro: MicroBatch, batch: Any, ctx: Context) -> None:
            columns = call_outputs(fn, len(micro.indices), self.device, batch, ctx)
            if not micro.filler:
                layouts.append(layout_of(columns))
                own_rows.update(zip(micro.indices, split_rows(columns, micro.size), strict=True))
                logged.append((ctx._logged, micro.weight))

        self._visit(data, add, Subject(fn, returns="rows"))
        require_one_layout(list(chain.from_iterable(self._world.all_gather(layouts))))
        rows = self._in_order(own_rows)

        records = []
        sizes = []
        batch_size = self._module.config.batch_size
        for start in range(0, len(rows), batch_size):
            batch = rows[start : start + batch_size]
            outputs = as_outputs(to_device(join_rows(batch), self.device))
            ctx = self._context()
            with autocast(self.device, torch.float32), self._pass(data, "batch_loss", start):
                records.append(Record.of(call_loss(batch_loss, outputs, ctx), ctx))
            sizes.append(len(batch))
        self._seed("between")
        means = weighted_means(records, sizes, None, metrics_log, name)
        add_logged(means, logged, metrics_log)
        return means

    def collect(self, data: str, fn: Callable[[Any, Context], Any]) -> Any:
        own_rows: dict[int, Any] = {}

        def add(micro: MicroBatch, batch: Any, ctx: Context) -> None:
            rows = split_rows(fn(batch, ctx), len(micro.indices))
            if not micro.filler:
                own_rows.update(zip(micro.indices, rows, strict=True))

        self._visit(data, add)
        return join_rows(self._in_order(own_rows))

    def _in_order(self, own_rows: dict[int, Any]) -> list[Any]:
        """All ranks' rows, by their examples' indices."""
        all_rows: dict[int, Any] = {}
        for of_one_rank in self._world.per_group.all_gather(own_rows):
            all_rows |= of_one_rank
        return [all_rows[index] for index in sorted(all_rows)]

    def log(self, **values: float | torch.Tensor) -> None:
        for name, value in values.items():
            if "/" not in name:
                name = f"val/{name}"
            self.recorded[name] = float(value)

    def images(self, name: str, images: torch.Tensor, *, columns: int | None = None) -> None:
        if not (isinstance(images, torch.Tensor) and images.ndim == 4 and images.shape[1] in (1, 3) and images.numel()):
            raise UsageError(f"ev.images takes a tensor of shape (N, 1 or 3, height, width), not {describe(images)}.")
        self._write_sample(name, "png", lambda path: write_grid(path, images, columns))

    def text(self, name: str, text: str | Sequence[str]) -> None:
        if isinstance(text, str):
            text = [text]
        if not (isinstance(text, list | tuple) and all(isinstance(item, str) for item in text)):
            raise UsageError(f"ev.text takes a string or a list of them, not {describe(text)}.")
        joined = "\n\n-----\n\n".join(text)
        self._write_sample(name, "txt", lambda path: path.write_bytes(joined.encode(errors="backslashreplace")))

    def _write_sample(self, name: str, suffix: str, write: Callable[[Path], object]) -> None:
        if not re.fullmatch(NAME_PATTERN, name):
            raise UsageError(f"{name!r} can't name a sample: use letters, digits, '_', '-' and '.' in the name.")
        if not self._world.is_main:
            return
        run_folder = Path(self._module.config.output_dir).expanduser()
        with explained(f"write a sample to {run_folder}"):
            samples = run_folder / "samples"
            samples.mkdir(parents=True, exist_ok=True)
            write(samples / f"{name}-{self.step:08d}.{suffix}")

    def _visit(
        self, data: str, visit: Callable[[MicroBatch, Any, Context], None], subject: Subject | None = None
    ) -> None:
        """Call `visit` on each of this rank's micro-batches of the set `data`.

        Under context parallelism it gets slices, if there is a `subject` to test on them, and else whole sequences.
        """
        module = self._module
        feeds = self._inputs.feeds
        if data not in feeds:
            raise UsageError(f"evaluate names {data!r}, but data() has no such set. {suggest(data, feeds)}")
        settings = module.config.eval
        batches = feeds[data].once(settings.batch_size or feeds[data].loading.micro_batch_size, settings.max_examples)
        with autocast(self.device, torch.float32), closing(batches):
            for micro in self._until_interrupted(batches):
                if subject is None:
                    micro = micro.unsliced()
                elif self._world.mesh.context_size > 1:
                    self._inputs.probes[data].check(subject, [micro], self._context(), inferring=True)
                with self._pass(data, micro.indices[0]), module.slices_of(micro):
                    visit(micro, module.on_device(micro), replace(self._context(), filler=micro.filler))
        self._seed("between")

    @contextmanager
    def _pass(self, *place: int | str) -> Iterator[None]:
        """Surrounds one call of a function of the task's."""
        module = self._module
        self._seed(*place)
        self._world.heartbeat.beat()
        module.backend.runner.start_pass()
        with autocast(self.device, module.dtype):
            yield
        module.backend.runner.end_pass()

    def _context(self) -> Context:
        state = self._inputs.state
        return self._module.context(state, Cache(), state.position.epoch)

    def _until_interrupted(self, batches: Batches) -> Iterator[MicroBatch]:
        while True:
            self._module.backend.runner.start_batch()  # before the loading, in which the ranks talk too
            batch = next(batches, None)
            if batch is None:
                return
            reason = self._interruption()
            if reason:
                raise Interrupted(reason)
            if batch.size():
                yield from batch.micro_batches

    def _seed(self, *place: int | str) -> None:
        # Not a function of the step, so that samples from different steps show the same noise.
        seed_all(derive(self._module.config.seed, "evaluation", *place), self.device)


def evaluate(
    inputs: EvaluationInputs,
    weights: AbstractContextManager[Any],
    interruption: Callable[[], str | None] = lambda: None,
) -> dict[str, float]:
    """Rank 0's metrics, on every rank. `weights` is a context in which the models have the weights to evaluate."""
    module = inputs.module
    evaluation = SetEvaluation(inputs, interruption)
    cut_short: list[BaseException] = []

    def call() -> None:
        try:
            module.task.evaluate(evaluation)
        except (Interrupted, DataError) as error:  # raised once the engines and the weights are as they were
            cut_short.append(error)

    world = module.world
    with world.heartbeat.during("evaluating"), weights, _eval_mode(module), autocast(world.device, module.dtype):
        module.backend.runner.infer(call, _gathers_weights(module), _SAME_FORWARDS)
    if cut_short:
        raise cut_short[0]
    return world.on_main(lambda: evaluation.recorded)


def _gathers_weights(module: TrainModule) -> bool:
    needed = module.backend.runner.gathered_bytes()
    if not needed or not overrides(module.task, "evaluate"):
        return False
    wanted = module.config.eval.whole_weights
    if wanted is not None:
        return wanted
    world = module.world
    # Half of what is free stays for activations and a generation's cache.
    return all(world.all_gather(2 * needed < free_memory(world.device, world.local_size)))


@contextmanager
def _eval_mode(module: TrainModule) -> Iterator[None]:
    """Buffers are put back too: some modules update them whatever their mode."""
    models = module.models.trained.values()
    modes = Modes(models)
    with module.backend.train_step():  # a module's own `train` may change weights, as loralib's merges them
        for model in models:
            model.eval()
    module.buffers.start_update()
    try:
        yield
        module.buffers.undo_update()
        with module.backend.train_step():
            modes.restore()
    finally:
        modes.restore_flags()
