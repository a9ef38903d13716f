"""A sample of an indexed set, which shows whether another rank or an earlier start has the same examples.

An index must mean the same example everywhere, but not every field of it must be equal: augmentation may draw on a
generator of its own, or be changed between starts. So a field counts only if two reads agree on it and it tells
examples apart, and sets are the same for as long as one such field is.
"""

import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from scaletrain.data.batches import read_example
from scaletrain.data.fingerprints.signatures import Signature, alike, signatures
from scaletrain.data.order import Order, Position
from scaletrain.data.sets import is_in_memory, source_of
from scaletrain.launch.isolation import in_isolation
from scaletrain.seeds import generators_kept

Sample = dict[str, list[Signature | None]]  # by field, for each of the indices; None where that couldn't be read

_DRAWS = 24
_LEAST_DRAWS = 8  # with fewer, a random flip could pass for a steady field
_USUAL_SECONDS = 2.0
_MOST_SECONDS = 20.0
_START = Position(0, 0, 0)
_SUBSET = "the index in the Subset's dataset"


@dataclass(frozen=True)
class Difference:
    """How two samples of a set differ."""

    fields: list[str]
    index: int  # of an example that differs
    other_examples: bool  # or else the same ones, changed in some fields


def take_sample(dataset: Any) -> Sample:
    """The dataset is read in a forked process, so its counters and generators stay as they are."""
    indices = _indices(len(dataset))
    sources = [source_of(dataset, index) for index in indices]
    draws = []
    if is_in_memory(dataset):
        with generators_kept(torch.device("cpu")):
            draws = list(_draws(dataset, indices))
    elif sys.platform == "linux":
        draws = in_isolation(lambda: _draws(dataset, indices), _MOST_SECONDS)
    sample: Sample = {}
    if len(draws) >= _LEAST_DRAWS:
        sample = _steady_fields(draws, len(indices))
    if sources[0].through_subset:
        sample[_SUBSET] = [source.index for source in sources]
    return sample


def compare(ours: Sample, theirs: Mapping[str, Any], size: int) -> Difference | None:
    """A few examples may differ, as they do when bad ones have been mended."""
    indices = _indices(size)
    differing: dict[str, list[int]] = {}
    recognized = False
    for name in sorted(ours.keys() & theirs.keys()):
        compared = []
        unlike = []
        for index, our_value, their_value in zip(indices, ours[name], theirs[name], strict=True):
            if our_value is None or their_value is None:
                continue
            compared.append(our_value)
            if not alike(our_value, their_value):
                unlike.append(index)
        by_chance = _unlike_by_chance(compared)
        if not compared or by_chance < len(compared) / 4:  # the field hardly tells examples apart
            continue
        if len(unlike) >= max(2, by_chance / 2):
            differing[name] = unlike
        elif len(unlike) <= by_chance / 4 and not _repeats_index(ours[name], indices, ours.get(_SUBSET, indices)):
            recognized = True
    if not differing:
        return None
    first_index = min(min(unlike) for unlike in differing.values())
    return Difference(list(differing), first_index, other_examples=not recognized)


def _indices(size: int) -> list[int]:
    """The examples to sample, which depend on nothing but the set's size."""
    order = Order(size, _DRAWS, shuffle=True, drop_last=False, seed=0)
    return next(order.batches(_START)).indices


def _draws(dataset: Any, indices: list[int]) -> Iterator[list[dict[str, Signature]]]:
    """Two reads of each example. A small set is gone through again, to be as sure of what is steady."""
    started = time.monotonic()
    for turn in range(_DRAWS):
        limit = _MOST_SECONDS
        if turn >= _LEAST_DRAWS:
            limit = _USUAL_SECONDS
        if time.monotonic() - started > limit:
            return
        index = indices[turn % len(indices)]
        try:
            reads = [signatures(read_example(dataset, _START, index, index)) for _ in range(2)]
        except Exception:  # its own step reports that
            reads = [{}, {}]
        yield reads


def _steady_fields(draws: list[list[dict[str, Signature]]], size: int) -> Sample:
    """The fields on which both reads of every example agree, with their values in the first `size` draws."""
    names: dict[str, None] = {}  # an ordered set
    for first, _ in draws:
        names |= dict.fromkeys(first)

    first_reads = [first for first, _ in draws[:size]]
    while len(first_reads) < size:  # the time ran out
        first_reads.append({})

    sample: Sample = {}
    for name in names:
        if all(alike(first.get(name), second.get(name)) for first, second in draws):
            sample[name] = [read.get(name) for read in first_reads]
    return sample


def _repeats_index(values: list[Signature | None], *numberings: Sequence[Any]) -> bool:
    """A field that only repeats the index is equal whatever the example."""
    for numbers in numberings:
        if all(value in (None, number) for value, number in zip(values, numbers, strict=True)):
            return True
    return False


def _unlike_by_chance(values: list[Any]) -> float:
    """How many of `values` would change if they were shuffled."""
    counts = Counter(map(repr, values)).values()
    return sum(count * (1 - count / len(values)) for count in counts)
