"""The message by which the ranks agree on their next collectives: one small all-reduce on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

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
    """Each of `sets` united over all ranks. A set has a bit for each of its possible `members`."""
    size = members // 8 + 1
    packed = bytearray(b"".join(bits.to_bytes(size, "little") for bits in sets))
    dist.all_reduce(torch.frombuffer(packed, dtype=torch.uint8), dist.ReduceOp.BOR, group=group)
    starts = range(0, len(packed), size)
    return [int.from_bytes(packed[start : start + size], "little") for start in starts]
