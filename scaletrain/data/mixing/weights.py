"""Checks sampling weights: a mixture's, and those of single examples."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from scaletrain.errors import UsageError, suggest
from scaletrain.task import describe

_RANGE = "Give a finite number from 0 up"


def source_shares(weights: Any, names: list[str]) -> list[float]:
    """A mixture's `weights` in the order of `names`, scaled to add up to 1."""
    if not isinstance(weights, Mapping):
        example = dict.fromkeys(names[:2], 1)
        raise UsageError(f"A mixture's weights go by name, as in weights={example}, but they are {describe(weights)}.")
    for name in weights:
        if name not in names:
            raise UsageError(f"The mixture has a weight for {name!r}, but no such source. {suggest(str(name), names)}")
    numbers = [_source_weight(weights, name) for name in names]
    largest = max(numbers)
    if not largest:
        raise UsageError("The mixture's weights are all zero, so nothing can be drawn. Give a source a positive one.")
    total = math.fsum(number / largest for number in numbers)  # their own sum could overflow
    return [number / largest / total for number in numbers]


def _source_weight(weights: Mapping[str, Any], name: str) -> float:
    if name not in weights:
        raise UsageError(f"The mixture has no weight for the source {name!r}. Give it one; 0 leaves it out.")
    weight = weights[name]
    is_number = hasattr(weight, "__float__") and not getattr(weight, "ndim", 0) and not isinstance(weight, str)
    if not is_number:
        raise UsageError(f"The weight of the source {name!r} is {describe(weight)}. {_RANGE}.")
    number = float(weight)
    if not 0 <= number < math.inf:
        raise UsageError(f"The weight of the source {name!r} is {_in_words(number)}. {_RANGE}; 0 leaves it out.")
    return number


def example_weights(weights: Any, size: int, name: str) -> np.ndarray:
    """The `weights` of the set `name`, which has `size` examples, as an array of its own."""
    if isinstance(weights, Mapping):
        raise UsageError(
            f"The weights of the set {name!r} are a dict. Give one number for each example, or weigh whole datasets "
            "with st.Mixture(sources, weights=...)."
        )
    numbers = _as_array(weights, name)
    if numbers.shape != (size,):
        found = f"weights of shape {numbers.shape}"
        if numbers.ndim == 1:
            found = f"{len(numbers)} weights"
        raise UsageError(f"The set {name!r} has {size} examples, but {found}. Give one number for each example.")
    bad = np.flatnonzero(~np.isfinite(numbers) | (numbers < 0))
    if len(bad):
        index = bad[0]
        raise UsageError(
            f"The weight of example {index} of the set {name!r} is {_in_words(numbers[index])}. {_RANGE}; "
            "0 leaves it out."
        )
    if not numbers.any():
        raise UsageError(
            f"The weights of the set {name!r} are all zero, so nothing can be drawn. Give some example a positive one."
        )
    return numbers


def _as_array(weights: Any, name: str) -> np.ndarray:
    if isinstance(weights, torch.Tensor):
        weights = weights.detach().cpu().double()
    advice = f"The weights of the set {name!r} should be a list, array or tensor of numbers, one for each example"
    try:
        array = np.asarray(weights)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{advice}: {error}") from error
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{advice}, but they are {describe(weights)} with other values.")
    return array.astype(np.float64)


def _in_words(weight: float) -> str:
    if weight < 0:
        return f"negative ({weight:g})"
    if math.isnan(weight):
        return "NaN"
    return "infinite"
