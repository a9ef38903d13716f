"""The optimizer state of parameters that an earlier start trained and this one doesn't.

It goes from checkpoint to checkpoint, so that a layer which is thawed again finds its moments.
"""

from collections.abc import Collection, Mapping

import torch

from scaletrain.checkpoint.manifest import Manifest
from scaletrain.checkpoint.tensorfile import DTYPES
from scaletrain.checkpoint.writer import Counters
from scaletrain.distributed.world import World
from scaletrain.pieces import Piece, tensor_key


class DormantState:
    """Each rank keeps an equal share, in host memory."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.pieces: list[Piece] = []
        self.counters: Counters = {}  # on rank 0
        self.optimizers: dict[str, str] = {}  # by parameter, the class that the state belongs to

    def make_room(self, manifest: Manifest, optimizers: Mapping[str, str], trained: Collection[str]) -> list[Piece]:
        """The pieces to fill from a checkpoint. `optimizers` names the class for each parameter in it."""
        slots = manifest.slots()
        names = sorted((slots.keys() | manifest.counters.keys()) - set(trained))
        self.optimizers = {name: optimizers[name] for name in names if name in optimizers}
        self.counters = {name: manifest.counters[name] for name in names if name in manifest.counters}
        if not self._world.is_main:
            self.counters = {}
        self.pieces = [self._share(manifest, name, slot) for name in names for slot in slots.get(name, ())]
        return self.pieces

    def _share(self, manifest: Manifest, name: str, slot: str) -> Piece:
        stored, world = manifest.tensors[tensor_key(name, slot)], self._world
        start = stored.numel * world.rank // world.size
        stop = stored.numel * (world.rank + 1) // world.size
        return Piece(name, slot, start, torch.empty(stop - start, dtype=DTYPES[stored.dtype]), tuple(stored.shape))
