"""Turns a checkpoint into plain weight files, on one CPU process and a little at a time."""

import hashlib
import json
import logging
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch

from scaletrain.checkpoint.disk import replacing
from scaletrain.checkpoint.extra_state import extra_states
from scaletrain.checkpoint.folder.store import damage_report
from scaletrain.checkpoint.manifest import StoredOptimizer
from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.checkpoint.tensorfile import DTYPES, DamagedError, Entry, write_tensors
from scaletrain.checkpoint.values import decode_value
from scaletrain.checkpoint.weights.adapters import ADAPTER_CONFIG, compute_tensors, guess_plan
from scaletrain.checkpoint.weights.export_folder import MARK_KEY, Mark, outdated_files
from scaletrain.checkpoint.weights.export_plan import PLAN_FILE, AdapterPlan, ExportPlan, read_plan
from scaletrain.errors import UsageError, abridge, explained, suggest
from scaletrain.pieces import tensor_key

log = logging.getLogger("scaletrain")

_CHUNK = 2**22  # elements
_SINGLE = "model.safetensors"

Spool = Callable[[Entry], torch.Tensor]
Writer = Callable[[Path, str], object]  # takes the path to write to, and the mark


def export(
    checkpoint: Checkpoint,
    out: Path,
    models: Sequence[str] = (),
    file_format: str = "safetensors",
    dtype: torch.dtype | None = None,
    max_shard_bytes: int = 5 * 10**9,
    optimizers: bool = False,
    ema: bool = False,
    overwrite: bool = False,
) -> list[Path]:
    """Write each model to `out`/<model>/, and return the files. Only `overwrite` replaces what no export wrote."""
    stored = checkpoint.manifest.models
    for name in models:
        if name not in stored:
            raise UsageError(f"The checkpoint has no model {name!r}. {suggest(name, stored)}")
    try:
        with explained(f"export to {out}"):
            exports = [
                _ModelExport(checkpoint, name, out / name, dtype, ema) for name in dict.fromkeys(models or stored)
            ]
            for one in exports:
                if file_format == "pt":
                    one.add_state_dict()
                else:
                    one.add_safetensors(max_shard_bytes)
                one.add_library_files()
                if optimizers:
                    one.add_optimizers()
                one.check_folder(overwrite)
            return [path for one in exports for path in one.write()]
    except DamagedError as error:
        raise damage_report(checkpoint.path, error) from None


class _ModelExport:
    """One model's folder. Its files are listed first, so that the folder can be checked before anything is written."""

    def __init__(self, checkpoint: Checkpoint, name: str, folder: Path, dtype: torch.dtype | None, ema: bool) -> None:
        self._checkpoint, self._name, self._folder, self._dtype = checkpoint, name, folder, dtype
        self._model = checkpoint.manifest.models[name]
        self._keys = checkpoint.manifest.weights(name, ema)
        self._source = hashlib.sha256(checkpoint.manifest.encode()).hexdigest()[:16] + ("-ema" if ema else "")
        groups = [group for optimizer in checkpoint.manifest.optimizers.values() for group in optimizer.groups]
        trained = {key for group in groups for key in group.parameters}
        trained |= checkpoint.manifest.slots().keys()  # what was trained earlier, and is frozen now
        self._trained = [own for own in self._keys if f"{name}/{own}" in trained]
        self._plan = read_plan(checkpoint, self._model) or self._guess_plan()
        self._small: dict[str, bytes] = {}
        self._large: dict[str, Writer] = {}
        self._links: dict[str, str] = {}  # a second name for a large file
        self._outdated: list[Path] = []

    def add_state_dict(self) -> None:
        self._large["model.pt"] = partial(_write_pt, self._state_dict)

    def add_safetensors(self, max_shard_bytes: int) -> None:
        shards = _shards(self._entries(), max_shard_bytes)
        if len(shards) == 1:
            self._large[_SINGLE] = partial(_write_safetensors, shards[0], {})
            if self._plan.weights_name:
                self._links[self._plan.weights_name] = _SINGLE
            return
        weight_map: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            self._large[file] = partial(_write_safetensors, shard, {})
            weight_map |= {entry.key: file for entry in shard}
        total = sum(entry.nbytes for shard in shards for entry in shard)
        index = json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2)
        for file in filter(None, (_SINGLE, self._plan.weights_name)):
            self._small[f"{file}.index.json"] = index.encode()

    def add_library_files(self) -> None:
        """Configs, adapters, and last the task's own `files`, which take precedence."""
        texts: dict[str, str] = dict([*self._model.transformers.items(), *self._plan.texts.items()])
        if "config.json" in self._model.transformers:
            settings = json.loads(texts["config.json"])
            settings.pop("torch_dtype", None)
            settings["dtype"] = str(self._dtype or torch.float32).removeprefix("torch.")
            texts["config.json"] = json.dumps(settings, indent=2)
        for adapter in self._plan.adapters:
            texts[Path(adapter.path).with_name(ADAPTER_CONFIG).as_posix()] = adapter.config
            self._large[adapter.path] = partial(_write_safetensors, self._adapter_entries(adapter), adapter.metadata)
        self._small |= {file: text.encode() for file, text in texts.items()}
        self._small |= {file: self._file(file) for file in self._model.files if file != PLAN_FILE}

    def add_optimizers(self) -> None:
        for owner, optimizer in self._checkpoint.manifest.optimizers.items():
            if any(key.startswith(f"{self._name}/") for group in optimizer.groups for key in group.parameters):
                file = "optimizer.pt" if owner == self._name else f"optimizer-{owner}.pt"
                self._large[file] = partial(_write_pt, partial(_optimizer_dict, self._checkpoint, optimizer))

    def check_folder(self, overwrite: bool) -> None:
        large = [*self._large, *self._links]
        self._outdated = outdated_files(self._folder, self._source, self._small, large, list(self._keys), overwrite)

    def write(self) -> list[Path]:
        checksums = {file: zlib.crc32(content) for file, content in self._small.items()}
        mark = Mark(source=self._source, files=checksums).model_dump_json()
        files = list(dict.fromkeys([*self._large, *self._links, *self._small]))
        # Nothing is replaced until every file is complete, so a failure leaves an earlier export as it was.
        with ExitStack() as stack:
            partials = {}
            for file in files:
                (self._folder / file).parent.mkdir(parents=True, exist_ok=True)
                partials[file] = stack.enter_context(replacing(self._folder / file))
                partials[file].unlink(missing_ok=True)  # a killed export may have left a link to another file
                if file in self._small:
                    partials[file].write_bytes(self._small[file])
                elif file in self._links:
                    _link_or_copy(partials[self._links[file]], partials[file])
                else:
                    self._large[file](partials[file], mark)
        for path in self._outdated:
            path.unlink()
        if self._outdated:
            names = [str(path.relative_to(self._folder)) for path in self._outdated]
            log.warning("Removed %s from %s, since this export supersedes them.", abridge(names), self._folder)
        return [self._folder / file for file in files]

    def _guess_plan(self) -> ExportPlan:
        if ADAPTER_CONFIG not in self._model.files:
            return ExportPlan()
        config = self._file(ADAPTER_CONFIG).decode()
        if json.loads(config).get("peft_type") != "LORA":
            log.warning(
                "The checkpoint doesn't record how peft saves the adapter of %s, so its names are guessed. Check that "
                "peft reports no missing keys, or resume for a step and export again.",
                self._name,
            )
        return ExportPlan(adapters=[guess_plan(config, list(self._keys), self._trained)])

    def _file(self, name: str) -> bytes:
        return self._checkpoint.read(self._model.files[name]).numpy().tobytes()

    def _entry(self, saved: str, own: str) -> Entry:
        if own not in self._keys:
            raise DamagedError(f"{PLAN_FILE} names {own}, which is not stored")
        return _entry(self._checkpoint, saved, self._keys[own], self._dtype)

    def _entries(self) -> list[Entry]:
        # A plain module's load_state_dict wants a tied weight under every name; from_pretrained wants it once.
        settings = json.loads(self._model.transformers.get("config.json", "{}"))
        once = settings.get("tie_word_embeddings", bool(self._model.transformers))
        names = [own for own, key in self._model.tensors.items() if not once or key == f"{self._name}/{own}"]
        extra = extra_states(self._checkpoint, self._name)
        tensors = [_held_entry(name, value) for name, value in extra.items() if isinstance(value, torch.Tensor)]
        return [self._entry(name, name) for name in names] + tensors

    def _state_dict(self, spool: Spool) -> dict[str, Any]:
        keys = dict.fromkeys(self._keys.values())
        tensors = {key: spool(_entry(self._checkpoint, key, key, self._dtype)) for key in keys}
        extra = extra_states(self._checkpoint, self._name, arrays=False)  # torch.load refuses NumPy's arrays
        return {name: tensors[key] for name, key in self._keys.items()} | extra

    def _adapter_entries(self, adapter: AdapterPlan) -> list[Entry]:
        # peft leaves out what was unfrozen by hand in the base model, but loads it. The adapter is wrong without it.
        listed = [own for other in self._plan.adapters for own in (*other.tensors.values(), *other.inputs)]
        covered = {self._keys.get(own) for own in listed}
        unfrozen = {adapter.prefix + own: own for own in self._trained if self._keys[own] not in covered}
        entries = [self._entry(saved, own) for saved, own in (adapter.tensors | unfrozen).items()]
        for saved, constant in adapter.constants.items():
            raw = torch.from_numpy(np.frombuffer(constant.content, np.uint8).copy())
            entries.append(_held_entry(saved, raw.view(DTYPES[constant.dtype]).view(constant.shape)))
        if adapter.computed:
            inputs = {own: self._checkpoint.read(self._keys[own]) for own in adapter.inputs}
            for saved, values in compute_tensors(adapter, inputs).items():
                entries.append(_held_entry(saved, _cast(saved, values, self._dtype)))
        return entries


def _cast(name: str, values: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    if dtype is None or not values.is_floating_point():
        return values
    cast = values.to(dtype)
    if dtype == torch.float16 and cast.isinf().any() and (cast.isinf() & values.isfinite()).any():
        raise UsageError(f"{name} has values too large for fp16. Export in bf16 or fp32.")
    return cast


def _entry(checkpoint: Checkpoint, name: str, key: str, dtype: torch.dtype | None) -> Entry:
    stored = checkpoint.manifest.tensors[key]
    own = DTYPES[stored.dtype]

    def read(start: int, stop: int) -> torch.Tensor:
        return _cast(key, checkpoint.read_range(key, start, stop), dtype)

    return Entry(name, dtype if dtype and own.is_floating_point else own, tuple(stored.shape), read)


def _held_entry(name: str, values: torch.Tensor) -> Entry:
    flat = values.reshape(-1)
    return Entry(name, values.dtype, tuple(values.shape), lambda start, stop: flat[start:stop])


def _shards(entries: list[Entry], max_bytes: int) -> list[list[Entry]]:
    shards: list[list[Entry]] = [[]]
    filled = 0
    for entry in entries:
        if shards[-1] and filled + entry.nbytes > max_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(entry)
        filled += entry.nbytes
    return shards


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # this filesystem has no hard links
        shutil.copyfile(source, target)


def _write_safetensors(entries: list[Entry], notes: dict[str, str], path: Path, mark: str) -> None:
    write_tensors(path, entries, checksums=False, notes=notes | {MARK_KEY: mark})


def _write_pt(build: Callable[[Spool], Any], path: Path, mark: str) -> None:
    """torch.save wants every tensor at once, so they are mapped from files, which the system can page out."""
    with tempfile.TemporaryDirectory(prefix=".spool-", dir=path.parent) as scratch:
        numbers = count()

        def spool(entry: Entry) -> torch.Tensor:
            numel = entry.nbytes // entry.dtype.itemsize
            if not numel:
                return torch.empty(entry.shape, dtype=entry.dtype)
            file = Path(scratch, str(next(numbers)))
            with file.open("wb") as writer:
                for start in range(0, numel, _CHUNK):
                    writer.write(entry.read(start, min(start + _CHUNK, numel)).view(torch.uint8).numpy().data)
            return torch.from_file(str(file), shared=True, size=numel, dtype=entry.dtype).view(entry.shape)

        content = build(spool)
        with path.open("wb") as writer:
            torch.save(content, writer)
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = mark.encode()


def _optimizer_dict(checkpoint: Checkpoint, optimizer: StoredOptimizer, spool: Spool) -> dict[str, Any]:
    slots, counters = checkpoint.manifest.slots(), checkpoint.manifest.counters
    state, groups, numbers = {}, [], count()
    for group in optimizer.groups:
        indices = [next(numbers) for _ in group.parameters]
        names = [name.partition("/")[2] for name in group.parameters]
        groups.append(decode_value(group.settings, checkpoint.read) | {"params": indices, "param_names": names})
        for index, name in zip(indices, group.parameters, strict=True):
            own = {slot: spool(_entry(checkpoint, slot, tensor_key(name, slot), None)) for slot in slots.get(name, [])}
            own |= {slot: torch.tensor(float(value)) for slot, value in counters.get(name, {}).items()}
            if own:
                state[index] = own
    return {"state": state, "param_groups": groups}
