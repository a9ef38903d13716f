"""Tensors that checkpoints leave out because a resume builds them again, unless the task has changed them.

They are a frozen model's weights and buffers, such as a momentum teacher's, buffers that are not persistent, and
tensors that are plain attributes of a module.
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
from scaletrain.models.buffers import Buffers, Home, persistent_buffers
from scaletrain.models.building import Models
from scaletrain.pieces import VALUE, Piece

log = logging.getLogger("scaletrain")


class FixedTensors:
    """Finds the changed ones by their checksums."""

    def __init__(self, models: Models, backend: Backend, buffers: Buffers, world: World) -> None:
        self._models, self._buffers, self._world = models, buffers, world
        self._sharded = {name: piece for engine in backend.frozen.values() for name, piece in engine.values.items()}
        self._frozen = {name: model for name, model in models.modules.items() if name not in models.trained}
        self._frozen_buffers: dict[str, Home] = {
            f"{name}/{key}": home for name, model in self._frozen.items() for key, home in persistent_buffers(model)
        }
        self._built = {name: (piece.shape, checksum(piece.view)) for name, piece in self.pieces().items()}
        self._changed: set[str] = set()
        self._late: dict[str, tuple[Any, int]] | None = {}  # those made during the run, until one is warned of

    def changed_pieces(self) -> list[Piece]:
        """What a checkpoint must hold. Every rank must call this."""
        pieces = self.pieces()
        self._look_at(pieces.values())
        changed = [pieces[name] for name in sorted(self._changed) if name in pieces]
        # The ranks' buffers may differ, and rank 0's are the ones that count.
        return [piece for piece in changed if self._world.is_main or piece.replicas > 1 or piece.name in self._sharded]

    def watch_buffers(self) -> None:
        """A frozen model's buffers are kept alike on all ranks once they change. Every rank must call this."""
        if self._frozen_buffers:
            self._look_at([piece for name, piece in self.pieces().items() if name in self._frozen_buffers])

    def warn_of_late_state(self) -> None:
        """A tensor that the module makes during the run is a cache, unless it goes on changing."""
        if self._late is None or not self._world.is_main:
            return
        for name, tensor in self._others():
            if name in self._built or not _is_storable(tensor) or tensor.requires_grad:
                continue
            now = tensor.shape, checksum(tensor)
            first = self._late.setdefault(name, now)
            if first[0] == now[0] and first != now:
                log.warning(
                    "%s was made during the run and keeps changing, but no checkpoint holds it. If the training "
                    "depends on it, register it as a buffer; its first value may be None.",
                    name,
                )
                self._late = None
                return

    def whole_weights(self) -> list[Piece]:
        """The frozen parameters that should be the same on every rank."""
        return [piece for piece in self.pieces().values() if isinstance(piece.view, nn.Parameter)]

    def to_restore(self, manifest: Manifest, names: Collection[str]) -> list[Piece]:
        pieces = self.pieces()
        fitting = {
            name for name in names if name in pieces and pieces[name].shape == tuple(manifest.tensors[name].shape)
        }
        if set(names) - fitting:
            log.warning(
                "The models no longer have %s, which the run had changed.", abridge(sorted(set(names) - fitting))
            )
        for name in fitting:
            view, dtype = pieces[name].view, DTYPES[manifest.tensors[name].dtype]
            if dtype.is_floating_point and not view.is_floating_point():  # as `count = 0.9 * count` makes it
                view.data = view.data.to(dtype)
        return [pieces[name] for name in sorted(fitting)]

    def note_changed(self, names: Collection[str]) -> None:
        self._changed.update(name for name in names if name in self._built)
        self._buffers.include([home for name, home in self._frozen_buffers.items() if name in self._changed])

    def _look_at(self, pieces: Collection[Piece]) -> None:
        if not self._built:
            return
        unchanged = [piece for piece in pieces if piece.name in self._built and piece.name not in self._changed]
        own = [piece.name for piece in unchanged if self._has_changed(piece)]
        self.note_changed({name for theirs in self._world.all_gather(own) for name in theirs})

    def _has_changed(self, piece: Piece) -> bool:
        """One that has grown is a cache, which the module fills again."""
        shape, built = self._built[piece.name]
        return piece.shape == shape and checksum(piece.view) != built

    def pieces(self) -> dict[str, Piece]:
        """Looked up each time, since the task may have assigned new tensors."""
        world, pieces = self._world, dict(self._sharded)
        for model_name, model in self._frozen.items():
            for key, parameter in model.named_parameters():
                name = f"{model_name}/{key}"
                if name not in pieces and _is_storable(parameter):
                    pieces[name] = Piece.whole(name, parameter, world.rank, world.size)
        for name, tensor in self._others():
            if _is_storable(tensor):
                pieces[name] = Piece(name, VALUE, 0, tensor, tuple(tensor.shape))
        return pieces

    def _others(self) -> Iterator[tuple[str, Any]]:
        for model_name, model in self._models.modules.items():
            for path, module in model.named_modules():
                prefix = f"{model_name}/{path}." if path else f"{model_name}/"
                for key, buffer in module._buffers.items():
                    if model_name in self._frozen or key in module._non_persistent_buffers_set:
                        yield prefix + key, buffer
                for key, value in vars(module).items():
                    if type(value) is torch.Tensor and not _is_derived(module, key):
                        yield prefix + key, value


def _is_storable(tensor: Any) -> bool:
    return (
        tensor is not None and tensor.layout == torch.strided and tensor.dtype in DTYPES.values() and not tensor.is_meta
    )


def _is_derived(module: nn.Module, key: str) -> bool:
    """Weight norm, spectral norm and pruning compute `weight` in each forward, from parameters such as `weight_v`."""
    return any(name.startswith(f"{key}_") for name in module._parameters)
