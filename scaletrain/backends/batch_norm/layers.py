"""Sends the calls of BatchNorm layers to the synchronised function. Their classes and names stay."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from scaletrain.backends.batch_norm.function import Peers, batch_norm
from scaletrain.distributed.lockstep import Lockstep
from scaletrain.distributed.world import World
from scaletrain.torch_internals import BatchNormBase, wrap_module_call

log = logging.getLogger("scaletrain")

_ADVICE = (
    "Synchronised BatchNorm needs every micro-batch to run the same BatchNorm layers in the same order, and its loss "
    "to depend on them. Run them all and weight the unwanted outputs by zero, or use GroupNorm or LayerNorm."
)


class SyncedLayers:
    """The layers that see all ranks' micro-batches during a step: with `every_layer` all, else the `nn.SyncBatchNorm`s.

    Anywhere else, as in an evaluation or a `batch_loss`, they see this rank's input alone.

    Attributes:
        titles: Each layer's name, for messages.
        filler: Whether the latest micro-batch was one.
    """

    def __init__(self, models: Mapping[str, nn.Module], every_layer: bool, world: World) -> None:
        self._world = world
        self.titles: dict[nn.Module, str] = {}
        for name, model in models.items():
            for path, layer in model.named_modules():
                asks_itself = isinstance(layer, nn.SyncBatchNorm) and layer.process_group is None
                if asks_itself or (every_layer and isinstance(layer, BatchNormBase)):
                    self.titles[layer] = f"{name}/{path}".rstrip("/")
        self.communicates = bool(self.titles) and world.size > 1
        self.filler = False
        self._in_forward = False  # of a micro-batch
        self._in_backward = False
        self._warned = False
        self._last_synced: dict[nn.Module, bool] = {}  # whether each layer's latest forward was

    def wrap_forwards(self) -> None:
        """Before the blocks are compiled or checkpointed."""
        for layer, title in self.titles.items():
            if self.communicates or isinstance(layer, nn.SyncBatchNorm):
                layer.forward = self._forward_of(layer, title)
                wrap_module_call(layer, torch.compiler.disable)

    def hidden_from_ddp(self) -> AbstractContextManager[Any]:
        """DDP refuses a model with an `nn.SyncBatchNorm` on the CPU, where torch's own forward would fail."""
        if any(isinstance(layer, nn.SyncBatchNorm) for layer in self.titles):
            return patch.object(nn.modules, "SyncBatchNorm", type("NoLayer", (), {}))
        return nullcontext()

    def connect(self, lockstep: Lockstep) -> None:
        """Every rank must call this."""
        self._lockstep = lockstep
        # DDP's buckets fill at other moments on a rank that leaves a parameter unused, so the two can't share a group.
        mesh = self._world.mesh
        lines = [list(range(first, mesh.ranks, mesh.tensor_size)) for first in range(mesh.tensor_size)]
        create = partial(dist.new_subgroups_by_enumeration, lines)  # a tensor group's examples must count once
        self._group, _ = self._world.shared(("batch norm", mesh.tensor_size), create)

    def announce(self, event: str) -> None:
        """The check runs even in a pass with whole weights, in which the ranks may otherwise differ."""
        was_paused = self._lockstep.paused
        self._lockstep.paused = False
        try:
            self._lockstep.reach(event, _ADVICE)
        finally:
            self._lockstep.paused = was_paused

    @contextmanager
    def forward_of(self, filler: bool) -> Iterator[None]:
        """Surrounds the user's function on one micro-batch."""
        self.filler = filler
        self._in_forward = True
        try:
            yield
        finally:
            self._in_forward = False
        self.announce("runs no further BatchNorm layer")

    @contextmanager
    def backward(self) -> Iterator[None]:
        """Inside, activation checkpointing recomputes each layer in the way of its forward."""
        self._in_backward = True
        try:
            yield
        finally:
            self._in_backward = False

    def _forward_of(self, layer: nn.Module, title: str) -> Callable[..., Any]:
        own_forward = layer.forward
        if isinstance(layer, nn.SyncBatchNorm):
            own_forward = partial(_as_plain_batch_norm, layer)

        @torch.compiler.disable
        def synced(*args: Any, **kwargs: Any) -> Any:
            if not self._in_backward:
                self._last_synced[layer] = self._in_forward
            if not self._last_synced.get(layer):
                return own_forward(*args, **kwargs)
            redirect = _Redirect(Peers(title, self._group, self.announce, self.filler))
            self._world.stopwatch.pause()  # waiting for a slower rank is not this one's work
            with redirect:
                output = own_forward(*args, **kwargs)
            self._world.stopwatch.resume()
            if layer.training and not redirect.was_used:
                self._warn_of_own_statistics(title)
            return output

        # Compiling a layer by itself would strip the decorator off a function that had it directly.
        def forward(*args: Any, **kwargs: Any) -> Any:
            return synced(*args, **kwargs)

        return forward

    def _warn_of_own_statistics(self, title: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning("%s doesn't call F.batch_norm, so any statistics that it takes are not synchronised.", title)


def _as_plain_batch_norm(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """torch's own synchronising needs a GPU, and would count fillers. A subclass reaches it through `super()`."""
    with patch.object(nn.SyncBatchNorm, "forward", BatchNormBase.forward):
        return type(layer).forward(layer, *args, **kwargs)


class _Redirect(TorchFunctionMode):
    """Catches the call of `F.batch_norm`, whatever a subclass's forward does around it."""

    def __init__(self, peers: Peers) -> None:
        super().__init__()
        self._peers = peers
        self.was_used = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.batch_norm:
            self.was_used = True
            return batch_norm(self._peers, *args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))
