"""Reads single tensors from a safetensors or torch file, without running code from it, and notes which were read."""

import argparse
import io
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from scaletrain.errors import UsageError
from scaletrain.torch_internals import EXTRA_STATE_KEY

Tensors = dict[str, Callable[[], Any]]  # read on demand; only a module's extra state may be other than a tensor


class Read(NamedTuple):
    """A tensor that was read from a file."""

    file: Path
    name: str
    numel: int


_reads: ContextVar[list[Read] | None] = ContextVar("reads", default=None)


@contextmanager
def noting_reads() -> Iterator[list[Read]]:
    """A list that gets every read made inside, under whatever renaming, conversion or `weights` function."""
    reads: list[Read] = []
    token = _reads.set(reads)
    try:
        yield reads
    finally:
        _reads.reset(token)


def is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2] == EXTRA_STATE_KEY


def open_file(path: Path) -> Tensors:
    """All tensors of a safetensors or torch file, under the names that a `Read` has."""
    if path.suffix.lower() == ".safetensors":
        return open_safetensors(path)
    return tensors_in(path, load_torch_file(path))


def open_safetensors(path: Path) -> Tensors:
    try:
        file = safe_open(str(path), "pt")
    except (SafetensorError, OSError) as error:
        raise UsageError(f"{path} is not a readable safetensors file ({error}). Was it copied whole?") from None
    return {name: partial(_mapped, path, name) for name in file.keys()}  # noqa: SIM118


def _mapped(path: Path, name: str) -> torch.Tensor:
    """Opened for each tensor, since every page that was read stays in memory for as long as the file is mapped."""
    with safe_open(str(path), "pt") as file:
        return _noted(path, name, file.get_tensor(name))


def _noted(path: Path, name: str, value: Any) -> Any:
    reads = _reads.get()
    if reads is not None and isinstance(value, torch.Tensor):
        reads.append(Read(path, name, value.numel()))
    return value


def tensors_in(path: Path, content: Any, prefix: str = "") -> Tensors:
    """Those in the `content` of a torch file. Names are dotted, so that a prefix picks one entry of a nested dict."""
    name = prefix.removesuffix(".")
    if prefix and (isinstance(content, torch.Tensor) or is_extra_state(name)):
        return {name: partial(_noted, path, name, content)}
    if not isinstance(content, Mapping) or prefix.count(".") > 64:
        return {}
    tensors: Tensors = {}
    for key, value in content.items():
        tensors |= tensors_in(path, value, f"{prefix}{key}.")
    return tensors


def load_torch_file(path: Path, also_allowed: Sequence[Any] = (), content: bytes | None = None) -> Any:
    """`also_allowed` adds to torch's allow-list. `content` is a part of the file, to be read in its place."""
    try:
        # Leaving the context removes its entries, even those that the caller had added.
        present = set(torch.serialization.get_safe_globals())
        added = [entry for entry in (*_plain_data(), *also_allowed) if entry not in present]
        with torch.serialization.safe_globals(added):
            if content is not None:
                return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        match = re.search(r"(?:GLOBAL |but got <class ')([\w.]+)", str(error))
        if match:
            raise _needs_code(path, match[1]) from None
        if f"Unsupported operand {ord(pickle.FRAME)}" in str(error):
            raise UsageError(
                f"{path} was written with pickle protocol 4 or later, which torch can't open with weights_only. "
                "If you trust the file, load it yourself and save it with torch.save's default protocol."
            ) from None
        raise UsageError(
            f"{path} is not a readable torch file ({type(error).__name__}). Was it copied whole?"
        ) from None


def _needs_code(path: Path, name: str) -> UsageError:
    return UsageError(
        f"{path} holds a Python object ({name}), and opening it could run code. "
        "If you trust the file, load it yourself and save it without that object."
    )


def _plain_data() -> list[Any]:
    """What training scripts save beside their weights, and what runs no code: NumPy's numbers, and parsed arguments."""
    array: Any = np.zeros(1).__reduce__()[0]
    scalar: Any = np.float64(0).__reduce__()[0]
    allowed: list[Any] = [argparse.Namespace, np.ndarray, np.dtype]
    allowed += {type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDU"}
    for home in ("numpy.core.multiarray", "numpy._core.multiarray"):  # NumPy 1 and 2
        allowed += [(array, f"{home}._reconstruct"), (scalar, f"{home}.scalar")]
    # A pickled generator is of no use here, so it is read as nothing.
    generators = [f"_pickle.__{kind}_ctor" for kind in ("generator", "bit_generator", "randomstate")]
    generators += ["bit_generator.SeedSequence", "bit_generator.__pyx_unpickle_SeedSequence"]
    generators += ["_pcg64.PCG64", "_pcg64.PCG64DXSM", "_mt19937.MT19937", "_philox.Philox", "_sfc64.SFC64"]
    return allowed + [(Skipped, f"numpy.random.{name}") for name in generators]


class Skipped:
    """Stands in for a pickled object, and keeps nothing of it."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass
