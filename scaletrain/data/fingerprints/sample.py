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
_USUAL_SECONDS, _MOST_SECONDS = 2.0, 20.0
_START = Position(0, 0, 0)
_SUBSET = "the index in the Subset's dataset"


@dataclass(frozen=True)
class Difference:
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
        pairs = {i: pair for i, *pair in zip(indices, ours[name], theirs[name], strict=True) if None not in pair}
        unlike = [index for index, pair in pairs.items() if not alike(*pair)]
        by_chance = _unlike_by_chance([pair[0] for pair in pairs.values()])
        if not pairs or by_chance < len(pairs) / 4:  # it hardly tells examples apart
            continue
        if len(unlike) >= max(2, by_chance / 2):
            differing[name] = unlike
        elif len(unlike) <= by_chance / 4 and not _repeats(ours[name], indices, ours.get(_SUBSET, indices)):
            recognized = True
    if not differing:
        return None
    return Difference(list(differing), min(map(min, differing.values())), other_examples=not recognized)


def _indices(size: int) -> list[int]:
    return next(Order(size, _DRAWS, True, False, 0).batches(_START)).indices


def _draws(dataset: Any, indices: list[int]) -> Iterator[list[dict[str, Signature]]]:
    """Two reads of each example. A small set is gone through again, to be as sure of what is steady."""
    started = time.monotonic()
    for turn in range(_DRAWS):
        if time.monotonic() - started > (_USUAL_SECONDS if turn >= _LEAST_DRAWS else _MOST_SECONDS):
            return
        try:
            reads = [signatures(read_example(dataset, _START, indices[turn % len(indices)])) for _ in range(2)]
        except Exception:  # its own step reports that
            reads = [{}, {}]
        yield reads


def _steady_fields(draws: list[list[dict[str, Signature]]], size: int) -> Sample:
    names = dict.fromkeys(name for first, _ in draws for name in first)
    steady = [name for name in names if all(alike(first.get(name), second.get(name)) for first, second in draws)]
    firsts = [first for first, _ in draws[:size]]
    firsts += [{}] * (size - len(firsts))
    return {name: [first.get(name) for first in firsts] for name in steady}


def _repeats(values: list[Signature | None], *numberings: Sequence[Any]) -> bool:
    """A field that only repeats the index is equal whatever the example."""
    return any(all(v in (None, n) for v, n in zip(values, numbers, strict=True)) for numbers in numberings)


def _unlike_by_chance(values: list[Any]) -> float:
    """How many of `values` would change if they were shuffled."""
    counts = Counter(map(repr, values)).values()
    return sum(count * (1 - count / len(values)) for count in counts)
