"""manifest.json: what a checkpoint holds and where. docs/checkpoint-format.md is the specification."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from scaletrain.checkpoint.tensorfile import DTYPES, DamagedError
from scaletrain.errors import UsageError
from scaletrain.pieces import EMA, tensor_key

MANIFEST = "manifest.json"
FORMAT_VERSION = 1
NAME_PATTERN = r"^\w[\w.-]*$"  # of models and optimizers; a model's name becomes a folder on export
FILE_PATTERN = r"^rank-\d{5,}\.safetensors$"

_OPENING = b'{"sha256":"'
_BODY_AT = len(_OPENING) + 64

Count = Annotated[int, Field(ge=0)]
Name = Annotated[str, Field(pattern=NAME_PATTERN)]


class Segment(NamedTuple):
    """Elements `start` to `stop` of a tensor, in a file whose entry begins at the tensor's element `origin`."""

    file: int
    origin: int
    start: int
    stop: int


class Record(BaseModel):
    model_config = ConfigDict(strict=True)


class StoredFile(Record):
    name: Annotated[str, Field(pattern=FILE_PATTERN)]
    bytes: Count
    header_crc32: Count


class StoredTensor(Record):
    dtype: str
    shape: list[Count]
    # Each is [length, repeat, file]: the next `repeat` ranges of `length` elements lie in consecutive files.
    ranges: list[Annotated[list[Count], Field(min_length=3, max_length=3)]]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * DTYPES[self.dtype].itemsize

    def segments(self, start: int, stop: int) -> Iterator[Segment]:
        begin = 0
        for length, repeat, file in self.ranges:
            for turn in range(max(0, (start - begin) // length), min(repeat, -(-(stop - begin) // length))):
                origin = begin + turn * length
                yield Segment(file + turn, origin, max(start, origin), min(stop, origin + length))
            begin += length * repeat


class StoredModel(Record):
    tensors: dict[str, str]  # from each name in the module's state dict to its key; tied names share a key
    transformers: dict[Literal["config.json", "generation_config.json"], str] = {}
    files: dict[Name, str] = {}  # from a file's name to the key of its bytes


class StoredGroup(Record):
    parameters: list[str]
    settings: Any  # encoded values


class StoredOptimizer(Record):
    type: str
    groups: list[StoredGroup]
    loss_scale: Annotated[float, Field(gt=0)] | None
    updates_at_this_scale: Count
    skips_in_a_row: Count
    overflows: Count = 0


class StoredData(Record):
    size: Count | None  # None for a stream
    epoch: Count
    offset: Count
    seed: Count
    places: Any = None  # encoded values: where a stream stands, or each rank's


class Layout(Record):
    backend: str
    ranks: Count
    precision: str
    micro_batch_size: Count


class Origin(Record):
    """The start of a run that wrote a checkpoint: what it descends from, where it ran, and what it asked to keep."""

    start: str
    ancestors: dict[str, Count]  # by earlier start, the last of its steps that this one descends from
    abandoned: dict[str, Count]  # by earlier start, its last step, if the run has gone back from that
    folder: str
    inode: Count  # of the folder: a rename keeps it, and a copy doesn't
    task: str
    fingerprint: str | None
    resume_from: str | None
    keep: Count | None
    pinned: list[Count]


class Progress(Record):
    """Everything in a manifest that is known before the tensors are written."""

    run_id: str
    step: Count
    first_seed: Count
    milestone: bool
    saved_at: str
    layout: Layout
    libraries: dict[str, str]
    config: dict[str, Any]
    data: StoredData
    models: dict[Name, StoredModel]
    optimizers: dict[Name, StoredOptimizer]
    task_state: Any  # encoded values
    module_state: Any  # encoded values: each module's get_extra_state()
    loop_state: Any = None  # encoded values: early stopping, the best step, plateaus, totals and running means
    origin: Origin | None = None


class Manifest(Progress):
    counters: dict[str, dict[str, int | float]]  # by parameter, such as Adam's "step"
    files: list[StoredFile]
    tensors: dict[str, StoredTensor]

    @model_validator(mode="after")
    def _check(self) -> Manifest:
        for key, tensor in self.tensors.items():
            if tensor.dtype not in DTYPES:
                raise ValueError(f"{key} has the unknown dtype {tensor.dtype!r}")
            if any(
                not length or not repeat or file + repeat > len(self.files) for length, repeat, file in tensor.ranges
            ):
                raise ValueError(f"{key} has an empty range, or one in a file that is not listed")
            if sum(length * repeat for length, repeat, _ in tensor.ranges) != tensor.numel:
                raise ValueError(f"the ranges of {key} don't add up to its shape")
        if sum(tensor.nbytes for tensor in self.tensors.values()) > self.nbytes:
            raise ValueError("the tensors are larger than the files")
        named = {key for model in self.models.values() for key in (*model.tensors.values(), *model.files.values())}
        named.update(key for stored in self.optimizers.values() for group in stored.groups for key in group.parameters)
        if absent := named - set(self.tensors):
            raise ValueError(f"{min(absent)} is named but not stored")
        if self.data.size is not None and self.data.offset > self.data.size:
            raise ValueError("the data position is past the end")
        return self

    @property
    def nbytes(self) -> int:
        return sum(file.bytes for file in self.files)

    def slots(self) -> dict[str, list[str]]:
        """The optimizer tensors that each parameter has."""
        values = {key for model in self.models.values() for key in model.tensors.values()}
        slots: dict[str, list[str]] = {}
        for key in self.tensors:
            name, _, slot = key.rpartition("@")
            if key not in values and name in values and slot != EMA:
                slots.setdefault(name, []).append(slot)
        return slots

    def weights(self, model: str, ema: bool) -> dict[str, str]:
        """The key of each name in a model's state dict. With `ema`, that of its average, where it has one."""
        keys = self.models[model].tensors
        if ema and not any(key.endswith(f"@{EMA}") for key in self.tensors):
            raise UsageError("The checkpoint holds no EMA of the weights. Train with `ema` in the config.")
        averages = {key: mean for key in keys.values() if ema and (mean := tensor_key(key, EMA)) in self.tensors}
        return {name: averages.get(key, key) for name, key in keys.items()}

    def encode(self) -> bytes:
        content = {"format": "scaletrain", "version": FORMAT_VERSION, **self.model_dump()}
        return seal(content)


def seal(content: dict[str, Any]) -> bytes:
    body = b'",' + json.dumps(content, separators=(",", ":")).encode()[1:]
    return _OPENING + hashlib.sha256(body).hexdigest().encode() + body


def decode_manifest(raw: bytes) -> Manifest:
    if raw[:_BODY_AT] != _OPENING + hashlib.sha256(raw[_BODY_AT:]).hexdigest().encode():
        raise DamagedError(f"{MANIFEST} fails its checksum")
    try:
        content = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{MANIFEST} is not JSON") from error
    version = content.get("version")
    if content.get("format") != "scaletrain" or type(version) is not int or version < 1:
        raise DamagedError(f"{MANIFEST} names no known format")
    if version > FORMAT_VERSION:
        raise UsageError(
            f"The checkpoint has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade scaletrain."
        )
    try:
        return Manifest.model_validate(content)
    except ValidationError as error:
        fault = error.errors()[0]
        raise DamagedError(f"{MANIFEST} is malformed: {'.'.join(map(str, fault['loc']))} {fault['msg']}") from None


def pack_ranges(key: str, held: Iterable[tuple[int, int, int]], numel: int) -> list[list[int]]:
    """Run-length encode the (start, length, file) ranges of a tensor, which must cover it exactly once."""
    runs: list[list[int]] = []
    covered = 0
    for start, length, file in sorted(held):
        if start != covered:
            break
        covered += length
        if runs and runs[-1][0] == length and runs[-1][1] + runs[-1][2] == file:
            runs[-1][1] += 1
        else:
            runs.append([length, 1, file])
    else:
        if covered == numel:
            return runs
    raise UsageError(
        f"The ranks' pieces of {key} don't fit together at element {covered:,}, so it can't be saved. "
        "Every rank must have the same parameters, buffers and optimizer state."
    )
