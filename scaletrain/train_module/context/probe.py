"""Tests each of the task's functions before it runs on slices: they must give what whole sequences give.

The test is two forwards without gradients, through the real models, on a few positions of a real micro-batch.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from scaletrain.context.mode import running_exchange
from scaletrain.cross_entropy import unrounded_logits
from scaletrain.data.dealing import MicroBatch, sliced
from scaletrain.distributed.device import autocast, trim_heap
from scaletrain.errors import UsageError
from scaletrain.models.changes.modes import Modes
from scaletrain.seeds import generators_kept, seed_all
from scaletrain.task import Context, CountFunction, overrides
from scaletrain.train_module.batch_loss.outputs import call_outputs
from scaletrain.train_module.context import refusals
from scaletrain.train_module.context.gaps import Gaps
from scaletrain.train_module.context.judging import Judge, Outcome, Rounding
from scaletrain.train_module.context.samples import Sample, shortened, unnamed_sequences
from scaletrain.train_module.context.subject import Subject, Subjects
from scaletrain.train_module.context.trace import Trace
from scaletrain.train_module.context.trials import Trial, Trials
from scaletrain.train_module.losses import Cache, Miscount, by_term, call_count, call_loss, miscount, takes_context
from scaletrain.train_module.module import TrainModule

log = logging.getLogger("scaletrain")

_TESTED_USES = (1, 3, 10, 100)  # a gate, or a table of positions, that starts at zero shows nothing at first
_ROUNDING = Rounding(layer=1e-4, loss=2e-5)  # in fp32
_LOW_PRECISION_ROUNDING = Rounding(layer=2e-2, loss=4e-3)


class Probe:
    """Tests the functions that run on one set. Every rank must call it alike."""

    def __init__(self, module: TrainModule) -> None:
        self._module = module
        self._world = module.world
        self._uses: Counter[Any] = Counter()
        self._gaps: dict[Any, Gaps] = defaultdict(partial(Gaps, module.world))
        self._subjects = Subjects()
        self._trials = Trials()
        self._judge = Judge()

    def check(self, subject: Subject, micro_batches: Sequence[MicroBatch], ctx: Context, inferring: bool) -> None:
        """`inferring` says that the caller is in the backend's pass without gradients already."""
        subject = self._subjects.known_as(subject)
        identity = subject.identity
        gaps = self._gaps[identity]
        long_enough = [micro for micro in micro_batches if micro.slices]
        if gaps.are_new() or self._uses[identity] + 1 in _TESTED_USES:
            runner = self._module.backend.runner
            if inferring:
                runner.start_batch()
            sample = self._agree_on_sample(subject, [*gaps.kept, *long_enough], gaps)
            if sample is None:
                return
            try:
                for trial in self._trials.of(identity, sample):
                    self._test(subject, trial, sample.miscount, ctx, inferring)
            except UsageError as error:
                if self._uses[identity]:
                    raise UsageError(f"{error} {refusals.FOUND_LATE}") from error
                raise
            trim_heap()  # its many small copies would stay in the process's memory
        gaps.look_at(long_enough)
        self._uses[identity] += 1

    def count_for(self, subject: Subject) -> CountFunction | None:
        """The subject's count, as the test has found that slices must use it."""
        return self._judge.count_for(self._subjects.known_as(subject))

    def _agree_on_sample(self, subject: Subject, long_enough: Sequence[MicroBatch], gaps: Gaps) -> Sample | None:
        """All ranks test the same one, and so take the same path. None if no rank's micro-batch is long enough."""
        offer: Sample | str | None = None
        if long_enough:
            try:
                offer = self._sample_of(max(long_enough, key=gaps.untested_in_sample_of), subject.count)
            except UsageError as error:
                offer = str(error)
        samples = []
        for offered in self._world.all_gather(offer):
            if isinstance(offered, str):
                raise UsageError(offered)
            if offered:
                samples.append(offered)
        if not samples:
            return None
        chosen = max(samples, key=lambda sample: gaps.untested_in(sample.micro, sample.keys))
        gaps.note_tested(chosen.micro, chosen.keys)
        miscount_anywhere = next((sample.miscount for sample in samples if sample.miscount), None)
        return chosen._replace(miscount=miscount_anywhere)

    def _sample_of(self, micro: MicroBatch, count: CountFunction | None) -> Sample:
        assert micro.slices is not None
        sample = Sample(shortened(micro), micro.slices.keys, unnamed_sequences(micro))
        if count and not takes_context(count):
            short = sliced(sample.micro, sample.keys, self._world.mesh, "test")
            real = replace(micro, filler=False)
            return sample._replace(miscount=miscount(count, real) or miscount(count, short))
        return sample

    def _test(self, subject: Subject, trial: Trial, miscounted: Miscount | None, ctx: Context, inferring: bool) -> None:
        module = self._module
        whole, keys, unnamed, _ = trial.sample
        own = sliced(whole, keys, self._world.mesh, "test")
        blocks = [block for blocks in module.models.blocks.values() for block in blocks]
        rows = len(whole.content[keys[0]])
        rounding = self._rounding()
        trace = Trace(module.models.modules, blocks, rows, rounding.layer)
        outcomes: list[Outcome] = []

        def forwards() -> None:
            if self._world.mesh.tensor_size > 1:  # its own test comes in a first forward, and must not be traced
                self._forward_untraced(subject, whole, replace(ctx, cache=Cache(trial.whole_cache.data)))
            for micro, cache in ((whole, trial.whole_cache), (own, trial.slice_cache)):
                module.backend.runner.start_pass()
                with self._leaving_no_trace():
                    own_ctx = replace(ctx, cache=cache, _logged={}, filler=False)
                    outcomes.append(self._forward(subject, micro, own_ctx, trace, outcomes, unnamed))
                module.backend.runner.end_pass()

        if inferring:
            forwards()
        else:
            with module.keeping_gradients():
                module.backend.runner.infer(forwards, False, "Every rank must run the models alike on one example.")
        if outcomes[1].drew_noise:  # a later function must not differ by what this one has drawn
            for key, kept in list(trial.slice_cache.items()):
                trial.slice_cache[key] = trace.as_in_whole(trial.whole_cache.data.get(key), kept)
        by_rank = self._world.all_gather(outcomes[1])
        parts = [by_rank[rank] for rank in self._world.mesh.context_groups()[0]]
        of_whole = self._world.on_main(lambda: outcomes[0])
        self._judge.compare(subject, of_whole, parts, miscounted, rounding)

    def _forward_untraced(self, subject: Subject, micro: MicroBatch, ctx: Context) -> None:
        runner = self._module.backend.runner
        runner.start_pass()
        with self._leaving_no_trace(), autocast(self._world.device, self._module.dtype):
            ctx = replace(ctx, _logged={}, filler=False)
            try:
                subject.function(self._module.on_device(micro), ctx)
            except UsageError:
                raise
            except Exception as error:  # the traced forward meets it again, and can say where it is
                log.debug("A first forward has failed: %s", error)
        runner.end_pass()

    def _forward(
        self,
        subject: Subject,
        micro: MicroBatch,
        ctx: Context,
        trace: Trace,
        earlier: list[Outcome],
        unnamed: list[str],
    ) -> Outcome:
        module = self._module
        name = subject.name
        outcome = Outcome(weight=micro.weight)
        batch = module.on_device(micro)
        try:
            with module.slices_of(micro), autocast(self._world.device, module.dtype):
                exchange = running_exchange()
                with trace.following(exchange):
                    _call(subject, batch, ctx, len(micro.indices), outcome)
                outcome.drew_noise = bool(exchange and exchange.own_draws)
                outcome.has_whole_loss = bool(exchange and exchange.has_whole_loss)
        except Exception as error:
            outcome.failure = f"{type(error).__name__}: {error}"
            only_here = bool(earlier) and not earlier[0].failure
            if isinstance(error, UsageError) and trace.running:
                raise UsageError(f"{error} It is in {trace.running[-1]}.") from error
            if isinstance(error, UsageError):
                raise
            if trace.running or not trace.finished_calls or only_here or unnamed:
                raise UsageError(refusals.of_failure(name, error, trace.running, only_here, unnamed)) from error

        if outcome.losses:
            count_ctx = ctx if subject.count and takes_context(subject.count) else None
            outcome.counts = by_term(call_count(subject.count, micro, count_ctx))
        if trace.difference:
            outcome.difference = trace.difference.order, refusals.of_difference(trace.difference, name)
        if trace.pooling:
            outcome.pooling = refusals.of_pooling(trace.pooling)
        return outcome

    def _rounding(self) -> Rounding:
        """A frozen model may be in 16 bits whatever the run's precision, and a GPU may multiply in TF32."""
        module = self._module
        dtypes = {module.dtype}
        for model in module.models.modules.values():
            dtypes.update(parameter.dtype for parameter in model.parameters())
        uses_tf32 = self._world.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        if uses_tf32 or dtypes & {torch.float16, torch.bfloat16}:
            return _LOW_PRECISION_ROUNDING
        return _ROUNDING

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """The models run uncompiled and without dropout. What the function changes in them or the task is put back."""
        module = self._module
        task = module.task
        models = module.models.modules
        modes = Modes(models.values())
        buffers = module.buffers.snapshot(models)
        attributes = dict(vars(task))
        state = deepcopy(task.state_dict())
        try:
            with generators_kept(self._world.device), torch.compiler.set_stance("force_eager"), unrounded_logits():
                seed_all(0, self._world.device)
                for model in models.values():
                    for layer in model.modules():
                        layer.training = False
                yield
        finally:
            modes.restore_flags()
        buffers.restore()
        vars(task).clear()
        vars(task).update(attributes)
        if overrides(task, "load_state_dict"):
            task.load_state_dict(state)


def _call(subject: Subject, batch: Any, ctx: Context, examples: int, outcome: Outcome) -> None:
    if subject.returns == "cache":
        results = subject.function(batch, ctx)
        if isinstance(results, Mapping):
            ctx.cache.update(results)
    elif subject.returns == "rows":
        columns = call_outputs(subject.function, examples, ctx.device, batch, ctx)
        outcome.rows = {name: column.cpu() for name, column in columns.items()}
    else:
        loss = call_loss(subject.function, batch, ctx)
        if isinstance(loss, torch.Tensor):
            loss = {"": loss}
        outcome.losses = {term: float(value) for term, value in loss.items()}
