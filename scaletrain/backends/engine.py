"""An engine runs one optimizer's modules: it reduces their gradients and holds their state as pieces.

Every engine steps an ordinary torch optimizer on one local tensor per parameter: its piece or, where the optimizer
needs that, the whole tensor on an owner rank. That is why parameter groups, unused parameters and checkpoints behave
the same on all of them.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from scaletrain.backends.gradients import step_scaled
from scaletrain.backends.hints import COPIED
from scaletrain.backends.optimizers.layer_settings import carry_over_layer_settings
from scaletrain.backends.optimizers.shard_state import ShardState
from scaletrain.backends.optimizers.whole_tensors import WholeTensors
from scaletrain.backends.parts import OptimizerPlan, Part, Setting
from scaletrain.errors import UsageError
from scaletrain.pieces import Piece
from scaletrain.torch_internals import parameter_table, version_of

# Below this, 16-bit copies save too little to be worth their rounding.
HALF_WEIGHTS_FROM = 16_000_000


class Engine(ABC):
    """One optimizer's modules under DDP, FSDP or DeepSpeed. A piece is the range of a parameter that this rank holds.

    An update calls, for each micro-batch: `before_pass`, `accumulating`, `forward`, `before_backward` and `after_pass`.
    Then come `measure_gradient`, `grad_norm`, and either `step` or `discard`. The other methods serve evaluation, and
    the task's own reads and writes of parameters.
    """

    title: str
    values: dict[str, Piece]  # by parameter name; a trainable one's view is the tensor that the optimizer steps
    optimizer: torch.optim.Optimizer
    half_weights = False
    offloaded = False  # whether the host steps the optimizer
    needs_leaves = False  # whether `before_backward` looks at the graph
    communicates_in_backward = True  # in the present micro-batch
    shards_gradients = True  # whether a rank holds only its own pieces of the reduced gradient
    sliced: Collection[str] = ()  # the parameters of which the forward uses only this rank's slice

    def __init__(self, part: Part, plan: OptimizerPlan, setting: Setting) -> None:
        self.part = part
        self.plan = plan
        self.setting = setting
        self.world = setting.world
        self.parameters = part.parameters()
        self.shapes = {name: tuple(parameter.shape) for name, parameter in self.parameters.items()}
        self.trainable = [name for name, parameter in self.parameters.items() if parameter.requires_grad]
        self._versions: dict[str, int] = {}  # of the working copies, when they were last looked at
        self._on_owners: WholeTensors | None = None
        self.before_gather: Callable[[], None] = _do_nothing  # brings the task's writes to the pieces

    def __deepcopy__(self, memo: dict[int, Any]) -> "Engine":
        """The copy of a sharded module comes here through that module's hooks."""
        raise UsageError(COPIED)

    @abstractmethod
    def forward(self, call: Callable[[], Any], updating: bool) -> Any:
        """Run `call` with this engine's modules usable."""

    @abstractmethod
    def measure_gradient(self) -> torch.Tensor:
        """A few numbers about the accumulated gradient, in a flat tensor. The host doesn't wait for them."""

    @abstractmethod
    def grad_norm(self, measured: list[float]) -> float | None:
        """The gradient's norm, from those numbers. It is the same on every rank, and None without a gradient."""

    @abstractmethod
    def gradient_piece(self, name: str) -> torch.Tensor | None:
        """After `grad_norm`: the live gradient of this rank's piece, or None if no rank used the parameter."""

    @abstractmethod
    def step(self, factor: float, clip_value: float | None) -> None:
        """Multiply the gradient by `factor`, clamp its elements, step the optimizer and clear the gradient."""

    @abstractmethod
    def discard(self) -> None:
        """Clear the gradient without stepping."""

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """Surrounds each micro-batch of an update of this engine."""
        return nullcontext()

    def before_pass(self, keep: bool) -> None:  # noqa: B027
        """Precedes each micro-batch of any engine's update. With `keep`, what it gathers is for the next one too."""

    def add_inner_gradient(self, name: str, gradient: torch.Tensor, weight: float) -> None:
        """Count what the loss function has left in `.grad` by calling `backward()` itself."""
        raise self.inner_backward(name)

    def inner_backward(self, name: str) -> UsageError:
        """The error for a `backward()` of the task's that this engine can't count."""
        return UsageError(
            f"The task calls backward() itself, and that reaches {name}, which {self.setting.config.name} can't count. "
            "Return the sum of the losses, and use torch.autograd.grad for a gradient with respect to an input."
        )

    def before_backward(self, leaves: set[int]) -> None:  # noqa: B027
        """`leaves` holds the id of every tensor that is about to get a gradient."""

    def after_pass(self, updating: bool, keep: bool) -> None:  # noqa: B027
        """Release what a forward, with or without a backward, has left gathered. With `keep`, the next pass has it."""

    def gathered_bytes(self) -> int:
        """The memory that `whole` adds."""
        return 0

    def whole(self) -> AbstractContextManager[Any]:
        """Inside a forward without gradients: keeps every parameter gathered, so that ranks may differ."""
        return nullcontext()

    def refresh(self) -> None:  # noqa: B027
        """Bring working copies up to date after the pieces were written to."""

    def working_copies(self) -> Mapping[str, torch.Tensor]:
        """The parameters that the forward sees, where they are only copies of the pieces."""
        return {}

    def gradient_changed(self) -> None:  # noqa: B027
        """Follows writes to the gradient's pieces."""

    def hook_bearers(self) -> Iterable[tuple[str, torch.Tensor]]:
        """The tensors that the task may have found in place of each trainable parameter."""
        return ((name, self.parameters[name]) for name in self.trainable)

    def freeze(self) -> list[torch.Tensor]:
        """Keep the coming backward away from the parameters. Returns those that were trainable until now."""
        thawed = [parameter for parameter in self.parameters.values() if parameter.requires_grad]
        for parameter in thawed:
            parameter.requires_grad = False
        return thawed

    def drop_stray_gradients(self) -> None:
        """Those of a `backward()` that no update of this step follows, as for a saliency map."""
        for _, tensor in self.hook_bearers():
            if tensor.grad is not None:
                tensor.grad = None

    def optimizer_tensors(self) -> Sequence[torch.Tensor]:
        """Those in the optimizer's groups, if a write to them needs `follow_pieces`."""
        return ()

    def follow_pieces(self, written: Sequence[int], announce: Callable[[str], None]) -> None:  # noqa: B027
        """The task has written to these of the `optimizer_tensors`."""

    def stand_ins(self) -> Iterable[tuple[str, torch.Tensor]]:
        """The tensors that the task may find in place of a parameter, and that at times lack its values."""
        return ()

    def live_parameter(self, name: str, needs_gradient: bool) -> torch.Tensor | None:
        """The whole tensor that the forward uses, if this rank has it now. For `needs_gradient` it may gather."""
        return self.parameters[name]

    def is_live(self, name: str, tensor: torch.Tensor) -> bool:
        """Whether `tensor` is the whole tensor that the forward uses."""
        return self.live_parameter(name, needs_gradient=False) is tensor

    def takes_write_in_loss(self, name: str) -> bool:
        """Whether the rest of this micro-batch would see an `overwrite`."""
        return False

    def gather(self, name: str, piece: torch.Tensor) -> torch.Tensor:
        """All-gather a whole tensor from every rank's `piece`, which has the range of the parameter's own."""
        value = self.values[name]
        whole = torch.zeros(math.prod(value.shape), dtype=piece.dtype, device=self.world.device)
        if not value.replica:
            place = value.within(whole[value.start : value.stop])
            place.copy_(piece.detach().reshape(place.shape))
        if self.world.size > 1:
            dist.all_reduce(whole.view(torch.uint8))  # as bytes, which keeps every bit of any dtype
        return whole.view(value.shape).clone()

    def own_range(self, name: str, whole: torch.Tensor) -> torch.Tensor:
        """The elements of `whole` that correspond to this rank's piece, in that piece's shape."""
        return self.values[name].range_of(whole)

    def overwrite(self, name: str, whole: torch.Tensor) -> None:
        """Give a parameter new values, which every rank has whole. It needs no collective."""
        self.values[name].view.detach().copy_(self.own_range(name, whole))

    def matches(self, name: str, copy: torch.Tensor, rtol: float = 0.0) -> bool:
        """Whether a working copy is still there, and agrees with this rank's piece."""
        if tuple(copy.shape) != self.shapes[name] or copy.untyped_storage().nbytes() < copy.nbytes:
            return False
        copied = self.own_range(name, copy)
        piece = self.values[name].view.detach().to(copied)
        return torch.allclose(copied, piece, rtol=rtol, atol=0, equal_nan=True)

    def written_copies(self, through_data: Collection[int] = ()) -> dict[str, torch.Tensor]:
        """The working copies that were written to since the last call. torch counts writes in a tensor's version."""
        written = {}
        for name, tensor in self.working_copies().items():
            version = version_of(tensor)
            last_seen = self._versions.setdefault(name, version)
            if version != last_seen or id(tensor) in through_data:
                self._versions[name] = version
                written[name] = tensor
        return written

    def check_unwritten(self) -> None:
        """A write to a working copy would be lost without a word."""
        for name in self.written_copies():
            raise self.lost_write(name)

    def check_in_place(self) -> None:
        """A parameter that the task put in the place of ours would be neither trained nor saved."""
        for name, (module, key) in self.part.homes.items():
            ours = self.parameters[name]
            present = parameter_table(module).get(key)
            if present is not ours and present is not self.working_copies().get(name, ours):
                raise self.replaced(name)

    def lost_write(self, name: str, fix: str | None = None) -> UsageError:
        """The error for a write that would reach only a working copy."""
        fix = fix or (
            "Change it in train_step, before or after step.update, or in step.constrain. Use a buffer for what the "
            "forward updates."
        )
        return UsageError(
            f"The task changes {name} in place, but on {self.setting.config.name} that is only a working copy, so the "
            f"change would be lost. {fix}"
        )

    def replaced(self, name: str) -> UsageError:
        """The error for a parameter that is gone from its module, or has another shape."""
        return UsageError(
            f"The task replaces, renames or resizes {name} during the run, so it would be neither trained nor saved. "
            "Give the model its final form in the builder, and change values with copy_() in train_step."
        )

    @property
    def state(self) -> dict[torch.Tensor, dict[str, Any]]:
        """The optimizer state that this rank holds."""
        return self.optimizer.state

    def stateful(self) -> Iterator[Piece]:
        """The ranges whose optimizer state belongs on this rank, with that state's replicas.

        The key of a range's state is the view in `values`.
        """
        for name in self.trainable:
            if self._on_owners and name in self._on_owners.owners:
                if self._on_owners.owners[name] == self.world.rank:
                    yield self._on_owners.state_piece(name)
            elif self.values[name].view.numel():
                yield self.values[name]

    def _after_gradient(self, tensor: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> None:
        """The collector can't see through such a hook, so it would keep the engine alive after the run."""
        self.setting.cleanup.callback(tensor.register_post_accumulate_grad_hook(hook).remove)

    def _whole_piece(self, name: str) -> Piece:
        return Piece.whole(name, self.parameters[name], self.world.rank, self.world.size)

    def _local_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.values[name].view for name in self.trainable}

    def _optimizer_over_shards(self) -> torch.optim.Optimizer:
        shards = self._local_tensors()
        carry_over_layer_settings(self.part.homes, shards, self.setting.cleanup)
        optimizer = self._optimizer_with_owners(self.plan.not_elementwise())
        if shards and type(optimizer.state) is defaultdict:  # a frozen model has no optimizer
            optimizer.state = ShardState(optimizer.state, shards.values())
        return optimizer

    def _optimizer_with_owners(self, groups: Sequence[int]) -> torch.optim.Optimizer:
        """The plan's optimizer over this rank's pieces. The tensors of `groups` are stepped whole, each on one rank."""
        if not groups:
            return self.plan.create(self.plan.groups_over(self._local_tensors()))
        device = self.world.device
        if self.offloaded:
            device = torch.device("cpu")
        replicated = [name for name in self.trainable if self.values[name].view is self.parameters[name]]
        self._on_owners = WholeTensors(self.plan, groups, self.values, replicated, self.world, device)
        if self.world.size > 1:
            self.title += ", whole tensors on owner ranks"
        return self._on_owners.optimizer

    def _step_on_owners(self, factor: float, clip_value: float | None) -> None:
        """The first half of a step, for the tensors that have an owner. All ranks must call it."""
        if self._on_owners:
            self._on_owners.step(self.gradient_piece, factor, clip_value)

    def _step_pieces(self, tensors: Sequence[torch.Tensor], factor: float, clip_value: float | None) -> None:
        """The second half, for the others among `tensors`."""
        if self._on_owners:
            self._on_owners.step_others(tensors, factor, clip_value)
        else:
            step_scaled(self.optimizer, tensors, factor, clip_value)

    def _wants_half_weights(self) -> bool:
        if self.setting.dtype == torch.float32:
            return False
        if self.setting.config.half_weights is not None:
            return self.setting.config.half_weights
        return not self.part.needs_fp32 and self._total_elements() >= HALF_WEIGHTS_FROM

    def _total_elements(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())

    def _bytes_per_working_element(self) -> int:
        if self.half_weights:
            return 2
        return 4


def smallest(sizes: Mapping[str, int], room: int) -> set[str]:
    """The names of the smallest `sizes` that fit in `room` together."""
    chosen = set()
    for name in sorted(sizes, key=lambda name: sizes[name]):
        room -= sizes[name]
        if room < 0:
            break
        chosen.add(name)
    return chosen


def gradient_norms(engines: Sequence[Engine]) -> dict[str, float]:
    """By optimizer, for those that have a gradient. This is the one place where an update waits for the device."""
    measures = [engine.measure_gradient() for engine in engines]
    if len(engines) > 1:
        device = engines[0].world.device
        on_device = [measure.to(device, non_blocking=True) for measure in measures]
        numbers = torch.cat(on_device).tolist()
    else:
        numbers = measures[0].tolist()
    norms = {}
    for engine, measure in zip(engines, measures, strict=True):
        norm = engine.grad_norm(numbers[: len(measure)])
        numbers = numbers[len(measure) :]
        if norm is not None:
            norms[engine.part.name] = norm
    return norms


def _do_nothing() -> None:
    pass
