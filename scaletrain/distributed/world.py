"""This process among the ranks: its device, and the small collectives that steer a run."""

import atexit
import os
import secrets
import socket
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import psutil
import torch
import torch.distributed as dist
from accelerate import PartialState

from scaletrain.config.environment import launcher_flag, rank_variables
from scaletrain.config.schema import WatchdogConfig
from scaletrain.distributed.device import affinity, core_quota, identity
from scaletrain.distributed.heartbeat import Heartbeat, Stopwatch
from scaletrain.distributed.host import raise_open_file_limit
from scaletrain.distributed.joining import join
from scaletrain.distributed.mesh import Mesh
from scaletrain.distributed.messages import Channel, Message, MessagePart, Passenger, attempt, unpack
from scaletrain.distributed.once import Once
from scaletrain.distributed.process import lasting
from scaletrain.errors import UsageError
from scaletrain.torch_internals import default_store, foreach_copy_

STACK_ACTIVITY = "waiting"  # for hang reports

T = TypeVar("T")

_BROADCAST_BYTES = 2**24
_DAY_SECONDS = 86400
# Groups can't be freed cheaply, so runs in one process share them for as long as the default group lives.
_shared: WeakKeyDictionary[Any, dict[Hashable, Any]] = WeakKeyDictionary()


class Member(NamedTuple):
    """What every rank knows of one rank's process."""

    host: str
    pid: int
    started: float
    device: str  # identifies its GPU; empty on a CPU
    cores: frozenset[int]


class World:
    """This process's rank and device, and collectives for small Python values. Making one joins the process group.

    `rank` and `size` count processes. Which share of the data this one gets is for `mesh` to say.
    """

    def __init__(self, limits: WatchdogConfig | None = None) -> None:
        _export_rank_variables()
        raise_open_file_limit()
        cuda = torch.cuda.is_available() and not launcher_flag("ACCELERATE_USE_CPU")
        launched = int(os.environ.get("WORLD_SIZE", "1"))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", launched))
        if cuda and "LOCAL_RANK" in os.environ:  # SLURM may show each task its own GPU alone
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())

        joined = dist.is_initialized()
        if launched > 1 and not joined:
            limits = limits or WatchdogConfig()
            join(_group_backend(cuda), limits.startup_seconds, _raise_torch_timeouts(limits))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "OMP_NUM_THREADS")
            state = PartialState(cpu=not cuda)  # without cpu=True, each CPU rank believes that it is alone
        self.rank: int = state.process_index
        self.size: int = state.num_processes
        self._check_size(launched)
        self.mesh = Mesh(self.rank, self.size)
        self.context_group: Any = None  # the process groups along those axes, where the mesh has them
        self.context_control: Any = None  # for CPU tensors
        self.tensor_group: Any = None
        if cuda:
            self.device = torch.device("cuda", torch.cuda.current_device())
        else:
            self.device = torch.device("cpu")
        if dist.is_initialized() and not joined:
            atexit.register(_destroy_groups)

        # Control traffic has a gloo group of its own: NCCL takes no CPU tensors, and would make the host wait.
        self._control = self.side_group("control")
        self._channel = Channel(self._control, self.rank, self.size, tag=0)
        self.host = socket.gethostname()
        member = Member(self.host, os.getpid(), psutil.Process().create_time(), identity(self.device), affinity())
        self.members = self.all_gather(member)
        self._check_devices()
        self.token = self.on_main(lambda: secrets.token_hex(8))  # the same on every rank, and new at every start
        self._barriers = 0
        self._passenger: Passenger | None = None
        self.heartbeat = Heartbeat()
        self.stopwatch = Stopwatch(self.device)
        self.private_state: Callable[[], Iterable[torch.Tensor]] = list  # what loader workers have no use for

    def _check_size(self, launched: int) -> None:
        group_size = 1
        if dist.is_initialized():
            group_size = dist.get_world_size()
        if self.size != max(launched, group_size):
            raise UsageError(
                f"Several ranks were started, but Accelerate sees {self.size}, so they would train apart. "
                "Create no Accelerator before st.train, and start the ranks with: "
                "accelerate launch --multi_gpu --num_processes N"
            )

    def _check_devices(self) -> None:
        first_rank_on: dict[str, int] = {}
        for rank, member in enumerate(self.members):
            if bool(member.device) != bool(self.members[0].device):
                raise UsageError(f"Only one of rank 0 and rank {rank} on {member.host} has a GPU. Check that node.")
            if not member.device:
                continue
            if member.device in first_rank_on:
                raise UsageError(
                    f"Ranks {first_rank_on[member.device]} and {rank} on {member.host} would share a GPU. Start one "
                    "rank for each GPU, or set CUDA_VISIBLE_DEVICES= to train on the CPU."
                )
            first_rank_on[member.device] = rank

    def divide(self, context: int, tensor: int) -> None:
        """Give the mesh its context and tensor axes. Every rank must call this alike, before any data is dealt."""
        mesh = self.mesh.divided(context, tensor)
        for ranks in mesh.tensor_groups():
            hosts = sorted({self.members[rank].host for rank in ranks})
            if len(hosts) > 1:
                raise UsageError(
                    f"parallel.tensor: ranks {ranks[0]} to {ranks[-1]} would exchange every layer's activations "
                    f"between the nodes {', '.join(hosts)}. Set a size that divides the ranks of each node, and start "
                    "neighbouring ranks on one node."
                )
        self.mesh = mesh
        if context > 1:
            self.context_group = self._own_group(mesh.context_groups())
            self.context_control = self._own_group(mesh.context_groups(), backend="gloo")
        if tensor > 1:
            self.tensor_group = self._own_group(mesh.tensor_groups())

    def _own_group(self, lines: list[list[int]], backend: str | None = None) -> Any:
        key = ("lines", backend, *map(tuple, lines))
        own, _ = self.shared(key, partial(dist.new_subgroups_by_enumeration, lines, backend=backend))
        return own

    @property
    def per_group(self) -> Once:
        """For what belongs to whole examples, such as their number. The ranks of a group have the same."""
        return Once(self, self.mesh.group_size)

    @property
    def per_loss(self) -> Once:
        """For what belongs to a slice of the sequences, such as a count or a loss. A tensor group has the same."""
        return Once(self, self.mesh.tensor_size)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @cached_property
    def cores(self) -> float:
        """This rank's share of the host's cores. SLURM may bind each rank to its own, or leave all to share."""
        affinities = [member.cores for member in self.members if member.host == self.host]

        def ranks_on(core: int) -> int:
            return sum(core in cores for cores in affinities)

        share = sum(1 / ranks_on(core) for core in self.members[self.rank].cores)
        share += 1e-6  # or fractions that make a whole number could add up to just below it
        return min(share, core_quota() / len(affinities))

    def require_process_group(self) -> None:
        """FSDP and DeepSpeed need a group even in a plain single process. This one opens no port."""
        if not dist.is_initialized():
            backend = _group_backend(cuda=self.device.type == "cuda")
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            atexit.register(_destroy_groups)

    def shared(self, key: Hashable, create: Callable[[], T]) -> T:
        """A group or mesh that is created once per process. Every rank must ask in the same order."""
        made = _shared.setdefault(dist.group.WORLD, {})
        if key not in made:
            made[key] = create()
        return made[key]

    def side_group(self, purpose: str) -> Any:
        """A gloo group of all ranks, whose collectives don't mix with training's. None for a single rank."""
        if self.size == 1:
            return None
        return self.shared(purpose, lambda: dist.new_group(backend="gloo"))

    def store(self, purpose: str, own_connection: bool = False) -> Any:
        """Keys that this start's ranks share. A connection serves one call at a time, so a watcher needs its own."""
        if self.size == 1:
            return None
        store = default_store()
        if own_connection:
            store = self.shared("store", store.clone)
        return dist.PrefixStore(f"{purpose}/{self.token}", store)

    def channel(self) -> Channel:
        """For a background thread. Its tag is this start's own, so that it never meets a failed run's messages."""
        return Channel(self._control, self.rank, self.size, tag=1 + int(self.token[:7], 16))

    def start_sum(self, values: Sequence[float]) -> Message:
        """Start an all-reduce of `values`, without waiting for it."""
        if self.size == 1:
            return Message(values)
        start = partial(dist.all_reduce, group=self._control, async_op=True)
        passenger = self._passenger
        if passenger is None:
            return Message(values, start)
        self._passenger = None
        both = Message([*values, *passenger.values], start)
        passenger.seat = MessagePart(both, slice(len(values), None))
        return MessagePart(both, slice(len(values)))

    def broadcast_with_next_sum(self, values: Sequence[float]) -> Message:
        """Rank 0's `values`, at the cost of no message of their own: the other ranks add zeros to them."""
        if self.size == 1:
            return Message(values)
        assert self._passenger is None, "the last one has not been read"
        if not self.is_main:
            values = [0.0] * len(values)
        self._passenger = Passenger(values, lambda: self.start_sum([]))
        return self._passenger

    def start_broadcast(self, values: Sequence[float]) -> Message:
        """Rank 0's `values`. They go down a tree, where a sum goes round a ring of all ranks."""
        if self.size == 1:
            return Message(values)
        return Message(values, partial(dist.broadcast, src=0, group=self._control, async_op=True))

    def sum(self, values: Sequence[float]) -> list[float]:
        """The sums of `values` over all ranks."""
        return self.start_sum(values).result()

    def wait_for_all(self) -> None:
        """A barrier that only the watchdog ends. A collective would give up at torch's own timeout."""
        store = self.store("barrier")
        self._barriers += 1
        if not store:  # a single rank
            return
        arrived = store.add("arrived", 1)
        while arrived < self._barriers * self.size:
            self.heartbeat.check()
            time.sleep(0.05)
            arrived = store.add("arrived", 0)

    def all_gather_integers(self, *values: int) -> list[tuple[int, ...]]:
        """Every rank's `values`, on every rank. It takes one collective, where `all_gather` takes two."""
        if self.size == 1:
            return [values]
        table = torch.zeros(self.size, len(values), dtype=torch.int64, device="cpu")
        table[self.rank] = torch.tensor(values, device="cpu")
        dist.all_reduce(table, group=self._control)
        return [tuple(row) for row in table.tolist()]

    def all_gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._control)
        return values

    def gather_on_main(self, value: T) -> list[T]:
        """Every rank's `value` on rank 0, and an empty list elsewhere."""
        return self._channel.gather_on_main(value)

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0. Every rank gets its result, or raises its error."""
        if self.size == 1:
            return action()
        message: list[Any] = [[]]
        if self.is_main:
            message = [attempt(action)]
        dist.broadcast_object_list(message, src=0, group=self._control)
        return unpack(message[0])

    def broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        """Overwrite `tensors`, wherever they live, with rank 0's. They travel in bundles, as raw bytes."""
        if self.size == 1:
            return
        for bundle in _bundles(tensors):
            flat = torch.cat([_raw_bytes(tensor).to(self.device) for tensor in bundle])
            dist.broadcast(flat, src=0)
            if not self.is_main:
                parts = flat.split([tensor.nbytes for tensor in bundle])
                values = []
                for part, tensor in zip(parts, bundle, strict=True):
                    values.append(part.view(tensor.dtype).view(tensor.shape))
                foreach_copy_(bundle, values)


def _export_rank_variables() -> None:
    if "WORLD_SIZE" in os.environ:
        os.environ.update(rank_variables())
        return
    # Under srun or mpirun, nothing else describes the process group, which outlives a run.
    with lasting():
        os.environ.update(rank_variables())


def _group_backend(cuda: bool) -> str:
    if cuda:
        return "nccl"
    return "gloo"


def _raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    # A single element counts as contiguous whatever its stride.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _bundles(tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    bundles: list[list[torch.Tensor]] = []
    filled = _BROADCAST_BYTES
    for tensor in sorted(tensors, key=lambda tensor: -tensor.itemsize):  # keeps every tensor aligned
        if not tensor.numel():
            continue
        if filled + tensor.nbytes > _BROADCAST_BYTES:
            bundles.append([])
            filled = 0
        bundles[-1].append(tensor.detach())
        filled += tensor.nbytes
    return bundles


def _raise_torch_timeouts(limits: WatchdogConfig) -> timedelta:
    """torch's own timeouts name no rank, so they must come after the watchdog's, in groups that engines make too."""
    step_seconds = limits.seconds or 7 * _DAY_SECONDS
    longest = max(limits.startup_seconds, limits.save_seconds or 0, 3 * step_seconds)
    timeout = timedelta(seconds=min(longest, 20 * _DAY_SECONDS) + 600)
    vars(dist.distributed_c10d).update(default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)
    return timeout


def _destroy_groups() -> None:
    _shared.clear()
    if dist.is_initialized():
        dist.destroy_process_group()
