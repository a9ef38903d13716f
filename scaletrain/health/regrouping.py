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

_GATHERING_SECONDS = 20.0  # for all ranks to come out of the run
_UNUSED_TAG = 2**30


def sever() -> None:
    """Make every collective of this rank fail, those that are being waited for too. Any thread may call this."""
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    for group in groups:
        # gloo can't abort, but a receive that times out closes all of its group's connections.
        for peer in range(group.size()):
            if peer != group.rank():
                with suppress(RuntimeError):  # which is also what a group without gloo raises
                    nothing = torch.zeros(1, device="cpu")
                    group.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
    if torch.cuda.is_initialized():
        for group in sorted(groups, key=lambda group: group.group_name, reverse=True):
            with suppress(RuntimeError):
                group.abort()


def regroup(world: World, board: RankStatus, shared_error: str | None) -> None:
    """Every rank calls this on its way out of a failed run.

    If all give the same `shared_error`, they left together and their groups are in step. Otherwise the groups are
    replaced or, if some rank doesn't come, dropped: the next run then starts by meeting again.
    """
    key = "alike/" + hashlib.sha256(ascii(shared_error).encode()).hexdigest()
    try:
        board.add(key, int(shared_error is not None))
        complete = _all_came(board, world.size)
        in_step = complete and board.add(key, 0) == world.size
    except Unreachable:
        complete = in_step = False
    if not in_step:
        backend, store = dist.get_backend(), world.store("regrouped")
        disband()
        if complete:
            with suppress(RuntimeError):  # a rank has died meanwhile, and the first failure is the one to raise
                chosen = None if backend == dist.Backend.UNDEFINED else backend
                dist.init_process_group(chosen, store=store, rank=world.rank, world_size=world.size)
    if complete:
        with suppress(Unreachable):
            board.add("regrouped")
        if world.is_main:  # the store may end with this process
            wait_until(lambda: board.add("regrouped", 0) == world.size, _GATHERING_SECONDS)


def disband() -> None:
    """Without this, the process would wait at its exit for collectives that some rank will never join."""
    sever()
    with suppress(RuntimeError):
        dist.destroy_process_group()


def _all_came(board: RankStatus, size: int) -> bool:
    """One rank decides, so that none comes just too late for some of the others."""
    board.add("out")
    wait_until(lambda: board.add("out", 0) == size or board.read("all came") is not None, _GATHERING_SECONDS)
    if board.add("deciders") == 1:
        board.post("all came", board.add("out", 0) == size)
    wait_until(lambda: board.read("all came") is not None, _GATHERING_SECONDS)
    return bool(board.read("all came"))
