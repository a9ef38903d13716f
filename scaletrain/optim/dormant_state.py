"""The optimizer state of parameters that an earlier start trained and this one doesn't.

It goes from checkpoint to checkpoint, so that a layer which is unfrozen again finds its moments.
"""

from collections.abc import Collection, Mapping

import torch

from scaletrain.checkpoint.manifest import Manifest
from scaletrain.checkpoint.tensorfile import DTYPES
from scaletrain.checkpoint.writer import Counters
from scaletrain.distributed.world import World
from scaletrain.pieces import Piece, tensor_key


class DormantState:
    """Carries the optimizer state that no optimizer of this start holds. Each rank keeps a share, in host memory."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.pieces: list[Piece] = []
        self.counters: Counters = {}  # on rank 0
        self.optimizers: dict[str, str] = {}  # by parameter, the class that the state belongs to

    def make_room(self, manifest: Manifest, optimizers: Mapping[str, str], trained: Collection[str]) -> list[Piece]:
        """The pieces to fill from a checkpoint. `optimizers` names the class for each parameter in it."""
        slots = manifest.slots()
        with_state = slots.keys() | manifest.counters.keys()
        dormant = sorted(with_state - set(trained))
        self.optimizers = {name: optimizers[name] for name in dormant if name in optimizers}

        self.counters = {}
        if self._world.is_main:
            self.counters = {name: manifest.counters[name] for name in dormant if name in manifest.counters}

        self.pieces = []
        for name in dormant:
            for slot in slots.get(name, ()):
                self.pieces.append(self._share(manifest, name, slot))
        return self.pieces

    def _share(self, manifest: Manifest, name: str, slot: str) -> Piece:
        """Room for this rank's range of a stored tensor, which the ranks divide equally."""
        stored = manifest.tensors[tensor_key(name, slot)]
        start = stored.numel * self._world.rank // self._world.size
        stop = stored.numel * (self._world.rank + 1) // self._world.size
        room = torch.empty(stop - start, dtype=DTYPES[stored.dtype])
        return Piece(name, slot, start, room, tuple(stored.shape))
