"""Compares a function's results on slices with those on whole sequences, and learns how to weigh its slices."""

import logging
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from scaletrain.errors import UsageError
from scaletrain.task import CountFunction
from scaletrain.train_module.context import refusals
from scaletrain.train_module.context.subject import Subject
from scaletrain.train_module.context.trace import is_close
from scaletrain.train_module.losses import CountOfWhole, Miscount, UncutCount, miscount_among, name_of, takes_context

log = logging.getLogger("scaletrain")


class Rounding(NamedTuple):
    """The relative differences that rounding explains."""

    layer: float
    loss: float


@dataclass
class Outcome:
    """One forward's result on one rank. The losses and counts are by term, and a plain one is the term ""."""

    losses: dict[str, float] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)
    rows: dict[Any, torch.Tensor] = field(default_factory=dict)
    weight: float = 0.0  # what it counts for without a count
    failure: str | None = None  # of the function's own code, after its models had run
    drew_noise: bool = False
    has_whole_loss: bool = False
    difference: tuple[int, str] | None = None  # its order, and the refusal
    pooling: str | None = None


class Judge:
    """Refuses a function whose slices don't give the whole's result. Every rank must show it the same outcomes."""

    def __init__(self) -> None:
        self._whole_losses: dict[Any, bool] = {}  # by function: whether every slice gets the whole sequences' loss
        self._uncut_terms: dict[Any, frozenset[str]] = {}  # by count(batch, ctx)

    def compare(
        self, subject: Subject, whole: Outcome, parts: list[Outcome], miscount: Miscount | None, rounding: Rounding
    ) -> None:
        """`miscount` is what the count alone has shown, without the models."""
        differences = [part.difference for part in parts if part.difference]
        if differences:
            raise UsageError(min(differences)[1])
        if whole.failure:
            log.warning(
                "parallel.context has tested the models of %s, but not the rest of it, which fails on a few positions "
                "without gradients (%s). See that it is a mean over positions, or run `scaletrain verify`.",
                subject.name,
                whole.failure,
            )
        _compare_rows(subject.name, whole, parts, rounding.layer)
        self._compare_counts(subject, whole, parts, miscount)
        _compare_losses(subject.name, whole, parts, rounding.loss)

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
        uncut.terms = self._uncut_terms.get(subject.count_identity, frozenset())
        return uncut

    def _compare_counts(
        self, subject: Subject, whole: Outcome, parts: list[Outcome], miscount: Miscount | None
    ) -> None:
        """The slices' counts must add up to the whole's, or else `count_for` must be able to make them."""
        all_alike = len({repr(part.losses) for part in parts}) == 1  # as text, in which NaN equals itself
        is_whole = all_alike and all(part.has_whole_loss for part in parts)
        self._whole_losses[subject.identity] = is_whole
        if miscount and not is_whole:
            raise UsageError(refusals.of_count(name_of(subject.count), miscount))
        if not (subject.count and takes_context(subject.count)):
            return

        # Such a count can't be asked about other slices later. If it doesn't add up, that shows in the loss,
        # unless the loss is the whole's on every slice.
        self._divide_uncut(subject, whole, parts)
        miscount = miscount_among(whole.counts, [part.counts for part in parts])
        if miscount and is_whole and not whole.failure:
            raise UsageError(refusals.of_count(name_of(subject.count), miscount))

    def _divide_uncut(self, subject: Subject, whole: Outcome, parts: list[Outcome]) -> None:
        """Where every slice counts as much as the whole, each gets a share by its length, here and in later steps."""
        identity = subject.count_identity
        uncut = set(self._uncut_terms.get(identity, ()))
        for term, number in whole.counts.items():
            if number and all(part.counts.get(term) == number for part in parts):
                uncut.add(term)
        self._uncut_terms[identity] = frozenset(uncut)
        for part in parts:
            for term in uncut & part.counts.keys():
                part.counts[term] *= part.weight / whole.weight


def _compare_rows(name: str, whole: Outcome, parts: list[Outcome], rounding: float) -> None:
    """Every slice must give the whole sequence's, since one rank's stand for the group's."""
    for part in parts:
        for column, expected in whole.rows.items():
            if not (part.drew_noise or is_close(part.rows[column], expected, rounding)):
                raise UsageError(part.pooling or refusals.of_rows(name))


def _compare_losses(name: str, whole: Outcome, parts: list[Outcome], rounding: float) -> None:
    poolings = [part.pooling for part in parts if part.pooling]
    is_random = any(part.drew_noise for part in parts)
    for term, expected in whole.losses.items():
        counts = _counts_of(term, parts)
        weighted = [
            (count, part.losses[term])
            for count, part in zip(counts, parts, strict=True)
            if count and term in part.losses
        ]
        if not (weighted and math.isfinite(expected)):
            continue
        combined = sum(count * loss for count, loss in weighted) / sum(count for count, _ in weighted)
        if poolings and math.isnan(combined):
            raise UsageError(poolings[0])
        scale = max(abs(loss) for _, loss in weighted)
        if not (is_random or abs(combined - expected) <= rounding * max(scale, 1e-2)):
            has_count = counts != [part.weight for part in parts]
            raise UsageError(refusals.of_loss(name, term, expected, combined, has_count))


def _counts_of(term: str, parts: list[Outcome]) -> list[float]:
    """What each slice weighs in a term of the loss: its own count, or a plain one, or else the slice's length."""
    for key in (term, ""):
        if any(key in part.counts for part in parts):
            return [part.counts.get(key, 0.0) for part in parts]
    return [part.weight for part in parts]
