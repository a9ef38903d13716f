"""torch's DistributedDataParallel, driven so that parameters may go unused at no cost.

DDP's own `find_unused_parameters` takes a second all-reduce in each update, and on a GPU makes the host wait for it.
Here the flags that say which parameters were used travel in the last bucket, as the gradient of one more parameter.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from scaletrain.backends.parts import Part
from scaletrain.backends.shell import Shell
from scaletrain.torch_internals import (
    ddp_mark_ready,
    ddp_rebuild_buckets,
    ddp_require_reduced,
    ddp_use_builtin_all_reduce,
)

DEFAULT_BUCKET_MB = 25  # torch's


class Reducer:
    """Averages the gradients of `tensors` over the ranks, during the backward of the loss that `forward` returns."""

    def __init__(self, part: Part, tensors: list[torch.Tensor], group: Any, bucket_mb: float) -> None:
        self._tensors = tensors
        self._flags = nn.Parameter(torch.zeros(len(tensors), device=tensors[0].device))
        self._all_used = torch.ones_like(self._flags)
        shell = Shell(part)
        shell.register_parameter("flags", self._flags)
        self._ddp: Any = DistributedDataParallel(
            shell,
            process_group=group,
            init_sync=False,
            gradient_as_bucket_view=True,
            bucket_cap_mb=bucket_mb,
            **_no_buffer_sync(),
        )
        # Without a hook, DDP rounds its division differently for a gradient that is already in its bucket.
        ddp_use_builtin_all_reduce(self._ddp)
        trainable = [parameter for parameter in shell.parameters() if parameter.requires_grad]
        self._numbers: dict[int, int] = {}  # from a parameter's id to the number that DDP gives it
        for number, parameter in enumerate(trainable):
            if parameter is not self._flags:
                self._numbers[id(parameter)] = number
        self._fix_buckets(_with_sparse_gradients(shell))

    def forward(self, call: Callable[[], Any]) -> Any:
        return self._ddp(call)

    def before_backward(self, leaves: Collection[int]) -> None:
        """Tell DDP not to wait for the parameters that the backward won't reach."""
        for identity, number in reversed(self._numbers.items()):
            if identity not in leaves:
                ddp_mark_ready(self._ddp, number)

    def after_backward(self) -> None:
        """Send the last bucket. Afterwards every tensor has a gradient, of zeros if no rank used it."""
        used = [tensor.grad is not None for tensor in self._tensors]
        flags = self._all_used
        if not all(used):
            flags = torch.tensor(used, dtype=flags.dtype, device="cpu").to(flags.device, non_blocking=True)
        self._flags.grad = None
        self._flags.backward(flags)
        ddp_require_reduced(self._ddp)  # or the ranks would step on their own gradients

    def used(self) -> torch.Tensor:
        """For each tensor, the share of the ranks that had a gradient for it."""
        assert self._flags.grad is not None
        return self._flags.grad

    def _fix_buckets(self, sparse: list[torch.Tensor]) -> None:
        """DDP sorts its buckets for good by the order of its first backward, so that is a made-up one.

        A resumed run then adds up gradients in the same order as an uninterrupted one.
        """
        for tensor in sparse:
            tensor.grad = torch.zeros_like(tensor).to_sparse(1)
        with torch.enable_grad():
            self.forward(lambda: None)
            self.before_backward(())
            self.after_backward()
        for tensor in (*self._tensors, self._flags):
            tensor.grad = None
        ddp_rebuild_buckets(self._ddp)


def _with_sparse_gradients(shell: Shell) -> list[torch.Tensor]:
    tables = [layer for layer in shell.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
    return [table.weight for table in tables if table.sparse and table.weight.requires_grad]


def _no_buffer_sync() -> dict[str, Any]:
    """Buffers are synced once a step, for all backends alike. Newer torch releases rename the switch."""
    if "forward_sync_buffers" in DistributedDataParallel.__init__.__code__.co_varnames:
        return {"forward_sync_buffers": False}
    return {"broadcast_buffers": False}
