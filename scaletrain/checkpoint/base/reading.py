"""Reads the tensors that a checkpoint leaves out from its base model's files, and checks their fingerprints."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from scaletrain.checkpoint.base.kept_exports import kept_in
from scaletrain.checkpoint.base.quantization import rounded
from scaletrain.checkpoint.manifest import BaseTensor
from scaletrain.checkpoint.tensorfile import DTYPES
from scaletrain.checkpoint.weight_files import Tensors, open_file
from scaletrain.errors import UsageError

_IN_HUB_CACHE = re.compile(r"/models--(?P<name>[^/]+)/snapshots/(?P<revision>[0-9a-f]{40})/(?P<file>.+)$")
_WAYS_TO_NAME = (
    "name its place: in the model's `weights` to resume (the recipe's task_args.model), with --base for export and "
    "inspect, or with `base` for load_weights"
)


class BaseReader:
    """A fault of the base is a UsageError and never damage, so no checkpoint is set aside for it.

    Args:
        run_moved: Where the run was at the save, and where it is now. Its base may have moved with it.
    """

    def __init__(self, tensors: Mapping[str, BaseTensor], run_moved: tuple[Path, Path] | None = None) -> None:
        self._tensors = tensors
        self._run_moved = run_moved
        self._named: Path | None = None
        self._opened: dict[Path, Tensors] = {}
        self._last: tuple[str, torch.Tensor] | None = None

    def look_in(self, place: str | os.PathLike[str] | None) -> None:
        """Read from this file or folder, and not from where the base was at the save."""
        if place is not None:
            self._named = Path(place).expanduser()

    def read(self, key: str) -> torch.Tensor:
        tensor = self._tensors[key]
        values = torch.cat([part.reshape(-1) for part in self.parts(key)]).view(tensor.shape)
        if tensor.quantization:
            return rounded(values, tensor.quantization, tensor.transposed)
        return values.to(DTYPES[tensor.dtype])

    def parts(self, key: str) -> list[torch.Tensor]:
        """The base's tensors that make one of the checkpoint's, once they have matched its fingerprint."""
        tensor = self.located(key)
        parts = [self._open(Path(file))[name]() for file, name in tensor.parts]
        if sha256_of(parts) != tensor.sha256:
            raise other_base(self._tensors[key], tensor.parts[0][0])
        return parts

    def read_range(self, key: str, start: int, stop: int) -> torch.Tensor:
        """Only a whole tensor can be checked, so the last one is kept for its next range."""
        if self._last is None or self._last[0] != key:
            self._last = None  # frees it first
            self._last = key, self.read(key).view(-1)
        return self._last[1][start:stop]

    def located(self, key: str) -> BaseTensor:
        """The tensor's record, with the files that hold it now. No values are read."""
        tensor = self._tensors[key]
        parts = [[str(self._find(file, name)), name] for file, name in tensor.parts]
        return tensor.model_copy(update={"parts": parts})

    def read_part(self, key: str, start: int, stop: int) -> torch.Tensor:
        """The flattened elements from `start` to `stop`, unchecked, so that the rest need not be read."""
        tensor = self._tensors[key]
        ranges = []
        begin = 0
        for file, name in tensor.parts:
            part = self._open(Path(file))[name]().reshape(-1)
            ranges.append(part[max(start - begin, 0) : max(stop - begin, 0)])
            begin += len(part)
        return torch.cat(ranges).to(DTYPES[tensor.dtype])

    def is_at(self, file: Path) -> bool:
        """Whether the base is read from `file`, or was at the save."""
        recorded = [Path(name) for name in recorded_files(self._tensors)]
        places = [*recorded, *(place for name in recorded for place in self._candidates(name))]
        return file.resolve() in {place.resolve() for place in places}

    def is_copied_in(self, file: Path) -> bool:
        """Whether `file` has some of the base's tensors, and no other values under their names."""
        if not self._tensors:
            return False
        try:
            stored = self._open(file)
        except UsageError:  # it holds no weights
            return False
        found = [tensor for tensor in self._tensors.values() if all(name in stored for _, name in tensor.parts)]
        matches = (sha256_of(stored[name]() for _, name in tensor.parts) == tensor.sha256 for tensor in found)
        return bool(found) and all(matches)

    def _find(self, recorded: str, name: str) -> Path:
        candidates = self._candidates(Path(recorded))
        for file in candidates:
            if name in self._open(file):
                return file
        if self._named:
            raise UsageError(
                f"{self._named} is not the checkpoint's base model: it has no {name}. Name the file or folder that "
                f"holds what {recorded} held."
            )
        state = "is gone"
        if candidates:
            state = f"no longer has {name}"
        raise UsageError(
            f"The checkpoint leaves out its base model, and that model's file {recorded} {state}. "
            f"{_way_back(recorded)} {_WAYS_TO_NAME}."
        )

    def _candidates(self, recorded: Path) -> list[Path]:
        """The files that may hold what `recorded` held. A folder's may have been cut into other shards."""
        if self._named is None:
            places = [recorded]
            if not recorded.is_file():
                places = [*self._moved_with_the_run(recorded), *_in_this_hub_cache(recorded)]
        elif self._named.is_dir():
            places = [self._named / recorded.name, *sorted(self._named.glob("*.safetensors"))]
        else:
            places = [self._named]
        return [place for place in places if place.is_file()]

    def _moved_with_the_run(self, recorded: Path) -> list[Path]:
        if self._run_moved is None:
            return []
        before, now = self._run_moved
        return [Path(os.path.normpath(now / os.path.relpath(recorded, before)))]

    def _open(self, file: Path) -> Tensors:
        if file.suffix != ".safetensors" and file not in self._opened:
            self._opened.clear()  # what was read of a torch file stays in memory for as long as it is open
        if file not in self._opened:
            self._opened[file] = open_file(file)
        return self._opened[file]


def sha256_of(parts: Iterable[torch.Tensor]) -> str:
    """Of the tensors' bytes as their files hold them, so that neither backend nor precision plays a part."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def recorded_files(tensors: Mapping[str, BaseTensor]) -> list[str]:
    """Where the base was at the save."""
    return sorted({file for tensor in tensors.values() for file, _ in tensor.parts})


def other_base(expected: BaseTensor, found_in: str) -> UsageError:
    """The error for a tensor whose fingerprint is not the checkpoint's."""
    recorded, name = expected.parts[0]
    return UsageError(
        f"The base model has changed: {name} in {found_in} is not the one that the checkpoint was trained on, which "
        f"was read from {recorded}. {_way_back(recorded)} {_WAYS_TO_NAME}. To train on another base, export the "
        "adapter and start a new run."
    )


def is_in_hub_cache(file: Path) -> bool:
    return _IN_HUB_CACHE.search(file.as_posix()) is not None


def _way_back(recorded: str) -> str:
    kept = kept_in(Path(recorded).parent)
    if kept:
        return f"A later export has set the original aside, in {' or '.join(map(str, kept))}. To use it,"
    match = _IN_HUB_CACHE.search(recorded)
    if not match:
        return "Put the original back, or"
    name = match["name"].replace("--", "/")
    return f"`hf download {name} --revision {match['revision']}` fetches the original. If this error stays,"


def _in_this_hub_cache(recorded: Path) -> list[Path]:
    """The same revision of a hub model, on a machine whose cache lies elsewhere."""
    match = _IN_HUB_CACHE.search(recorded.as_posix())
    if not match:
        return []
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(match["name"].replace("--", "/"), match["file"], revision=match["revision"])
    if not isinstance(cached, str):
        return []
    return [Path(cached)]
