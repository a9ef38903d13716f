"""Writes an export's weight files, in safetensors or torch format, without holding a whole model in memory."""

import tempfile
import zipfile
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import torch

from scaletrain.checkpoint.manifest import StoredOptimizer
from scaletrain.checkpoint.nested_state import nest_state
from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.checkpoint.tensorfile import DTYPES, Entry, write_tensors
from scaletrain.checkpoint.values import decode_value
from scaletrain.checkpoint.weights.export_folder import MARK_KEY
from scaletrain.errors import UsageError
from scaletrain.pieces import tensor_key

_CHUNK = 2**22  # elements

Spool = Callable[[Entry], torch.Tensor]  # gives an entry's values as a tensor that is mapped from a temporary file


def cast_floats(name: str, values: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """Floating-point `values` in `dtype`, and others as they are. Refuses what would overflow fp16."""
    if dtype is None or not values.is_floating_point():
        return values
    cast = values.to(dtype)
    if dtype == torch.float16 and cast.isinf().any():
        overflowed = cast.isinf() & values.isfinite()
        if overflowed.any():
            raise UsageError(f"{name} has values too large for fp16. Export in bf16 or fp32.")
    return cast


def stored_entry(checkpoint: Checkpoint, name: str, key: str, dtype: torch.dtype | None) -> Entry:
    """An entry called `name` that reads the checkpoint's tensor `key`, cast to `dtype`."""
    stored = checkpoint.manifest.described(key)
    exported_dtype = DTYPES[stored.dtype]
    if dtype and exported_dtype.is_floating_point:
        exported_dtype = dtype

    def read(start: int, stop: int) -> torch.Tensor:
        return cast_floats(key, checkpoint.read_range(key, start, stop), dtype)

    return Entry(name, exported_dtype, tuple(stored.shape), read)


def in_memory_entry(name: str, values: torch.Tensor) -> Entry:
    flat = values.reshape(-1)
    return Entry(name, values.dtype, tuple(values.shape), lambda start, stop: flat[start:stop])


def computed_entry(name: str, dtype: torch.dtype, shape: tuple[int, ...], compute: Callable[[], torch.Tensor]) -> Entry:
    """Its values are computed when their first range is read, and dropped after their last."""
    held: list[torch.Tensor] = []

    def read(start: int, stop: int) -> torch.Tensor:
        if not held:
            held.append(compute().view(-1))
        values = held[0][start:stop]
        if stop == len(held[0]):
            held.clear()
        return values

    return Entry(name, dtype, shape, read)


def split_into_shards(entries: list[Entry], max_bytes: int) -> list[list[Entry]]:
    """Keeps their order. An entry larger than `max_bytes` gets a shard to itself."""
    shards: list[list[Entry]] = [[]]
    filled = 0
    for entry in entries:
        if shards[-1] and filled + entry.nbytes > max_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(entry)
        filled += entry.nbytes
    return shards


def write_safetensors(entries: list[Entry], notes: dict[str, str], path: Path, mark: str) -> None:
    write_tensors(path, entries, checksums=False, notes=notes | {MARK_KEY: mark})


def write_pt(build: Callable[[Spool], Any], path: Path, mark: str) -> None:
    """Save what `build` returns.

    torch.save wants every tensor at once, so they are mapped from files, which the system can page out.
    """
    with tempfile.TemporaryDirectory(prefix=".spool-", dir=path.parent) as scratch:
        numbers = count()

        def spool(entry: Entry) -> torch.Tensor:
            numel = entry.nbytes // entry.dtype.itemsize
            if not numel:
                return torch.empty(entry.shape, dtype=entry.dtype)
            file = Path(scratch, str(next(numbers)))
            with file.open("wb") as writer:
                for start in range(0, numel, _CHUNK):
                    chunk = entry.read(start, min(start + _CHUNK, numel))
                    writer.write(chunk.view(torch.uint8).numpy().data)
            return torch.from_file(str(file), shared=True, size=numel, dtype=entry.dtype).view(entry.shape)

        content = build(spool)
        with path.open("wb") as writer:
            torch.save(content, writer)
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = mark.encode()


def optimizer_state_dict(checkpoint: Checkpoint, optimizer: StoredOptimizer, spool: Spool) -> dict[str, Any]:
    """A stored optimizer, in the form of torch's `Optimizer.state_dict()`."""
    slots = checkpoint.manifest.slots()
    counters = checkpoint.manifest.counters
    state = {}
    groups = []
    numbers = count()
    for group in optimizer.groups:
        indices = [next(numbers) for _ in group.parameters]
        names = [key.partition("/")[2] for key in group.parameters]
        settings = decode_value(group.settings, checkpoint.read)
        groups.append(settings | {"params": indices, "param_names": names})
        for index, key in zip(indices, group.parameters, strict=True):
            parameter_state: dict[str, Any] = dict(counters.get(key, {}))
            for slot in slots.get(key, []):
                parameter_state[slot] = spool(stored_entry(checkpoint, slot, tensor_key(key, slot), None))
            parameter_state = nest_state(parameter_state)
            for slot in parameter_state.keys() & counters.get(key, {}).keys():
                parameter_state[slot] = torch.tensor(float(parameter_state[slot]))
            if parameter_state:
                state[index] = parameter_state
    return {"state": state, "param_groups": groups}
