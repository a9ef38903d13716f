"""Finds out, as a LoRA model's first weights are loaded, which tensors of which files each parameter is."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from scaletrain.checkpoint.base.quantization import rounded
from scaletrain.checkpoint.base.reading import sha256_of
from scaletrain.checkpoint.manifest import BaseTensor
from scaletrain.checkpoint.tensorfile import DTYPES, dtype_code
from scaletrain.checkpoint.weight_files import Read, Tensors, noting_reads, open_file
from scaletrain.checkpoint.weights.libraries import adapter_configs
from scaletrain.checkpoint.weights.loading import Put
from scaletrain.models.base.quantized import QuantizedWeight

# Trainers delete their older checkpoints: Lightning's files, and the folders of HF Trainer and Accelerate.
_PRUNED = re.compile(r"\.ckpt$|/checkpoint[-_]\d+/[^/]+$")
_LORA_NAME = re.compile(r"(^|[._])lora_", re.IGNORECASE)

Stamp = tuple[int, int] | None  # a file's size and time, or None if it is gone


def stamp(file: str) -> Stamp:
    try:
        status = Path(file).stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def has_lora(module: nn.Module) -> bool:
    """Whether it has peft's adapters, or parameters named as loralib names its own."""
    return bool(adapter_configs(module)) or any(_LORA_NAME.search(name) for name, _ in module.named_parameters())


class Origins:
    """A parameter has an origin only if reading that again was seen to give its very values.

    Attributes:
        models: The names of the models whose parameters it follows.
        tensors: The origins, by "<model>/<parameter>".
        stamps: Of each file, from before its first fingerprint was taken.
    """

    def __init__(self) -> None:
        self.models: set[str] = set()
        self.tensors: dict[str, BaseTensor] = {}
        self.stamps: dict[str, Stamp] = {}
        self._opened: dict[Path, Tensors] = {}

    def follow(self, model: str) -> None:
        self.models.add(model)

    @contextmanager
    def noting(
        self, model: str, module: nn.Module, put: Put, quantized: Mapping[str, QuantizedWeight]
    ) -> Iterator[Put]:
        """Gives a `put` for loading into `module`, which also notes where the values come from."""
        if model not in self.models:
            yield put
            return
        keys = {id(parameter): f"{model}/{name}" for name, parameter in module.named_parameters()}

        def put_and_note(target: torch.Tensor, values: torch.Tensor) -> None:
            put(target, values)
            if id(target) in keys:
                key = keys[id(target)]
                self.tensors.pop(key, None)  # a tied parameter may be loaded twice
                origin = self._origin(_last_reads(reads, values.numel()), values, target.dtype, quantized.get(key))
                if origin:
                    self.tensors[key] = origin
            reads.clear()

        try:
            with noting_reads() as reads:
                yield put_and_note
        finally:
            self._opened.clear()

    def note_copies(self, sources: Mapping[str, str]) -> None:
        """A teacher's parameters have been given the values of their `sources`."""
        for key, source in sources.items():
            if source in self.tensors:
                self.tensors[key] = self.tensors[source]

    def _origin(
        self, reads: list[Read], values: torch.Tensor, dtype: torch.dtype, quantized: QuantizedWeight | None
    ) -> BaseTensor | None:
        """None unless `values` are what was read, laid end to end."""
        files = [read.file.parent.resolve() / read.file.name for read in reads]  # the hub's files are links
        if not reads or dtype not in DTYPES.values() or any(_PRUNED.search(file.as_posix()) for file in files):
            return None
        for file in map(str, files):
            self.stamps.setdefault(file, stamp(file))
        parts = [self._open(read.file)[read.name]() for read in reads]  # anew, since they may have been written to
        origin = BaseTensor(
            dtype=dtype_code(dtype, reads[0].name),
            shape=list(values.shape),
            parts=[[str(file), read.name] for file, read in zip(files, reads, strict=True)],
            sha256=sha256_of(parts),
        )
        if quantized is None:
            if _are_alike(parts, values, dtype):
                return origin
            return None
        if not _are_alike(parts, values, torch.float32):
            # A quantized run's checkpoint gives what is left of its base's values.
            whole = torch.cat([part.reshape(-1) for part in parts]).view(values.shape)
            if not torch.equal(rounded(whole, quantized.kind, quantized.transposed), values.float().cpu()):
                return None
        changes = {"dtype": "F32", "quantization": quantized.kind, "transposed": quantized.transposed}
        return origin.model_copy(update=changes)

    def _open(self, file: Path) -> Tensors:
        if file not in self._opened:
            self._opened[file] = open_file(file)
        return self._opened[file]


def _last_reads(reads: list[Read], numel: int) -> list[Read]:
    """The latest ones, if they have `numel` elements together."""
    total = 0
    for count, read in enumerate(reversed(reads), 1):
        total += read.numel
        if total == numel:
            return reads[-count:]
    return []


def _are_alike(parts: list[torch.Tensor], values: torch.Tensor, dtype: torch.dtype) -> bool:
    ranges = values.detach().cpu().reshape(-1).split([part.numel() for part in parts])
    for part, loaded in zip(parts, ranges, strict=True):
        if part.dtype != loaded.dtype:
            part, loaded = part.to(dtype), loaded.to(dtype)
        if not torch.equal(part.reshape(-1), loaded):
            return False
    return True
