"""The rendezvous: brings freshly started ranks together in one process group."""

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
        attempt = _attempt_store(store, rank, size, seconds)
        address = attempt.get("address").decode()
    except dist.DistError as error:
        raise ScaletrainError(
            f"The ranks can't meet at {os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}: "
            f"{str(error).splitlines()[0]} Check that every node has started and reaches that address, and that the "
            "port is free."
        ) from error
    if address:
        interface = _interface_towards(address)
        if interface:
            with lasting():  # later runs make groups too
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return attempt, rank, size


def _attempt_store(store: Any, rank: int, size: int, seconds: float) -> Any:
    """The part of `store` that belongs to this start of the ranks alone."""
    if rank == 0:
        return _welcome(store, size, seconds)
    return _sign_in(store, rank)


def _sign_in(store: Any, rank: int) -> Any:
    """A launcher's store outlives a restart, full of dead ranks' addresses, so each attempt needs keys of its own.

    Restart counts differ between nodes. Instead each rank posts a random word, and rank 0 answers that very word.
    """
    word = secrets.token_hex(8)
    store.set(f"scaletrain/word/{rank}", word)
    prefix = store.get(f"scaletrain/answer/{word}").decode()
    attempt = dist.PrefixStore(prefix, store)
    attempt.set(f"here/{rank}", _outside_address(os.environ["MASTER_ADDR"]))
    return attempt


def _welcome(store: Any, size: int, seconds: float) -> Any:
    """Rank 0's side of `_sign_in`: answer each rank's word with this attempt's prefix, until all are here."""
    prefix = f"scaletrain/{secrets.token_hex(8)}"
    attempt = dist.PrefixStore(prefix, store)
    missing = list(range(1, size))
    deadline = time.monotonic() + seconds
    while True:
        missing = [rank for rank in missing if not attempt.check([f"here/{rank}"])]
        if not missing:
            break
        if time.monotonic() > deadline:
            raise ScaletrainError(
                f"Rank(s) {abridge([str(rank) for rank in missing], 16)} didn't start within {seconds:g} s. "
                "Look at their nodes' output, or raise watchdog.startup_seconds."
            )
        for rank in missing:
            key = f"scaletrain/word/{rank}"
            if store.check([key]):
                word = store.get(key).decode()
                store.set(f"scaletrain/answer/{word}", prefix)
        time.sleep(0.02)
    addresses = [attempt.get(f"here/{rank}").decode() for rank in range(1, size)]
    attempt.set("address", max(addresses, default=""))  # any that isn't empty
    return attempt


def _outside_address(host: str) -> str:
    """The IPv4 address of `host`, or nothing if it has none that another machine could use."""
    try:
        address = socket.gethostbyname(host)
    except OSError:
        return ""
    if ipaddress.ip_address(address).is_loopback:
        return ""
    return address


def _interface_towards(address: str) -> str | None:
    """gloo listens on the address of the host's name, which many systems map to loopback. None if that will do."""
    interfaces = {}  # by address
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            interfaces[entry.address] = name
    if _outside_address(socket.gethostname()) in interfaces:
        return None
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # only looks up the route
        return interfaces.get(probe.getsockname()[0])
