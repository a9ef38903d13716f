"""fsdp, hsdp and fsdp-offload, on torch's `fully_shard`."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from scaletrain.backends.engine import (
    Engine,
    OptimizerPlan,
    Part,
    Setting,
    Shell,
    keep_recurrent_weights_in_place,
    local_norm,
    match_norm_inputs,
    step_scaled,
)
from scaletrain.backends.fsdp.vocabulary import VocabularyGroups
from scaletrain.backends.graph import gradient_event
from scaletrain.config.schema import BackendConfig
from scaletrain.distributed.device import pins_memory
from scaletrain.distributed.world import World
from scaletrain.errors import UsageError
from scaletrain.pieces import VALUE, Piece
from scaletrain.torch_internals import (
    FSDP_MODULE_MARK,
    fsdp_finish_backward,
    is_view,
    local_shard,
    parameter_table,
    tree_leaves,
    tree_map_only,
    version_of,
)


def group_size(config: BackendConfig, world: World) -> int:
    """How many ranks share one copy of the parameters."""
    if config.name != "hsdp":
        return world.size
    if config.group_size is None and world.local_size == world.size:
        return world.size // 2 if world.size % 2 == 0 and world.size > 2 else world.size
    if world.size % (size := config.group_size or world.local_size):
        raise UsageError(f"backend.group_size: {size} does not divide the {world.size} ranks. Set one that does.")
    return size


class FsdpEngine(Engine):
    """Each block is gathered while it runs. The other parameters, the root's, are gathered for a whole loss."""

    def __init__(self, part: Part, plan: OptimizerPlan, setting: Setting) -> None:
        super().__init__(part, plan, setting)
        world = self.world
        world.require_process_group()
        self._group_size = group_size(setting.config, world)
        self._replicas = world.size // self._group_size
        self.title = f"FSDP2, {self._replicas} x {self._group_size} ranks" if self._replicas > 1 else "FSDP2"
        self.half_weights = self._wants_half_weights()
        self.offloaded = setting.config.name == "fsdp-offload"
        self.needs_leaves = world.size > 1
        # FSDP takes no scalars, and can't swap a parameter whose module it doesn't manage. These stay whole.
        self._whole = [name for name, p in self.parameters.items() if not p.ndim or name in part.loose]
        shell = Shell(part)
        self._shell: Any = shell  # fully_shard changes its class, and the blocks'
        self._blocks: list[Any] = _untied(part.blocks, shell)
        self._vocabulary = VocabularyGroups(_untied_layers(part, shell) if self._blocks else [])
        self._units: list[Any] = [self._shell, *self._blocks, *self._vocabulary.modules]
        self._leaves_before_head: set[int] | None = None  # of a backward that has yet to reduce the head
        self._gathered: dict[str, torch.Tensor] = {}  # the full parameters, which are the leaves of the graph
        self._used: set[str] = set()
        self._in_loss = self._pinned = self._last = self._keep = False
        self._reshards_after_forward = setting.config.reshard_after_forward and not setting.gather_once
        self._first_event: str | None = None
        self._optional: list[str] = []
        self._block_of: dict[str, Any] = {}
        self._recomputed = False  # whether the task's own checkpointing has called a block in this backward
        self._held: list[Any] = []  # blocks that stay gathered for this pass, since it uses them from outside
        # The task may have kept the parameters that FSDP is about to replace.
        self._originals = {name: weakref.ref(p) for name, p in self.parameters.items() if name not in self._whole}
        keep_recurrent_weights_in_place(part)
        self._shard()

        # FSDP settles its shards and dtypes at the first forward, and must see the parameters trainable then.
        with torch.no_grad():
            self.forward(partial(self._note_gathered, self._in_root), updating=False)
        self.after_pass(updating=False, keep=False)
        self.parameters = part.parameters()
        self.values = {name: self._piece(name, p) for name, p in self.parameters.items()}
        self._tensors = self._local_tensors()
        self._optional = [name for name in self.trainable if name in self._in_root]
        self._required = [name for name in self.trainable if name not in self._in_root]
        for name in self._optional:
            self._after_gradient(self._gathered[name], partial(self._note_used, name))
        self.optimizer = self._optimizer_over_shards()

    def _shard(self) -> None:
        world = self.world
        for name, parameter in self.parameters.items():
            parameter.data = parameter.data.to(world.device) if name in self._whole else parameter.data.contiguous()
        policy = MixedPrecisionPolicy()
        if self.half_weights:
            policy = MixedPrecisionPolicy(self.setting.dtype, torch.float32, cast_forward_inputs=False)
            match_norm_inputs(self._shell, world.device)
        offload = CPUOffloadPolicy(pins_memory(world.device)) if self.offloaded else OffloadPolicy()
        shard = partial(
            fully_shard,
            mesh=self._mesh(),
            mp_policy=policy,
            offload_policy=offload,
            ignored_params={self.parameters[name] for name in self._whole},
        )
        names = {id(p): name for name, p in self.parameters.items() if name not in self._whole}
        self._in_root = set(self.parameters)
        for block in self._blocks:
            own = {names[id(p)] for p in block.parameters() if id(p) in names}
            self._in_root -= own
            self._block_of |= dict.fromkeys(own, block)
            block.register_forward_hook(self._watch_outputs)
            shard(block, reshard_after_forward=self._reshards_after_forward)
            block.register_forward_pre_hook(partial(self._announce, f"runs {self.part.titles[block]}"), prepend=True)
            block.register_forward_pre_hook(partial(self._note_gathered, own))
        self._vocabulary.shard(shard)
        shard(self._shell, reshard_after_forward=False)

    def _mesh(self) -> DeviceMesh:
        shape, names = (self._replicas, self._group_size), ("replicate", "shard")
        flat = self._replicas == 1
        create = partial(init_device_mesh, self.world.device.type, shape[flat:], mesh_dim_names=names[flat:])
        return self.world.shared(("mesh", shape), create)

    def _piece(self, name: str, parameter: Any) -> Piece:
        if name in self._whole:
            return self._whole_piece(name)
        replica, place = divmod(self.world.rank, self._group_size)
        shape = self.shapes[name]
        first_row = min(place * -(-shape[0] // self._group_size), shape[0])
        local = local_shard(parameter).detach().view(-1)
        return Piece(name, VALUE, first_row * math.prod(shape[1:]), local, shape, replica, self._replicas)

    def forward(self, call: Callable[[], Any], updating: bool) -> Any:
        def with_vocabulary() -> Any:
            self._vocabulary.gather()
            flags = [self._gathered[name].requires_grad for name in self._optional]
            result = call()
            # The root's flags are set on gathered copies, which FSDP resets from the shards.
            for name, before in zip(self._optional, flags, strict=True):
                if self._gathered[name].requires_grad != before:
                    self.parameters[name].requires_grad = not before
            return result

        self._in_loss = True
        try:
            return self._shell(with_vocabulary)
        finally:
            self._in_loss = False

    def before_pass(self, keep: bool) -> None:
        if self.setting.gather_once:
            self._keep = keep
            self._shell.set_reshard_after_backward(not keep)

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        # Shards are reduced every time, as waiting would hold whole gradients. Only replicas can wait for free.
        self._last = last
        if self._replicas > 1:
            self._shell.set_requires_all_reduce(last)
        yield

    def before_backward(self, leaves: set[int]) -> None:
        if self._pinned:
            self._shell.set_requires_gradient_sync(False)
        for block in self._held:
            block.set_requires_gradient_sync(False)
        if self.world.size == 1:
            return
        if self._vocabulary.head is not None and not self._pinned:
            self._leaves_before_head = leaves
        # Zeros keep the root's collective the same on every rank, so a head outside the blocks may go unused.
        for name in self._optional:
            gathered = self._gathered[name]
            if gathered.grad is None and id(gathered) not in leaves:
                gathered.grad = torch.zeros(gathered.shape, dtype=gathered.dtype, device=gathered.device)
        event = gradient_event(self.part.name, [n for n in self._required if id(self._gathered.get(n)) not in leaves])
        self.setting.lockstep.reach(event)
        self._first_event = self._first_event or event
        if self._replicas > 1 and event != self._first_event:
            raise UsageError(
                f"hsdp needs the same blocks in every micro-batch of an update, but one {self._first_event} and "
                f"another {event}. Use the backend fsdp or ddp."
            )

    def after_pass(self, updating: bool, keep: bool) -> None:
        self._leaves_before_head = None
        if self._pinned or self._held or self._recomputed:
            self._held, self._recomputed = [], False
            self._pin(False)
            if updating:
                # Second-order terms, uses from outside and reentrant recomputation come after FSDP's own hook.
                self._shell.set_requires_gradient_sync(True)
                self._shell.set_requires_all_reduce(self._last)
                fsdp_finish_backward(self._shell)
        if not keep:
            self._keep = False
            # After a backward, FSDP has released the rest by itself.
            for unit in self._vocabulary.modules if updating else self._units:
                unit.reshard()

    def gathered_bytes(self) -> int:
        in_blocks = sum(math.prod(shape) for name, shape in self.shapes.items() if name not in self._in_root)
        return in_blocks * (2 if self.half_weights else 4)

    @contextmanager
    def whole(self) -> Iterator[None]:
        self._pin(True)
        for block in self._blocks:
            block.unshard()
        # transformers' `generate` looks for this mark, and would then wait for every rank at every token.
        marked = [module for module in self._shell.modules() if vars(module).pop(FSDP_MODULE_MARK, False)]
        yield
        for module in marked:
            setattr(module, FSDP_MODULE_MARK, True)

    def measure_gradient(self) -> torch.Tensor:
        """Whether each optional parameter was used anywhere, and then the norm."""
        device, norm_type = self.world.device, self.plan.norm_type
        shards = []
        for name, tensor in self._tensors.items():
            gradient = self.parameters[name].grad
            if name not in self._whole and gradient is not None:
                tensor.grad = local_shard(gradient).view(-1)
                if not self.values[name].replica:
                    shards.append(tensor.grad)
        whole = [self.parameters[name].grad for name in self._whole if self.parameters[name].grad is not None]
        used = torch.tensor([name in self._used for name in self._optional], dtype=torch.float32, device="cpu")
        used = used.to(device, non_blocking=True)
        norms = local_norm(shards, norm_type, device)
        if self.world.size > 1:
            used, norms = self._exchange(used, norms, whole)
        if whole:
            norms = torch.cat([norms, local_norm(whole, norm_type, device)])
        return torch.cat([used, torch.linalg.vector_norm(norms, norm_type, keepdim=True)])

    def _exchange(
        self, used: torch.Tensor, norm: torch.Tensor, whole: list[torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """In one all-reduce: sum `used`, gather every rank's `norm`, and average the gradients `whole` in place."""
        rank, ranks = self.world.rank, self.world.size
        parts = [used, F.pad(norm, (rank, ranks - rank - 1)), *(gradient.flatten() / ranks for gradient in whole)]
        message = torch.cat(parts)
        dist.all_reduce(message)
        used, norms, *means = message.split([len(part) for part in parts])
        for gradient, mean in zip(whole, means, strict=True):
            gradient.copy_(mean.view(gradient.shape))
        return used, norms

    def grad_norm(self, measured: list[float]) -> float | None:
        *used, norm = measured
        for name, somewhere in zip(self._optional, used, strict=True):
            if not somewhere:
                self._tensors[name].grad = None
        if all(tensor.grad is None for tensor in self._tensors.values()):
            return None
        return norm

    def gradient_piece(self, name: str) -> torch.Tensor | None:
        return self._tensors[name].grad

    def step(self, factor: float, clip_value: float | None) -> None:
        for tensor in self._tensors.values():
            if not tensor.numel():
                tensor.grad = None
        step_scaled(self.optimizer, list(self._tensors.values()), factor, clip_value)
        self.discard()

    def discard(self) -> None:
        for name, tensor in self._tensors.items():
            tensor.grad = self.parameters[name].grad = None
        self._used.clear()
        self._first_event = None

    def working_copies(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in self._gathered.items() if name not in self._whole}

    def hook_bearers(self) -> Iterable[tuple[str, torch.Tensor]]:
        yield from super().hook_bearers()
        yield from ((name, self._gathered[name]) for name in self.trainable if name in self._gathered)

    def freeze(self) -> list[torch.Tensor]:
        thawed = super().freeze()
        if thawed:
            for gathered in self.working_copies().values():
                gathered.requires_grad = False
        return thawed

    def stand_ins(self) -> Iterable[tuple[str, torch.Tensor]]:
        for name, reference in self._originals.items():
            yield name, self.parameters[name]
            original = reference()
            if original is not None:
                yield name, original

    def live_parameter(self, name: str, needs_gradient: bool) -> torch.Tensor | None:
        block = self._block_of.get(name)
        if needs_gradient and block is not None and block not in self._held:
            self._hold(block)
        module, key = self.part.homes[name]
        if key not in parameter_table(module):
            raise self.replaced(name)
        present = parameter_table(module)[key]
        return None if present is self.parameters[name] else present

    def takes_write_in_loss(self, name: str) -> bool:
        return self.live_parameter(name, False) is None

    def _hold(self, block: Any) -> None:
        """Gather a block whose parameters are used outside its call. Its gradient is reduced after the backward."""
        self.before_gather()
        self.setting.lockstep.reach(f"uses {self.part.titles[block]} outside its call")
        self._held.append(block)
        block.set_reshard_after_forward(False)
        block.set_reshard_after_backward(False)
        block.unshard()
        self._note_gathered({name for name, owner in self._block_of.items() if owner is block})

    def _announce(self, event: str, *_: Any) -> None:
        self.before_gather()
        self._recomputed = self._recomputed or not self._in_loss
        self.world.stopwatch.pause()
        self.setting.lockstep.reach(event)

    def _note_gathered(self, names: set[str], *_: Any) -> None:
        self.world.stopwatch.resume()
        if names and next(iter(names)) not in self._gathered:
            for name in names:
                module, key = self.part.homes[name]
                self._gathered[name] = getattr(module, key)
                self._versions[name] = version_of(self._gathered[name])

    def _note_used(self, name: str, _: torch.Tensor) -> None:
        self._used.add(name)

    def _watch_outputs(self, block: nn.Module, args: Any, output: Any) -> Any:
        tensors = [t for t in tree_leaves(output) if isinstance(t, torch.Tensor) and t.requires_grad]
        if any(is_view(t) for t in tensors):
            # An in-place op on a view, such as ReLU(inplace=True), would drop FSDP's backward hook.
            copy = tree_map_only(torch.Tensor, lambda t: t.clone() if is_view(t) else t, output)
            return self._watch_outputs(block, args, copy) if type(copy) is type(output) else output
        for tensor in tensors:
            tensor.register_hook(self._on_gradient)
        return output

    def _on_gradient(self, _: torch.Tensor) -> None:
        # A backward inside the loss is a gradient penalty. Its graph uses the weights outside FSDP's hooks.
        if self._in_loss and not self._pinned:
            self.setting.lockstep.reach(f"calls autograd.grad through {self.part.name}")
            self._pin(True)
        if self._leaves_before_head is not None:
            self._reduce_head(self._leaves_before_head)

    def _reduce_head(self, leaves: set[int]) -> None:
        """As the backward reaches the blocks. Otherwise FSDP reduces the head when the backward ends."""
        self._leaves_before_head = None
        head = self.part.titles[self._vocabulary.head]
        if self._vocabulary.head_is_done(leaves):
            self.setting.lockstep.reach(f"uses {head} after the blocks only")
            self._vocabulary.reduce_head()
        else:
            self.setting.lockstep.reach(f"uses {head} before the blocks")

    def _pin(self, pinned: bool) -> None:
        self._pinned = pinned
        self._shell.set_reshard_after_backward(not pinned and not self._keep)
        for block in self._blocks:
            block.set_reshard_after_forward(not pinned and self._reshards_after_forward)


def _untied_layers(part: Part, shell: Shell) -> list[nn.Module]:
    """The plain layers outside the blocks that could be gathered by themselves."""
    in_blocks = {module for block in part.blocks for module in block.modules()}
    parameters = part.parameters()
    loose = {id(parameters[name]) for name in part.loose}
    layers = [
        module
        for module in shell.modules()
        if type(module) in (nn.Embedding, nn.Linear) and module not in in_blocks and id(module.weight) not in loose
    ]
    return _untied(layers, shell)


def _untied(blocks: list[nn.Module], shell: Shell) -> list[nn.Module]:
    """The blocks that share no parameter with the outside. Tied parameters must be gathered together."""

    def uses(root: nn.Module) -> Counter[int]:
        return Counter(id(p) for _, p in root.named_parameters(remove_duplicate=False))

    everywhere = uses(shell)
    mounts = Counter(id(module) for _, module in shell.named_modules(remove_duplicate=False))
    return [
        block
        for block in blocks
        if all(everywhere[key] == count * mounts[id(block)] for key, count in uses(block).items())
    ]
