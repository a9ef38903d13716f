"""Whole parameters on every rank: ddp, and ddp-zero1, which spreads the optimizer state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from scaletrain.backends.ddp.reducer import DEFAULT_BUCKET_MB, Reducer
from scaletrain.backends.engine import Engine, smallest
from scaletrain.backends.gradients import local_norm, step_scaled
from scaletrain.backends.parts import OptimizerPlan, Part, Setting
from scaletrain.backends.shell import Shell, keep_recurrent_weights_in_place
from scaletrain.errors import abridge
from scaletrain.pieces import Piece


class ReplicatedEngine(Engine):
    """DDP, or no wrapper at all in one process.

    `index` is its place among the run's engines. With `spread_state`, each tensor's optimizer state is on one rank.
    """

    communicates_in_backward = False
    shards_gradients = False

    def __init__(self, part: Part, plan: OptimizerPlan, setting: Setting, index: int, spread_state: bool) -> None:
        super().__init__(part, plan, setting)
        world = self.world
        Shell(part).to(world.device)
        self.values = {name: self._whole_piece(name) for name in self.parameters}
        self._tensors = list(self._local_tensors().values())
        self._reducer: Reducer | None = None
        self._reducing = False  # in this micro-batch
        self._in_loss = False
        self._views: dict[torch.Tensor, torch.Tensor] = {}  # each tensor's place in DDP's buckets
        spread_state = spread_state and world.size > 1
        if spread_state:
            self.title = "DDP, optimizer state sharded"
        elif world.size > 1:
            self.title = "DDP"
        else:
            self.title = "one process"
        spread_groups = []
        if world.size > 1:
            spread_groups = plan.worth_spreading(spread_state)
        self._uses_wrapper = spread_state and not spread_groups
        if self._uses_wrapper:
            self.optimizer = self._optimizer_with_sharded_state(plan.groups_over(self.parameters))
        else:
            self.optimizer = self._optimizer_with_owners(spread_groups)
        if world.size > 1:
            self._start_ddp(index)

    def _optimizer_with_sharded_state(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """The optimizer over this rank's share of the tensors. torch's wrapper steps it, and sends the results."""
        from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import

        create: Any = self.plan.create
        # Its buckets have no padding, and fast kernels want every weight at a multiple of 16 bytes.
        aligned = all(tensor.nbytes % 16 == 0 for tensor in self._tensors)
        keep_recurrent_weights_in_place(self.part)
        self._wrapper = ZeroRedundancyOptimizer(groups, create, parameters_as_bucket_view=aligned)
        self._in_buckets: list[tuple[torch.Tensor, torch.Tensor]] = []  # with each one's place in the wrapper's buckets
        if aligned:
            self._in_buckets = [(tensor, tensor.detach()) for tensor in self._tensors]
        return self._wrapper.optim

    def _start_ddp(self, index: int) -> None:
        # One backward may drive several engines, whose buckets fill in no fixed order across ranks.
        group = None
        if index > 0:
            group = self.world.shared(("ddp", index), dist.new_group)
        bucket_mb = self.setting.config.bucket_mb or DEFAULT_BUCKET_MB
        self._reducer = Reducer(self.part, self._tensors, group, bucket_mb)
        # The smallest tensors, up to a bucket's worth, take less memory than their hooks would take time.
        tensors = self._local_tensors()
        sizes = {name: tensor.nbytes for name, tensor in tensors.items()}
        spared = smallest(sizes, int(bucket_mb * 2**20))
        for name in tensors.keys() - spared:
            self._after_gradient(tensors[name], self._into_bucket)

    def _into_bucket(self, tensor: torch.Tensor) -> None:
        """DDP moves a gradient there only in the last micro-batch, and until then would hold all of them twice."""
        view = self._views.get(tensor)
        gradient = tensor.grad
        if self._in_loss:  # the bucket holds the earlier micro-batches
            return
        if view is not None and gradient is not None and gradient is not view and not gradient.is_sparse:
            tensor.grad = view.copy_(gradient)

    def forward(self, call: Callable[[], Any], updating: bool) -> Any:
        self._in_loss = True
        try:
            if self._reducer and self._reducing:
                return self._reducer.forward(call)
            return call()  # going round DDP is no_sync without its cost
        finally:
            self._in_loss = False

    def add_inner_gradient(self, name: str, gradient: torch.Tensor, weight: float) -> None:
        parameter = self.parameters[name]
        if not weight:
            return
        if parameter.grad is None:
            parameter.grad = gradient * weight
        else:
            parameter.grad.add_(gradient, alpha=weight)

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        self._reducing = last and self._reducer is not None
        self.needs_leaves = self._reducing
        self.communicates_in_backward = self._reducing
        return nullcontext()

    def before_backward(self, leaves: set[int]) -> None:
        if self._reducer and self._reducing:
            self._reducer.before_backward(leaves)

    def after_pass(self, updating: bool, keep: bool) -> None:
        if self._reducer and self._reducing:
            self._reducer.after_backward()
        self._reducing = False
        self.communicates_in_backward = False

    def measure_gradient(self) -> torch.Tensor:
        """The norm and, on several ranks, whether each tensor was used on any."""
        gradients = [tensor.grad for tensor in self._tensors if tensor.grad is not None]
        norm = local_norm(gradients, self.plan.norm_type, self.world.device)
        if self._reducer:
            return torch.cat([norm, self._reducer.used()])
        return norm

    def grad_norm(self, measured: list[float]) -> float | None:
        norm, *used = measured
        for tensor, used_anywhere in zip(self._tensors, used, strict=False):
            if not used_anywhere:
                tensor.grad = None
        if all(tensor.grad is None for tensor in self._tensors):
            return None
        return norm

    def gradient_piece(self, name: str) -> torch.Tensor | None:
        return self.parameters[name].grad

    def step(self, factor: float, clip_value: float | None) -> None:
        if self._uses_wrapper:
            self._catch_up_with_task()
            step_scaled(self._wrapper, self._tensors, factor, clip_value)
        else:
            self._step_on_owners(factor, clip_value)
            self._step_pieces(self._tensors, factor, clip_value)
        self.discard()

    def optimizer_tensors(self) -> Sequence[torch.Tensor]:
        if self._uses_wrapper:
            return self._tensors
        return ()

    def follow_pieces(self, written: Sequence[int], announce: Callable[[str], None]) -> None:
        """A rank's groups hold only the tensors that it steps, so a loop over them sets the ranks apart."""
        names = [self.trainable[number] for number in written]
        announce(f"changes {abridge(names, 3)}")

    def _catch_up_with_task(self) -> None:
        """The wrapper would overwrite the groups' settings with its own, and send only what lies in its buckets."""
        for outer, inner in zip(self._wrapper.param_groups, self.optimizer.param_groups, strict=True):
            outer.update({key: value for key, value in inner.items() if key != "params"})
        for tensor, view in self._in_buckets:
            if tensor.data_ptr() != view.data_ptr():  # after `tensor.data = ...`
                tensor.data = view.copy_(tensor.detach())

    def discard(self) -> None:
        if self._reducer and len(self._views) < len(self._tensors):
            for tensor in self._tensors:
                if tensor.grad is not None and not tensor.grad.is_sparse:
                    self._views[tensor] = tensor.grad
        for tensor in self._tensors:
            tensor.grad = None

    def stateful(self) -> Iterator[Piece]:
        pieces = super().stateful()
        if not self._uses_wrapper:
            return pieces
        stepped_here: set[int] = set()
        for group in self.optimizer.param_groups:
            stepped_here.update(id(tensor) for tensor in group["params"])
        return (replace(piece, replica=0, replicas=1) for piece in pieces if id(piece.view) in stepped_here)
