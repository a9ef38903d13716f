"""Opens weights that other tools wrote, without running any code from them."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scaletrain.checkpoint.weight_files import Tensors, load_torch_file, open_safetensors, tensors_in
from scaletrain.checkpoint.weights.adapters import ADAPTER_WEIGHTS, DIFFUSERS_ADAPTER_WEIGHTS
from scaletrain.checkpoint.weights.export_folder import differing_exports
from scaletrain.errors import UsageError, abridge

log = logging.getLogger("scaletrain")

ADAPTER_FILES = (ADAPTER_WEIGHTS, "adapter_model.bin", DIFFUSERS_ADAPTER_WEIGHTS, "pytorch_lora_weights.bin")
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")
_WEIGHT_SUFFIXES = (".safetensors", *_TORCH_SUFFIXES)
_USUAL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "model.pt",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.bin",
    "diffusion_pytorch_model.bin.index.json",
    *ADAPTER_FILES,
)
_WRAPPERS = ("state_dict", "model", "MODEL_STATE", "model_state_dict")


def open_foreign(path: Path, prefix: str = "") -> Tensors:
    """The tensors in a weight file, an index of shards, or a folder that holds one of those.

    A wrapper that has `prefix` beside it stays on, so that "ema" can be picked from {"model": ..., "ema": ...}.
    """
    if path.is_dir():
        path = file_in(path)
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return open_safetensors(path)
    if suffix == ".json":
        return _open_index(path)
    if suffix in _TORCH_SUFFIXES:
        return _open_torch(path, prefix.partition(".")[0])
    raise UsageError(f"{path} is not a known kind of weight file: .safetensors, {', '.join(_TORCH_SUFFIXES)}.")


def usual_file(folder: Path) -> Path | None:
    """The folder's weight file, if it has one of the names that the libraries give theirs."""
    for name in _USUAL_FILES:
        if (folder / name).is_file():
            return folder / name
    return None


def file_in(folder: Path) -> Path:
    """The weight file to load from `folder`: one with a usual name, or else the only one."""
    usual = usual_file(folder)
    if usual is not None:
        _warn_of_a_second_export(folder, usual)
        return usual
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    found = [name for name in names if name.endswith(".index.json")]
    if not found:
        found = [name for name in names if name.lower().endswith(_WEIGHT_SUFFIXES)]
    if not found:
        raise UsageError(f"{folder} holds no weight file and no checkpoint. Name the file to load.")
    if len(found) > 1:
        raise UsageError(f"{folder} holds several weight files ({abridge(found)}). Name the file to load.")
    return folder / found[0]


def _warn_of_a_second_export(folder: Path, chosen: Path) -> None:
    other = folder / "model.pt"
    marked = chosen
    if chosen.suffix == ".json":  # an index has no mark, but its shards do
        marked = min(folder.glob("model-*.safetensors"), default=chosen)
    if chosen != other and other.is_file() and differing_exports(marked, other):
        log.warning("%s holds %s and %s, which may differ. The first is read.", folder, chosen.name, other.name)


def _open_index(path: Path) -> Tensors:
    try:
        weight_map = dict(json.loads(path.read_bytes())["weight_map"])
        files = set(weight_map.values())
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is not an index of weight shards: {type(error).__name__}: {error}.") from None
    shards = {}
    for file in files:
        if not isinstance(file, str) or Path(file).name != file or not file.endswith(_WEIGHT_SUFFIXES):
            raise UsageError(f"{path} points to {file!r}, which is not a weight file in its own folder.")
        if not (path.parent / file).is_file():
            raise UsageError(f"{path} lists {file}, which is missing. Copy every shard.")
        shards[file] = open_foreign(path.parent / file)
    absent = [name for name, file in weight_map.items() if name not in shards[file]]
    if absent:
        raise UsageError(f"{path} lists {abridge(absent)}, which its shards don't hold.")
    return {name: shards[file][name] for name, file in weight_map.items()}


def _open_torch(path: Path, wanted: str) -> Tensors:
    content, wrappers = _unwrap(load_torch_file(path), wanted)
    tensors = {name.removeprefix(wrappers): read for name, read in tensors_in(path, content, wrappers).items()}
    if not isinstance(content, Mapping) or not tensors:
        raise UsageError(f"{path} holds no state dict.")
    return tensors


def _unwrap(content: Any, wanted: str) -> tuple[Any, str]:
    """Go down through wrappers such as {"state_dict": ...}, but not past one that has `wanted` beside it.

    Returns what they hold, and their names as a prefix.
    """
    passed = ""
    while isinstance(content, Mapping):
        wrappers = [key for key in _WRAPPERS if _is_mapping(content, key)]
        if not wrappers:
            break
        if wanted != wrappers[0] and _is_mapping(content, wanted):
            break
        content = content[wrappers[0]]
        passed += f"{wrappers[0]}."
    return content, passed


def _is_mapping(content: Mapping[Any, Any], key: str) -> bool:
    return isinstance(content.get(key), Mapping)
