"""Groups of real ranks that outlive a test, since starting one costs more than most cases."""

import contextlib
import gc
import io
import multiprocessing
import os
import traceback
from dataclasses import dataclass
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from scaletrain.cluster.port import free_local_port
from scaletrain.distributed.world import World

CUDA = torch.cuda.device_count() > 0
BACKENDS = [
    *("ddp", "ddp-zero1"),
    *("fsdp", "hsdp", "fsdp-offload"),
    *("zero1", "zero2", "zero3", "zero2-offload", "zero3-offload"),
]
ENGINES = ["ddp", "fsdp", "zero2", "zero3"]

# Importing DeepSpeed starts CUDA, which a forked process can't use.
_context = multiprocessing.get_context("spawn" if CUDA else "forkserver")
_context.set_forkserver_preload(
    ["scaletrain.tools.automatic", "torch.distributed.fsdp", "torch._dynamo", "deepspeed", "peft", "preloaded"]
)


@dataclass
class Outcome:
    value: Any
    error: BaseException | None
    output: str


class Ranks:
    def __init__(self, size):
        self.size, self.processes, self.pipes = size, [], []

    def run(self, function, *args, **kwargs):
        """Each rank's result. `output` then holds what rank 0 printed."""
        outcomes = self.attempt(function, *args, **kwargs)
        for outcome in outcomes:
            if outcome.error is not None:
                raise outcome.error
        return [outcome.value for outcome in outcomes]

    def attempt(self, function, *args, **kwargs):
        """The outcomes of the ranks that answered. If one fails and leaves others waiting, the group is replaced."""
        self.send(function, *args, **kwargs)
        outcomes, patience = {}, 400
        while len(outcomes) < self.size and (ready := self.wait_for_others(outcomes, patience)):
            for pipe in ready:
                try:
                    outcomes[pipe] = pipe.recv()
                except EOFError:
                    outcomes[pipe] = Outcome(None, RuntimeError("a rank died"), "")
                if outcomes[pipe].error is not None:
                    patience = 2
        answered = [outcomes[pipe] for pipe in self.pipes if pipe in outcomes]
        self.output = answered[0].output if answered else ""
        print(self.output)
        errors = {repr(outcome.error) for outcome in answered}
        orderly = all(outcome.error is None or hasattr(outcome.error, "exit_code") for outcome in answered)
        if len(answered) < self.size or len(errors) > 1 or not orderly:
            self.stop()
        assert len(answered) == self.size or errors - {"None"}, "the ranks hang"
        return answered

    def wait_for_others(self, answered, seconds):
        try:
            return wait([pipe for pipe in self.pipes if pipe not in answered], seconds)
        except BaseException:  # the test's time is up, and the next test must not get this one's answers
            self.stop()
            raise

    def send(self, function, *args, **kwargs):
        if not self.processes:
            _start_fork_server()
            port = free_local_port()
            for rank in range(self.size):
                ours, theirs = _context.Pipe()
                self.processes.append(_context.Process(target=_serve, args=(theirs, rank, self.size, port)))
                self.processes[-1].start()
                self.pipes.append(ours)
                theirs.close()
        for pipe in self.pipes:
            pipe.send((function, args, kwargs))

    def stop(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        self.processes, self.pipes = [], []


def meet():
    """Raises unless two ranks can add up a number on their devices."""
    group = Ranks(2)
    try:
        assert group.run(_add_up) == [2, 2]
    finally:
        group.stop()


def _start_fork_server():
    """It doesn't inherit sys.path, and so would skip preloaded.py without a word."""
    if CUDA:
        return
    folders = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(filter(None, folders))):
        forkserver.ensure_running()


def _add_up():
    one = torch.ones((), device=World().device)
    torch.distributed.all_reduce(one)
    return one.item()


def _serve(pipe, rank, size, port):
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if size > 1:  # one rank is a plain process, with no launcher's variables
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank), WORLD_SIZE=str(size))
        os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(size))
        if CUDA and torch.cuda.device_count() < size:
            # NCCL refuses two ranks on one GPU of a host, so each poses as a host of its own and they use loopback.
            os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
    while True:
        gc.freeze()  # DeepSpeed collects at each start, which takes long over everything that torch has imported
        try:
            function, args, kwargs = pipe.recv()
        except EOFError:
            os._exit(0)
        output, value, failure = io.StringIO(), None, None
        try:
            with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
                value = function(*args, **kwargs)
        except Exception as error:
            failure = (
                error if hasattr(error, "exit_code") else RuntimeError(f"rank {rank}: {traceback.format_exc(-12)}")
            )
        pipe.send(Outcome(value, failure, output.getvalue()))
