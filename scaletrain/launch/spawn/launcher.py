"""Starts the ranks, passes signals and output on, and returns their value or raises their exception."""

import math
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from multiprocessing.connection import wait
from numbers import Integral
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from scaletrain.config.environment import launched_ranks, launcher_flag
from scaletrain.errors import UsageError
from scaletrain.launch.signals import ECHO_SECONDS, stop_signals_handled_by
from scaletrain.launch.spawn.output import Relay, replaced_streams
from scaletrain.launch.spawn.pickling import pack
from scaletrain.launch.spawn.process import Fault, RankProcess, Vagueness
from scaletrain.launch.variables import host_defaults, torchrun_variables

T = TypeVar("T")

SAVE_SECONDS = 75.0  # that the other ranks get to finish a save, after one has failed
_GRACE_SECONDS = 3.0  # for them to end by themselves, before they get SIGTERM


def checked_nproc(nproc: Any) -> int:
    """`nproc`, if this process can start so many ranks."""
    if isinstance(nproc, bool) or not isinstance(nproc, Integral) or nproc < 1:
        raise UsageError(f"nproc is the number of ranks, so it should be a whole number of 1 or more, not {nproc!r}.")
    launched = launched_ranks()
    if dist.is_initialized():
        launched = max(launched, dist.get_world_size())
    if launched > 1:
        raise UsageError(
            f"nproc starts ranks, but this process is already one of {launched}. "
            "Leave nproc out, or run the script with plain `python`, as one task."
        )
    gpus = torch.cuda.device_count()
    if 0 < gpus < int(nproc) and not launcher_flag("ACCELERATE_USE_CPU"):
        raise UsageError(
            f"nproc is {nproc}, but each rank needs a GPU of its own, and this process sees {gpus}. "
            f"Use nproc={gpus}, or set CUDA_VISIBLE_DEVICES= before Python starts to train on the CPU."
        )
    return int(nproc)


def spawn(work: Callable[..., T], nproc: int, /, **arguments: Any) -> T:
    """Call `work(**arguments)` on `nproc` fresh ranks, each with copies of its own. Returns rank 0's value."""
    parcel = pack({"work": work, **arguments})
    requests = _StopRequests()
    with ExitStack() as stack:
        stack.enter_context(stop_signals_handled_by(requests.note))
        port = stack.enter_context(_serving_store())
        relays = {name: stack.enter_context(closing(Relay(name))) for name in replaced_streams()}
        outputs = {name: relay.writer for name, relay in relays.items()}
        ranks = []
        for variables in torchrun_variables(nproc, port):
            environment = host_defaults(nproc) | dict(os.environ) | variables
            ranks.append(stack.enter_context(closing(RankProcess(environment, outputs, parcel))))
        for rank in ranks:
            rank.send_work()
        faults = _watch(ranks, list(relays.values()), requests)
    if faults:
        raise min(faults, key=lambda fault: fault.vagueness).error
    if requests.interrupted_at is not None:  # too late for the ranks to notice
        raise KeyboardInterrupt
    return ranks[0].value


class _StopRequests:
    """The stop signals that the caller has received."""

    def __init__(self) -> None:
        self.interrupted_at: float | None = None
        self._interrupted_twice = False
        self._first: int | None = None
        self._passed_on = False

    def note(self, number: int, frame: object) -> None:
        """The signals' handler."""
        self._first = self._first or number
        if number != signal.SIGINT:
            return
        if self.interrupted_at is None:
            self.interrupted_at = time.monotonic()
        elif time.monotonic() - self.interrupted_at > ECHO_SECONDS:
            self._interrupted_twice = True

    def pass_on(self, ranks: list[RankProcess]) -> None:
        """The ranks get the first signal, once they can take it. Before that, Ctrl-C has nothing to save."""
        running = all(rank.catches_signals for rank in ranks)
        if self._interrupted_twice or (self.interrupted_at is not None and not running):
            raise KeyboardInterrupt
        if self._first and running and not self._passed_on:
            self._passed_on = True
            for rank in ranks:
                rank.signal(self._first)


def _watch(ranks: list[RankProcess], relays: list[Relay], requests: _StopRequests) -> list[Fault]:
    """Until all ranks have gone, or are not worth waiting for. Returns their faults, in the order of arrival."""
    faults: list[Fault] = []
    terminate_at = math.inf
    give_up_at = math.inf
    while not all(rank.gone for rank in ranks) and time.monotonic() < give_up_at:
        sources: list[Any] = [rank.connection for rank in ranks if not rank.done]
        wait(sources + relays, 0.05)
        for relay in relays:
            relay.pass_on()
        faults += filter(None, [rank.listen() for rank in ranks])
        requests.pass_on(ranks)

        now = time.monotonic()
        if faults or all(rank.done for rank in ranks):
            give_up_at = min(give_up_at, now + SAVE_SECONDS)
        if any(fault.vagueness != Vagueness.SECONDHAND for fault in faults):  # or the cause is yet to come
            terminate_at = min(terminate_at, now + _GRACE_SECONDS)
        if now >= terminate_at:
            for rank in ranks:
                rank.terminate()
    return faults


@contextmanager
def _serving_store() -> Iterator[int]:
    """Serves the ranks' rendezvous, and yields its port. It is bound once, so no one can take it, and to loopback."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    try:
        yield port
    finally:
        del store  # a traceback may keep this frame
