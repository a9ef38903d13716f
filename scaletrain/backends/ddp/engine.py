"""Whole parameters on every rank: ddp, and ddp-zero1, which spreads the optimizer state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from scaletrain.backends.ddp.reducer import DEFAULT_BUCKET_MB, Reducer
from scaletrain.backends.engine import (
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
from scaletrain.errors import abridge
from scaletrain.pieces import Piece


class ReplicatedEngine(Engine):
    """DDP, or no wrapper at all in one process."""

    shards_gradients = False

    def __init__(self, part: Part, plan: OptimizerPlan, setting: Setting, index: int, spread_state: bool) -> None:
        super().__init__(part, plan, setting)
        world = self.world
        Shell(part).to(world.device)
        self.values = {name: self._whole_piece(name) for name in self.parameters}
        self._tensors = list(self._local_tensors().values())
        groups = plan.groups_over(self.parameters)
        self._reducer: Reducer | None = None
        self._reducing = False  # in this micro-batch
        self._in_loss = False
        self._views: dict[torch.Tensor, torch.Tensor] = {}  # of DDP's buckets
        self._spread = spread_state and world.size > 1
        self.title = "DDP, optimizer state sharded" if self._spread else "DDP" if world.size > 1 else "one process"
        if self._spread:
            from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import

            create: Any = plan.create
            # Its buckets have no padding, and fast kernels want every weight at a multiple of 16 bytes.
            aligned = all(tensor.nbytes % 16 == 0 for tensor in self._tensors)
            keep_recurrent_weights_in_place(part)
            self._spreading = ZeroRedundancyOptimizer(groups, create, parameters_as_bucket_view=aligned)
            self.optimizer = self._spreading.optim
            self._in_buckets = [(tensor, tensor.detach()) for tensor in self._tensors] if aligned else []
        else:
            self.optimizer = plan.create(groups)
        if world.size > 1:
            # One backward may drive several engines, whose buckets fill in no fixed order across ranks.
            group = world.shared(("ddp", index), dist.new_group) if index else None
            bucket_mb = setting.config.bucket_mb or DEFAULT_BUCKET_MB
            self._reducer = Reducer(part, self._tensors, group, bucket_mb)
            # The smallest tensors, up to a bucket's worth, take less memory than their hooks would take time.
            tensors = self._local_tensors()
            spared = smallest({name: tensor.nbytes for name, tensor in tensors.items()}, int(bucket_mb * 2**20))
            for name in tensors.keys() - spared:
                self._after_gradient(tensors[name], self._into_bucket)

    def _into_bucket(self, tensor: torch.Tensor) -> None:
        """DDP moves a gradient there only in the last micro-batch, and until then would hold all of them twice."""
        view, gradient = self._views.get(tensor), tensor.grad
        if self._in_loss:  # the bucket holds the earlier micro-batches
            return
        if view is not None and gradient is not None and gradient is not view and not gradient.is_sparse:
            tensor.grad = view.copy_(gradient)

    def forward(self, call: Callable[[], Any], updating: bool) -> Any:
        self._in_loss = True
        try:
            # Going round the wrapper is no_sync without its cost.
            return self._reducer.forward(call) if self._reducer and self._reducing else call()
        finally:
            self._in_loss = False

    def add_inner_gradient(self, name: str, gradient: torch.Tensor, weight: float) -> None:
        parameter = self.parameters[name]
        if weight and parameter.grad is None:
            parameter.grad = gradient * weight
        elif weight:
            parameter.grad.add_(gradient, alpha=weight)

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        self._reducing = self.needs_leaves = last and self._reducer is not None
        return nullcontext()

    def before_backward(self, leaves: set[int]) -> None:
        if self._reducer and self._reducing:
            self._reducer.before_backward(leaves)

    def after_pass(self, updating: bool, keep: bool) -> None:
        if self._reducer and self._reducing:
            self._reducer.after_backward()
        self._reducing = False

    def measure_gradient(self) -> torch.Tensor:
        """The norm and, on several ranks, whether each tensor was used on any."""
        gradients = [t.grad for t in self._tensors if t.grad is not None]
        norm = local_norm(gradients, self.plan.norm_type, self.world.device)
        return torch.cat([norm, self._reducer.used()]) if self._reducer else norm

    def grad_norm(self, measured: list[float]) -> float | None:
        norm, *used = measured
        for tensor, somewhere in zip(self._tensors, used, strict=False):
            if not somewhere:
                tensor.grad = None
        if all(tensor.grad is None for tensor in self._tensors):
            return None
        return norm

    def gradient_piece(self, name: str) -> torch.Tensor | None:
        return self.parameters[name].grad

    def step(self, factor: float, clip_value: float | None) -> None:
        if self._spread:
            self._catch_up_with_task()
        step_scaled(self._spreading if self._spread else self.optimizer, self._tensors, factor, clip_value)
        self.discard()

    def optimizer_tensors(self) -> Sequence[torch.Tensor]:
        return self._tensors if self._spread else ()

    def follow_pieces(self, written: Sequence[int], announce: Callable[[str], None]) -> None:
        """A rank's groups hold only the tensors that it steps, so a loop over them sets the ranks apart."""
        announce(f"changes {abridge([self.trainable[number] for number in written], 3)}")

    def _catch_up_with_task(self) -> None:
        """The wrapper would overwrite the groups' settings with its own, and send only what lies in its buckets."""
        for outer, own in zip(self._spreading.param_groups, self.optimizer.param_groups, strict=True):
            outer.update({key: value for key, value in own.items() if key != "params"})
        for tensor, view in self._in_buckets:
            if tensor.data_ptr() != view.data_ptr():  # after `tensor.data = ...`
                tensor.data = view.copy_(tensor.detach())

    def discard(self) -> None:
        if self._reducer and len(self._views) < len(self._tensors):
            self._views |= {t: t.grad for t in self._tensors if t.grad is not None and not t.grad.is_sparse}
        for tensor in self._tensors:
            tensor.grad = None

    def stateful(self) -> Iterator[Piece]:
        if not self._spread:
            return super().stateful()
        own = {id(p) for group in self.optimizer.param_groups for p in group["params"]}
        return (replace(piece, replica=0, replicas=1) for piece in super().stateful() if id(piece.view) in own)
