"""Moves the pieces of tensors to the ranks that own them, and back."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from scaletrain.distributed.world import World
from scaletrain.pieces import Columns, Piece

Tensors = Mapping[str, torch.Tensor]  # by parameter name, in the same order on every rank
Parcels = dict[int, list[torch.Tensor]]  # by the rank at the other end


class _Place(NamedTuple):
    """Where a rank's piece lies in its tensor."""

    start: int
    stop: int
    columns: Columns | None
    replica: int

    @classmethod
    def of(cls, piece: Piece) -> "_Place":
        return cls(piece.start, piece.stop, piece.columns, piece.replica)

    def view_in(self, whole: torch.Tensor) -> torch.Tensor:
        held = whole.reshape(-1)[self.start : self.stop]
        if self.columns:
            return self.columns.of(held)
        return held


class Transfers:
    """An owner takes a tensor from the ranks of its own replica, and returns it to those of all replicas.

    All ranks call each method with their `pieces` of the same tensors, and with the `wholes` of those that they own.
    """

    def __init__(self, values: Mapping[str, Piece], owners: Mapping[str, int], world: World) -> None:
        self._owners = owners
        self._world = world
        own_places = [_Place.of(values[name]) for name in owners]
        places_by_rank = world.all_gather(own_places)
        self._sent: set[str] = set()  # the tensors whose owners take this rank's piece
        self._holders: dict[str, dict[int, _Place]] = defaultdict(dict)  # of each tensor owned here: who has what
        self._sources: dict[str, dict[int, _Place]] = defaultdict(dict)  # those of them in this rank's replica
        for number, (name, owner) in enumerate(owners.items()):
            owners_replica = places_by_rank[owner][number].replica
            if values[name].replica == owners_replica:
                self._sent.add(name)
            if owner != world.rank:
                continue
            for rank, places in enumerate(places_by_rank):
                place = places[number]
                self._holders[name][rank] = place
                if place.replica == owners_replica:
                    self._sources[name][rank] = place

    def gather(self, pieces: Tensors, wholes: Tensors) -> None:
        """Fill the `wholes`."""
        sent = {name: piece for name, piece in pieces.items() if name in self._sent}
        _exchange(self._by_owner(sent), _by_range(wholes, self._sources), self._world)

    def scatter(self, wholes: Tensors, pieces: Tensors) -> None:
        """Fill the `pieces`."""
        _exchange(_by_range(wholes, self._holders), self._by_owner(pieces), self._world)

    def broadcast(self, tensors: Tensors) -> None:
        """Give the owner's values to tensors that every rank holds whole."""
        if self._world.size == 1:
            return
        messages = {name: tensor.contiguous() for name, tensor in tensors.items()}
        works = [dist.broadcast(message, self._owners[name], async_op=True) for name, message in messages.items()]
        for work, (name, message) in zip(works, messages.items(), strict=True):
            work.wait()
            if message is not tensors[name]:  # channels_last, say
                tensors[name].copy_(message)

    def _by_owner(self, pieces: Tensors) -> Parcels:
        parcels: Parcels = defaultdict(list)
        for name, piece in pieces.items():
            if piece.numel():
                parcels[self._owners[name]].append(piece)
        return parcels


def _by_range(wholes: Tensors, ranges: Mapping[str, Mapping[int, _Place]]) -> Parcels:
    parcels: Parcels = defaultdict(list)
    for name, whole in wholes.items():
        for rank, held in ranges[name].items():
            if held.start < held.stop:
                parcels[rank].append(held.view_in(whole))
    return parcels


def _exchange(outgoing: Parcels, incoming: Parcels, world: World) -> None:
    """An all-to-all of tensors, with one message for each pair of ranks that have anything to say."""
    for source, target in zip(outgoing.pop(world.rank, []), incoming.pop(world.rank, []), strict=True):
        target.copy_(source.reshape(target.shape))

    operations = []
    packed: dict[tuple[int, ...], torch.Tensor] = {}  # replicas are sent the same message
    for rank, tensors in outgoing.items():
        addresses = tuple(tensor.data_ptr() for tensor in tensors)
        if addresses not in packed:
            packed[addresses] = _pack(tensors, world.device)
        operations.append(dist.P2POp(dist.isend, packed[addresses], rank))
    received = {}
    for rank, tensors in incoming.items():
        received[rank] = torch.empty(sum(tensor.nbytes for tensor in tensors), dtype=torch.uint8, device=world.device)
        operations.append(dist.P2POp(dist.irecv, received[rank], rank))
    if not operations:
        return
    for work in dist.batch_isend_irecv(operations):
        work.wait()

    for rank, tensors in incoming.items():
        parts = received[rank].split([tensor.nbytes for tensor in tensors])
        for tensor, part in zip(tensors, parts, strict=True):
            raw = tensor.view(torch.uint8)
            raw.copy_(part.view(raw.shape))


def _pack(tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """As bytes, so that dtypes may mix. Offloaded tensors travel through the device, as NCCL needs."""
    parts = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors]
    if len(parts) == 1:
        return parts[0].to(device)
    return torch.cat(parts).to(device)
