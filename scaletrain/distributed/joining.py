"""Brings freshly started ranks together in one process group."""

import ipaddress
import os
import secrets
import socket
import time
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from scaletrain.distributed.process import lasting
from scaletrain.errors import ScaletrainError, abridge


def join(backend: str, seconds: float, timeout: timedelta) -> None:
    """Wait up to `seconds` for the other ranks. Their collectives then get `timeout`."""
    attempt, rank, size = meet(seconds)
    dist.init_process_group(backend, store=attempt, rank=rank, world_size=size, timeout=timeout)


def meet(seconds: float) -> tuple[Any, int, int]:
    """A store with no earlier keys, this rank, and the number of ranks. It touches no device."""
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))
        attempt = _welcome(store, size, seconds) if rank == 0 else _sign_in(store, rank)
        address = attempt.get("address").decode()
    except dist.DistError as error:
        raise ScaletrainError(
            f"The ranks can't meet at {os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}: "
            f"{str(error).splitlines()[0]} Check that every node has started and reaches that address, and that the "
            "port is free."
        ) from error
    if address and (interface := _interface_towards(address)):
        with lasting():  # later runs make groups too
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return attempt, rank, size


def _sign_in(store: Any, rank: int) -> Any:
    """A launcher's store outlives a restart, full of dead ranks' addresses, so each attempt needs keys of its own.

    Restart counts differ between nodes. Instead each rank posts a random word, and rank 0 answers that very word.
    """
    store.set(f"scaletrain/word/{rank}", word := secrets.token_hex(8))
    attempt = dist.PrefixStore(store.get(f"scaletrain/answer/{word}").decode(), store)
    attempt.set(f"here/{rank}", _outside_address(os.environ["MASTER_ADDR"]))
    return attempt


def _welcome(store: Any, size: int, seconds: float) -> Any:
    attempt = dist.PrefixStore(prefix := f"scaletrain/{secrets.token_hex(8)}", store)
    missing, deadline = list(range(1, size)), time.monotonic() + seconds
    while missing := [rank for rank in missing if not attempt.check([f"here/{rank}"])]:
        if time.monotonic() > deadline:
            raise ScaletrainError(
                f"Rank(s) {abridge([str(rank) for rank in missing], 16)} didn't start within {seconds:g} s. "
                "Look at their nodes' output, or raise watchdog.startup_seconds."
            )
        for key in (f"scaletrain/word/{rank}" for rank in missing):
            if store.check([key]):
                store.set(f"scaletrain/answer/{store.get(key).decode()}", prefix)
        time.sleep(0.02)
    attempt.set("address", max((attempt.get(f"here/{rank}").decode() for rank in range(1, size)), default=""))
    return attempt


def _outside_address(host: str) -> str:
    """The IPv4 address of `host`, or nothing if it has none that another machine could use."""
    try:
        address = socket.gethostbyname(host)
    except OSError:
        return ""
    return "" if ipaddress.ip_address(address).is_loopback else address


def _interface_towards(address: str) -> str | None:
    """gloo listens on the address of the host's name, which many systems map to loopback. None if that will do."""
    interfaces = {entry.address: name for name, entries in psutil.net_if_addrs().items() for entry in entries}
    if _outside_address(socket.gethostname()) in interfaces:
        return None
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # only looks up the route
        return interfaces.get(probe.getsockname()[0])
