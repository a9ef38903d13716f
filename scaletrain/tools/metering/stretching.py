"""Examples of another length, for a plan of sequences that the data doesn't have yet."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from scaletrain.errors import UsageError
from scaletrain.torch_internals import tree_leaves, tree_leaves_with_path, tree_map_with_path


def length_of(example: Any, keys: Sequence[str] | None) -> int:
    """That of its longest sequence: a row of token ids, or an entry under one of the set's `sequence` keys."""
    found = [leaf for leaf in tree_leaves(_plain(example), _is_list_of_numbers) if _is_tokens(leaf)]
    if isinstance(example, Mapping):
        found += [example[key] for key in keys or () if key in example]
    if not found:
        raise UsageError(
            "A plan for a sequence length repeats or cuts the examples' tokens, but these hold none. Give the set its "
            "keys, as in st.Data(..., sequence=[...]), or plan without a length on data that is as long as the run's."
        )
    return max(map(len, found))


def stretched(example: Any, keys: Sequence[str] | None, length: int) -> Any:
    """The example with its sequences repeated, or cut, to `length`.

    Those are all that is as long as the longest, what `keys` name, and what has the same key in another part of the
    example, such as the shorter text of a preference pair.
    """
    longest = length_of(example, keys)
    example = _plain(example)
    leaves = tree_leaves_with_path(example, _is_list_of_numbers)
    places = [path[-1:] for path, leaf in leaves if _rows(leaf) == longest]

    def resize(path: tuple[Any, ...], leaf: Any) -> Any:
        is_named = bool(path) and getattr(path[-1], "key", None) in (keys or ())
        if _rows(leaf) and (is_named or path[-1:] in places):
            return _resized(leaf, length)
        return leaf

    return tree_map_with_path(resize, example, is_leaf=_is_list_of_numbers)


def require_length(micro_batch: Any, length: int) -> None:
    """Refuse a plan that would be for shorter sequences than it says. One token may have gone to shift the labels."""
    shapes = [leaf.shape for leaf in tree_leaves(_plain(micro_batch)) if isinstance(leaf, torch.Tensor)]
    longest = max((size for shape in shapes for size in shape), default=0)
    if longest < length - 1:
        raise UsageError(
            f"The set's collate function cuts examples of {length:,} tokens to {longest:,}. Raise its limit, or plan "
            "for that length."
        )


def _rows(leaf: Any) -> int:
    """0 for what has no length."""
    is_array = isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim > 0
    if is_array or _is_list_of_numbers(leaf):
        return len(leaf)
    return 0


def _resized(leaf: Any, new: int) -> Any:
    is_array = not isinstance(leaf, list)
    old = len(leaf)
    places = np.arange(new) % old
    if _is_tokens(leaf) and np.array_equal(leaf, np.arange(old)):  # positions, which would start another document
        resized = np.arange(new)
        if isinstance(leaf, torch.Tensor):
            return torch.from_numpy(resized).to(leaf.dtype)
        return resized if is_array else resized.tolist()
    if is_array:
        return leaf[places]
    return [leaf[place] for place in places]


def _plain(example: Any) -> Any:
    """A tokenizer's output is a mapping, but no dict."""
    if isinstance(example, Mapping):
        return dict(example)
    return example


def _is_list_of_numbers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | float)


def _is_tokens(leaf: Any) -> bool:
    if isinstance(leaf, torch.Tensor):
        return leaf.ndim == 1 and len(leaf) > 0 and not leaf.is_floating_point()
    if isinstance(leaf, np.ndarray):
        return leaf.ndim == 1 and len(leaf) > 0 and leaf.dtype.kind in "iu"
    return _is_list_of_numbers(leaf) and isinstance(leaf[0], int)
