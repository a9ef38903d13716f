"""Turns examples into a micro-batch, and finds the ones to blame when that fails."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from scaletrain.data.faults import Fault
from scaletrain.data.order import Position
from scaletrain.data.sets import label_of
from scaletrain.errors import DataError, UsageError
from scaletrain.health.causes import lineage, standing_for
from scaletrain.seeds import derive, seed_all
from scaletrain.task import Data
from scaletrain.torch_internals import tree_map

_MOST_PASSED_OVER = 100


class Loaded(NamedTuple):
    """The result of loading one micro-batch: its collated content, and the examples that failed."""

    indices: list[int]  # the keys of the examples in `content`; none if it couldn't be made
    content: Any
    faults: list[Fault]


def collated(data: Data, examples: list[Any], start: Position, first_index: int) -> Any:
    """`examples` as one micro-batch. collate runs under a seed that is the same on any rank and worker."""
    seed_all(derive(start.seed, "collate", start.epoch, first_index))
    if data.collate:
        return data.collate(examples)
    try:
        return default_collate(examples)
    except (RuntimeError, TypeError) as error:
        raise UsageError(
            f"Examples can't be stacked into a batch: {error}. Pad or convert them in st.Data(..., collate=fn)."
        ) from error


def collate_good_examples(
    data: Data, examples: Mapping[int, Any], start: Position, reread: Callable[[int], Any], skipping: bool
) -> Loaded:
    """A micro-batch of those `examples` that can be in one.

    They go by their keys, and so do the faults. `reread` gives an example afresh, since a collate function that fails
    may have changed it.
    """
    none_indices = [index for index, example in examples.items() if example is None]
    refuses_none = skipping or not data.collate  # a collate function may drop None by itself
    indices = list(examples)
    faults = []
    if refuses_none and none_indices:
        indices = [index for index in indices if index not in none_indices]
        faults = [_none_fault(index) for index in none_indices]
    if not indices:
        return Loaded([], None, faults)

    try:
        content = collated(data, [examples[index] for index in indices], start, indices[0])
        return Loaded(indices, content, faults)
    except Exception as error:
        failure = error

    if none_indices and not refuses_none:
        blamed = [Fault.of(failure, [index], "is None, and collate fails") for index in none_indices]
        return Loaded([], None, blamed)

    # Find the examples that fail by themselves, and try the rest without them.
    blamed = _failing_alone(data, indices, start, reread, copies=min(2, len(indices)))
    bad = {fault.indices[0] for fault in blamed}
    good = [index for index in indices if index not in bad]
    if not good:
        return Loaded([], None, faults + blamed)
    if blamed:
        try:
            content = collated(data, [reread(index) for index in good], start, good[0])
            return Loaded(good, content, faults + blamed)
        except Exception as error:
            failure = error
    joint_fault = _failing_together(failure, {index: examples[index] for index in good})
    return Loaded([], None, [*faults, *blamed, joint_fault])


def sound_examples(data: Data, indices: Iterable[int]) -> Iterator[Any]:
    """For tools that need just some training examples. They pass over bad ones, unless they find nothing else."""
    faults: list[Fault] = []
    found = False
    for index in indices:
        try:
            example = data.dataset[index]
        except Exception as error:
            faults.append(Fault.of(error, [index], "can't be read"))
        else:
            example_faults = _faults_alone(data, index, example)
            faults += example_faults
            if not example_faults:
                found = True
                yield example
        if len(faults) >= _MOST_PASSED_OVER:
            break
    if faults and not found:
        first = faults[0]
        message = f"Example {label_of(data.dataset, first.indices[0])} of the set 'train' {first.what.rstrip('.')}."
        raise standing_for(first.lineage, message, DataError, first.error) from first.error


def _faults_alone(data: Data, index: int, example: Any) -> list[Fault]:
    if example is None:
        return [_none_fault(index)]
    if data.collate:  # it may take only batches of some size
        return []
    return _failing_alone(data, [index], Position(0, 0, 0), lambda _: example, copies=1)


def _none_fault(index: int) -> Fault:
    return Fault([index], "is None", lineage=lineage(UsageError()), heading="Examples can't be stacked into a batch. ")


def _failing_alone(
    data: Data, indices: list[int], start: Position, reread: Callable[[int], Any], copies: int
) -> list[Fault]:
    """Each is collated with `copies` of itself, since a collate function may need more than one example."""
    faults = []
    for index in indices:
        try:
            collated(data, [reread(index) for _ in range(copies)], start, index)
        except Exception as error:
            faults.append(Fault.of(error, [index], "fails in collate"))
    return faults


def _failing_together(error: Exception, examples: Mapping[int, Any]) -> Fault:
    """They fail only together. That depends on how the batch was cut, so leaving one out would depend on it too."""
    fault = Fault.of(error, list(examples), "fails in collate", skippable=False)
    forms = {index: repr(tree_map(_form, example)) for index, example in examples.items()}
    usual, times = Counter(forms.values()).most_common(1)[0]
    odd = [index for index, form in forms.items() if form != usual]
    if len(odd) == 1 and times > 1:
        return replace(fault, indices=odd, what=f"is unlike the others in its micro-batch, which {fault.what}")
    return fault


def _form(value: Any) -> Any:
    return type(value).__name__, tuple(getattr(value, "shape", ()))
