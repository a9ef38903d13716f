"""The message by which the ranks agree on their next collectives: a few bytes between the hosts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

STACK_ACTIVITY = "waiting"  # for hang reports


class Status(NamedTuple):
    """What one rank needs, or what any rank does. A set of units has a bit for each."""

    busy: int  # 1 unless the rank is only waiting for the others
    wanted: int  # it can't go on until this is gathered
    upcoming: int  # it expects to want these afterwards
    gathered: int
    with_gradient: int  # it has gradients that aren't reduced yet
    unfinished: int  # more gradients may come
    event_ones: int  # the checksum of what it waits at
    event_zeros: int  # its complement, so that a bit in both shows that the ranks differ


def union(sets: Sequence[int], members: int, group: Any) -> list[int]:
    """Each of `sets` united over all ranks. A set has a bit for each of its possible `members`.

    Each rank passes on what it knows to the one 1, 2, 4, ... places further. That takes log2(ranks) messages, where
    gloo's all-reduce goes round a ring of all ranks.
    """
    known = sum(bits << place * members for place, bits in enumerate(sets))
    size = len(sets) * members // 8 + 1
    rank = group.rank()
    ranks = group.size()
    distance = 1
    while distance < ranks:
        sent = bytearray(known.to_bytes(size, "little"))
        received = bytearray(size)
        receiving = group.recv([torch.frombuffer(received, dtype=torch.uint8)], (rank - distance) % ranks, 0)
        sending = group.send([torch.frombuffer(sent, dtype=torch.uint8)], (rank + distance) % ranks, 0)
        receiving.wait()
        sending.wait()
        known |= int.from_bytes(received, "little")
        distance *= 2
    one_set = (1 << members) - 1
    return [known >> place * members & one_set for place in range(len(sets))]
