"""Runs work in forked ranks of its own, so that it changes nothing in this process and may fail in any way.

A rank that runs out of memory leaves the others in the middle of a collective, and no process group recovers from that.
"""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil
import torch
import torch._dynamo  # every optimizer imports it, which would take each forked rank seconds
import torch.distributed as dist
from accelerate import PartialState

from scaletrain.cluster.port import free_local_port
from scaletrain.config.environment import launched_ranks, rank_variables
from scaletrain.distributed.device import usable_cores
from scaletrain.distributed.host import MemoryKills
from scaletrain.distributed.joining import meet
from scaletrain.distributed.process import left_as_found
from scaletrain.errors import OutOfMemory, ScaletrainError, UsageError, is_out_of_memory
from scaletrain.launch.signals import STOP_SIGNALS

Note = Callable[[Any], None]
_MEETING_SECONDS = 3600.0
_FAULTS = {"interrupt": KeyboardInterrupt, "memory": OutOfMemory, "usage": UsageError, "error": ScaletrainError}
_FORKED = 'The tools and the settings "auto" work in forked processes, which can\'t use CUDA if their parent has.'
_kept: list[
    Any
] = []  # rank 0's store serves the forked ranks too, and a parent's groups must not be torn down in a child


@dataclass
class Outcome:
    notes: list[Any] = field(default_factory=list)  # what this process's first rank sent on the way
    value: Any = None
    fault: tuple[str, str] | None = None  # a key of _FAULTS, and the message; the same on every rank

    def result(self) -> Any:
        if self.fault:
            raise _FAULTS[self.fault[0]](self.fault[1])
        return self.value


@left_as_found()
def run_in_subprocesses(
    work: Callable[[Note], Any], nproc: int | None = None, quiet: bool = True, patience: float = 0.0
) -> Outcome:
    """With `nproc`, on so many ranks here. Otherwise every launched rank calls this, and forks one.

    After a fault, the other ranks get `patience` seconds to end by themselves.
    """
    if torch.cuda.is_initialized():
        raise UsageError(
            f"This needs a process that hasn't used the GPU yet. {_FORKED} "
            "Call it before any training or other work on the GPU, or use the command line."
        )
    os.environ.update(rank_variables())
    store, rank, size = meet(_MEETING_SECONDS) if nproc is None and launched_ranks() > 1 else (None, 0, 1)
    _kept[:] = [store] if store else _kept
    children = [_Child(work, environment, quiet) for environment in _environments(nproc, bool(store))]
    handlers = _forward_signals(children)
    try:
        _attend(children, store, patience)
    finally:
        for child in children:
            child.end()
        for number, handler in handlers.items():
            signal.signal(number, handler)
    faults = [_blame_early_driver(child.outcome.fault) for child in children]
    if store:
        store.set(f"fault/{rank}", "\n".join(faults[0] or ()))
        told = [store.get(f"fault/{other}").decode().partition("\n") for other in range(size)]
        faults = [(kind, message) if kind else None for kind, _, message in told]
        store.add("read", 1)
        while rank == 0 and store.add("read", 0) < size:  # the store may end with this process
            time.sleep(0.01)
    # One rank's fault makes the others fail too, in ways that say less.
    worst = min(
        filter(None, faults), key=lambda fault: (list(_FAULTS).index(fault[0]), "gloo" in fault[1]), default=None
    )
    return Outcome(children[0].outcome.notes, children[0].outcome.value, worst)


def _blame_early_driver(fault: tuple[str, str] | None) -> tuple[str, str] | None:
    """Only after a failure, because work that needs no GPU may succeed under a parent that has started the driver."""
    if fault is None or fault[0] != "error" or not _driver_started():
        return fault
    messages = [line for line in fault[1].splitlines() if not line.startswith(" ")]  # a traceback indents its frames
    said = next((message for message in messages if "CUDA" in message), None)
    if said is None:
        return fault
    return "usage", (
        f"This process had already started the CUDA driver. {_FORKED} The usual cause is a call of "
        "torch.cuda.is_available() before `import scaletrain`, so import scaletrain first, and leave "
        "PYTORCH_NVML_BASED_CUDA_CHECK at 1. A backward pass or another GPU library can start it too: move those "
        f"after this call, or use the command line. The forked process said: {said}"
    )


def _driver_started() -> bool:
    """torch.cuda.is_initialized() misses a driver that was only asked for its number of devices."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:  # nothing has loaded it
        return False
    count = ctypes.c_int()
    return driver.cuDeviceGetCount(ctypes.byref(count)) == 0  # before cuInit it fails, and starts nothing


def _environments(nproc: int | None, launched: bool) -> list[dict[str, str | None]]:
    if nproc is None:
        return [{"TORCHELASTIC_USE_AGENT_STORE": "True"} if launched else {}]
    shared: dict[str, str | None] = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_local_port())}
    shared |= {"WORLD_SIZE": str(nproc), "LOCAL_WORLD_SIZE": str(nproc), "TORCHELASTIC_USE_AGENT_STORE": None}
    shared |= {"OMP_NUM_THREADS": str(max(1, usable_cores() // nproc))}
    shared |= {"GLOO_SOCKET_IFNAME": "lo"} if "lo" in psutil.net_if_addrs() else {}
    return [shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank) if nproc > 1 else None) for rank in range(nproc)]


class _Child:
    def __init__(self, work: Callable[[Note], Any], environment: dict[str, str | None], quiet: bool) -> None:
        self.outcome, self.done = Outcome(), False
        self._memory_kills = MemoryKills()
        self.pipe, theirs = multiprocessing.Pipe(duplex=False)
        sys.stdout.flush()
        self.process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(work, theirs, environment, quiet)
        )
        # OpenMP's pool belongs to the thread that made it, and would hang a child of that thread.
        (starter := threading.Thread(target=self.process.start)).start()
        starter.join()
        theirs.close()

    def listen(self) -> None:
        gone = not self.process.is_alive()
        with suppress(EOFError):
            while not self.done and self.pipe.poll():
                kind, content = self.pipe.recv()
                if kind == "note":
                    self.outcome.notes.append(content)
                else:
                    self.outcome.value, self.outcome.fault = (
                        (content, None) if kind == "value" else (None, (kind, content))
                    )
                    self.done = True
        if gone and not self.done:
            self.outcome.fault, self.done = self._cause_of_death(), True
        self._memory_kills.note()

    def _cause_of_death(self) -> tuple[str, str]:
        code = self.process.exitcode
        if code != -signal.SIGKILL:
            return "interrupt" if code == 128 + signal.SIGINT else "error", f"A rank ended with the code {code}."
        if self._memory_kills.possible():
            return "memory", "A rank was killed."
        return "error", "A rank was ended by SIGKILL, and not by the kernel for memory. Run the same command again."

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _attend(children: list[_Child], store: Any, patience: float) -> None:
    deadline = float("inf")
    while (busy := [child for child in children if not child.done]) and time.monotonic() < deadline:
        wait([child.pipe for child in busy], 0.1)
        for child in busy:
            child.listen()
        if (failed := any(child.outcome.fault for child in children)) and store:
            store.set("failed", "yes")
        if failed or (store and store.check(["failed"])):
            deadline = min(deadline, time.monotonic() + patience)


def _forward_signals(children: list[_Child]) -> dict[signal.Signals, Any]:
    def forward(number: int, frame: object) -> None:
        for child in children:
            if child.process.pid and child.process.is_alive():
                os.kill(child.process.pid, number)

    in_main = threading.current_thread() is threading.main_thread()
    return {number: signal.signal(number, forward) or signal.SIG_DFL for number in STOP_SIGNALS if in_main}


def _serve(work: Callable[[Note], Any], pipe: Connection, environment: dict[str, str | None], quiet: bool) -> None:
    threading.Thread(target=_follow_parent, daemon=True).start()
    for name, value in environment.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    if threads := environment.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    if quiet:
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        for stream in (1, 2):
            os.dup2(sys.stdout.fileno(), stream)
    _forget_groups()
    try:
        message = "value", work(lambda note: pipe.send(("note", note)))
    except BaseException as error:
        message = _fault_of(error)
    sys.stdout.flush()
    pipe.send(message)
    time.sleep(3600)  # until the parent ends all ranks together: rank 0 may hold the others' store


def _fault_of(error: BaseException) -> tuple[str, str]:
    if is_out_of_memory(error):
        return "memory", str(error)
    if isinstance(error, ScaletrainError):
        return "usage" if isinstance(error, UsageError) else "error", str(error)
    return "interrupt" if isinstance(error, KeyboardInterrupt) else "error", "".join(traceback.format_exception(error))


def _follow_parent() -> None:
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _forget_groups() -> None:
    """The parent's groups came along without their threads."""
    PartialState._reset_state()
    if dist.is_initialized():
        c10d: Any = dist.distributed_c10d
        tables = [getattr(c10d._world, name) for name in ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config")]
        tables += [c10d._world.pg_to_tag, c10d._world.tags_to_pg]
        _kept.extend(dict(table) for table in tables)
        for table in tables:
            table.clear()
        c10d._update_default_pg(None)
        c10d._unregister_all_process_groups()
        c10d._world.group_count = 0
