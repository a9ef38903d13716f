"""Host memory that holds a rank's share of a checkpoint while it is written in the background."""

import math
import threading
from collections.abc import Sequence
from dataclasses import replace

import torch

from scaletrain.distributed.device import copy_aside
from scaletrain.distributed.host import host_memory
from scaletrain.pieces import Piece

_ALIGNMENT = 64


class Staging:
    """The host buffer of asynchronous checkpointing: tensors are copied here, and written while training goes on.

    Fresh pages cost ten times as much as the copy, so they are got ahead of time and kept between saves.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory = torch.empty(0, dtype=torch.uint8)
        self._thread: threading.Thread | None = None
        self._later: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._copied = threading.Event()
        self._copied.set()
        self.reserved = False  # collectives depend on it, so it is also set on a rank whose share is empty

    def reserve(self, share: Sequence[Piece]) -> None:
        """Start to allocate room for `share` in the background."""
        self.reserved = True
        size = sum(_aligned_sizes(share))
        self._thread = threading.Thread(target=self._grow, args=(size,), name="scaletrain-staging")
        self._thread.start()

    def start_copy(self, share: Sequence[Piece]) -> list[Piece]:
        """Copy the weights and buffers now. Optimizer state rests until the next update, so it can wait."""
        self.reserved = True
        if self._thread is not None:
            self._thread.join()
        sizes = _aligned_sizes(share)
        self._grow(sum(sizes))
        now: list[tuple[torch.Tensor, torch.Tensor]] = []
        copies = []
        start = 0
        for piece, size in zip(share, sizes, strict=True):
            room = self._memory[start : start + piece.view.nbytes].view(piece.view.dtype)
            copies.append(replace(piece, view=room))
            if piece.slot:
                self._later.append((room, piece.view))
            else:
                now.append((room, piece.view))
            start += size
        copy_aside(now, self._device)
        self._copied.clear()
        return copies

    def finish_copy(self) -> None:
        """Runs in the background, beside the next forward and backward."""
        if self._copied.is_set():  # no copy was started
            return
        try:
            copy_aside(self._later, self._device)
        finally:
            self._later = []
            self._copied.set()

    def wait_for_copy(self) -> None:
        """Must precede any optimizer step."""
        self._copied.wait()

    def _grow(self, size: int) -> None:
        if size > len(self._memory):
            self._memory = torch.empty(0, dtype=torch.uint8)  # frees the old one first
            self._memory = host_memory(size, self._device)


def _aligned_sizes(share: Sequence[Piece]) -> list[int]:
    return [math.ceil(piece.view.nbytes / _ALIGNMENT) * _ALIGNMENT for piece in share]
