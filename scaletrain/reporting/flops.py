"""Counts a task's floating-point operations by watching one real micro-batch with torch's profiler.

The profiler changes no result, runs no code twice, and sees through sharding and compiling.
"""

import logging
import math
import os
from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from scaletrain.reporting.profiling import RECOMPUTATION
from scaletrain.torch_internals import profiler_enabled

log = logging.getLogger("scaletrain")

# For each matrix product, the position of its left factor among its arguments. The right one follows.
_FIRST_FACTOR = {"aten::mm": 0, "aten::bmm": 0, "aten::_scaled_mm": 0, "aten::addmm": 1, "aten::baddbmm": 1}


class FlopCounter:
    """Counts FLOPs for MFU. It traces each kind of update once, and scales that by the size of each micro-batch."""

    def __init__(self, enabled: bool, compiled: bool) -> None:
        self._enabled = enabled
        self._compiled = compiled
        self._rates: dict[Hashable, float] = {}  # operations for each element of a micro-batch
        self._elements: dict[Hashable, int] = {}  # since the last reading
        self._seen: set[Hashable] = set()

    def watching(self, update: Hashable, content: Any, filler: bool) -> AbstractContextManager[Any]:
        """Surrounds the forward and backward of a micro-batch."""
        if not self._enabled:
            return nullcontext()
        size = max(1, _largest_numel(content))
        if not filler:
            self._elements[update] = self._elements.get(update, 0) + size
        will_compile = self._compiled and update not in self._seen
        self._seen.add(update)
        if update in self._rates or will_compile or profiler_enabled():
            return nullcontext()
        return self._tracing(update, size)

    def read(self) -> float:
        """This rank's operations since the last reading."""
        total = sum(self._rates.get(update, 0.0) * elements for update, elements in self._elements.items())
        self._elements.clear()
        return total

    @contextmanager
    def _tracing(self, update: Hashable, size: int) -> Iterator[None]:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # every rank would print that the profiler starts and stops
        profiler: Any = torch.autograd.profiler.profile(record_shapes=True, use_kineto=True)
        with profiler:
            yield
        events = profiler.kineto_results.events()
        # The compiler runs each operation several times, on tensors without values.
        if any("dynamo_timed" in event.name() for event in events):
            return
        try:
            self._rates[update] = _operations(events) / size
        except (IndexError, ValueError, TypeError, RuntimeError):  # nested tensors have no shapes, for one
            log.warning("The task's operations can't be counted, so there is no MFU. Give it a flops(batch) method.")
            self._enabled = False
            self._rates.clear()


def _largest_numel(content: Any) -> int:
    """The elements of the largest tensor in a micro-batch."""
    if isinstance(content, torch.Tensor):
        return content.numel()
    if isinstance(content, Mapping):
        return _largest_numel(list(content.values()))
    if isinstance(content, list | tuple):
        return max(map(_largest_numel, content), default=0)
    return _largest_numel(getattr(content, "__dict__", ()))


def _operations(events: list[Any]) -> float:
    total = 0.0
    counted_until: dict[int, int] = {}  # by thread; what a counted operation calls is part of it
    for event in sorted(events, key=lambda event: (event.start_ns(), -event.end_ns())):
        thread = event.start_thread_id()
        if event.start_ns() < counted_until.get(thread, 0):
            continue
        operations = _cost(event)
        if operations is not None:
            total += operations
            counted_until[thread] = event.end_ns()
    return total


def _cost(event: Any) -> float | None:
    """None for an event that is no matrix product, attention or convolution."""
    name = event.name()
    if name == RECOMPUTATION:  # MFU counts useful work only
        return 0
    if name in _FIRST_FACTOR:
        position = _FIRST_FACTOR[name]
        left, right = event.shapes()[position : position + 2]
        return 2 * math.prod(left) * right[-1]
    if name.startswith("aten::_scaled_dot_product") and "math" not in name:
        if "backward" in name:
            return 2 * _attention(*event.shapes()[1:4])
        return _attention(*event.shapes()[:3])
    if name == "aten::convolution":
        image, weight = event.shapes()[:2]
        settings = event.concrete_inputs()[3:]
        meta_image = torch.empty(image, device="meta")
        meta_weight = torch.empty(weight, device="meta")
        output = torch.convolution(meta_image, meta_weight, None, *settings).shape
        return _convolution(image, weight, output, transposed=settings[3])
    if name == "aten::convolution_backward":
        output, image, weight = event.shapes()[:3]
        transposed, _, _, output_mask = event.concrete_inputs()[7:11]
        gradients = sum(output_mask[:2])  # of the image and of the weight, each as costly as the forward pass
        return gradients * _convolution(image, weight, output, transposed)
    return None


def _attention(query: list[int], key: list[int], value: list[int]) -> int:
    """A causal mask isn't taken off, as is the custom for MFU."""
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _convolution(image: Any, weight: Any, output: Any, transposed: bool) -> int:
    if transposed:
        batch, _, *positions = image
    else:
        batch, _, *positions = output
    return 2 * batch * math.prod(positions) * math.prod(weight)
