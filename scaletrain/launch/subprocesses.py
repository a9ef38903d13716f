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
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState

from scaletrain.cluster.port import free_local_port
from scaletrain.config.environment import launched_ranks, rank_variables
from scaletrain.distributed.host import MemoryKills
from scaletrain.distributed.joining import meet
from scaletrain.distributed.process import left_as_found
from scaletrain.errors import OutOfMemory, ScaletrainError, UsageError, is_out_of_memory
from scaletrain.launch.signals import after_death_of, stop_signals_handled_by
from scaletrain.launch.spawn.failures import Failure, failure_of
from scaletrain.launch.variables import host_defaults, meeting_variables
from scaletrain.torch_internals import forget_process_groups, import_compiler

import_compiler()  # every optimizer imports it, which would take each forked rank seconds

Note = Callable[[Any], None]  # sends the parent something that should reach it even if the work then fails
_Fault = tuple[str, str]  # a key of _FAULTS, and the message
_Environment = dict[str, str | None]  # None removes a variable

_MEETING_SECONDS = 3600.0
# The most telling kind comes first.
_FAULTS = {"interrupt": KeyboardInterrupt, "memory": OutOfMemory, "usage": UsageError, "error": ScaletrainError}
_FORKED = 'The tools and the settings "auto" work in forked processes, which can\'t use CUDA if their parent has.'
# Rank 0's store serves the forked ranks too, and a parent's groups must not be torn down in a child.
_kept: list[Any] = []


@dataclass
class Outcome:
    """What came of the work in the subprocesses: its value or a fault."""

    notes: list[Any] = field(default_factory=list)  # what this process's first rank sent on the way
    value: Any = None
    fault: tuple[str, str] | None = None  # a key of _FAULTS, and the message; the same on every rank
    failure: Failure | None = None  # the exception behind the fault, if a child of this process raised it
    secondhand: bool = False  # the fault is that of another launched rank's child

    def result(self) -> Any:
        """The work's value. After a fault, this raises the matching error."""
        if self.fault:
            kind, message = self.fault
            error = _FAULTS[kind](message)
            vars(error).update(forked_failure=self.failure, secondhand=self.secondhand)  # for `failure_of`
            raise error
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
    store = None
    if nproc is None and launched_ranks() > 1:
        store, rank, size = meet(_MEETING_SECONDS)
        _kept[:] = [store]

    children = [_Child(work, environment, quiet) for environment in _environments(nproc, bool(store))]
    with stop_signals_handled_by(partial(_forward_signal, children)):
        try:
            _wait_for(children, store, patience)
        finally:
            for child in children:
                child.end()

    outcomes = [child.outcome for child in children]
    failures = {_blame_early_driver(outcome.fault): outcome.failure for outcome in outcomes if outcome.fault}
    faults = list(failures)
    if store:
        faults = _all_gather_faults(faults, store, rank, size)
    first = outcomes[0]
    if not faults:
        return first
    fault = min(faults, key=_vagueness)
    failure = None
    if fault[0] == "error":  # the other kinds have classes and messages of our own
        failure = failures.get(fault)
    return Outcome(first.notes, first.value, fault, failure, secondhand=fault not in failures)


def _all_gather_faults(local_faults: list[_Fault], store: Any, rank: int, size: int) -> list[_Fault]:
    """The faults of all launched ranks. Each has one child, and so one fault at most."""
    posted = ""
    if local_faults:
        posted = "\n".join(local_faults[0])
    store.set(f"fault/{rank}", posted)
    faults = []
    for other in range(size):
        kind, _, message = store.get(f"fault/{other}").decode().partition("\n")
        if kind:
            faults.append((kind, message))
    store.add("read", 1)
    while rank == 0 and store.add("read", 0) < size:  # the store may end with this process
        time.sleep(0.01)
    return faults


def _vagueness(fault: _Fault) -> tuple[int, bool]:
    """A sort key. One rank's fault makes the others fail too, in ways that say less."""
    kind, message = fault
    return list(_FAULTS).index(kind), "gloo" in message


def _blame_early_driver(fault: _Fault) -> _Fault:
    """Only after a failure, because work that needs no GPU may succeed under a parent that has started the driver."""
    kind, text = fault
    if kind != "error" or not _driver_started():
        return fault
    messages = [line for line in text.splitlines() if not line.startswith(" ")]  # a traceback indents its frames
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


def _environments(nproc: int | None, launched: bool) -> list[_Environment]:
    """The variables to change in each child."""
    if nproc is None:
        if launched:
            return [{"TORCHELASTIC_USE_AGENT_STORE": "True"}]
        return [{}]
    shared: _Environment = {"TORCHELASTIC_USE_AGENT_STORE": None}
    shared.update(host_defaults(nproc) | meeting_variables(nproc, free_local_port()))
    if nproc == 1:
        return [shared | {"RANK": None, "LOCAL_RANK": None}]
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(nproc)]


class _Child:
    """A forked rank, as its parent sees it."""

    def __init__(self, work: Callable[[Note], Any], environment: _Environment, quiet: bool) -> None:
        self.outcome = Outcome()
        self.done = False
        self._memory_kills = MemoryKills()
        self.pipe, child_end = multiprocessing.Pipe(duplex=False)
        sys.stdout.flush()
        context = multiprocessing.get_context("fork")
        self.process = context.Process(target=_serve, args=(work, child_end, environment, quiet))
        # OpenMP's pool belongs to the thread that made it, and would hang a child of that thread.
        starter = threading.Thread(target=self.process.start)
        starter.start()
        starter.join()
        child_end.close()

    def listen(self) -> None:
        """Take in what the child has sent so far, and notice if it has died."""
        gone = not self.process.is_alive()
        with suppress(EOFError):
            while not self.done and self.pipe.poll():
                kind, content = self.pipe.recv()
                if kind == "note":
                    self.outcome.notes.append(content)
                elif kind == "failure":
                    self.outcome.failure = content
                elif kind == "value":
                    self.outcome.value = content
                    self.done = True
                else:
                    self.outcome.fault = (kind, content)
                    self.done = True
        if gone and not self.done:
            self.outcome.fault = self._cause_of_death()
            self.done = True
        self._memory_kills.note()

    def _cause_of_death(self) -> _Fault:
        code = self.process.exitcode
        if code != -signal.SIGKILL:
            message = f"A rank ended with the code {code}."
            if code == 128 + signal.SIGINT:
                return "interrupt", message
            return "error", message
        if self._memory_kills.possible():
            return "memory", "A rank was killed."
        return "error", "A rank was ended by SIGKILL, and not by the kernel for memory. Run the same command again."

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _wait_for(children: list[_Child], store: Any, patience: float) -> None:
    """Until all children are done, or for `patience` seconds after the first fault on any rank."""
    deadline = float("inf")
    while time.monotonic() < deadline:
        busy = [child for child in children if not child.done]
        if not busy:
            return
        wait([child.pipe for child in busy], 0.1)
        for child in busy:
            child.listen()
        failed = any(child.outcome.fault for child in children)
        if failed and store:
            store.set("failed", "yes")
        if failed or (store and store.check(["failed"])):
            deadline = min(deadline, time.monotonic() + patience)


def _forward_signal(children: list[_Child], number: int, frame: object) -> None:
    for child in children:
        if child.process.pid and child.process.is_alive():
            os.kill(child.process.pid, number)


def _serve(work: Callable[[Note], Any], pipe: Connection, environment: _Environment, quiet: bool) -> None:
    """The whole life of a child: do the work, send its value or fault, and wait to be ended."""
    after_death_of(os.getppid(), lambda: os._exit(1))
    for name, value in environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    threads = environment.get("OMP_NUM_THREADS")
    if threads:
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
        if message[0] == "error":
            pipe.send(("failure", failure_of(error)))
    sys.stdout.flush()
    pipe.send(message)
    time.sleep(3600)  # until the parent ends all ranks together: rank 0 may hold the others' store


def _fault_of(error: BaseException) -> _Fault:
    if is_out_of_memory(error):
        return "memory", str(error)
    if isinstance(error, UsageError):
        return "usage", str(error)
    if isinstance(error, ScaletrainError):
        return "error", str(error)
    trace = "".join(traceback.format_exception(error))
    if isinstance(error, KeyboardInterrupt):
        return "interrupt", trace
    return "error", trace


def _forget_groups() -> None:
    """The parent's groups came along without their threads."""
    PartialState._reset_state()
    if dist.is_initialized():
        forget_process_groups(keep_alive=_kept)
