"""Keeps the values of tokens, positions and masks in a trace whose other tensors have none."""

import weakref
from typing import Any

import torch

from scaletrain.torch_internals import (
    VALUE_ERRORS,
    TorchDispatchMode,
    is_fake,
    mutates_arguments,
    tree_leaves,
    unset_fake_temporarily,
)

_MOST_VALUES = 2**25  # of a tensor that is really computed


class KnownIntegers(TorchDispatchMode):
    """Inside a FakeTensorMode, really computes the integers and booleans that follow from the batch alone.

    transformers reads them to see that attention needs no mask. Where it can't, it builds one, of the square of the
    sequence's length, which the run would never hold.
    """

    def __init__(self) -> None:
        super().__init__()
        self._stale: weakref.WeakSet[Any] = weakref.WeakSet()  # storages that a fake tensor was written into

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = _tensors((args, kwargs))
        if not all(map(self._is_known, inputs)):
            if mutates_arguments(func):
                written = _tensors((args[:1], kwargs.get("out")))
                self._stale.update(tensor.untyped_storage() for tensor in written if self._is_known(tensor))
            return func(*args, **kwargs)
        if not mutates_arguments(func):
            try:
                out = func(*args, **kwargs)
            except VALUE_ERRORS:
                pass
            else:
                if not all(_is_integer(tensor) and tensor.numel() <= _MOST_VALUES for tensor in _tensors(out)):
                    return out
        with unset_fake_temporarily():
            return func(*args, **kwargs)

    def _is_known(self, tensor: torch.Tensor) -> bool:
        return _is_integer(tensor) and not is_fake(tensor) and tensor.untyped_storage() not in self._stale


def _tensors(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _is_integer(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_meta or tensor.is_sparse)
