"""fsdp, hsdp and fsdp-offload, on torch's `fully_shard`: the shards, their gradients and their step."""

import math
import weakref
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from scaletrain import torch_internals
from scaletrain.backends.engine import Engine
from scaletrain.backends.fsdp.exchange import exchange
from scaletrain.backends.fsdp.sharding import device_mesh, mesh_for, shard_piece, sharder
from scaletrain.backends.fsdp.slices import Slices
from scaletrain.backends.fsdp.units import untied, untied_layers
from scaletrain.backends.fsdp.vocabulary import VocabularyGroups
from scaletrain.backends.gradients import local_norm
from scaletrain.backends.parts import OptimizerPlan, Part, Setting
from scaletrain.backends.shell import Shell, keep_recurrent_weights_in_place, match_norm_inputs
from scaletrain.config.backends import BACKENDS
from scaletrain.pieces import Piece
from scaletrain.torch_internals import local_shard, parameter_table, version_of


class FsdpEngine(Engine):
    """Each block is gathered while it runs. The other parameters, the root's, are gathered for a whole loss.

    A subclass decides when the all-gathers and reductions happen.
    """

    def __init__(self, part: Part, plan: OptimizerPlan, setting: Setting) -> None:
        super().__init__(part, plan, setting)
        torch_internals.check()  # it can look at FSDP only once that is imported
        self.world.require_process_group()
        # What isn't cut into slices is sharded over the tensor axis too.
        self._mesh = replace(mesh_for(setting), tensor_size=1)
        self._has_replicas = self._mesh.replicate_size > 1
        self.title = "FSDP2"
        if self._has_replicas:
            self.title += f", {self._mesh.replicate_size} x {self._mesh.shard_size} ranks"
        self.half_weights = self._wants_half_weights()
        self.offloaded = BACKENDS[setting.config.name].offload
        self.needs_leaves = self.world.size > 1
        self._reshards_after_forward = setting.config.reshard_after_forward and not setting.gather_once

        self._gathered: dict[str, torch.Tensor] = {}  # the full parameters, which are the leaves of the graph
        self._optional: list[str] = []  # the trainable parameters that a rank may leave unused
        self._used: set[str] = set()  # those of them that have had a gradient in this update

        self._choose_units()
        # The task may have kept the parameters that FSDP is about to replace.
        self._originals = {name: weakref.ref(parameter) for name, parameter in self._to_shard().items()}
        keep_recurrent_weights_in_place(part)
        self._slices = Slices(part, self._blocks, self._to_shard(), setting)
        self.sliced = self._slices.dims
        self.parameters = part.parameters()
        self._shard()
        # FSDP settles its shards and dtypes at the first forward, and must see the parameters trainable then.
        with torch.no_grad():
            self._shell(self._note_root)
        for unit in self._units:
            unit.reshard()
        self._note_slices()

        self.parameters = part.parameters()
        self.values = {name: self._piece(name) for name in self.parameters}
        self._tensors = self._local_tensors()
        self._trainable_in_root = [name for name in self.trainable if name in self._in_root]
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
        shard = sharder(self.setting, self.half_weights, self.offloaded, kept_whole)
        shard = partial(shard, mesh=device_mesh(self._mesh, self.world))
        names = {id(parameter): name for name, parameter in self._to_shard().items()}
        self._in_root = set(self.parameters)
        self._block_of: dict[str, Any] = {}
        self._in_block: dict[nn.Module, set[str]] = {}
        for block in self._blocks:
            in_block = {names[id(parameter)] for parameter in block.parameters() if id(parameter) in names}
            self._in_root -= in_block
            self._block_of |= dict.fromkeys(in_block, block)
            self._in_block[block] = in_block
            shard_block = partial(shard, reshard_after_forward=self._reshards_after_forward)
            if block in self._slices.blocks:
                shard_block = partial(shard_block, mesh=device_mesh(self._slices.mesh, self.world))
            self._shard_block(block, shard_block)
        self._vocabulary.shard(shard)
        shard(self._shell, reshard_after_forward=False)

    def _shard_block(self, block: nn.Module, fully_shard: Callable[[nn.Module], Any]) -> None:
        fully_shard(block)

    def _note_root(self) -> None:
        self._vocabulary.gather()
        self._note_gathered(self._in_root)

    def _note_slices(self) -> None:
        """FSDP creates a block's gathered parameters at its first all-gather, but slices are lent from the start."""
        for block in self._slices.blocks:
            block.unshard()
            self._note_gathered(self._in_block[block])
            block.reshard()
        self._slices.hand_over(self._gathered)

    def _piece(self, name: str) -> Piece:
        if name in self._whole:
            return self._whole_piece(name)
        if self._block_of.get(name) in self._slices.blocks:
            return self._slices.piece(name, self.parameters[name], self.shapes[name])
        return shard_piece(name, self.parameters[name], self.shapes[name], self._mesh)

    def _passing_flags_on(self, call: Callable[[], Any]) -> Any:
        """A loss sets the root's `requires_grad` on gathered copies, which FSDP resets from the shards."""
        flags = [self._gathered[name].requires_grad for name in self._trainable_in_root]
        result = call()
        for name, before in zip(self._trainable_in_root, flags, strict=True):
            if self._gathered[name].requires_grad != before:
                self.parameters[name].requires_grad = not before
        return result

    def _zeros_for_unused(self, names: Iterable[str], leaves: Collection[int] = ()) -> None:
        """They keep a collective the same on every rank. `leaves` are the ids of those whose gradient is to come."""
        for name in names:
            gathered = self._gathered[name]
            if gathered.grad is None and id(gathered) not in leaves:
                gathered.grad = torch.zeros(gathered.shape, dtype=gathered.dtype, device=gathered.device)

    @contextmanager
    def _unmarked(self) -> Iterator[None]:
        """transformers' `generate` looks for FSDP's mark, and would then wait for every rank at every token."""
        marked = []
        for module in self._shell.modules():
            if vars(module).pop(torch_internals.FSDP_MODULE_MARK, False):
                marked.append(module)
        yield
        for module in marked:
            setattr(module, torch_internals.FSDP_MODULE_MARK, True)

    def gathered_bytes(self) -> int:
        in_blocks = sum(math.prod(shape) for name, shape in self.shapes.items() if name not in self._in_root)
        return in_blocks * self._bytes_per_working_element()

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
        self._slices.finish_gradients(self._tensors)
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
            if name in self.sliced:
                yield name, self._gathered[name]
            original = reference()
            if original is not None:
                yield name, original

    def live_parameter(self, name: str, needs_gradient: bool) -> torch.Tensor | None:
        block = self._block_of.get(name)
        if needs_gradient and block is not None:
            self._hold(block)
        present = self._present(name)
        if present is not None and name in self.sliced:
            return self._slices.join(name, present)
        return present

    def is_live(self, name: str, tensor: torch.Tensor) -> bool:
        return name not in self.sliced and self._present(name) is tensor

    def _present(self, name: str) -> torch.Tensor | None:
        """The gathered parameter, if its module holds it now."""
        module, key = self.part.homes[name]
        if key not in parameter_table(module):
            raise self.replaced(name)
        present = parameter_table(module)[key]
        if present is self.parameters[name]:  # the shard
            return None
        return present

    def takes_write_in_loss(self, name: str) -> bool:
        return self._present(name) is None

    @abstractmethod
    def _hold(self, block: Any) -> None:
        """Gather a block whose parameters are used outside its call, for the rest of the pass."""

    def _note_gathered(self, names: set[str]) -> None:
        if names and next(iter(names)) not in self._gathered:  # they are noted all together, and once
            for name in names:
                module, key = self.part.homes[name]
                self._gathered[name] = getattr(module, key)
                self._versions[name] = version_of(self._gathered[name])
