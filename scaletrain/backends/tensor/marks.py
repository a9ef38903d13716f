"""Keeps a mark on parts of memory, so that it holds for every view of them and for no other part of their storage."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch.multiprocessing.reductions import StorageWeakRef


class _Span(NamedTuple):
    """Where a tensor lies in its storage, in bytes. The last dimension runs over one element's bytes."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_all: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Span":
        size = tensor.itemsize
        strides = [stride * size for stride in tensor.stride()]
        is_all = 0 not in strides and tensor.nbytes == tensor.untyped_storage().nbytes()
        return cls(int(tensor.storage_offset()) * size, (*tensor.shape, size), (*strides, 1), is_all)

    def overlaps(self, other: "_Span") -> bool:
        if self.is_all or other.is_all or self == other:
            return True
        origin = np.empty(1, np.uint8)
        return np.shares_memory(self._laid_over(origin), other._laid_over(origin))

    def _laid_over(self, origin: np.ndarray) -> np.ndarray:
        """An array that is only good for its addresses. Its values lie outside `origin`, and must not be read."""
        start = as_strided(origin, (self.offset + 1,), (1,))[self.offset :]
        return as_strided(start, self.shape, self.strides, writeable=False)


class Marks:
    """It refers to memory weakly, so it holds none, and doesn't mistake an address that is used again."""

    def __init__(self) -> None:
        self._by_storage: dict[StorageWeakRef, dict[_Span, str]] = {}

    def on(self, tensor: torch.Tensor) -> Iterator[str]:
        """Those of any of its elements."""
        marks = self._by_storage.get(StorageWeakRef(tensor.untyped_storage()))
        if marks:
            span = _Span.of(tensor)
            yield from (mark for marked, mark in marks.items() if marked.overlaps(span))

    def put(self, tensor: torch.Tensor, mark: str | None) -> None:
        """In place of the tensor's earlier one. None takes that away."""
        marks = self._by_storage.setdefault(StorageWeakRef(tensor.untyped_storage()), {})
        span = _Span.of(tensor)
        if span.is_all:
            marks.clear()
        marks.pop(span, None)
        if mark:
            marks[span] = mark
