"""Whole parameters on every rank: ddp, and ddp-zero1, which spreads the optimizer state."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from scaletrain.backends.base import (
    Engine,
    OptimizerPlan,
    Part,
    Setting,
    Shell,
    keep_recurrent_weights_in_place,
    local_norm,
    smallest,
    step_scaled,
)
from scaletrain.pieces import Piece


class _AnchoredShell(Shell):
    def __init__(self, part: Part) -> None:
        super().__init__(part)
        # DDP joins the all-reduce only once some parameter gets a gradient, and this rank's loss may reach none.
        self.anchor = nn.Parameter(torch.zeros(()))
        # In no loss: without one unused parameter, DDP advises users to turn off a search that they didn't ask for.
        self.spare = nn.Parameter(torch.zeros(()))

    def forward(self, call: Callable[[], Any]) -> Any:
        return call() + self.anchor


class ReplicatedEngine(Engine):
    def __init__(self, part: Part, plan: OptimizerPlan, setting: Setting, index: int, spread_state: bool) -> None:
        super().__init__(part, plan, setting)
        world = self.world
        self._shell = _AnchoredShell(part).to(world.device)
        self.values = {name: self._whole_piece(name) for name in self.parameters}
        self._tensors = list(self._local_tensors().values())
        groups = plan.groups_over(self.parameters)
        self._ddp, self._last = None, True
        self._views: dict[torch.Tensor, torch.Tensor] = {}  # of DDP's buckets
        self._spread = spread_state and world.size > 1
        self.title = "DDP, optimizer state sharded" if self._spread else "DDP" if world.size > 1 else "one process"
        if self._spread:
            from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import

            create: Any = plan.create
            # Its buckets have no padding, and fast kernels want every weight at a multiple of 16 bytes.
            aligned = all(tensor.nbytes % 16 == 0 for tensor in self._tensors)
            keep_recurrent_weights_in_place(part)
            self.optimizer = ZeroRedundancyOptimizer(groups, create, parameters_as_bucket_view=aligned)
            self._local: torch.optim.Optimizer = self.optimizer.optim
        else:
            self.optimizer = self._local = plan.create(groups)
        if world.size > 1:
            self._ddp = DistributedDataParallel(
                self._shell,
                # One backward may drive several engines, whose buckets fill in no fixed order across ranks.
                process_group=world.shared(("ddp", index), dist.new_group) if index else None,
                init_sync=False,
                gradient_as_bucket_view=True,
                bucket_cap_mb=setting.config.bucket_mb,
                # Besides allowing branches, this keeps the first buckets for good, so a resumed run adds up
                # gradients in the same order as an uninterrupted one.
                find_unused_parameters=True,
                **_no_buffer_sync(),
            )
            # Without a hook, DDP rounds its division differently for a gradient that is already in its bucket.
            self._ddp._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
            # The smallest tensors, up to a bucket's worth, take less memory than their hooks would take time.
            tensors = self._local_tensors()
            spared = smallest({name: tensor.nbytes for name, tensor in tensors.items()}, self._ddp.bucket_bytes_cap)
            for name in tensors.keys() - spared:
                self._after_gradient(tensors[name], self._into_bucket)

    def _into_bucket(self, tensor: torch.Tensor) -> None:
        """DDP moves a gradient there only in the last micro-batch, and until then would hold all of them twice."""
        view, gradient = self._views.get(tensor), tensor.grad
        if view is not None and gradient is not None and gradient is not view and not gradient.is_sparse:
            tensor.grad = view.copy_(gradient)

    def forward(self, call: Callable[[], Any], updating: bool) -> Any:
        # Going round the wrapper is no_sync without its cost: DDP's hooks note the used parameters either way.
        if self._ddp is None or not updating or not self._last:
            return call()
        if self.world.device.type == "cuda":
            # For a parameter without any gradient, DDP makes the host wait to learn whether other ranks have one.
            self._shell.spare.backward()
        return self._ddp(call)

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        self._last = last
        return nullcontext()

    def measure_gradient(self) -> torch.Tensor:
        gradients = [t.grad for t in self._tensors if t.grad is not None]
        return local_norm(gradients, self.plan.norm_type, self.world.device)

    def grad_norm(self, measured: list[float]) -> float | None:
        if all(tensor.grad is None for tensor in self._tensors):
            return None
        return measured[0]

    def step(self, factor: float) -> None:
        step_scaled(self.optimizer, self._tensors, factor)
        self.discard()

    def discard(self) -> None:
        if self._ddp and len(self._views) < len(self._tensors):
            self._views |= {t: t.grad for t in self._tensors if t.grad is not None and not t.grad.is_sparse}
        for tensor in (*self._tensors, self._shell.anchor, self._shell.spare):
            tensor.grad = None

    @property
    def state(self) -> dict[torch.Tensor, dict[str, Any]]:
        return self._local.state

    def stateful(self) -> Iterator[Piece]:
        if not self._spread:
            return super().stateful()
        own = {id(p) for group in self._local.param_groups for p in group["params"]}
        return (replace(piece, replica=0, replicas=1) for piece in super().stateful() if id(piece.view) in own)


def _no_buffer_sync() -> dict[str, Any]:
    """Buffers are synced once a step, for all backends alike. Newer torch releases rename the switch."""
    renamed = "forward_sync_buffers" in DistributedDataParallel.__init__.__code__.co_varnames
    return {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
