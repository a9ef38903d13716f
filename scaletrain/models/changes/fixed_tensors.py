"""Tensors that checkpoints leave out because a resume builds them again, unless the task has changed them.

They are a frozen model's weights and buffers, buffers that are not persistent, and tensors that are plain
attributes of a module.
"""

import logging
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from scaletrain.backends import Backend
from scaletrain.checkpoint.manifest import Manifest
from scaletrain.checkpoint.tensorfile import DTYPES
from scaletrain.checksums import checksum
from scaletrain.distributed.world import World
from scaletrain.errors import abridge
from scaletrain.models.buffers import Buffers, named_persistent_buffers
from scaletrain.models.building import Models
from scaletrain.pieces import VALUE, Piece
from scaletrain.torch_internals import buffer_table, non_persistent_buffer_names, parameter_table

log = logging.getLogger("scaletrain")


class FixedTensors:
    """Finds out by checksums which of these tensors the task has changed, so that checkpoints hold just those."""

    def __init__(self, models: Models, backend: Backend, buffers: Buffers, world: World) -> None:
        self._models = models
        self._buffers = buffers
        self._world = world
        self._sharded: dict[str, Piece] = {}
        for name, engine in backend.frozen.items():
            if name not in models.trained:
                self._sharded.update(engine.values)
        self._frozen = {name: model for name, model in models.modules.items() if name not in models.trained}
        self._frozen_buffers = named_persistent_buffers(self._frozen)

        # Shapes and checksums: of the tensors as they were built, and of those made during the run as first seen.
        self._built = {name: (piece.shape, checksum(piece.view)) for name, piece in self.pieces().items()}
        self._late: dict[str, tuple[torch.Size, int]] = {}
        self._warned_of_late = False
        self._changed: set[str] = set()

    def changed_pieces(self) -> list[Piece]:
        """What a checkpoint must hold. Every rank must call this."""
        pieces = self.pieces()
        self._find_changes(pieces.values())
        changed = [pieces[name] for name in sorted(self._changed) if name in pieces]
        if self._world.is_main:
            return changed
        # The ranks' buffers may differ, and rank 0's are the ones that count.
        return [piece for piece in changed if piece.replicas > 1 or piece.name in self._sharded]

    def changed_names(self) -> set[str]:
        """The same on every rank. Every rank must call this."""
        self._find_changes(self.pieces().values())
        return set(self._changed)

    def watch_buffers(self) -> None:
        """A frozen model's buffers are kept alike on all ranks once they change. Every rank must call this."""
        if self._frozen_buffers:
            self._find_changes([piece for name, piece in self.pieces().items() if name in self._frozen_buffers])

    def warn_of_late_state(self) -> None:
        """A tensor that the module makes during the run is a cache, unless it goes on changing."""
        if self._warned_of_late or not self._world.is_main:
            return
        for name, tensor in self._buffers_and_attributes():
            if name in self._built or not _is_storable(tensor) or tensor.requires_grad:
                continue
            current = checksum(tensor)
            first_shape, first_checksum = self._late.setdefault(name, (tensor.shape, current))
            if tensor.shape == first_shape and current != first_checksum:
                log.warning(
                    "%s was made during the run and keeps changing, but no checkpoint holds it. If the training "
                    "depends on it, register it as a buffer; its first value may be None.",
                    name,
                )
                self._warned_of_late = True
                return

    def whole_weights(self) -> list[Piece]:
        """The frozen parameters that should be the same on every rank."""
        return [piece for piece in self.pieces().values() if isinstance(piece.view, nn.Parameter)]

    def to_restore(self, manifest: Manifest, names: Collection[str]) -> list[Piece]:
        """The pieces to fill from a checkpoint that holds `names`: those that the models have in the stored shape."""
        pieces = self.pieces()
        fitting = set()
        for name in names:
            if name in pieces and pieces[name].shape == tuple(manifest.tensors[name].shape):
                fitting.add(name)
        gone = set(names) - fitting
        if gone:
            log.warning("The models no longer have %s, which the run had changed.", abridge(sorted(gone)))

        for name in fitting:
            view = pieces[name].view
            dtype = DTYPES[manifest.tensors[name].dtype]
            if dtype.is_floating_point and not view.is_floating_point():  # as `count = 0.9 * count` makes it
                view.data = view.data.to(dtype)
        return [pieces[name] for name in sorted(fitting)]

    def note_changed(self, names: Collection[str]) -> None:
        """Have every later checkpoint hold these."""
        self._changed.update(name for name in names if name in self._built)
        self._buffers.include([home for name, home in self._frozen_buffers.items() if name in self._changed])

    def _find_changes(self, pieces: Collection[Piece]) -> None:
        """A tensor counts as changed on all ranks once it has changed on any."""
        if not self._built:
            return
        watched = [piece for piece in pieces if piece.name in self._built and piece.name not in self._changed]
        changed_here = [piece.name for piece in watched if self._has_changed(piece)]
        changed_anywhere: set[str] = set()
        for names in self._world.all_gather(changed_here):
            changed_anywhere.update(names)
        self.note_changed(changed_anywhere)

    def _has_changed(self, piece: Piece) -> bool:
        """One that has grown is a cache, which the module fills again."""
        built_shape, built_checksum = self._built[piece.name]
        return piece.shape == built_shape and checksum(piece.view) != built_checksum

    def pieces(self) -> dict[str, Piece]:
        """Looked up each time, since the task may have assigned new tensors."""
        pieces = dict(self._sharded)
        for model_name, model in self._frozen.items():
            for key, parameter in model.named_parameters():
                name = f"{model_name}/{key}"
                if name not in pieces and _is_storable(parameter):
                    pieces[name] = Piece.whole(name, parameter, self._world.rank, self._world.size)
        for name, tensor in self._buffers_and_attributes():
            if _is_storable(tensor):
                pieces[name] = Piece(name, VALUE, 0, tensor, tuple(tensor.shape))
        return pieces

    def _buffers_and_attributes(self) -> Iterator[tuple[str, Any]]:
        """Frozen models' buffers, and any model's non-persistent buffers and plain tensor attributes."""
        for model_name, model in self._models.modules.items():
            for path, module in model.named_modules():
                prefix = f"{model_name}/"
                if path:
                    prefix += f"{path}."
                for key, buffer in buffer_table(module).items():
                    if model_name in self._frozen or key in non_persistent_buffer_names(module):
                        yield prefix + key, buffer
                for key, value in vars(module).items():
                    if type(value) is torch.Tensor and not _is_derived(module, key):
                        yield prefix + key, value


def _is_storable(tensor: Any) -> bool:
    if tensor is None:
        return False
    return tensor.layout == torch.strided and tensor.dtype in DTYPES.values() and not tensor.is_meta


def _is_derived(module: nn.Module, key: str) -> bool:
    """Weight norm, spectral norm and pruning compute `weight` in each forward, from parameters such as `weight_v`."""
    return any(name.startswith(f"{key}_") for name in parameter_table(module))
