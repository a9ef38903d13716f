"""Tests each of the task's functions before it runs on slices: they must give what whole sequences give.

The test is two forwards without gradients, through the real models, on a few positions of a real micro-batch.
"""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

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
from scaletrain.train_module.context.samples import count_of, miscount, shortened, unnamed_sequences
from scaletrain.train_module.context.trace import Trace, is_close
from scaletrain.train_module.losses import (
    Cache,
    CountOfWhole,
    UncutCount,
    by_term,
    call_count,
    call_loss,
    name_of,
    takes_context,
)
from scaletrain.train_module.module import TrainModule

log = logging.getLogger("scaletrain")

_TESTED_USES = (1, 3, 10, 100)  # a gate, or a table of positions, that starts at zero shows nothing at first
_ROUNDING = {"layer": 1e-4, "loss": 2e-5}  # relative, in fp32
_LOW_PRECISION_ROUNDING = {"layer": 2e-2, "loss": 4e-3}


@dataclass(frozen=True)
class Subject:
    """A function of `(batch, ctx)` to test. It returns a loss, rows for a batch_loss, or what `step.infer` keeps."""

    function: Callable[[Any, Context], Any]
    count: CountFunction | None = None
    returns: Literal["loss", "rows", "cache"] = "loss"
    optimizers: tuple[str, ...] = ()  # that it trains; one function may serve several, each with another model

    @property
    def identity(self) -> Any:
        return self.optimizers, _identity(self.function)


class _Sample(NamedTuple):
    micro: MicroBatch
    keys: tuple[str, ...]  # those that are cut
    unnamed: list[str]  # others of the same length
    miscount: str | None = None  # the refusal of a count that doesn't add up


@dataclass
class _Outcome:
    """One forward's result on one rank. The losses and counts are by term, and a plain loss is the term ""."""

    losses: dict[str, float] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)
    counted: dict[str, float] = field(default_factory=dict)  # by the count's own terms, if it reads the cache
    rows: dict[Any, torch.Tensor] = field(default_factory=dict)
    weight: float = 0.0  # what it counts for without a count
    failure: str | None = None  # of the function's own code, after its models had run
    drew_noise: bool = False
    has_whole_loss: bool = False
    difference: tuple[int, str] | None = None  # its order, and the refusal
    pooling: str | None = None


class Probe:
    """Tests the functions that run on one set. Every rank must call it alike."""

    def __init__(self, module: TrainModule) -> None:
        self._module = module
        self._world = module.world
        self._uses: Counter[Any] = Counter()
        self._gaps: dict[Any, Gaps] = defaultdict(partial(Gaps, module.world))
        self._sample: _Sample
        self._miscount: str | None = None
        self._whole_losses: dict[Any, bool] = {}  # by function: whether every slice gets the whole sequences' loss
        self._uncut_terms: dict[Any, frozenset[str]] = {}  # by count(batch, ctx)
        self._caches = Cache(), Cache()  # of the whole sample and of its slice; a later function may read them

    def check(self, subject: Subject, micro_batches: Sequence[MicroBatch], ctx: Context, inferring: bool) -> None:
        """`inferring` says that the caller is in the backend's pass without gradients already."""
        identity = subject.identity
        gaps = self._gaps[identity]
        long_enough = [micro for micro in micro_batches if micro.slices]
        if gaps.are_new() or self._uses[identity] + 1 in _TESTED_USES:
            runner = self._module.backend.runner
            if inferring:
                runner.start_batch()
            if not self._agree_on_sample(subject, [*gaps.kept, *long_enough], gaps):
                return
            try:
                self._test(subject, ctx, inferring)
            except UsageError as error:
                if self._uses[identity]:
                    raise UsageError(f"{error} {refusals.FOUND_LATE}") from error
                raise
            trim_heap()  # its many small copies would stay in the process's memory
        gaps.look_at(long_enough)
        self._uses[identity] += 1

    def count_for(self, subject: Subject) -> CountFunction | None:
        """The subject's count, as the test has found that slices must use it."""
        count = subject.count
        if count is None:
            return None
        if not takes_context(count):
            if self._whole_losses.get(subject.identity):
                return CountOfWhole(count)
            return count
        uncut = UncutCount(count)
        uncut.terms = self._uncut_terms.get(_identity(count), frozenset())
        return uncut

    def _agree_on_sample(self, subject: Subject, long_enough: Sequence[MicroBatch], gaps: Gaps) -> bool:
        """All ranks test the same one, and so take the same path. False if no rank's micro-batch is long enough."""
        offer: _Sample | str | None = None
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
        self._miscount = next((sample.miscount for sample in samples if sample.miscount), None)
        if not samples:
            return False
        chosen = max(samples, key=lambda sample: gaps.untested_in(sample.micro, sample.keys))
        gaps.note_tested(chosen.micro, chosen.keys)
        if not any(self._caches):  # or else the caches belong to the last sample
            self._sample = chosen
        return True

    def _sample_of(self, micro: MicroBatch, count: CountFunction | None) -> _Sample:
        assert micro.slices is not None
        sample = _Sample(shortened(micro), micro.slices.keys, unnamed_sequences(micro))
        if count and not takes_context(count):
            short = sliced(sample.micro, sample.keys, self._world.mesh, "test")
            return sample._replace(miscount=miscount(count, micro) or miscount(count, short))
        return sample

    def _test(self, subject: Subject, ctx: Context, inferring: bool) -> None:
        module = self._module
        whole, keys, *_ = self._sample
        own = sliced(whole, keys, self._world.mesh, "test")
        blocks = [block for blocks in module.models.blocks.values() for block in blocks]
        rows = len(whole.content[keys[0]])
        trace = Trace(module.models.modules, blocks, rows, self._rounding()["layer"])
        outcomes: list[_Outcome] = []

        def forwards() -> None:
            if self._world.mesh.tensor_size > 1:  # its own test comes in a first forward, and must not be traced
                self._forward_untraced(subject, whole, ctx)
            for micro, cache in zip((whole, own), self._caches, strict=True):
                module.backend.runner.start_pass()
                with self._leaving_no_trace():
                    own_ctx = replace(ctx, cache=cache, _logged={}, filler=False)
                    outcomes.append(self._forward(subject, micro, own_ctx, trace, outcomes))
                module.backend.runner.end_pass()

        if inferring:
            forwards()
        else:
            with module.keeping_gradients():
                module.backend.runner.infer(forwards, False, "Every rank must run the models alike on one example.")
        if outcomes[1].drew_noise:  # a later function must not differ by what this one has drawn
            whole_cache, own_cache = self._caches
            own_cache.update({key: trace.as_in_whole(whole_cache.get(key), kept) for key, kept in own_cache.items()})
        self._judge(subject, outcomes[0], self._world.all_gather(outcomes[1]))

    def _forward_untraced(self, subject: Subject, micro: MicroBatch, ctx: Context) -> None:
        runner = self._module.backend.runner
        runner.start_pass()
        with self._leaving_no_trace(), autocast(self._world.device, self._module.dtype):
            ctx = replace(ctx, cache=Cache(self._caches[0]), _logged={}, filler=False)
            try:
                subject.function(self._module.on_device(micro), ctx)
            except UsageError:
                raise
            except Exception as error:  # the traced forward meets it again, and can say where it is
                log.debug("A first forward has failed: %s", error)
        runner.end_pass()

    def _forward(
        self, subject: Subject, micro: MicroBatch, ctx: Context, trace: Trace, earlier: list[_Outcome]
    ) -> _Outcome:
        module = self._module
        name = _name(subject.function)
        outcome = _Outcome(weight=micro.weight)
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
            unnamed = self._sample.unnamed
            if trace.running or not trace.finished_calls or only_here or unnamed:
                raise UsageError(refusals.of_failure(name, error, trace.running, only_here, unnamed)) from error

        count_ctx = None
        if subject.count and takes_context(subject.count):
            count_ctx = ctx
            if outcome.losses:
                outcome.counted = by_term(call_count(subject.count, micro, ctx))
        outcome.counts = {term: count_of(subject.count, micro, term, count_ctx) for term in outcome.losses}
        if trace.difference:
            outcome.difference = trace.difference.order, refusals.of_difference(trace.difference, name)
        if trace.pooling:
            outcome.pooling = refusals.of_pooling(trace.pooling)
        return outcome

    def _judge(self, subject: Subject, whole: _Outcome, by_rank: list[_Outcome]) -> None:
        whole = self._world.on_main(lambda: whole)
        parts = [by_rank[rank] for rank in self._world.mesh.context_groups()[0]]
        name = _name(subject.function)
        differences = [part.difference for part in parts if part.difference]
        if differences:
            raise UsageError(min(differences)[1])
        if whole.failure:
            log.warning(
                "parallel.context has tested the models of %s, but not the rest of it, which fails on a few positions "
                "without gradients (%s). See that it is a mean over positions, or run `scaletrain verify`.",
                name,
                whole.failure,
            )
        self._judge_rows(name, whole, parts)
        self._judge_count(subject, whole, parts)
        self._judge_losses(name, whole, parts)

    def _judge_count(self, subject: Subject, whole: _Outcome, parts: list[_Outcome]) -> None:
        """The slices' counts must add up to the whole's, or else `count_for` must be able to make them."""
        all_alike = len({repr(part.losses) for part in parts}) == 1  # as text, in which NaN equals itself
        is_whole = all_alike and all(part.has_whole_loss for part in parts)
        self._whole_losses[subject.identity] = is_whole
        if self._miscount and not is_whole:
            raise UsageError(self._miscount)
        if subject.count and takes_context(subject.count):
            self._note_uncut(subject.count, whole, parts, is_whole)

    def _note_uncut(self, function: CountFunction, whole: _Outcome, parts: list[_Outcome], is_whole: bool) -> None:
        """A count that reads the cache can't be asked about other slices later.

        If it doesn't add up, that shows in the loss, unless the loss `is_whole` on every slice.
        """
        identity = _identity(function)
        uncut = set(self._uncut_terms.get(identity, ()))
        for term, count in whole.counted.items():
            if count and all(part.counted.get(term) == count for part in parts):
                uncut.add(term)
            added = sum(part.counted.get(term, 0.0) for part in parts)
            if is_whole and term not in uncut and not math.isclose(added, count, rel_tol=1e-4):
                raise UsageError(refusals.of_count(name_of(function), count, added))
        self._uncut_terms[identity] = frozenset(uncut)
        for part in parts:
            for term in part.counts:
                if "" in uncut or term in uncut:
                    part.counts[term] *= part.weight / whole.weight

    def _judge_rows(self, name: str, whole: _Outcome, parts: list[_Outcome]) -> None:
        """Every slice must give the whole sequence's, since one rank's stand for the group's."""
        for part in parts:
            for column, expected in whole.rows.items():
                if not (part.drew_noise or is_close(part.rows[column], expected, self._rounding()["layer"])):
                    raise UsageError(part.pooling or refusals.of_rows(name))

    def _judge_losses(self, name: str, whole: _Outcome, parts: list[_Outcome]) -> None:
        poolings = [part.pooling for part in parts if part.pooling]
        is_random = any(part.drew_noise for part in parts)
        for term, expected in whole.losses.items():
            weighted = [(part.counts[term], part.losses[term]) for part in parts if part.counts.get(term)]
            if not (weighted and math.isfinite(expected)):
                continue
            combined = sum(count * loss for count, loss in weighted) / sum(count for count, _ in weighted)
            if poolings and math.isnan(combined):
                raise UsageError(poolings[0])
            scale = max(abs(loss) for _, loss in weighted)
            if not (is_random or abs(combined - expected) <= self._rounding()["loss"] * max(scale, 1e-2)):
                has_count = any(part.counts[term] != part.weight for part in parts if term in part.counts)
                raise UsageError(refusals.of_loss(name, term, expected, combined, has_count))

    def _rounding(self) -> dict[str, float]:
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


def _call(subject: Subject, batch: Any, ctx: Context, examples: int, outcome: _Outcome) -> None:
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


def _identity(function: Any) -> Any:
    """By its code and any names bound to it, since a lambda or a partial is new in every step."""
    if isinstance(function, str):
        return function
    if isinstance(function, partial):
        arguments = (*function.args, *function.keywords.values())
        return tuple(_identity(part) for part in (function.func, *arguments) if callable(part) or isinstance(part, str))
    return getattr(function, "__code__", type(function))


def _name(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return name_of(function)
