"""Calls the user's loss and count functions on one micro-batch, and checks what they return."""

import inspect
import math
from collections import UserDict
from collections.abc import Container, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch

from scaletrain.data.dealing import MicroBatch
from scaletrain.errors import UsageError
from scaletrain.task import Context, CountFunction, LossFunction, describe
from scaletrain.torch_internals import tree_map_only

Terms = dict[str, torch.Tensor]


HOW_TO_COUNT_SLICES = (
    "It must count position by position, and give 0 for a slice without labels: no max(1, ...) or clamp. If labels are "
    "shifted, as in labels[:, 1:], shift them in collate instead, and name the result in `sequence`."
)


class Cache(UserDict[str, Any]):
    """Holds values without their graph, which belongs to an update that is over by the time they are read."""

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):  # the usual case, and much quicker
            self.data[key] = value.detach()
        else:
            self.data[key] = tree_map_only(torch.Tensor, torch.Tensor.detach, value)


class CountOfWhole(partial[Any]):
    """The count of a loss that every slice computes for the whole sequences.

    Where the slices' own counts don't add up to it, they divide it by their lengths. Elsewhere they keep their own,
    which stay right if the loss gains a part that is a mean over the slice.
    """


class UncutCount(partial[Any]):
    """A `count(batch, ctx)` whose `terms` are the same on a slice as on the whole. The slices divide those."""

    terms: frozenset[str]


class Miscount(NamedTuple):
    """A count of a micro-batch, and the other number that its slices' counts add up to."""

    whole: float
    added: float


def call_loss(function: LossFunction, batch: Any, ctx: Context) -> torch.Tensor | Terms:
    """The micro-batch's loss as an fp32 scalar, or its terms as such."""
    loss = function(batch, ctx)
    if isinstance(loss, torch.Tensor) or not isinstance(loss, Mapping):
        return _scalar(loss, function)
    for term in loss:
        if not isinstance(term, str):
            raise UsageError(f"{name_of(function)} should name its terms with strings, but one is called {term!r}.")
    return {term: _scalar(value, function, f" for the term {term!r}") for term, value in loss.items()}


def _scalar(loss: Any, function: LossFunction, place: str = "") -> torch.Tensor:
    is_one_number = isinstance(loss, torch.Tensor) and loss.numel() == 1
    if not (is_one_number and loss.is_floating_point()):
        found = describe(loss)
        if is_one_number:
            found = f"a {loss.dtype} tensor"
        raise UsageError(
            f"{name_of(function)} should return a scalar tensor{place}, the mean over the micro-batch, "
            f"but it returned {found}."
        )
    if loss.ndim:
        loss = loss.reshape(())
    return loss.float()


def takes_context(function: CountFunction) -> bool:
    """Whether it must be called as `function(batch, ctx)`."""
    code = getattr(function, "__code__", None)
    if code and code.co_argcount == 1 + inspect.ismethod(function):  # the usual case, and much quicker
        return False
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # some built-in functions have no signature
        return False
    positional = [one for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    return len(positional) > 1 and positional[1].default is inspect.Parameter.empty


def call_count(function: Any, micro: MicroBatch, ctx: Context | None = None) -> float | dict[str, float]:
    """How much of the global batch `micro` stands for, as a whole or by term. Give `ctx` if the function takes it."""
    if micro.filler:
        return 0.0
    if isinstance(function, CountOfWhole):
        if miscount(function.func, micro):
            whole_count = _counted(function.func, micro.unsliced(), None)
            return _divided(whole_count, by_term(whole_count), micro.share)
        function = function.func
    if isinstance(function, UncutCount):
        if micro.slices:
            return _divided(_counted(function.func, micro, ctx), function.terms, micro.share)
        function = function.func
    own = _counted(function, micro, ctx)
    if micro.slices is None or ctx is not None or not own:
        return own
    return _counted_once(function, micro, own, by_term(_counted(function, micro.unsliced(), None)))


def _counted_once(
    function: Any, micro: MicroBatch, own: float | dict[str, float], whole: Mapping[str, float]
) -> float | dict[str, float]:
    """A slice's `own` count. One that ignores the cut, such as the number of examples, is divided among the slices."""
    assert micro.slices is not None
    parts = by_term(own)
    uncut = [term for term, count in parts.items() if count and count == whole.get(term)]
    if uncut:  # or else this slice has all that there is to count
        neighbours = by_term(_counted(function, micro.other_slice(micro.slices.rank + 1), None))
        uncut = [term for term in uncut if neighbours.get(term) == parts[term]]
    return _divided(own, uncut, micro.share)


def miscount(function: Any, micro: MicroBatch) -> Miscount | None:
    """None if the counts of `micro`'s slices add up to the whole's. Every rank of its group finds the same."""
    if micro.filler or micro.slices is None or isinstance(function, CountOfWhole | UncutCount):
        return None
    whole = by_term(_counted(function, micro.unsliced(), None))
    parts = []
    for rank in range(micro.slices.ranks):
        part = micro.other_slice(rank)
        parts.append(by_term(_counted_once(function, part, _counted(function, part, None), whole)))
    return miscount_among(whole, parts)


def miscount_among(whole: Mapping[str, float], parts: Sequence[Mapping[str, float]]) -> Miscount | None:
    """That of the first term whose `parts` don't add up. A term that a count leaves out is 0 there."""
    for term in dict.fromkeys(chain(whole, *parts)):
        expected = whole.get(term, 0.0)
        added = sum(part.get(term, 0.0) for part in parts)
        if not math.isclose(added, expected, rel_tol=1e-4):
            return Miscount(expected, added)
    return None


def miscounted(function: Any) -> UsageError:
    return UsageError(
        f"parallel.context: {name_of(function)} gives another number for a micro-batch than for its slices together. "
        f"{HOW_TO_COUNT_SLICES}"
    )


def _divided(count: float | dict[str, float], terms: Container[str], share: float) -> float | dict[str, float]:
    """With only a `share` of `terms`."""
    parts = by_term(count)
    parts = parts | {term: value * share for term, value in parts.items() if term in terms}
    if isinstance(count, dict):
        return parts
    return parts[""]


def by_term(count: float | dict[str, float]) -> dict[str, float]:
    if isinstance(count, dict):
        return count
    return {"": count}


def _counted(function: Any, micro: MicroBatch, ctx: Context | None) -> float | dict[str, float]:
    if function is None:
        return micro.weight
    if ctx is None:
        count = function(micro.content)
    else:
        count = function(micro.content, ctx)
    if count is None:
        return micro.weight
    if isinstance(count, Mapping):
        return {
            term: _number(value, function, f" for the term {term!r}") / micro.copies for term, value in count.items()
        }
    return _number(count, function) / micro.copies


def _number(count: Any, function: CountFunction, place: str = "") -> float:
    try:
        number = float(count)
    except (TypeError, ValueError, RuntimeError):
        message = f"{name_of(function)} should return one number{place}, but it returned {describe(count)}."
        raise UsageError(message) from None
    if not 0 <= number < math.inf:
        raise UsageError(f"{name_of(function)} should return a count from 0 up{place}, but it returned {number}.")
    return number


def name_of(function: Any) -> str:
    """For the start of an error message."""
    return f"{getattr(function, '__qualname__', 'The function')}()"
