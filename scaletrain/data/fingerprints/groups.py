"""Makes sure that the ranks of a group, which each load for themselves, work on the same micro-batches."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from scaletrain.data.batches import LOST, LocalBatch
from scaletrain.data.dealing import MicroBatch
from scaletrain.data.fingerprints.signatures import Signature, alike, signatures
from scaletrain.distributed.world import World
from scaletrain.errors import DataError


class _Seen(NamedTuple):
    """A micro-batch in brief."""

    examples: tuple[Any, ...]  # all that decides its content
    filler: bool
    fields: dict[str, Signature]


class _Account(NamedTuple):
    """What one rank has loaded."""

    micro_batches: list[_Seen]
    trouble: tuple[bool, int]  # whether a fault stops the run, and how many faults there are


def imbalance(batch: LocalBatch, world: World) -> int:
    """This rank's term in a sum over all ranks, which is zero if each group has loaded the same."""
    others = world.mesh.group_size - 1
    if not others:
        return 0
    checksum = zlib.crc32(repr(_account(batch)).encode())
    if world.per_group.speaks:
        return -others * checksum
    return checksum


def same_in_group(batch: LocalBatch, world: World, name: str, advice: str) -> LocalBatch:
    """Every rank calls this. Where examples have failed, a group goes on with what its unluckiest rank has loaded.

    Ranks that have loaded the same examples to different contents all raise a DataError, which ends in `advice`.
    """
    size = world.mesh.group_size
    if size == 1:
        return batch
    accounts = world.all_gather(_account(batch))
    lenders = set()
    sources = []  # for each group, the rank whose batch it takes
    for first in range(0, world.size, size):
        group = range(first, first + size)
        source = max(group, key=lambda rank: accounts[rank].trouble)
        sources.append(source)
        for rank in group:
            difference = _difference(accounts[source], accounts[rank])
            if difference:
                raise DataError(
                    f"Ranks {min(source, rank)} and {max(source, rank)} work on the same examples under `parallel`, "
                    f"but their micro-batches of the set {name!r} differ in {difference}. {advice}"
                )
            if _examples(accounts[source]) != _examples(accounts[rank]):
                lenders.add(source)

    source = sources[world.mesh.data_rank]
    if lenders:
        offer: list[MicroBatch] = []
        if world.rank in lenders:
            offer = batch.micro_batches
        offers = world.all_gather(offer)
        batch = replace(batch, micro_batches=offers[source] or batch.micro_batches)
    if world.rank != source:
        return replace(batch, faults=[])
    return batch


def _account(batch: LocalBatch) -> _Account:
    stops = not all(fault.skippable for fault in batch.faults)
    return _Account([_seen(micro) for micro in batch.micro_batches], (stops, len(batch.faults)))


def _seen(micro: MicroBatch) -> _Seen:
    if micro.content is LOST:
        return _Seen((), micro.filler, {})
    return _Seen((micro.keys, micro.start.epoch), micro.filler, signatures(micro.content))


def _examples(account: _Account) -> list[Any]:
    return [(seen.examples, seen.filler) for seen in account.micro_batches]


def _difference(one: _Account, other: _Account) -> str | None:
    """In words, the first that no failed example explains."""
    ours = _real(one.micro_batches)
    theirs = _real(other.micro_batches)
    _, faults = one.trouble
    if not faults and [seen.examples for seen in ours] != [seen.examples for seen in theirs]:
        return "which examples they hold"
    for our, their in zip(ours, theirs, strict=False):
        if our.examples != their.examples:
            continue
        for field in our.fields | their.fields:
            if not alike(our.fields.get(field), their.fields.get(field)):
                return field.replace("example", "batch", 1)
    return None


def _real(micro_batches: Sequence[_Seen]) -> list[_Seen]:
    return [seen for seen in micro_batches if not seen.filler]
