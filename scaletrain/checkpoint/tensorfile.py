"""safetensors files, streamed a block at a time and with a checksum for each block.

The safetensors library wants every tensor in host memory to write a file, and can't check what it reads.
"""

import json
import math
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch

from scaletrain.errors import ScaletrainError, UsageError

BLOCK_BYTES = 2**20
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_STAGING_BYTES = 64 * BLOCK_BYTES
_CHECKSUM_DIGITS = 8  # of a block's CRC-32, in hexadecimal


class DamagedError(ScaletrainError):
    """A checkpoint is not what was written."""


@dataclass(frozen=True)
class Entry:
    """A tensor to be written. Its values are asked for a range at a time, so it need never be in memory whole."""

    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[int, int], torch.Tensor]  # the flattened elements from a start to a stop

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def dtype_code(dtype: torch.dtype, key: str) -> str:
    """safetensors' name for `dtype`. `key` names the tensor in the error."""
    if dtype not in _CODES:
        raise UsageError(f"{key} has the dtype {dtype}, which safetensors can't store. Convert it.")
    return _CODES[dtype]


def write_tensors(path: Path, entries: Sequence[Entry], checksums: bool, notes: Mapping[str, str] | None = None) -> int:
    """Write and sync the file, with `notes` in its metadata. Returns the CRC-32 of its header."""
    entries = sorted(entries, key=lambda entry: -entry.dtype.itemsize)  # keeps every tensor aligned
    metadata = {"format": "pt", **(notes or {})}
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for entry in entries:
        start = end
        end = start + entry.nbytes
        code = dtype_code(entry.dtype, entry.key)
        header[entry.key] = {"dtype": code, "shape": entry.shape, "data_offsets": [start, end]}
        if checksums:
            # Zeros hold the checksums' place, so that the final header is as long as this one.
            blocks = math.ceil(entry.nbytes / BLOCK_BYTES)
            metadata[f"crc32:{entry.key}"] = "0" * (_CHECKSUM_DIGITS * blocks)
    with path.open("wb") as file:
        file.write(_encode(header))
        for entry in entries:
            sums = []
            for block in _blocks(entry):
                file.write(block)
                if checksums:
                    sums.append(_checksum(block))
            if checksums:
                metadata[f"crc32:{entry.key}"] = "".join(sums)
        file.seek(0)
        encoded = _encode(header)
        file.write(encoded)
        file.flush()
        os.fsync(file.fileno())
    return zlib.crc32(encoded)


def _checksum(block: memoryview) -> str:
    return f"{zlib.crc32(block):08x}"


def _encode(header: dict[str, Any]) -> bytes:
    """The header's length, and then its JSON, padded to a multiple of 8 bytes."""
    text = json.dumps(header, separators=(",", ":")).encode()
    text = text.ljust(math.ceil(len(text) / 8) * 8)
    return len(text).to_bytes(8, "little") + text


def _blocks(entry: Entry) -> Iterator[memoryview]:
    numel = math.prod(entry.shape)
    stride = _STAGING_BYTES // entry.dtype.itemsize
    for start in range(0, numel, stride):
        stop = min(start + stride, numel)
        chunk = entry.read(start, stop).to("cpu", entry.dtype).contiguous()
        raw = _bytes_of(chunk)
        for offset in range(0, len(raw), BLOCK_BYTES):
            yield raw[offset : offset + BLOCK_BYTES]


def _bytes_of(flat: torch.Tensor) -> memoryview:
    """The tensor's own memory, not a copy."""
    # A single element counts as contiguous whatever its stride.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


class TensorFile:
    """The checked header of one of a checkpoint's files."""

    def __init__(self, file: BinaryIO, name: str, size: int, header_crc: int) -> None:
        self._name = name
        actual = os.fstat(file.fileno()).st_size
        if actual != size:
            raise DamagedError(f"{name} has {actual:,} bytes instead of {size:,}")
        prefix = file.read(8)
        length = int.from_bytes(prefix, "little")
        if length > size:
            raise DamagedError(f"the header of {name} fails its checksum")
        text = file.read(length)
        if zlib.crc32(text, zlib.crc32(prefix)) != header_crc:
            raise DamagedError(f"the header of {name} fails its checksum")
        self._entries: dict[str, tuple[int, int, str]] = {}  # by key: the offset, the elements, the checksums
        try:
            header = json.loads(text)
            metadata = header.pop("__metadata__")
            for key, spec in header.items():
                offset = 8 + length + int(spec["data_offsets"][0])
                numel = int(spec["shape"][0])
                self._entries[key] = (offset, numel, metadata[f"crc32:{key}"])
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise DamagedError(f"the header of {name} is malformed") from error

    def read(self, file: BinaryIO, key: str, dtype: torch.dtype, start: int, stop: int) -> Iterator[torch.Tensor]:
        """Elements `start` to `stop` of the entry `key`, in checked runs. Each is valid until the next is read."""
        offset, numel, sums = self._entries.get(key, (0, 0, ""))
        if stop > numel or offset < 0:
            raise DamagedError(f"{self._name} lacks part of {key}")
        per_block = BLOCK_BYTES // dtype.itemsize
        scratch = torch.empty(min(numel, per_block), dtype=dtype)
        for block in range(start // per_block, math.ceil(stop / per_block)):
            first = block * per_block
            raw = _bytes_of(scratch[: numel - first])
            file.seek(offset + block * BLOCK_BYTES)
            complete = file.readinto(raw) == len(raw)  # type: ignore[attr-defined]
            expected = sums[_CHECKSUM_DIGITS * block : _CHECKSUM_DIGITS * (block + 1)]
            if not complete or _checksum(raw) != expected:
                raise DamagedError(f"{key} in {self._name} fails its checksum")
            yield scratch[max(start - first, 0) : stop - first]
