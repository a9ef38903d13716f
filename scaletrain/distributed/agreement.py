"""Checks that the ranks agree on what they only assume to be the same."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from scaletrain.config.loading import to_json
from scaletrain.config.schema import Config
from scaletrain.distributed.world import World
from scaletrain.errors import UsageError
from scaletrain.pieces import Piece
from scaletrain.version import libraries

_SAMPLE = 2**16  # elements of each tensor


def require_same(facts: Mapping[str, Any], world: World, fix: str) -> None:
    """Every rank calls this. If their `facts` differ, all raise a UsageError that names the first and ends in `fix`."""
    difference = _first_difference(facts, world)
    if difference:
        name, rank, first, other = difference
        raise UsageError(f"The ranks disagree on {name}: {first} on rank 0, but {other} on rank {rank}. {fix}")


def require_same_setup(config: Config, world: World) -> None:
    """Check that all ranks have the same library versions and the same config.

    Nodes may mount the run's folder at different paths, so that is checked by looking into it.
    """
    facts = {f"the version of {name}": version for name, version in libraries().items()}
    require_same(facts, world, "Install the same releases on every node.")
    settings = to_json(config) | {"output_dir": None}
    facts = dict(_flat(settings, "the config's "))
    require_same(facts, world, "Give every rank the same config files and options.")


def _flat(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in sorted(section.items()):
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def require_same_weights(pieces: Iterable[Piece], world: World) -> None:
    """Whole parameters drift apart if the forward writes to them, and a checkpoint would splice the ranks' copies."""
    if world.size == 1:
        return
    sums = {piece.name: _sample_sum(piece.view) for piece in pieces if piece.replicas == world.size}
    difference = _first_difference(sums, world)
    if difference:
        raise UsageError(
            f"{difference[0]} is no longer the same on every rank, so the task writes to it. Make it a buffer if the "
            "forward updates it, or change it in step.constrain."
        )


def _sample_sum(tensor: torch.Tensor) -> int:
    """A checksum of the bits of evenly spaced elements."""
    flat = tensor.detach().reshape(-1)
    sample = flat[:: 1 + len(flat) // _SAMPLE].clone(memory_format=torch.contiguous_format)
    if sample.itemsize % 4:
        return int(sample.view(torch.uint8).sum())
    return int(sample.view(torch.int32).sum())


def _first_difference(facts: Mapping[str, Any], world: World) -> tuple[str, int, Any, Any] | None:
    """A fact's name, the first rank that differs from rank 0, and the fact's values on rank 0 and on that rank."""
    digests = world.all_gather(hashlib.sha256(repr(facts).encode()).digest())
    differing = [rank for rank, digest in enumerate(digests) if digest != digests[0]]
    if not differing:
        return None
    rank = differing[0]

    sent: Mapping[str, Any] = {}
    if world.rank in (0, rank):
        sent = facts
    gathered = world.all_gather(sent)
    first = gathered[0]
    other = gathered[rank]
    for name in {**first, **other}:
        if first.get(name) != other.get(name):
            return name, rank, first.get(name), other.get(name)
    return "their order", rank, list(first), list(other)
