"""Opens weights that other tools wrote, without running any code from them."""

import argparse
import json
import logging
import re
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from scaletrain.checkpoint.extra_state import is_extra_state
from scaletrain.checkpoint.weights.adapters import ADAPTER_WEIGHTS, DIFFUSERS_ADAPTER_WEIGHTS
from scaletrain.checkpoint.weights.export_folder import differing_exports
from scaletrain.errors import UsageError, abridge

log = logging.getLogger("scaletrain")

Tensors = dict[str, Callable[[], Any]]  # read on demand; only a module's extra state may be other than a tensor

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
        return _open_safetensors(path)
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
    content = _unwrap(_load_without_code(path), wanted)
    tensors = _flatten(content, "")
    if not tensors:
        raise UsageError(f"{path} holds no state dict.")
    return tensors


def _unwrap(content: Any, wanted: str) -> Any:
    """Go down through wrappers such as {"state_dict": ...}, but not past one that has `wanted` beside it."""
    while isinstance(content, Mapping):
        wrappers = [key for key in _WRAPPERS if _is_mapping(content, key)]
        if not wrappers:
            break
        if wanted != wrappers[0] and _is_mapping(content, wanted):
            break
        content = content[wrappers[0]]
    return content


def _load_without_code(path: Path) -> Any:
    try:
        # Leaving the context removes its entries, even those that the caller had added.
        added = [entry for entry in _plain_data() if entry not in torch.serialization.get_safe_globals()]
        with torch.serialization.safe_globals(added):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        match = re.search(r"(?:GLOBAL |but got <class ')([\w.]+)", str(error))
        if match:
            raise UsageError(
                f"{path} holds a Python object ({match[1]}), and opening it could run code. "
                "If you trust the file, load it yourself and save its state dict alone."
            ) from None
        raise UsageError(
            f"{path} is not a readable torch file ({type(error).__name__}). Was it copied whole?"
        ) from None


def _plain_data() -> list[Any]:
    """What training scripts save beside their weights, and what runs no code: NumPy's numbers, and parsed arguments."""
    array: Any = np.zeros(1).__reduce__()[0]
    scalar: Any = np.float64(0).__reduce__()[0]
    allowed: list[Any] = [argparse.Namespace, np.ndarray, np.dtype]
    allowed += {type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDU"}
    for home in ("numpy.core.multiarray", "numpy._core.multiarray"):  # NumPy 1 and 2
        allowed += [(array, f"{home}._reconstruct"), (scalar, f"{home}.scalar")]
    # A pickled generator is of no use here, so it is read as nothing.
    generators = [f"_pickle.__{kind}_ctor" for kind in ("generator", "bit_generator", "randomstate")]
    generators += ["bit_generator.SeedSequence", "bit_generator.__pyx_unpickle_SeedSequence"]
    generators += ["_pcg64.PCG64", "_pcg64.PCG64DXSM", "_mt19937.MT19937", "_philox.Philox", "_sfc64.SFC64"]
    return allowed + [(_Skipped, f"numpy.random.{name}") for name in generators]


class _Skipped:
    """Stands in for a pickled object, and keeps nothing of it."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _is_mapping(content: Mapping[Any, Any], key: str) -> bool:
    return isinstance(content.get(key), Mapping)


def _flatten(content: Any, prefix: str) -> Tensors:
    """Dotted names, so that a prefix picks "generator" out of {"generator": {...}, "critic": {...}}."""
    name = prefix.removesuffix(".")
    if prefix and (isinstance(content, torch.Tensor) or is_extra_state(name)):
        return {name: lambda: content}
    if not isinstance(content, Mapping) or prefix.count(".") > 64:
        return {}
    tensors: Tensors = {}
    for key, value in content.items():
        tensors |= _flatten(value, f"{prefix}{key}.")
    return tensors
