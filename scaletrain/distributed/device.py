"""What differs between a GPU and a CPU: mixed precision, kernel settings, copies, cores and memory."""

import ctypes
import gc
import math
import os
import platform
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.utils.deterministic

from scaletrain.errors import UsageError
from scaletrain.torch_internals import cpu_has_native_bf16

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_PEAK_TFLOPS = {"H100 PCIe": 756, "H[12]00 NVL": 835, "G?H[12]00": 989, "A100": 312, "V100-SXM2": 125, "T4": 65}
_M_TRIM_THRESHOLD = -1  # parameters of glibc's mallopt
_M_MMAP_THRESHOLD = -3


def resolve_precision(precision: str, device: torch.device) -> str:
    """The key of DTYPES that the config's `precision` means on `device`."""
    if precision == "auto":
        if _native_bf16(device):
            return "bf16"
        if device.type == "cuda":
            return "fp16"
        return "fp32"
    if precision == "bf16" and device.type == "cuda" and not _native_bf16(device):
        raise UsageError(f'precision: {device_name(device)} has no bf16. Use "fp16" or "auto".')
    return precision


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Mixed precision in `dtype`. For fp32, it switches off an autocast that the caller is in."""
    if dtype != torch.float32:
        # The cache would keep a whole copy of each sharded weight, and reuse a cast made under no_grad.
        return torch.autocast(device.type, dtype, cache_enabled=False)
    if torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


@contextmanager
def kernel_settings(tf32: bool | None, cudnn_benchmark: bool | None, deterministic: bool | None) -> Iterator[None]:
    """Set torch's global switches for the length of a run. None leaves one as the process has it."""
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as stack:

        def switch(owner: Any, name: str, value: Any) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if tf32 is not None:
            # Writing `allow_tf32` sets the newer `fp32_precision` too, but reading it raises where they disagree.
            matmul = torch.backends.cuda.matmul
            stack.callback(setattr, matmul, "allow_tf32", matmul.fp32_precision == "tf32")
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.conv.fp32_precision == "tf32")
            matmul.allow_tf32 = tf32
            cudnn.allow_tf32 = tf32
        if cudnn_benchmark is not None:
            switch(cudnn, "benchmark", cudnn_benchmark)
        if deterministic is not None:
            before = torch.are_deterministic_algorithms_enabled()
            warns = torch.is_deterministic_algorithms_warn_only_enabled()
            stack.callback(torch.use_deterministic_algorithms, before, warn_only=warns)
            torch.use_deterministic_algorithms(deterministic)
            switch(cudnn, "deterministic", deterministic)
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            switch(cudnn, "benchmark", False)  # its choice of kernels depends on timing
            # Filling would touch all of a model that is built without values.
            switch(torch.utils.deterministic, "fill_uninitialized_memory", False)
        yield


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return "CPU"


def identity(device: torch.device) -> str:
    """Equal for two ranks that NCCL would find on the same GPU. Empty for a CPU."""
    if device.type != "cuda":
        return ""
    host = os.environ.get("NCCL_HOSTID", socket.gethostname())
    return f"{host} {torch.cuda.get_device_properties(device).uuid}"


def pins_memory(device: torch.device) -> bool:
    """Whether copies to and from `device` gain from pinned host memory."""
    return device.type == "cuda"


def copy_aside(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], device: torch.device) -> None:
    """Copy each (target, source) without holding up the device's other work. The sources must be complete."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stream = torch.cuda.Stream(device)
            stack.enter_context(torch.cuda.stream(stream))
            stack.callback(stream.synchronize)
        for target, source in pairs:
            target.copy_(source, non_blocking=True)


def upload(tensor: torch.Tensor, device: torch.device, layout: torch.memory_format) -> torch.Tensor:
    """A copy on `device`. On a GPU it has a stream of its own, and so runs beside the last micro-batch's backward."""
    if device.type != "cuda" or tensor.is_cuda:
        return tensor.to(device, copy=True, memory_format=layout)
    side_stream = _upload_stream(device)
    with torch.cuda.stream(side_stream):
        copy = tensor.to(device, non_blocking=True)
    main_stream = torch.cuda.current_stream(device)
    main_stream.wait_stream(side_stream)
    copy.record_stream(main_stream)
    return copy.to(memory_format=layout)


@cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """The maker's figure for dense 16-bit matrix products."""
    name = device_name(device)
    if dtype == torch.float32 or re.search(r"\b(MIG|GRID)\b", name):  # those have only a slice of the card
        return None
    for model, tera in _PEAK_TFLOPS.items():
        if re.search(rf"\b{model}\b", name):  # an A1000 is no A100
            return 1e12 * tera
    return None


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def is_busy(device: torch.device) -> bool:
    """Whether the device has work that it hasn't finished. Any thread may ask."""
    try:
        return device.type == "cuda" and not torch.cuda.default_stream(device).query()
    except RuntimeError:  # after a fault on the device, which the training thread reports
        return False


def release_memory() -> None:
    """Engines and their hooks refer to each other, so only the collector frees them, and it ignores a GPU's memory."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def affinity() -> frozenset[int]:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """How many cores this process can keep busy, by its affinity and its cgroup's quota."""
    return int(max(1, min(len(affinity()), core_quota())))


def core_quota(cgroups: Path = Path("/sys/fs/cgroup")) -> float:
    """The cgroup's CPU limit, in cores. A container sees all of its machine's cores, whatever its limit."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            text = " ".join((cgroups / name).read_text() for name in files)
            quota, period = map(int, text.split())
            if quota <= 0:
                return math.inf
            return quota / period
    return math.inf


def default_workers(device: torch.device, cores: float) -> int:
    """Loader processes for a rank with so many `cores`: up to four, from those that training itself leaves free."""
    busy = 1
    if device.type != "cuda":
        busy = torch.get_num_threads()
    return max(0, min(4, int(cores) - busy))


def free_memory(device: torch.device, ranks_here: int) -> int:
    """The bytes that this rank can still allocate. The `ranks_here` ranks on a host share its RAM."""
    if device.type != "cuda":
        return psutil.virtual_memory().available // ranks_here
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free, _ = torch.cuda.mem_get_info(device)
    return free + cached


def capacity(device: torch.device, ranks_here: int) -> int:
    """The memory that this rank can hope for."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits) // ranks_here


def return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB, and gathered weights leave its heap full of holes."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**24)
        trim_heap()


def trim_heap() -> None:
    """Give the holes in glibc's heap back to the system, once."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory(device: torch.device) -> int | None:
    """The most bytes allocated on a GPU since the last reset. None for a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return None


def _native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return cpu_has_native_bf16()
