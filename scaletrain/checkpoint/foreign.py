"""Opens weights that other tools wrote, without running any code from them."""

import json
import re
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from scaletrain.errors import UsageError, abridge

Tensors = dict[str, Callable[[], torch.Tensor]]  # read on demand

_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")
_USUAL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "model.pt",
)
_WRAPPERS = ("state_dict", "model", "MODEL_STATE", "model_state_dict")


def open_foreign(path: Path, prefix: str = "") -> Tensors:
    """A wrapper that has `prefix` beside it stays on, so that "ema" can be picked from {"model": ..., "ema": ...}."""
    if path.is_dir():
        path = _file_in(path)
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return _open_safetensors(path)
    if suffix == ".json":
        return _open_index(path)
    if suffix in _TORCH_SUFFIXES:
        return _open_torch(path, prefix.partition(".")[0])
    raise UsageError(f"{path} is not a known kind of weight file: .safetensors, {', '.join(_TORCH_SUFFIXES)}.")


def _file_in(folder: Path) -> Path:
    for name in _USUAL_FILES:
        if (folder / name).is_file():
            return folder / name
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    found = [n for n in names if n.endswith(".index.json")] or [
        n for n in names if n.lower().endswith((".safetensors", *_TORCH_SUFFIXES))
    ]
    if len(found) != 1:
        what = f"several weight files ({abridge(found)})" if found else "no weight file and no checkpoint"
        raise UsageError(f"{folder} holds {what}. Name the file to load.")
    return folder / found[0]


def _open_safetensors(path: Path) -> Tensors:
    try:
        file = safe_open(str(path), "pt")
    except (SafetensorError, OSError) as error:
        raise UsageError(f"{path} is not a readable safetensors file ({error}). Was it copied whole?") from None
    return {name: partial(_mapped, path, name) for name in file.keys()}  # noqa: SIM118


def _mapped(path: Path, name: str) -> torch.Tensor:
    """Opened for each tensor, since every page that was read stays in memory for as long as the file is mapped."""
    with safe_open(str(path), "pt") as file:
        return file.get_tensor(name)


def _open_index(path: Path) -> Tensors:
    try:
        weight_map = dict(json.loads(path.read_bytes())["weight_map"])
        files = set(weight_map.values())
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is not an index of weight shards: {type(error).__name__}: {error}.") from None
    shards = {}
    for file in files:
        if (
            not isinstance(file, str)
            or Path(file).name != file
            or not file.endswith((".safetensors", *_TORCH_SUFFIXES))
        ):
            raise UsageError(f"{path} points to {file!r}, which is not a weight file in its own folder.")
        if not (path.parent / file).is_file():
            raise UsageError(f"{path} lists {file}, which is missing. Copy every shard.")
        shards[file] = open_foreign(path.parent / file)
    if absent := [name for name, file in weight_map.items() if name not in shards[file]]:
        raise UsageError(f"{path} lists {abridge(absent)}, which its shards don't hold.")
    return {name: shards[file][name] for name, file in weight_map.items()}


def _open_torch(path: Path, wanted: str) -> Tensors:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        if match := re.search(r"GLOBAL (\S+)", str(error)):
            raise UsageError(
                f"{path} holds a Python object ({match[1]}), and opening it could run code. "
                "If you trust the file, load it yourself and save its state dict alone."
            ) from None
        raise UsageError(
            f"{path} is not a readable torch file ({type(error).__name__}). Was it copied whole?"
        ) from None
    while isinstance(content, Mapping) and (key := next((k for k in _WRAPPERS if _is_mapping(content, k)), None)):
        if wanted != key and _is_mapping(content, wanted):
            break
        content = content[key]
    if not (tensors := _flatten(content, "")):
        raise UsageError(f"{path} holds no state dict.")
    return tensors


def _is_mapping(content: Mapping[Any, Any], key: str) -> bool:
    return isinstance(content.get(key), Mapping)


def _flatten(content: Any, prefix: str) -> Tensors:
    """Dotted names, so that a prefix picks "generator" out of {"generator": {...}, "critic": {...}}."""
    if isinstance(content, torch.Tensor) and prefix:
        return {prefix[:-1]: lambda: content}
    if not isinstance(content, Mapping) or prefix.count(".") > 64:
        return {}
    return {name: read for key, value in content.items() for name, read in _flatten(value, f"{prefix}{key}.").items()}
