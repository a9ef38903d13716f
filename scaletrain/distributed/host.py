"""What a rank needs of its host: open files, threads, and memory that a GPU can reach and a fork leaves alone."""

import ctypes
import mmap
import resource
import sys
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from scaletrain.distributed.device import pins_memory

_OPEN_FILES = 2**20
_DYING_SECONDS = 60.0


class MemoryKills:
    """Whether the kernel has lately killed a process for memory. SIGKILL itself doesn't say who sent it."""

    def __init__(self) -> None:
        self._newer = oom_kills()
        self._older = self._newer
        self._noted_at = time.monotonic()

    def note(self) -> None:
        """Call this now and then. A large process takes a while to die, but old kills must not count for ever."""
        if time.monotonic() - self._noted_at > _DYING_SECONDS:
            self._older = self._newer
            self._newer = oom_kills()
            self._noted_at = time.monotonic()

    def possible(self) -> bool:
        """Whether the OOM killer has struck lately, or the system doesn't say."""
        return self._older is None or oom_kills() != self._older


def oom_kills() -> int | None:
    """Since the host started, in all of its control groups. None where the system doesn't say."""
    try:
        counters = dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())
        return int(counters["oom_kill"])
    except (OSError, KeyError, ValueError):
        return None


def raise_open_file_limit() -> None:
    """Each gloo group takes a socket for every other rank, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES
    if hard != resource.RLIM_INFINITY:
        wanted = min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError):  # macOS allows less than its hard limit says
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Let torch's CPU kernels use at least `count` threads."""
    before = torch.get_num_threads()
    if count <= before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def host_memory(size: int, device: torch.device) -> torch.Tensor:
    """Exactly `size` bytes that `device` can copy to at full speed: pinned, or at least with their pages in place."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        pages.madvise(mmap.MADV_DONTFORK)
        with suppress(OSError):  # a kernel without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
    buffer = memoryview(pages)
    memory = torch.frombuffer(buffer, dtype=torch.uint8).zero_()
    if pins_memory(device):
        # torch's own pinned memory comes in powers of two, and is never given back.
        with torch.cuda.device(device):  # a new thread would otherwise start CUDA on the first GPU
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), size, 0))
        finalizer = weakref.finalize(buffer, _unpin, pages, memory.data_ptr(), device)
        finalizer.atexit = False
    return memory


def _unpin(pages: mmap.mmap, address: int, device: torch.device) -> None:
    """Holding `pages` keeps them mapped until now."""
    if torch.cuda.is_initialized():  # which it isn't in a forked child
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(address)


@contextmanager
def left_out_of_forks(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Processes that are forked meanwhile don't get `tensors`.

    A child would keep the old values of every page that its parent goes on to change: a second copy of them all.
    """
    if sys.platform != "linux":
        yield
        return
    spans = {_whole_pages(tensor) for tensor in tensors if _is_pageable(tensor)}
    _advise(spans, mmap.MADV_DONTFORK)
    try:
        yield
    finally:
        _advise(spans, mmap.MADV_DOFORK)


def _is_pageable(tensor: torch.Tensor) -> bool:
    """CUDA keeps pinned pages from children by itself."""
    if not tensor.is_cpu or tensor.is_sparse:
        return False
    return not (torch.cuda.is_initialized() and tensor.is_pinned())


def _whole_pages(tensor: torch.Tensor) -> tuple[int, int]:
    """The start and end of the pages that hold nothing but the tensor's storage."""
    storage = tensor.untyped_storage()
    start = storage.data_ptr()
    end = start + storage.nbytes()
    bytes_to_next_page = -start % mmap.PAGESIZE
    bytes_in_last_page = end % mmap.PAGESIZE
    return start + bytes_to_next_page, end - bytes_in_last_page


def _advise(spans: Iterable[tuple[int, int]], advice: int) -> None:
    libc = ctypes.CDLL(None)
    for start, end in spans:
        if start < end:
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)
