"""Finds the weights that a path stands for, and gives them the names of the module that they are loaded into."""

import json
import os
import re
from collections.abc import Callable, Container
from copy import deepcopy
from functools import partial
from pathlib import Path

from torch import nn

from scaletrain.checkpoint.extra_state import extra_states
from scaletrain.checkpoint.folder.layout import step_of
from scaletrain.checkpoint.folder.store import Store, open_newest
from scaletrain.checkpoint.manifest import MANIFEST
from scaletrain.checkpoint.weight_files import Tensors
from scaletrain.checkpoint.weights.adapters import ADAPTER_WEIGHTS, DIFFUSERS_ADAPTER_WEIGHTS
from scaletrain.checkpoint.weights.conversion import Source, from_library
from scaletrain.checkpoint.weights.export_folder import read_mark
from scaletrain.checkpoint.weights.foreign import file_in, open_foreign, usual_file
from scaletrain.checkpoint.weights.libraries import adapter_configs
from scaletrain.checkpoint.weights.peft_loading import from_peft
from scaletrain.errors import UsageError, abridge, suggest

_PIPELINE_INDEX = "model_index.json"
_WRAPPED = re.compile(r"^(?:module\.|_orig_mod\.)")


def open_source(
    module: nn.Module,
    path: Path,
    model: str | None,
    namesake: str | None,
    prefix: str,
    ema: bool,
    base: str | os.PathLike[str] | None = None,
) -> Source:
    """The tensors at `path`, under the module's names and in its layout. The arguments are those of `load_into`."""
    if not path.exists():
        raise UsageError(f"There are no weights at {str(path)!r}: it does not exist.")
    file = None
    if _is_run_or_checkpoint(path):
        stored = _open_checkpoint(path, model, namesake, ema, base)
    elif base is not None:
        raise UsageError(f"{path} is no run or checkpoint, so `base` doesn't apply.")
    elif ema:
        raise UsageError(f"{path} is no run or checkpoint, so `ema` doesn't apply.")
    else:
        file = _weight_file(module, path, model, namesake)
        stored = open_foreign(file, prefix)
    targets = set(module.state_dict())
    renamed = _rename(stored, prefix, targets)
    if adapter_configs(module):
        source = from_peft(module, renamed, path, file)
    else:
        source = from_library(module, renamed, targets)
    if targets.isdisjoint(source.tensors):
        raise _nothing_matches(path, prefix, list(stored), targets)
    return source


def _is_run_or_checkpoint(path: Path) -> bool:
    if path.name in (MANIFEST, "checkpoints") or step_of(path.name) is not None:
        return True
    return (path / MANIFEST).is_file() or bool(Store(path).checkpoints())


def _open_checkpoint(
    path: Path, model: str | None, namesake: str | None, ema: bool, base: str | os.PathLike[str] | None
) -> Tensors:
    checkpoint = open_newest(path)
    checkpoint.base.look_in(base)
    chosen = _choose_model(list(checkpoint.manifest.models), model, namesake, path)
    tensors: Tensors = {}
    for name, key in checkpoint.manifest.weights(chosen, ema).items():
        tensors[name] = partial(checkpoint.read, key)
    for name, value in extra_states(checkpoint, chosen).items():
        tensors[name] = partial(deepcopy, value)
    return tensors


def _weight_file(module: nn.Module, path: Path, model: str | None, namesake: str | None) -> Path:
    """An export and a diffusers pipeline hold a folder for each model. peft has one for each named adapter."""
    models = _exported_models(path, adapter_configs(module))
    if (path / _PIPELINE_INDEX).is_file():
        models = sorted(folder.name for folder in path.iterdir() if usual_file(folder))
        of_same_class = [name for name in models if _class_in(path / name) == type(module).__name__]
        if len(of_same_class) == 1:
            namesake = of_same_class[0]
    elif any(path.glob("*.safetensors")) or any(path.glob("*.bin")):
        models = []
    if models:
        return file_in(path / _choose_model(models, model, namesake, path))
    if model is not None:
        raise UsageError(f"{path} holds no named models, so `model` doesn't apply. Use `prefix` to take a part of it.")
    if not path.is_dir():
        return path
    adapter_folders = [path / name for name in adapter_configs(module) if usual_file(path / name)]
    if adapter_folders and not usual_file(path):
        return file_in(adapter_folders[0])
    return file_in(path)


def _exported_models(path: Path, adapters: Container[str]) -> list[str]:
    files = [*path.glob("*/model.safetensors*"), *path.glob("*/model.pt")]
    for pattern in (ADAPTER_WEIGHTS, DIFFUSERS_ADAPTER_WEIGHTS):
        files += [file for file in path.glob(f"*/{pattern}") if file.parent.name not in adapters and read_mark(file)]
    return sorted({file.parent.name for file in files})


def _class_in(folder: Path) -> str | None:
    """The name of the model class that the folder's config.json is for."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return config.get("_class_name") or config["architectures"][0]
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _choose_model(models: list[str], model: str | None, namesake: str | None, path: Path) -> str:
    if model is not None and model not in models:
        raise UsageError(f"{path} has no model {model!r}. {suggest(model, models)}")
    if model:
        return model
    if namesake and namesake in models:
        return namesake
    if len(models) == 1:
        return models[0]
    raise UsageError(f"{path} holds several models: {abridge(models)}. Name one with `model`.")


def _rename(source: Tensors, prefix: str, targets: set[str]) -> Tensors:
    """Take the names under `prefix`, and strip what DDP and torch.compile put in front of them."""
    start = ""
    if prefix:
        start = prefix.rstrip(".") + "."
    renamed = {}
    for stored_name, read in source.items():
        name = _strip_wrappers(stored_name, until=lambda name: name.startswith(start))
        if name.startswith(start):
            name = _strip_wrappers(name.removeprefix(start), until=lambda name: name in targets)
            renamed[name] = read
    return renamed


def _strip_wrappers(name: str, until: Callable[[str], bool]) -> str:
    while not until(name) and _WRAPPED.match(name):
        name = _WRAPPED.sub("", name)
    return name


def _nothing_matches(path: Path, prefix: str, stored: list[str], targets: set[str]) -> UsageError:
    where = str(path)
    if prefix:
        where += f" under {prefix!r}"
    message = (
        f"Nothing in {where} matches the model: the source has {abridge(stored, 3)}, "
        f"and the model has {abridge(sorted(targets), 3)}."
    )
    first = min(targets, default="")
    prefixes = [name.removesuffix(f".{first}") for name in stored if name.endswith(f".{first}")]
    if prefixes:
        message += f" Try the prefix {prefixes[0]!r}."
    return UsageError(message)
