"""Follows the memory and the operations of a traced step."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from scaletrain.backends.graph import dense_tensors, is_in_backward
from scaletrain.models.activation_offload import ActivationOffload
from scaletrain.tools.metering.usage import Moment
from scaletrain.torch_internals import TorchDispatchMode, mutates_arguments, overload_packet


class Meter(TorchDispatchMode):
    """Follows the bytes of the tensors that operations make, other than weights' gradients and copies.

    It also follows which of them tensor parallelism would slice. A product with a `planned` weight turns a whole tensor
    into a sliced one, and a sliced one into a whole one, in the forward and in the backward. Whatever else is computed
    from a sliced tensor is sliced.
    """

    def __init__(
        self, weight_shapes: set[tuple[int, ...]], offload: ActivationOffload, planned: Iterable[torch.Tensor] = ()
    ) -> None:
        super().__init__()
        self.moments: list[Moment] = []
        self.flops = 0.0
        self.summed = 0  # bytes that a tensor group would add up in the forward
        self._offload = offload
        self._weight_shapes = weight_shapes
        self._planned = weakref.WeakSet(weight.untyped_storage() for weight in planned)  # with autocast's copies
        self._live: dict[int, int] = {}  # bytes, by the storage's id
        self._sliced: set[int] = set()
        self._attended: set[int] = set()
        self._bytes = {"whole": 0, "sliced": 0, "attended": 0}
        self._growing = False

    @property
    def peak(self) -> float:
        """On the device, without any axis."""
        return max((moment.whole + moment.sliced - moment.offloaded for moment in self.moments), default=0)

    def is_sliced(self, tensor: torch.Tensor) -> bool:
        return id(tensor.untyped_storage()) in self._sliced

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        packet = overload_packet(func)
        is_product = packet in flop_registry
        if is_product:
            self.flops += flop_registry[packet](*args, **(kwargs or {}), out_val=out)
        if func.is_view:
            return out
        inputs = [tensor.untyped_storage() for tensor in dense_tensors(args)]
        sliced = any(id(storage) in self._sliced for storage in inputs)
        uses_planned = any(storage in self._planned for storage in inputs)
        outputs = dense_tensors(out)
        if uses_planned and is_product:
            sliced = not sliced
            if not (sliced or is_in_backward()):
                self.summed += outputs[0].nbytes
        elif uses_planned and len(inputs) == 1:
            self._planned.update(tensor.untyped_storage() for tensor in outputs)

        for number, tensor in enumerate(outputs):
            if not mutates_arguments(func):
                self._add(tensor, sliced, attended=number == 0 and _is_attention(func))
            elif sliced:
                self._slice(id(tensor.untyped_storage()))
        return out

    def _add(self, tensor: torch.Tensor, sliced: bool, attended: bool) -> None:
        storage = tensor.untyped_storage()
        key = id(storage)
        if key in self._live or tuple(sorted(tensor.shape)) in self._weight_shapes:
            return
        self._live[key] = storage.nbytes()
        self._bytes["whole"] += self._live[key]
        if sliced:
            self._slice(key)
        if attended:
            self._attended.add(key)
            self._bytes["attended"] += self._live[key]
        weakref.finalize(storage, self._release, key)
        self._note_moment()

    def _slice(self, key: int) -> None:
        if key in self._live and key not in self._sliced:
            self._sliced.add(key)
            self._bytes["whole"] -= self._live[key]
            self._bytes["sliced"] += self._live[key]

    def _note_moment(self) -> None:
        """Of a run of allocations, only the last can be a peak."""
        moment = Moment(**self._bytes, offloaded=self._offload.host_bytes)
        if self._growing and self.moments[-1].offloaded == moment.offloaded:
            self.moments.pop()
        self.moments.append(moment)
        self._growing = True

    def _release(self, key: int) -> None:
        size = self._live.pop(key)
        self._bytes["sliced" if key in self._sliced else "whole"] -= size
        if key in self._attended:
            self._bytes["attended"] -= size
        self._sliced.discard(key)
        self._attended.discard(key)
        self._growing = False


def _is_attention(operator: Any) -> bool:
    name = operator.name()
    return "scaled_dot_product" in name and "backward" not in name
