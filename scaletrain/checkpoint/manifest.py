"""manifest.json: what a checkpoint holds and where. docs/checkpoint-format.md is the specification."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)

from scaletrain.checkpoint.tensorfile import DTYPES, DamagedError
from scaletrain.config.sections.parallel import ranks_in_words
from scaletrain.errors import UsageError
from scaletrain.pieces import EMA, tensor_key

MANIFEST = "manifest.json"
FORMAT_VERSION = 2  # a checkpoint without a base is written as version 1, which every release reads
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
    """A part of the manifest. It is validated strictly: no value is converted to fit its field."""

    model_config = ConfigDict(strict=True)


class StoredFile(Record):
    """One rank's safetensors file, with what it takes to notice that it was cut short or replaced."""

    name: Annotated[str, Field(pattern=FILE_PATTERN)]
    bytes: Count
    header_crc32: Count


class Described(Record):
    """A whole tensor's dtype and shape."""

    dtype: str
    shape: list[Count]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * DTYPES[self.dtype].itemsize


class BaseTensor(Described):
    """A tensor that the checkpoint leaves out, since the files of its base model hold it."""

    # Each is [file, name]. The tensor is those of the base, flattened and laid end to end, as experts are stacked.
    parts: Annotated[list[Annotated[list[str], Field(min_length=2, max_length=2)]], Field(min_length=1)]
    sha256: str  # of the parts' bytes
    quantization: Literal["nf4", "8bit"] | None = None  # the values are then what is left of them after that
    transposed: bool = False  # whether it is the transpose that is quantized


class StoredTensor(Described):
    """A tensor in the checkpoint's own files, and which of those hold which of its flattened elements."""

    # Each is [length, repeat, file]: the next `repeat` ranges of `length` elements lie in consecutive files.
    ranges: list[Annotated[list[Count], Field(min_length=3, max_length=3)]]

    def segments(self, start: int, stop: int) -> Iterator[Segment]:
        """Where the elements from `start` to `stop` are stored, in order."""
        begin = 0
        for length, repeat, file in self.ranges:
            first_turn = max(0, (start - begin) // length)
            end_turn = min(repeat, math.ceil((stop - begin) / length))
            for turn in range(first_turn, end_turn):
                origin = begin + turn * length
                yield Segment(file + turn, origin, max(start, origin), min(stop, origin + length))
            begin += length * repeat


class StoredModel(Record):
    """A model's state dict and accompanying files, as keys of stored tensors."""

    tensors: dict[str, str]  # from each name in the module's state dict to its key; tied names share a key
    transformers: dict[Literal["config.json", "generation_config.json"], str] = {}
    files: dict[Name, str] = {}  # from a file's name to the key of its bytes


class StoredGroup(Record):
    """One parameter group of an optimizer."""

    parameters: list[str]
    settings: Any  # encoded values


class StoredOptimizer(Record):
    """An optimizer's parameter groups, and the state of its loss scaling under mixed precision."""

    type: str
    groups: list[StoredGroup]
    loss_scale: Annotated[float, Field(gt=0)] | None
    updates_at_this_scale: Count
    skips_in_a_row: Count
    overflows: Count = 0
    group_types: list[str] = []  # each group's class, where the optimizer has several

    @model_validator(mode="after")
    def _check(self) -> StoredOptimizer:
        if self.group_types and len(self.group_types) != len(self.groups):
            raise ValueError("the groups and their types differ in number")
        return self

    def classes(self) -> dict[str, str]:
        """By parameter, the name of the class that steps it."""
        types = self.group_types or [self.type] * len(self.groups)
        classes: dict[str, str] = {}
        for group, kind in zip(self.groups, types, strict=True):
            classes |= dict.fromkeys(group.parameters, kind)
        return classes


class StoredData(Record):
    """The position in the training data."""

    size: Count | None  # None for a stream
    epoch: Count
    offset: Count
    seed: Count
    places: Any = None  # encoded values: where a stream stands, or each rank's


class Layout(Record):
    """How the run that wrote a checkpoint was distributed. It may resume under any other layout."""

    backend: str
    ranks: Count
    precision: str
    micro_batch_size: Count
    context: PositiveInt = 1
    tensor: PositiveInt = 1

    @model_serializer(mode="wrap")
    def _without_unused_axes(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if (key, value) not in (("context", 1), ("tensor", 1))}

    def in_words(self) -> str:
        return f"{self.backend} on {ranks_in_words(self.ranks, self.context, self.tensor)}"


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
    fallback_step: Count | None = None  # how far back a rollback may have to go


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
    base: dict[str, BaseTensor] = {}  # by key


class Manifest(Progress):
    """A checkpoint's whole description: the run's progress, and where each tensor is stored."""

    counters: dict[str, dict[str, int | float]]  # by parameter, such as Adam's "step"
    files: list[StoredFile]
    tensors: dict[str, StoredTensor]

    @model_validator(mode="after")
    def _check(self) -> Manifest:
        for key, tensor in self.tensors.items():
            self._check_tensor(key, tensor)
        if sum(tensor.nbytes for tensor in self.tensors.values()) > self.nbytes:
            raise ValueError("the tensors are larger than the files")
        for key, left_out in self.base.items():
            if left_out.dtype not in DTYPES or key in self.tensors:
                raise ValueError(f"{key} of the base has an unknown dtype, or is stored too")
        absent = self._named_keys() - set(self.tensors) - set(self.base)
        if absent:
            raise ValueError(f"{min(absent)} is named but not stored")
        if self.data.size is not None and self.data.offset > self.data.size:
            raise ValueError("the data position is past the end")
        return self

    def _check_tensor(self, key: str, tensor: StoredTensor) -> None:
        if tensor.dtype not in DTYPES:
            raise ValueError(f"{key} has the unknown dtype {tensor.dtype!r}")
        covered = 0
        for length, repeat, file in tensor.ranges:
            if not length or not repeat or file + repeat > len(self.files):
                raise ValueError(f"{key} has an empty range, or one in a file that is not listed")
            covered += length * repeat
        if covered != tensor.numel:
            raise ValueError(f"the ranges of {key} don't add up to its shape")

    def _named_keys(self) -> set[str]:
        """The tensors that the models and optimizers refer to."""
        keys: set[str] = set()
        for model in self.models.values():
            keys.update(model.tensors.values())
            keys.update(model.files.values())
        for optimizer in self.optimizers.values():
            for group in optimizer.groups:
                keys.update(group.parameters)
        return keys

    @property
    def nbytes(self) -> int:
        return sum(file.bytes for file in self.files)

    def described(self, key: str) -> Described:
        """A tensor's dtype and shape, whether it is stored here or in the base."""
        if key in self.base:
            return self.base[key]
        return self.tensors[key]

    def slots(self) -> dict[str, list[str]]:
        """The optimizer tensors that each parameter has."""
        weight_keys: set[str] = set()
        for model in self.models.values():
            weight_keys.update(model.tensors.values())
        slots: dict[str, list[str]] = {}
        for key in self.tensors:
            name, _, slot = key.rpartition("@")
            if key not in weight_keys and name in weight_keys and slot != EMA:
                slots.setdefault(name, []).append(slot)
        return slots

    def weights(self, model: str, ema: bool) -> dict[str, str]:
        """The key of each name in a model's state dict. With `ema`, that of its average, where it has one."""
        keys = self.models[model].tensors
        if not ema:
            return dict(keys)
        if not any(key.endswith(f"@{EMA}") for key in self.tensors):
            raise UsageError("The checkpoint holds no EMA of the weights. Train with `ema` in the config.")
        chosen = dict(keys)
        for name, key in keys.items():
            average = tensor_key(key, EMA)
            if average in self.tensors:
                chosen[name] = average
        return chosen

    def encode(self) -> bytes:
        """The bytes of manifest.json."""
        content = {"format": "scaletrain", "version": FORMAT_VERSION, **self.model_dump()}
        if not self.base:
            content["version"] = 1
            del content["base"]
        return seal(content)


def seal(content: dict[str, Any]) -> bytes:
    """`content` as JSON whose first field is the SHA-256 of everything after it."""
    body = b'",' + json.dumps(content, separators=(",", ":")).encode()[1:]
    return _OPENING + hashlib.sha256(body).hexdigest().encode() + body


def decode_manifest(raw: bytes) -> Manifest:
    """Check and parse the bytes of manifest.json. Raises DamagedError if they aren't what was written."""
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
        location = ".".join(map(str, fault["loc"]))
        raise DamagedError(f"{MANIFEST} is malformed: {location} {fault['msg']}") from None


def pack_ranges(key: str, held: Iterable[tuple[int, int, int]], numel: int) -> list[list[int]]:
    """Run-length encode the (start, length, file) ranges of a tensor, which must cover it exactly once."""
    runs: list[list[int]] = []
    covered = 0
    for start, length, file in sorted(held):
        if start != covered:
            raise _misfit(key, covered)
        covered += length
        if runs and _continues(runs[-1], length, file):
            runs[-1][1] += 1
        else:
            runs.append([length, 1, file])
    if covered != numel:
        raise _misfit(key, covered)
    return runs


def _continues(run: list[int], length: int, file: int) -> bool:
    """Whether a range is as long as those of `run`, and lies in the file after their last."""
    run_length, repeat, first_file = run
    return length == run_length and file == first_file + repeat


def _misfit(key: str, element: int) -> UsageError:
    return UsageError(
        f"The ranks' pieces of {key} don't fit together at element {element:,}, so it can't be saved. "
        "Every rank must have the same parameters, buffers and optimizer state."
    )
