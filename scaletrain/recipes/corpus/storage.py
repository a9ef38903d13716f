"""The files of a tokenized corpus: writing them, and reading a range of one through a memory map."""

import mmap
import os
import weakref
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

import scaletrain as st
from scaletrain.recipes.corpus.encoding import Encoded, Kind

ROW = np.dtype([("start", "<i8"), ("length", "<i8"), ("first_trained", "<i4"), ("kind", "<i4")])
EXAMPLE = np.dtype([("start", "<i8"), ("length", "<i4")])
_ROWS_AT_ONCE = 2**16  # even, so that a pair's sides stay together
_WINDOWS_AT_ONCE = 2**18


class MappedArray:
    """An array in a file. A read maps only its own pages: those of a lasting map would add up in resident memory."""

    def __init__(self, path: Path, dtype: Any, offset: int = 0) -> None:
        self.path = path
        self.dtype = np.dtype(dtype)
        self._offset = offset
        self._descriptor = os.open(path, os.O_RDONLY)  # it keeps the data, even if the file is deleted meanwhile
        weakref.finalize(self, os.close, self._descriptor)
        self._size = (os.fstat(self._descriptor).st_size - offset) // self.dtype.itemsize

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedArray, (self.path, self.dtype, self._offset)

    def __len__(self) -> int:
        return self._size

    def read(self, start: int, count: int) -> np.ndarray:
        """Up to `count` elements from `start` on."""
        count = min(count, self._size - start)
        if count <= 0:
            return np.empty(0, self.dtype)
        first = self._offset + start * self.dtype.itemsize
        skipped = first % mmap.ALLOCATIONGRANULARITY
        length = skipped + count * self.dtype.itemsize
        with mmap.mmap(self._descriptor, length, access=mmap.ACCESS_READ, offset=first - skipped) as pages:
            return np.frombuffer(pages[skipped:], self.dtype)


def write_tokens(folder: Path, batches: Iterable[Encoded], dtype: str) -> None:
    """Writes all tokens end to end, a bit for each that says whether it is trained on, and a table of the rows."""
    written = 0
    row_start = 0
    spare_bits = np.zeros(0, bool)
    with (
        open(folder / "tokens", "wb") as tokens,
        open(folder / "trained", "wb") as trained,
        open(folder / "rows", "wb") as rows,
    ):
        for batch in batches:
            tokens.write(batch.tokens.astype(dtype).tobytes())
            bits = np.concatenate([spare_bits, batch.trained])
            whole = len(bits) // 8 * 8
            trained.write(np.packbits(bits[:whole]).tobytes())
            spare_bits = bits[whole:]
            table = []
            for end, first_trained, kind in batch.rows:
                table.append((row_start, written + end - row_start, first_trained, kind))
                row_start = written + end
            rows.write(np.array(table, ROW).tobytes())
            written += len(batch.tokens)
        trained.write(np.packbits(spare_bits).tobytes())


def write_examples(folder: Path, rows: MappedArray, max_length: int, paired: bool) -> dict[str, int]:
    """Writes each example's range of tokens, and returns the counts for the report."""
    counts: Counter[str] = Counter()
    sides = 1 + paired

    def either(flags: np.ndarray) -> Any:
        return flags.reshape(-1, sides).any(axis=1)

    with open(folder / "examples", "wb") as file:
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            block = rows.read(first, _ROWS_AT_ONCE)
            flows = (block["kind"] == Kind.TEXT) & (not paired)
            kept = np.where(flows, block["length"], np.minimum(block["length"], max_length))
            untrained = either(block["first_trained"] >= kept)
            chats = either(block["kind"] == Kind.CHAT)
            left_out = untrained & (chats | paired)
            windows = np.where(flows, -((1 - kept) // (max_length - 1)), 1).clip(min=0)
            windows[left_out.repeat(sides)] = 0
            ends = windows.cumsum()
            for start in range(0, ends[-1], _WINDOWS_AT_ONCE):
                numbers = np.arange(start, min(start + _WINDOWS_AT_ONCE, ends[-1]))
                owners = ends.searchsorted(numbers, "right")
                skipped = (numbers - (ends - windows)[owners]) * (max_length - 1)
                examples = np.empty(len(numbers), EXAMPLE)
                examples["start"] = block["start"][owners] + skipped
                examples["length"] = np.minimum(kept[owners] - skipped, max_length)
                file.write(examples.tobytes())
                counts["tokens"] += int(examples["length"].sum())
            counts["rows"] += len(chats)
            counts["chats"] += int(chats.sum())
            counts["cut"] += int(either(kept < block["length"]).sum())
            counts["untrained"] += int(untrained.sum())
            counts["left_out"] += int(either(windows == 0).sum())
            st.report_progress()
    return dict(counts)
