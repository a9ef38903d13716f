"""Activation offload: what a block saves for its backward waits in host memory.

A tensor moves only once autograd alone holds its memory. So nothing can write to it after the copy, and what would
stay on the device anyway, such as an attention mask, is never copied.
"""

import logging
import weakref
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from scaletrain.torch_internals import (
    DisableTorchFunctionSubclass,
    FakeTensor,
    saved_tensor_hooks_active,
    storage_use_count,
    version_of,
    viewed_tensor,
)

log = logging.getLogger("scaletrain")


class ActivationOffload:
    """Moves the saved tensors of its blocks to the host whenever one of them ends, and back when they are needed.

    Attributes:
        host_bytes: What waits on the host now.
    """

    def __init__(self, device: torch.device) -> None:
        self.host_bytes = 0
        self._device = device
        self._waiting: list[weakref.ref[_Saved]] = []  # still on the device. The graph owns them.
        self._has_warned = False

    def apply_to(self, block: nn.Module) -> None:
        """Replaces `forward`, so that no name changes. Around a checkpointed block, it sees only the inputs."""
        forward = block.forward
        shapes = {name: parameter.shape for name, parameter in block.named_parameters()}  # before any sharding
        pack = torch.compiler.disable(self._pack)
        unpack = torch.compiler.disable(_Saved.unpack)

        def offloading(*args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled() or self._yields_to_other_hooks():
                return forward(*args, **kwargs)
            weights = _Weights(block, shapes, self._device)
            with torch.autograd.graph.saved_tensors_hooks(lambda tensor: pack(tensor, weights), unpack):
                output = forward(*args, **kwargs)
            self._move_released()
            return output

        block.forward = offloading

    def _yields_to_other_hooks(self) -> bool:
        """torch runs only the innermost hooks, so ours would undo the task's own checkpointing."""
        if not saved_tensor_hooks_active():
            return False
        if not self._has_warned:
            log.warning(
                "activation_offload leaves out blocks that run under the task's own checkpointing or saved-tensor "
                "hooks. To offload their inputs, use activation_checkpointing instead."
            )
            self._has_warned = True
        return True

    def _pack(self, tensor: torch.Tensor, weights: "_Weights") -> "_Saved":
        with DisableTorchFunctionSubclass():
            saved = _Saved(tensor)
            if _is_plain(tensor) and not weights.claim(tensor):
                self._waiting.append(weakref.ref(saved))
        return saved

    def _move_released(self) -> None:
        """Copy each storage that the forward has let go of, once for all the saved tensors that view it."""
        by_storage: dict[int, list[_Saved]] = defaultdict(list)
        for reference in self._waiting:
            saved = reference()
            if saved is not None and saved.tensor.device == self._device:
                by_storage[id(saved.tensor.untyped_storage())].append(saved)

        self._waiting = []
        for views in by_storage.values():
            is_held_elsewhere = storage_use_count(views[0].tensor) > len(views) + 1
            if is_held_elsewhere:
                self._waiting += map(weakref.ref, views)
            elif not any(saved.is_overwritten() for saved in views):
                self._move(views)

    def _move(self, views: Sequence["_Saved"]) -> None:
        memory = _all_bytes(views[0].tensor)
        self._count(memory.numel())
        # Without blocking, torch copies into pinned memory, in the order of the stream that computes.
        on_host = memory.to("cpu", non_blocking=True, copy=True)
        weakref.finalize(on_host, self._count, -memory.numel())
        copy = _HostCopy(on_host, self._device)
        for saved in views:
            saved.replace_by(copy)

    def _count(self, size: int) -> None:
        self.host_bytes += size


class _HostCopy:
    """The bytes of one storage. They come back once, however many saved tensors view them."""

    def __init__(self, memory: torch.Tensor, device: torch.device) -> None:
        self._memory = memory
        self._device = device
        self._is_back = False

    def fetch(self) -> torch.Tensor:
        if not self._is_back:
            self._memory = self._memory.to(self._device, non_blocking=True, copy=True)
            self._is_back = True
        return self._memory


class _Saved:
    """What autograd holds in the place of a saved tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # ZeRO-3 swaps a parameter's data, which an alias would miss. Any other tensor may hold the node that saves it.
        self.tensor = tensor
        if not isinstance(tensor, nn.Parameter):
            self.tensor = tensor.detach()
        self._version = version_of(tensor)
        self._copy: _HostCopy | None = None

    def is_overwritten(self) -> bool:
        return version_of(self.tensor) != self._version

    def replace_by(self, copy: _HostCopy) -> None:
        self._copy = copy
        self._dtype = self.tensor.dtype
        self._layout = self.tensor.shape, self.tensor.stride(), self.tensor.storage_offset()
        del self.tensor

    def unpack(self) -> torch.Tensor:
        if self._copy:
            return self._copy.fetch().view(self._dtype).as_strided(*self._layout)
        with DisableTorchFunctionSubclass():
            if self.is_overwritten():  # torch leaves this check to the hooks
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace operation: "
                    f"a {self.tensor.dtype} tensor of shape {list(self.tensor.shape)}. Change a copy of it instead."
                )
        return self.tensor


class _Weights:
    """Recognises a block's parameters, their gathered values and autocast's copies of them, during one call."""

    def __init__(self, block: nn.Module, shapes: dict[str, torch.Size], device: torch.device) -> None:
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # the graph holds this object
        self._casts: Counter[tuple[torch.dtype, tuple[int, ...]]] = Counter()
        cast_dtype = None
        if torch.is_autocast_enabled(device.type):
            cast_dtype = torch.get_autocast_dtype(device.type)
        with DisableTorchFunctionSubclass():
            for name, parameter in block.named_parameters():
                self._storages.add(parameter.untyped_storage())
                if cast_dtype and parameter.dtype != cast_dtype and name in shapes:
                    self._casts[cast_dtype, tuple(sorted(shapes[name]))] += 1

    def claim(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` is one of them."""
        whole = viewed_tensor(tensor)
        if isinstance(whole, nn.Parameter) or tensor.untyped_storage() in self._storages:
            return True
        # Only its shape gives a cast away. An activation that is mistaken for it changes places with it, at no cost.
        kind = whole.dtype, tuple(sorted(whole.shape))
        self._casts[kind] -= 1
        return self._casts[kind] >= 0


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its storage, dtype and strides say all there is to it. The planner's tensors are fake."""
    if type(tensor) not in (torch.Tensor, FakeTensor) or tensor.layout != torch.strided:
        return False
    if tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        return False
    size = tensor.untyped_storage().nbytes()
    return size > 0 and size % tensor.itemsize == 0


def _all_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The whole storage that `tensor` views."""
    elements = tensor.untyped_storage().nbytes() // tensor.itemsize
    return tensor.as_strided((elements,), (1,), 0).view(torch.uint8)
