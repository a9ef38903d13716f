"""Steps each tensor whole, on its owner rank, for optimizers that can't step shards.

Between steps the optimizer's groups hold this rank's pieces of all tensors, as they do for any other optimizer. During
a call of its `step` they hold the tensors that this rank owns: the same objects, with the whole values as their data.
So `optimizer.state` has one key for a tensor at all times, and its entry is whole and on the owner alone.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

from scaletrain.backends.gradients import scale_gradients, step_scaled
from scaletrain.backends.optimizers.methods import forked_generators, trial_tensor
from scaletrain.backends.optimizers.owners import Assignment, assign
from scaletrain.backends.optimizers.plan import OptimizerPlan
from scaletrain.backends.optimizers.step_hooks import (
    groups_holding,
    groups_narrowed_to,
    hook_numbers,
    hooks_called_around,
    is_customised,
)
from scaletrain.backends.optimizers.transfers import Transfers
from scaletrain.distributed.world import World
from scaletrain.pieces import Piece


class WholeTensors:
    """Creates the plan's optimizer, and steps its `groups` on owner ranks. Their state is kept on `device`.

    The pieces of the `replicated` parameters are the models' own tensors, so their owners step them in place.
    """

    def __init__(
        self,
        plan: OptimizerPlan,
        groups: Sequence[int],
        values: Mapping[str, Piece],
        replicated: Collection[str],
        world: World,
        device: torch.device,
    ) -> None:
        self._plan = plan
        self._values = values
        self._world = world
        self._device = device
        self._has_other_groups = len(groups) < len(plan.groups)
        shapes = {name: value.shape for name, value in values.items()}
        self._assignments = assign(plan, groups, shapes, world.size)
        self.owners: dict[str, int] = {}  # by parameter name
        for assignment in self._assignments:
            self.owners |= assignment.owners
        self._tensors = {name: values[name].view for name in self.owners}
        self._ids = set(map(id, self._tensors.values()))
        self._replicated = set(replicated)
        self._transfers = Transfers(values, self.owners, world)

        # A user's class may fail on an empty group, or not count that step. So it gets a scrap tensor instead.
        self._scraps: dict[int, torch.Tensor] = {}
        for index in groups:
            if not plan.methods[index].familiar:
                names, _ = plan.groups[index]
                self._scraps[index] = trial_tensor(len(shapes[names[0]]), device).requires_grad_()
        self._kept: dict[str, torch.Tensor] = {}  # whole values whose memory the optimizer may refer to
        self.optimizer = self._create_optimizer()
        # Hooks see whole tensors too, unless they may use the model's own parameters, which follow only afterwards.
        self._inner_hooks = hook_numbers(self.optimizer)
        if plan.model_use and plan.model_use.in_hooks:
            self._inner_hooks = set()

    def _create_optimizer(self) -> torch.optim.Optimizer:
        """A constructor may check shapes and copy weights, so it gets what the steps will get."""
        all_groups = self._plan.groups_over({name: value.view for name, value in self._values.items()})
        groups = [dict(group) for group in all_groups]
        with ExitStack() as stack:
            for assignment in self._assignments:
                for bucket in assignment.buckets:
                    wholes = self._gather({name: self._tensors[name].detach() for name in self._sharded(bucket)}, {})
                    if not assignment.method.divisible:
                        self._kept |= wholes
                    for name, whole in wholes.items():
                        stack.enter_context(_holding(self._tensors[name], whole, None))
                members = self._members(assignment, list(assignment.owners))
                for index in assignment.groups:
                    groups[index]["params"] = members[index]
            optimizer = self._plan.create(groups)
        for live, group in zip(optimizer.param_groups, all_groups, strict=True):
            live["params"] = group["params"]
        return optimizer

    def state_piece(self, name: str) -> Piece:
        """The range of a tensor that its owner's state is for. Its view tells only the shape and the device."""
        piece = replace(self._values[name], start=0, replica=0, replicas=1, columns=None)
        if name in self._replicated:
            return piece
        blank = torch.zeros((), dtype=piece.view.dtype, device=self._device)
        return replace(piece, view=blank.expand(piece.shape))

    def step(
        self, gradient_piece: Callable[[str], torch.Tensor | None], factor: float, clip_value: float | None
    ) -> None:
        """Multiply the gradients by `factor`, clamp their elements, step, and give every rank its new pieces."""
        earlier = {name: tensor.grad for name, tensor in self._tensors.items()}
        for name, tensor in self._tensors.items():
            gradient = gradient_piece(name)
            if gradient is not None:
                gradient = gradient.to(tensor)  # it may be in 16 bits
            tensor.grad = gradient
        scale_gradients(list(self._tensors.values()), factor, clip_value)
        with hooks_called_around(self.optimizer, self._inner_hooks):
            for assignment in self._assignments:
                with self._own_noise(assignment):
                    for buckets in self._calls(assignment):
                        self._call(assignment, buckets)
        for name, tensor in self._tensors.items():
            tensor.grad = earlier[name]

    def step_others(self, tensors: Sequence[torch.Tensor], factor: float, clip_value: float | None) -> None:
        """Step those of `tensors` that have no owner, as they are."""
        if self._has_other_groups:
            others = [tensor for tensor in tensors if id(tensor) not in self._ids]
            with groups_narrowed_to(self.optimizer, others):
                step_scaled(self.optimizer, others, factor, clip_value)

    def _calls(self, assignment: Assignment) -> list[list[list[str]]]:
        """The buckets for each call of the optimizer's step. An owner holds those of one call at a time."""
        takes_no_memory = self._replicated.issuperset(assignment.owners)
        if takes_no_memory or not assignment.method.divisible or is_customised(self.optimizer):
            return [assignment.buckets]
        return [[bucket] for bucket in assignment.buckets]

    def _call(self, assignment: Assignment, buckets: list[list[str]]) -> None:
        if assignment.method.familiar:
            buckets = [self._without_idle(bucket) for bucket in buckets]
        names = [name for bucket in buckets for name in bucket]
        pieces = {name: self._tensors[name].detach() for name in self._sharded(names)}
        gradients = {name: self._tensors[name].grad for name in pieces}
        with ExitStack() as stack:
            for bucket in buckets:
                wholes = self._gather(_among(pieces, bucket), self._kept)
                whole_gradients = self._gather(_among(gradients, bucket), {})
                for name, whole in wholes.items():
                    stack.enter_context(_holding(self._tensors[name], whole, whole_gradients.get(name)))
            with groups_holding(self.optimizer, self._members(assignment, names)):
                self.optimizer.step()
            for bucket in buckets:
                stepped = {name: self._tensors[name].detach() for name in self._owned(self._sharded(bucket))}
                self._transfers.scatter(stepped, _among(pieces, bucket))
        self._transfers.broadcast({name: self._tensors[name].detach() for name in names if name in self._replicated})

    def _gather(self, pieces: Mapping[str, torch.Tensor], room: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The whole tensors for those of `pieces` that this rank owns, in the memory of `room` if that has any."""
        wholes = {}
        for name in self._owned(list(pieces)):
            if name in room:
                wholes[name] = room[name]
            else:
                wholes[name] = torch.empty(self._values[name].shape, dtype=pieces[name].dtype, device=self._device)
        self._transfers.gather(pieces, wholes)
        return wholes

    def _members(self, assignment: Assignment, names: Sequence[str]) -> list[list[torch.Tensor]]:
        """What each of the optimizer's groups holds on this rank, in a call that steps `names`."""
        owned = set(self._owned(names))
        members = []
        for index, (group_names, _) in enumerate(self._plan.groups):
            tensors = [self._tensors[name] for name in group_names if name in owned]
            if not tensors and index in assignment.groups and index in self._scraps:
                scrap = self._scraps[index]
                scrap.data = trial_tensor(scrap.ndim, self._device)  # afresh, so that it stays finite
                scrap.grad = scrap.detach().clone()
                tensors = [scrap]
            members.append(tensors)
        return members

    @contextmanager
    def _own_noise(self, assignment: Assignment) -> Iterator[None]:
        """The ranks share a seed in this phase, which would give different owners' tensors the same noise."""
        if not assignment.method.noisy or self._world.size == 1:
            yield
            return
        seed = int(torch.randint(2**62, (), device="cpu"))
        with forked_generators(self._world.device):
            torch.manual_seed(seed + self._world.rank)
            yield

    def _without_idle(self, names: Sequence[str]) -> list[str]:
        """A sharded tensor without a gradient isn't worth gathering."""
        return [name for name in names if name in self._replicated or self._tensors[name].grad is not None]

    def _owned(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if self.owners[name] == self._world.rank]

    def _sharded(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name not in self._replicated]


def _among(tensors: Mapping[str, torch.Tensor | None], names: Sequence[str]) -> dict[str, torch.Tensor]:
    found = {name: tensors.get(name) for name in names}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


@contextmanager
def _holding(tensor: torch.Tensor, whole: torch.Tensor, gradient: torch.Tensor | None) -> Iterator[None]:
    """Let a piece's tensor stand for the whole for a while."""
    piece = tensor.detach()
    piece_gradient = tensor.grad
    tensor.grad = None
    tensor.data = whole
    tensor.grad = gradient
    try:
        yield
    finally:
        tensor.grad = None
        tensor.data = piece
        tensor.grad = piece_gradient
