"""Gets the ranks out of their collectives after one has failed, and gives them a process group that works."""

import hashlib
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from scaletrain.distributed.world import World
from scaletrain.health.diagnosis import wait_until
from scaletrain.health.rank_status import RankStatus, Unreachable
from scaletrain.torch_internals import process_groups

_GATHERING_SECONDS = 20.0  # for all ranks to come out of the run
_UNUSED_TAG = 2**30


def sever() -> None:
    """Make every collective of this rank fail, those that are being waited for too. Any thread may call this."""
    groups = process_groups()
    for group in groups:
        _close_gloo_connections(group)
    if torch.cuda.is_initialized():
        for group in sorted(groups, key=lambda group: group.group_name, reverse=True):
            with suppress(RuntimeError):
                group.abort()


def _close_gloo_connections(group: Any) -> None:
    """gloo can't abort, but a receive that times out closes all of its group's connections."""
    for peer in range(group.size()):
        if peer == group.rank():
            continue
        with suppress(RuntimeError):  # which is also what a group without gloo raises
            buffer = torch.zeros(1, device="cpu")
            group.recv([buffer], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def regroup(world: World, status: RankStatus, shared_error: str | None) -> None:
    """Every rank calls this on its way out of a failed run.

    If all give the same `shared_error`, they left together and their groups are in step. Otherwise the groups are
    replaced or, if some rank doesn't come, dropped: the next run then starts by meeting again.
    """
    key = "alike/" + hashlib.sha256(ascii(shared_error).encode()).hexdigest()
    try:
        status.add(key, int(shared_error is not None))
        complete = _all_came(status, world.size)
        in_step = complete and status.add(key, 0) == world.size
    except Unreachable:
        complete = False
        in_step = False
    if not in_step:
        backend: str | None = dist.get_backend()
        if backend == dist.Backend.UNDEFINED:
            backend = None
        store = world.store("regrouped")
        disband()
        if complete:
            with suppress(RuntimeError):  # a rank has died meanwhile, and the first failure is the one to raise
                dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size)
    if complete:
        with suppress(Unreachable):
            status.add("regrouped")
        if world.is_main:  # the store may end with this process
            wait_until(lambda: status.add("regrouped", 0) == world.size, _GATHERING_SECONDS)


def disband() -> None:
    """Without this, the process would wait at its exit for collectives that some rank will never join."""
    sever()
    with suppress(RuntimeError):
        dist.destroy_process_group()


def _all_came(status: RankStatus, size: int) -> bool:
    """Whether all ranks have come out of the run. One decides, so that none comes just too late for some others."""

    def all_are_out() -> bool:
        return status.add("out", 0) == size

    def decided() -> bool:
        return status.read("all came") is not None

    status.add("out")
    wait_until(lambda: all_are_out() or decided(), _GATHERING_SECONDS)
    if status.add("deciders") == 1:
        status.post("all came", all_are_out())
    wait_until(decided, _GATHERING_SECONDS)
    return bool(status.read("all came"))
