"""Exports a consolidated checkpoint: plain weight files, written by one CPU process a little at a time."""

import filecmp
import hashlib
import json
import logging
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from scaletrain.checkpoint.base import kept_exports
from scaletrain.checkpoint.disk import link_or_copy, replacing
from scaletrain.checkpoint.extra_state import extra_states
from scaletrain.checkpoint.folder.store import damage_report
from scaletrain.checkpoint.manifest import Manifest, StoredOptimizer
from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.checkpoint.tensorfile import DTYPES, DamagedError, Entry
from scaletrain.checkpoint.weights.adapters import ADAPTER_CONFIG, compute_tensors, guess_plan
from scaletrain.checkpoint.weights.export_files import (
    Spool,
    cast_floats,
    computed_entry,
    in_memory_entry,
    optimizer_state_dict,
    split_into_shards,
    stored_entry,
    write_pt,
    write_safetensors,
)
from scaletrain.checkpoint.weights.export_folder import Mark, outdated_files, read_mark
from scaletrain.checkpoint.weights.export_plan import PLAN_FILE, AdapterPlan, ExportPlan, Merged, MergePlan, read_plan
from scaletrain.checkpoint.weights.merging import merge
from scaletrain.errors import UsageError, abridge, explained, suggest

log = logging.getLogger("scaletrain")

_SINGLE = "model.safetensors"

Lora = Literal["both", "adapter", "merged"]  # of a model with adapters; "both" is its state dict and its adapters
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
    lora: Lora = "both",
) -> list[Path]:
    """Write each model to `out`/<model>/, and return the files. Only `overwrite` replaces what no export wrote."""
    stored = checkpoint.manifest.models
    for name in models:
        if name not in stored:
            raise UsageError(f"The checkpoint has no model {name!r}. {suggest(name, stored)}")
    if lora == "adapter" and file_format == "pt":
        raise UsageError("An adapter is written as safetensors. Remove --format, or --adapter.")
    if lora == "merged" and optimizers:
        raise UsageError("The optimizer's state is the adapter's, and fits no merged model. Remove --optimizer.")
    try:
        with explained(f"export to {out}"):
            exports = []
            for name in dict.fromkeys(models or stored):
                exports.append(_ModelExport(checkpoint, name, out / name, dtype, ema, lora))
            if lora != "both" and not any(model_export.has_adapters for model_export in exports):
                raise UsageError("No exported model has peft's adapters. Remove --merge and --adapter.")
            for model_export in exports:
                model_export.add_weights(file_format, max_shard_bytes)
                model_export.add_library_files()
                if optimizers:
                    model_export.add_optimizers()
                model_export.check_folder(overwrite)
            written = []
            for model_export in exports:
                written += model_export.write()
            return written
    except DamagedError as error:
        raise damage_report(checkpoint.path, error) from None


class _ModelExport:
    """One model's folder. Its files are listed first, so that the folder can be checked before anything is written."""

    def __init__(
        self, checkpoint: Checkpoint, name: str, folder: Path, dtype: torch.dtype | None, ema: bool, lora: Lora
    ) -> None:
        self._checkpoint = checkpoint
        self._name = name
        self._folder = folder
        self._dtype = dtype
        self._model = checkpoint.manifest.models[name]
        self._keys = checkpoint.manifest.weights(name, ema)  # by name in the module's state dict
        self._source = hashlib.sha256(checkpoint.manifest.encode()).hexdigest()[:16]
        if ema:
            self._source += "-ema"
        trained = _trained_keys(checkpoint.manifest)
        self._trained = [tensor_name for tensor_name in self._keys if f"{name}/{tensor_name}" in trained]
        self._plan = read_plan(checkpoint, self._model) or self._guess_plan()
        self.has_adapters = bool(self._plan.adapters)
        self._adapter_alone = self.has_adapters and lora == "adapter"
        self._transformers: dict[Any, str] = self._model.transformers
        self._merged: MergePlan | None = None
        if self.has_adapters and lora != "both":
            self._source += f"-{lora}"  # so that it supersedes an export of another kind
        if self.has_adapters and lora == "merged":
            self._take_merge_plan()
        self._small: dict[str, bytes] = {}  # configs and the like, by file name
        self._large: dict[str, Writer] = {}  # weight files
        self._links: dict[str, str] = {}  # a second name for a large file
        self._outdated: list[Path] = []

    def _take_merge_plan(self) -> None:
        """From here on it is the export of a plain model."""
        merged = self._plan.merge or MergePlan(obstacle="the checkpoint is from an earlier release")
        if merged.obstacle:
            raise UsageError(
                f"Can't merge the adapters of {self._name}: {merged.obstacle}. Export with --adapter instead, and "
                "load that with peft."
            )
        self._merged = merged
        self._plan = ExportPlan(texts=merged.texts, weights_name=merged.weights_name)
        if merged.weights_name is None:
            self._transformers = merged.texts

    def add_weights(self, file_format: str, max_shard_bytes: int) -> None:
        if self._adapter_alone:
            return
        if file_format == "pt":
            self._large["model.pt"] = partial(write_pt, self._state_dict)
        else:
            self._add_safetensors(max_shard_bytes)

    def _add_safetensors(self, max_shard_bytes: int) -> None:
        entries = self._entries()
        shards = split_into_shards(entries, max_shard_bytes)
        if len(shards) == 1:
            self._large[_SINGLE] = partial(write_safetensors, shards[0], {})
            if self._plan.weights_name:
                self._links[self._plan.weights_name] = _SINGLE
            return
        weight_map: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            self._large[file] = partial(write_safetensors, shard, {})
            weight_map |= {entry.key: file for entry in shard}
        total = sum(entry.nbytes for entry in entries)
        index = json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2).encode()
        self._small[f"{_SINGLE}.index.json"] = index
        if self._plan.weights_name:
            self._small[f"{self._plan.weights_name}.index.json"] = index

    def add_library_files(self) -> None:
        """Configs, adapters, and last the task's own `files`, which take precedence."""
        texts: dict[str, str] = self._transformers | self._plan.texts
        if "config.json" in self._transformers:
            settings = json.loads(texts["config.json"])
            settings.pop("torch_dtype", None)
            settings["dtype"] = str(self._dtype or torch.float32).removeprefix("torch.")
            if self._merged and self._merged.unties:
                settings["tie_word_embeddings"] = False
                settings.get("text_config", {})["tie_word_embeddings"] = False
            texts["config.json"] = json.dumps(settings, indent=2)
        for adapter in self._plan.adapters:
            config_file = Path(adapter.path).with_name(ADAPTER_CONFIG).as_posix()
            texts[config_file] = adapter.config
            self._large[adapter.path] = partial(write_safetensors, self._adapter_entries(adapter), adapter.metadata)
        self._small |= {file: text.encode() for file, text in texts.items()}
        self._small |= {file: self._file(file) for file in self._model.files if file != PLAN_FILE}

    def add_optimizers(self) -> None:
        """Every optimizer that updates any of this model's parameters."""
        for optimizer_name, optimizer in self._checkpoint.manifest.optimizers.items():
            if not any(key.startswith(f"{self._name}/") for key in _parameter_keys(optimizer)):
                continue
            if optimizer_name == self._name:
                file = "optimizer.pt"
            else:
                file = f"optimizer-{optimizer_name}.pt"
            build = partial(optimizer_state_dict, self._checkpoint, optimizer)
            self._large[file] = partial(write_pt, build)

    def check_folder(self, overwrite: bool) -> None:
        large = [*self._large, *self._links]
        self._outdated = outdated_files(self._folder, self._source, self._small, large, list(self._keys), overwrite)
        # Even `overwrite` must not cost the run the only copy of its base.
        base = self._checkpoint.base
        for file in filter(Path.exists, (*self._outdated, *map(self._folder.joinpath, large))):
            if base.is_at(file) or (read_mark(file) is None and base.is_copied_in(file)):
                raise UsageError(
                    f"{file} is the base model, which the checkpoint needs and doesn't hold. Nothing was written. "
                    "Export to another folder."
                )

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
                    link_or_copy(partials[self._links[file]], partials[file])
                else:
                    self._large[file](partials[file], mark)
            if kept_exports.is_used(self._folder) and self._changes_weights(partials):
                kept_exports.set_aside(self._folder)
        for path in self._outdated:
            path.unlink()
        if self._outdated:
            names = [str(path.relative_to(self._folder)) for path in self._outdated]
            log.warning("Removed %s from %s, since this export supersedes them.", abridge(names), self._folder)
        return [self._folder / file for file in files]

    def _changes_weights(self, partials: dict[str, Path]) -> bool:
        """Whether a weight file in the folder is about to go, or to get other content."""
        replaced = [file for file in self._large if (self._folder / file).exists()]
        are_same = (filecmp.cmp(self._folder / file, partials[file], shallow=False) for file in replaced)
        return bool(self._outdated) or not all(are_same)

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

    def _entry(self, exported_name: str, name: str) -> Entry:
        """The module's tensor `name`, to be written as `exported_name`."""
        if name not in self._keys:
            raise DamagedError(f"{PLAN_FILE} names {name}, which is not stored")
        return stored_entry(self._checkpoint, exported_name, self._keys[name], self._dtype)

    def _entries(self) -> list[Entry]:
        if self._merged:
            return [self._merged_entry(name, tensor) for name, tensor in self._merged.tensors.items()]
        # A plain module's load_state_dict wants a tied weight under every name; from_pretrained wants it once.
        settings = json.loads(self._model.transformers.get("config.json", "{}"))
        tied_once = settings.get("tie_word_embeddings", bool(self._model.transformers))
        entries = []
        for name, key in self._model.tensors.items():
            if not tied_once or key == f"{self._name}/{name}":
                entries.append(self._entry(name, name))
        for name, value in extra_states(self._checkpoint, self._name).items():
            if isinstance(value, torch.Tensor):
                entries.append(in_memory_entry(name, value))
        return entries

    def _merged_entry(self, name: str, tensor: Merged) -> Entry:
        entry = self._entry(name, tensor.source)
        if not tensor.additions:
            return entry
        dtype = self._dtype or torch.float32  # 16 bits would round much of an adapter away

        def compute() -> torch.Tensor:
            values = merge(tensor, lambda own_name: self._checkpoint.read(self._keys[own_name]))
            return cast_floats(name, values, dtype)

        return computed_entry(name, dtype, entry.shape, compute)

    def _state_dict(self, spool: Spool) -> dict[str, Any]:
        if self._merged:
            return {entry.key: spool(entry) for entry in self._entries()}
        keys = dict.fromkeys(self._keys.values())
        tensors = {key: spool(stored_entry(self._checkpoint, key, key, self._dtype)) for key in keys}
        extra = extra_states(self._checkpoint, self._name, arrays=False)  # torch.load refuses NumPy's arrays
        return {name: tensors[key] for name, key in self._keys.items()} | extra

    def _adapter_entries(self, adapter: AdapterPlan) -> list[Entry]:
        # peft leaves out what was unfrozen by hand in the base model, but loads it. The adapter is wrong without it.
        names = dict(adapter.tensors)
        for name in self._trained_outside_adapters():
            names[adapter.prefix + name] = name
        entries = [self._entry(exported_name, name) for exported_name, name in names.items()]
        for exported_name, constant in adapter.constants.items():
            raw = torch.from_numpy(np.frombuffer(constant.content, np.uint8).copy())
            values = raw.view(DTYPES[constant.dtype]).view(constant.shape)
            entries.append(in_memory_entry(exported_name, values))
        if adapter.computed:
            inputs = {name: self._checkpoint.read(self._keys[name]) for name in adapter.inputs}
            for exported_name, values in compute_tensors(adapter, inputs).items():
                entries.append(in_memory_entry(exported_name, cast_floats(exported_name, values, self._dtype)))
        return entries

    def _trained_outside_adapters(self) -> list[str]:
        covered = set()
        for adapter in self._plan.adapters:
            for name in (*adapter.tensors.values(), *adapter.inputs):
                covered.add(self._keys.get(name))
        return [name for name in self._trained if self._keys[name] not in covered]


def _trained_keys(manifest: Manifest) -> set[str]:
    keys = set(manifest.slots())  # includes what was trained earlier, and is frozen now
    for optimizer in manifest.optimizers.values():
        keys.update(_parameter_keys(optimizer))
    return keys


def _parameter_keys(optimizer: StoredOptimizer) -> list[str]:
    keys = []
    for group in optimizer.groups:
        keys += group.parameters
    return keys
