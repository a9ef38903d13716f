"""fsdp, hsdp and fsdp-offload, on torch's `fully_shard`."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from scaletrain import torch_internals
from scaletrain.backends.engine import Engine
from scaletrain.backends.fsdp.exchange import exchange
from scaletrain.backends.fsdp.sharding import mesh_for, shard_piece, sharder
from scaletrain.backends.fsdp.units import untied, untied_layers
from scaletrain.backends.fsdp.vocabulary import VocabularyGroups
from scaletrain.backends.gradients import local_norm
from scaletrain.backends.graph import gradient_event
from scaletrain.backends.parts import OptimizerPlan, Part, Setting
from scaletrain.backends.shell import Shell, keep_recurrent_weights_in_place, match_norm_inputs
from scaletrain.config.backends import BACKENDS
from scaletrain.errors import UsageError
from scaletrain.pieces import Piece
from scaletrain.torch_internals import is_view, local_shard, parameter_table, tree_leaves, tree_map_only, version_of


class FsdpEngine(Engine):
    """Each block is gathered while it runs. The other parameters, the root's, are gathered for a whole loss."""

    def __init__(self, part: Part, plan: OptimizerPlan, setting: Setting) -> None:
        super().__init__(part, plan, setting)
        torch_internals.check()  # it can look at FSDP only once that is imported
        self.world.require_process_group()
        self._mesh = mesh_for(setting)
        self._has_replicas = self._mesh.replicate_size > 1
        self.title = "FSDP2"
        if self._has_replicas:
            self.title += f", {self._mesh.replicate_size} x {self._mesh.shard_size} ranks"
        self.half_weights = self._wants_half_weights()
        self.offloaded = BACKENDS[setting.config.name].offload
        self.needs_leaves = self.world.size > 1
        self._reshards_after_forward = setting.config.reshard_after_forward and not setting.gather_once

        self._gathered: dict[str, torch.Tensor] = {}  # the full parameters, which are the leaves of the graph
        self._optional: list[str] = []  # the root's trainable parameters, which a rank may leave unused
        self._used: set[str] = set()  # those of them that have had a gradient in this update
        self._first_event: str | None = None  # which gradients this update's first micro-batch had
        self._in_loss = False
        self._last = False  # whether this micro-batch is its update's last
        self._keep = False  # whether what is gathered stays so for the next micro-batch
        self._pinned = False  # whether every block stays gathered for this pass
        self._held: list[Any] = []  # blocks that stay gathered for this pass, since it uses them from outside
        self._recomputed = False  # whether the task's own checkpointing has called a block in this backward
        self._leaves_before_head: set[int] | None = None  # of a backward that has yet to reduce the head

        self._choose_units()
        # The task may have kept the parameters that FSDP is about to replace.
        self._originals = {name: weakref.ref(parameter) for name, parameter in self._to_shard().items()}
        keep_recurrent_weights_in_place(part)
        self._shard()
        # FSDP settles its shards and dtypes at the first forward, and must see the parameters trainable then.
        with torch.no_grad():
            self.forward(partial(self._note_gathered, self._in_root), updating=False)
        self.after_pass(updating=False, keep=False)

        self.parameters = part.parameters()
        self.values = {name: self._piece(name) for name in self.parameters}
        self._tensors = self._local_tensors()
        self._optional = [name for name in self.trainable if name in self._in_root]
        self._required = [name for name in self.trainable if name not in self._in_root]
        for name in self._optional:
            self._after_gradient(self._gathered[name], partial(self._note_used, name))
        self.optimizer = self._optimizer_over_shards()

    def _choose_units(self) -> None:
        part = self.part
        # FSDP takes no scalars, and can't swap a parameter whose module it doesn't manage. These stay whole.
        self._whole = [name for name, shape in self.shapes.items() if shape == () or name in part.loose]
        self._shell: Any = Shell(part)  # fully_shard changes its class, and the blocks'
        self._blocks: list[Any] = untied(part.blocks, self._shell)
        layers = []
        if self._blocks:
            layers = untied_layers(part, self._shell)
        self._vocabulary = VocabularyGroups(layers)
        self._units: list[Any] = [self._shell, *self._blocks, *self._vocabulary.modules]

    def _to_shard(self) -> dict[str, torch.Tensor]:
        return {name: parameter for name, parameter in self.parameters.items() if name not in self._whole}

    def _shard(self) -> None:
        for name, parameter in self.parameters.items():
            if name in self._whole:
                parameter.data = parameter.data.to(self.world.device)
            else:
                parameter.data = parameter.data.contiguous()
        if self.half_weights:
            match_norm_inputs(self._shell, self.world.device)
        kept_whole = {self.parameters[name] for name in self._whole}
        shard = sharder(self.setting, self._mesh, self.half_weights, self.offloaded, kept_whole)
        names = {id(parameter): name for name, parameter in self._to_shard().items()}
        self._in_root = set(self.parameters)
        self._block_of: dict[str, Any] = {}
        for block in self._blocks:
            in_block = {names[id(parameter)] for parameter in block.parameters() if id(parameter) in names}
            self._in_root -= in_block
            self._block_of |= dict.fromkeys(in_block, block)
            block.register_forward_hook(self._watch_outputs)
            shard(block, reshard_after_forward=self._reshards_after_forward)
            block.register_forward_pre_hook(partial(self._announce, f"runs {self.part.titles[block]}"), prepend=True)
            block.register_forward_pre_hook(partial(self._note_gathered, in_block))
        self._vocabulary.shard(shard)
        shard(self._shell, reshard_after_forward=False)

    def _piece(self, name: str) -> Piece:
        if name in self._whole:
            return self._whole_piece(name)
        return shard_piece(name, self.parameters[name], self.shapes[name], self._mesh)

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
        if self._has_replicas:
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
        unreached = [name for name in self._required if id(self._gathered.get(name)) not in leaves]
        event = gradient_event(self.part.name, unreached)
        self.setting.lockstep.reach(event)
        if self._first_event is None:
            self._first_event = event
        if self._has_replicas and event != self._first_event:
            raise UsageError(
                f"hsdp needs the same blocks in every micro-batch of an update, but one {self._first_event} and "
                f"another {event}. Use the backend fsdp or ddp."
            )

    def after_pass(self, updating: bool, keep: bool) -> None:
        self._leaves_before_head = None
        if self._pinned or self._held or self._recomputed:
            self._held = []
            self._recomputed = False
            self._pin(False)
            if updating:
                # Second-order terms, uses from outside and reentrant recomputation come after FSDP's own hook.
                self._shell.set_requires_gradient_sync(True)
                self._shell.set_requires_all_reduce(self._last)
                torch_internals.fsdp_finish_backward(self._shell)
        if keep:
            return
        self._keep = False
        still_gathered = self._units
        if updating:  # after a backward, FSDP has released the rest by itself
            still_gathered = self._vocabulary.modules
        for unit in still_gathered:
            unit.reshard()

    def gathered_bytes(self) -> int:
        in_blocks = sum(math.prod(shape) for name, shape in self.shapes.items() if name not in self._in_root)
        return in_blocks * self._bytes_per_working_element()

    @contextmanager
    def whole(self) -> Iterator[None]:
        self._pin(True)
        for block in self._blocks:
            block.unshard()
        # transformers' `generate` looks for this mark, and would then wait for every rank at every token.
        marked = []
        for module in self._shell.modules():
            if vars(module).pop(torch_internals.FSDP_MODULE_MARK, False):
                marked.append(module)
        yield
        for module in marked:
            setattr(module, torch_internals.FSDP_MODULE_MARK, True)

    def measure_gradient(self) -> torch.Tensor:
        """Whether each optional parameter was used anywhere, and then the norm."""
        device = self.world.device
        norm_type = self.plan.norm_type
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
            used, norms = exchange(used, norms, whole, self.world)
        if whole:
            norms = torch.cat([norms, local_norm(whole, norm_type, device)])
        return torch.cat([used, torch.linalg.vector_norm(norms, norm_type, keepdim=True)])

    def grad_norm(self, measured: list[float]) -> float | None:
        *used, norm = measured
        for name, used_anywhere in zip(self._optional, used, strict=True):
            if not used_anywhere:
                self._tensors[name].grad = None
        if all(tensor.grad is None for tensor in self._tensors.values()):
            return None
        return norm

    def gradient_piece(self, name: str) -> torch.Tensor | None:
        return self._tensors[name].grad

    def step(self, factor: float, clip_value: float | None) -> None:
        self._step_on_owners(factor, clip_value)
        for tensor in self._tensors.values():
            if not tensor.numel():
                tensor.grad = None
        self._step_pieces(list(self._tensors.values()), factor, clip_value)
        self.discard()

    def discard(self) -> None:
        for name, tensor in self._tensors.items():
            tensor.grad = None
            self.parameters[name].grad = None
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
        if present is self.parameters[name]:  # the shard
            return None
        return present

    def takes_write_in_loss(self, name: str) -> bool:
        return self.live_parameter(name, needs_gradient=False) is None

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
        if not self._in_loss:
            self._recomputed = True
        self.world.stopwatch.pause()
        self.setting.lockstep.reach(event)

    def _note_gathered(self, names: set[str], *_: Any) -> None:
        self.world.stopwatch.resume()
        if names and next(iter(names)) not in self._gathered:  # they are noted all together, and once
            for name in names:
                module, key = self.part.homes[name]
                self._gathered[name] = getattr(module, key)
                self._versions[name] = version_of(self._gathered[name])

    def _note_used(self, name: str, _: torch.Tensor) -> None:
        self._used.add(name)

    def _watch_outputs(self, block: nn.Module, args: Any, output: Any) -> Any:
        tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
        if any(is_view(tensor) for tensor in tensors):
            # An in-place op on a view, such as ReLU(inplace=True), would drop FSDP's backward hook.
            copy = tree_map_only(torch.Tensor, _clone_if_view, output)
            if type(copy) is not type(output):
                return output
            return self._watch_outputs(block, args, copy)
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


def _clone_if_view(tensor: torch.Tensor) -> torch.Tensor:
    if is_view(tensor):
        return tensor.clone()
    return tensor
