"""Reads any range of any tensor from a checkpoint, whatever layout wrote it, and checks every byte."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import torch

from scaletrain.checkpoint.base.reading import BaseReader
from scaletrain.checkpoint.disk import require_mounted
from scaletrain.checkpoint.manifest import MANIFEST, Manifest, Segment, decode_manifest
from scaletrain.checkpoint.tensorfile import DTYPES, DamagedError, TensorFile
from scaletrain.errors import explained
from scaletrain.pieces import Piece


class Checkpoint:
    """One checkpoint's folder, opened for reading. The manifest is read at once, and tensors on demand.

    `read` and `read_range` also give the tensors that the checkpoint leaves to its base model's files.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open(MANIFEST) as file:
            self.manifest: Manifest = decode_manifest(file.read())
        run_moved = None
        if self.manifest.origin:
            run_moved = Path(self.manifest.origin.folder), path.resolve().parent.parent
        self.base = BaseReader(self.manifest.base, run_moved)
        self._headers: dict[int, TensorFile] = {}

    def fill(self, pieces: Iterable[Piece]) -> None:
        """Overwrite each piece's view with the stored values."""
        requests = []
        staged = []
        for piece in pieces:
            view = piece.view.detach()
            if piece.columns:  # whole rows are read, so one tensor at a time
                view.copy_(piece.pick(self.read_range(piece.key, piece.start, piece.stop)))
                continue
            target = view
            if not view.is_contiguous():  # channels_last, say: files are in row-major order
                target = torch.empty(view.shape, dtype=view.dtype)
                staged.append((view, target))
            requests.append((piece.key, piece.start, target.view(-1)))
        self._read(requests)
        for view, values in staged:
            view.copy_(values)

    def read_range(self, key: str, start: int, stop: int) -> torch.Tensor:
        """The flattened elements from `start` to `stop` of one tensor."""
        if key in self.manifest.base:
            return self.base.read_range(key, start, stop)
        values = torch.empty(stop - start, dtype=DTYPES[self.manifest.tensors[key].dtype])
        self._read([(key, start, values)])
        return values

    def read(self, key: str) -> torch.Tensor:
        """One whole tensor, on the CPU."""
        if key in self.manifest.base:
            return self.base.read(key)
        stored = self.manifest.tensors[key]
        return self.read_range(key, 0, stored.numel).view(stored.shape)

    def check_files(self, share: int = 0, shares: int = 1) -> None:
        """Check the sizes and headers of one share of the files, including those that hold nothing needed."""
        for index in range(share, len(self.manifest.files), shares):
            with self._open(self.manifest.files[index].name) as file:
                self._header(index, file)

    def verify(self) -> None:
        """Check every byte of its own files."""
        self.check_files()
        everything = ((key, 0, tensor.numel) for key, tensor in self.manifest.tensors.items())
        for _ in self._runs(everything):
            pass

    def _read(self, requests: list[tuple[str, int, torch.Tensor]]) -> None:
        """For each (key, start, out), fill the flat tensor `out` with the stored elements from `start` on."""
        wanted = ((key, start, start + len(out)) for key, start, out in requests)
        for request, position, values in self._runs(wanted):
            _, start, out = requests[request]
            offset = position - start
            out[offset : offset + len(values)].copy_(values)

    def _runs(self, wanted: Iterable[tuple[str, int, int]]) -> Iterator[tuple[int, int, torch.Tensor]]:
        """The request's number, the position in its tensor and the values, for each run of elements."""
        for index, reads in plan_reads(self.manifest, wanted).items():
            with self._open(self.manifest.files[index].name) as file:
                header = self._header(index, file)
                for request, key, segment in reads:
                    dtype = DTYPES[self.manifest.tensors[key].dtype]
                    start_in_file = segment.start - segment.origin
                    stop_in_file = segment.stop - segment.origin
                    position = segment.start
                    for values in header.read(file, key, dtype, start_in_file, stop_in_file):
                        yield request, position, values
                        position += len(values)

    def _header(self, index: int, file: BinaryIO) -> TensorFile:
        if index not in self._headers:
            stored = self.manifest.files[index]
            self._headers[index] = TensorFile(file, stored.name, stored.bytes, stored.header_crc32)
        return self._headers[index]

    @contextmanager
    def _open(self, name: str) -> Iterator[BinaryIO]:
        # Only a missing file is damage. A permission or network error must not send a run back in time.
        with explained(f"read {self.path / name}"):
            try:
                file = (self.path / name).open("rb")
            except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
                require_mounted(self.path / name)
                raise DamagedError(f"{name} is missing") from None
            with file:
                yield file


def plan_reads(manifest: Manifest, wanted: Iterable[tuple[str, int, int]]) -> dict[int, list[tuple[int, str, Segment]]]:
    """The segments that cover each (key, start, stop), by file, so that each file is opened once."""
    by_file: dict[int, list[tuple[int, str, Segment]]] = defaultdict(list)
    for request, (key, start, stop) in enumerate(wanted):
        if start < stop:
            for segment in manifest.tensors[key].segments(start, stop):
                by_file[segment.file].append((request, key, segment))
    return by_file
