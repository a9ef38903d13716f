"""Turns a checkpoint into plain weight files, on one CPU process and a little at a time."""

import json
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch

from scaletrain.checkpoint.disk import replacing, write_text
from scaletrain.checkpoint.manifest import StoredModel, StoredOptimizer
from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.checkpoint.store import damage_report
from scaletrain.checkpoint.tensorfile import DTYPES, DamagedError, Entry, write_tensors
from scaletrain.checkpoint.values import decode_value
from scaletrain.errors import UsageError, explained, suggest
from scaletrain.pieces import EMA, tensor_key

_SAFETENSORS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_CHUNK = 2**22  # elements


def export(
    checkpoint: Checkpoint,
    out: Path,
    models: Sequence[str] = (),
    file_format: str = "safetensors",
    dtype: torch.dtype | None = None,
    max_shard_bytes: int = 5 * 10**9,
    optimizers: bool = False,
    ema: bool = False,
) -> list[Path]:
    """Write each model to `out`/<model>/, and return the files."""
    stored = checkpoint.manifest.models
    for name in models:
        if name not in stored:
            raise UsageError(f"The checkpoint has no model {name!r}. {suggest(name, stored)}")
    written = []
    try:
        with explained(f"export to {out}"):
            for name in models or stored:
                model = stored[name].model_copy(update={"tensors": checkpoint.manifest.weights(name, ema)})
                (folder := out / name).mkdir(parents=True, exist_ok=True)
                if file_format == "pt":
                    written.append(_write_pt(folder / "model.pt", partial(_state_dict, checkpoint, model, dtype)))
                else:
                    written += _write_safetensors(checkpoint, model, folder, dtype, max_shard_bytes)
                written += _write_transformers_files(model, folder, dtype) + _write_files(checkpoint, model, folder)
                if "adapter_config.json" in model.files:
                    written.append(_write_adapter(checkpoint, name, model, folder, dtype))
                for owner, optimizer in checkpoint.manifest.optimizers.items() if optimizers else ():
                    if optimizer.groups[0].parameters[0].startswith(f"{name}/"):
                        path = folder / ("optimizer.pt" if owner == name else f"optimizer-{owner}.pt")
                        written.append(_write_pt(path, partial(_optimizer_dict, checkpoint, optimizer)))
    except DamagedError as error:
        raise damage_report(checkpoint.path, error) from None
    return written


def _entry(checkpoint: Checkpoint, name: str, key: str, dtype: torch.dtype | None) -> Entry:
    stored = checkpoint.manifest.tensors[key]
    own = DTYPES[stored.dtype]
    target = dtype if dtype and own.is_floating_point else own

    def read(start: int, stop: int) -> torch.Tensor:
        values = checkpoint.read_range(key, start, stop)
        cast = values.to(target)
        if target == torch.float16 and cast.isinf().any() and (cast.isinf() & values.isfinite()).any():
            raise UsageError(f"{key} has values too large for fp16. Export in bf16 or fp32.")
        return cast

    return Entry(name, target, tuple(stored.shape), read)


def _write_safetensors(
    checkpoint: Checkpoint, model: StoredModel, folder: Path, dtype: torch.dtype | None, max_shard_bytes: int
) -> list[Path]:
    # A plain module's load_state_dict wants a tied weight under every name; from_pretrained wants it once.
    once = json.loads(model.transformers.get("config.json", "{}")).get("tie_word_embeddings", bool(model.transformers))
    shards: list[list[Entry]] = [[]]
    filled = 0
    for name, key in model.tensors.items():
        if once and key.removesuffix(f"@{EMA}").partition("/")[2] != name:
            continue
        entry = _entry(checkpoint, name, key, dtype)
        if shards[-1] and filled + entry.nbytes > max_shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(entry)
        filled += entry.nbytes
    names = [f"model-{i + 1:05d}-of-{len(shards):05d}.safetensors" for i in range(len(shards))]
    paths = [folder / name for name in (names if len(shards) > 1 else ["model.safetensors"])]
    # Nothing is replaced until every shard is complete, so a failure leaves an earlier export as it was.
    with ExitStack() as stack:
        for path, shard in zip(paths, shards, strict=True):
            write_tensors(stack.enter_context(replacing(path)), shard, checksums=False)
    if len(shards) > 1:
        weight_map = {entry.key: name for name, shard in zip(names, shards, strict=True) for entry in shard}
        total = sum(entry.nbytes for shard in shards for entry in shard)
        paths.append(folder / "model.safetensors.index.json")
        write_text(paths[-1], json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2))
    for stale in folder.iterdir():  # a loader would prefer an earlier export's single file to the new shards
        if _SAFETENSORS.fullmatch(stale.name) and stale not in paths:
            stale.unlink()
    return paths


def _write_transformers_files(model: StoredModel, folder: Path, dtype: torch.dtype | None) -> list[Path]:
    for name, text in model.transformers.items():
        if name == "config.json":
            content = json.loads(text)
            content.pop("torch_dtype", None)
            text = json.dumps(content | {"dtype": str(dtype or torch.float32).removeprefix("torch.")}, indent=2)
        write_text(folder / name, text)
    return [folder / name for name in model.transformers]


def _write_files(checkpoint: Checkpoint, model: StoredModel, folder: Path) -> list[Path]:
    for name, key in model.files.items():
        with replacing(folder / name) as temporary:
            temporary.write_bytes(checkpoint.read(key).numpy().tobytes())
    return [folder / name for name in model.files]


def _write_adapter(
    checkpoint: Checkpoint, name: str, model: StoredModel, folder: Path, dtype: torch.dtype | None
) -> Path:
    """The trained parameters alone, under peft's names, which leave out the adapter's own."""
    trained = {key for own in checkpoint.manifest.optimizers.values() for g in own.groups for key in g.parameters}
    entries = [
        _entry(checkpoint, re.sub(r"(\.modules_to_save)?\.default\b", "", own), key, dtype)
        for own, key in model.tensors.items()
        if f"{name}/{own}" in trained
    ]
    with replacing(path := folder / "adapter_model.safetensors") as temporary:
        write_tensors(temporary, entries, checksums=False)
    return path


Spool = Callable[[Entry], torch.Tensor]


def _write_pt(path: Path, build: Callable[[Spool], Any]) -> Path:
    """torch.save wants every tensor at once, so they are mapped from files, which the system can page out."""
    with tempfile.TemporaryDirectory(prefix=".spool-", dir=path.parent) as scratch:
        numbers = count()

        def spool(entry: Entry) -> torch.Tensor:
            if not (numel := entry.nbytes // entry.dtype.itemsize):
                return torch.empty(entry.shape, dtype=entry.dtype)
            with (file := Path(scratch, str(next(numbers)))).open("wb") as writer:
                for start in range(0, numel, _CHUNK):
                    writer.write(entry.read(start, min(start + _CHUNK, numel)).view(torch.uint8).numpy().data)
            return torch.from_file(str(file), shared=True, size=numel, dtype=entry.dtype).view(entry.shape)

        content = build(spool)
        with replacing(path) as temporary, temporary.open("wb") as writer:
            torch.save(content, writer)
    return path


def _state_dict(checkpoint: Checkpoint, model: StoredModel, dtype: torch.dtype | None, spool: Spool) -> dict[str, Any]:
    tensors = {key: spool(_entry(checkpoint, key, key, dtype)) for key in dict.fromkeys(model.tensors.values())}
    return {name: tensors[key] for name, key in model.tensors.items()}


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
