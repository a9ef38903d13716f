"""Loads weights into a plain module, from a run, a checkpoint, an export or another tool's file."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from scaletrain.checkpoint.extra_state import extra_states, is_extra_state
from scaletrain.checkpoint.folder.store import Store, damage_report, open_newest, step_of
from scaletrain.checkpoint.manifest import MANIFEST
from scaletrain.checkpoint.tensorfile import DamagedError
from scaletrain.checkpoint.weights.conversion import Source, from_library
from scaletrain.checkpoint.weights.foreign import Tensors, file_in, open_foreign, usual_file
from scaletrain.checkpoint.weights.libraries import adapter_configs
from scaletrain.checkpoint.weights.peft_loading import from_peft
from scaletrain.errors import UsageError, abridge, suggest

log = logging.getLogger("scaletrain")

Put = Callable[[torch.Tensor, torch.Tensor], None]
_PIPELINE_INDEX = "model_index.json"
_WRAPPED = re.compile(r"^(?:module\.|_orig_mod\.)")


class Loaded(NamedTuple):
    missing: list[str]  # in the module, and left as they were
    unexpected: list[str]  # in the source, and not used


def load_weights(
    module: nn.Module,
    path: str | os.PathLike[str],
    *,
    model: str | None = None,
    prefix: str = "",
    strict: bool = True,
    ema: bool = False,
) -> Loaded:
    """Copy the weights at `path` into `module`, one tensor at a time.

    Args:
        module: A plain, unwrapped module.
        path: A run, a checkpoint, an export, a safetensors or torch file, or what `save_pretrained` wrote.
        model: Which model of a run, an export or a diffusers pipeline to take, where there are several.
        prefix: Take only this submodule of the source, such as "encoder".
        strict: False leaves out, and reports, names that are on one side only or differ in shape.
        ema: Take a run's moving average of the weights.
    """
    return load_into(module, Path(path).expanduser(), model, None, prefix, strict, ema)


def load_into(
    module: nn.Module,
    path: Path,
    model: str | None,
    namesake: str | None,
    prefix: str,
    strict: bool,
    ema: bool,
    put: Put | None = None,
) -> Loaded:
    """As `load_weights`. Without `model`, a source's model called `namesake` is taken.

    `put(target, values)` replaces the copy into each of the module's tensors.
    """
    try:
        source = _source_for(module, path, model, namesake, prefix, ema)
        state = module.state_dict(keep_vars=True)
        targets = {n: t for n, t in state.items() if isinstance(t, torch.Tensor) and not is_extra_state(n)}
        extra = [name for name in state if is_extra_state(name)]
        tensors = {name: read for name, read in source.tensors.items() if not is_extra_state(name)}
        if put is None and any(targets[name].is_meta for name in tensors if name in targets):
            log.warning("%s is loaded into meta tensors, which keep nothing. Use st.Model(..., weights=...).", path)
        loaded = _copy(tensors, targets, source.optional, path, strict, put or _put)
        _set_extra_state(module, extra, source.tensors, path)
        return loaded
    except DamagedError as error:
        raise damage_report(path, error) from None


def open_weights(module: nn.Module, path: str | os.PathLike[str]) -> dict[str, Callable[[], torch.Tensor]]:
    """What `load_weights` would copy into `module`: by each name in its state dict, a function that reads the tensor.

    Names that `path` has nothing for are left out. `module` may be on the meta device, and is not changed.
    """
    source = _source_for(module, Path(path).expanduser(), None, None, "", False)
    return {name: source.tensors[name] for name in module.state_dict() if name in source.tensors}


def _source_for(
    module: nn.Module, path: Path, model: str | None, namesake: str | None, prefix: str, ema: bool
) -> Source:
    """The tensors at `path`, under the module's names and in its layout."""
    if not path.exists():
        raise UsageError(f"There are no weights at {str(path)!r}: it does not exist.")
    ours = path.name in (MANIFEST, "checkpoints") or step_of(path.name) is not None or (path / MANIFEST).is_file()
    file = None
    if ours or Store(path).checkpoints():
        stored = _open_checkpoint(path, model, namesake, ema)
    elif ema:
        raise UsageError(f"{path} is no run or checkpoint, so `ema` doesn't apply.")
    else:
        file = _weight_file(module, path, model, namesake)
        stored = open_foreign(file, prefix)
    targets = set(module.state_dict())
    renamed = _rename(stored, prefix, targets)
    source = (
        from_peft(module, renamed, path, file) if adapter_configs(module) else from_library(module, renamed, targets)
    )
    if targets.isdisjoint(source.tensors):
        raise _nothing_matches(path, prefix, list(stored), targets)
    return source


def _open_checkpoint(path: Path, model: str | None, namesake: str | None, ema: bool) -> Tensors:
    checkpoint = open_newest(path)
    chosen = _choose(list(checkpoint.manifest.models), model, namesake, path)
    tensors: Tensors = {
        name: partial(checkpoint.read, key) for name, key in checkpoint.manifest.weights(chosen, ema).items()
    }
    return tensors | {name: partial(deepcopy, value) for name, value in extra_states(checkpoint, chosen).items()}


def _weight_file(module: nn.Module, path: Path, model: str | None, namesake: str | None) -> Path:
    """An export and a diffusers pipeline hold a folder for each model. peft has one for each named adapter."""
    below = sorted({file.parent.name for end in ("safetensors*", "pt") for file in path.glob(f"*/model.{end}")})
    if (path / _PIPELINE_INDEX).is_file():
        below = sorted(folder.name for folder in path.iterdir() if usual_file(folder))
        alike = [name for name in below if _class_in(path / name) == type(module).__name__]
        namesake = alike[0] if len(alike) == 1 else namesake
    elif any(path.glob("*.safetensors")) or any(path.glob("*.bin")):
        below = []
    if below:
        return file_in(path / _choose(below, model, namesake, path))
    if model is not None:
        raise UsageError(f"{path} holds no named models, so `model` doesn't apply. Use `prefix` to take a part of it.")
    if not path.is_dir():
        return path
    adapters = [path / name for name in adapter_configs(module) if usual_file(path / name)]
    return file_in(adapters[0] if adapters and not usual_file(path) else path)


def _class_in(folder: Path) -> str | None:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return config.get("_class_name") or config["architectures"][0]
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _choose(models: list[str], model: str | None, namesake: str | None, path: Path) -> str:
    if model is not None and model not in models:
        raise UsageError(f"{path} has no model {model!r}. {suggest(model, models)}")
    if chosen := model or (namesake if namesake in models else models[0] if len(models) == 1 else None):
        return chosen
    raise UsageError(f"{path} holds several models: {abridge(models)}. Name one with `model`.")


def _rename(source: Tensors, prefix: str, targets: set[str]) -> Tensors:
    """Take the names under `prefix`, and strip what DDP and torch.compile put in front of them."""

    def stripped(name: str, wanted: Callable[[str], bool]) -> str:
        while not wanted(name) and _WRAPPED.match(name):
            name = _WRAPPED.sub("", name)
        return name

    start = prefix.rstrip(".") + "." if prefix else ""
    renamed = {}
    for name, read in source.items():
        if (name := stripped(name, lambda name: name.startswith(start))).startswith(start):
            renamed[stripped(name.removeprefix(start), targets.__contains__)] = read
    return renamed


def _nothing_matches(path: Path, prefix: str, stored: list[str], targets: set[str]) -> UsageError:
    first = min(targets, default="")
    prefixes = [name.removesuffix(f".{first}") for name in stored if name.endswith(f".{first}")]
    hint = f" Try the prefix {prefixes[0]!r}." if prefixes else ""
    return UsageError(
        f"Nothing in {path}{f' under {prefix!r}' if prefix else ''} matches the model: the source has "
        f"{abridge(stored, 3)}, and the model has {abridge(sorted(targets), 3)}.{hint}"
    )


def _set_extra_state(module: nn.Module, names: list[str], source: Tensors, path: Path) -> None:
    """Older exports lack it and safetensors can hold little of it, so its absence is no error."""
    absent = []
    for name in names:
        owner = module.get_submodule(name.rpartition(".")[0])
        if name not in source:
            absent.append(name)
        elif type(owner).set_extra_state is not nn.Module.set_extra_state:
            owner.set_extra_state(deepcopy(source[name]()))  # a copy, since the file may be mapped
    if absent:
        log.warning("%s lacks %s, so that extra state stays as it was built.", path, abridge(absent))


def _copy(
    source: Tensors, targets: dict[str, torch.Tensor], optional: set[str], path: Path, strict: bool, put: Put
) -> Loaded:
    def unfilled(filled: Iterable[str]) -> list[str]:
        # A tied weight needs one of its names only, and torch itself does without BatchNorm's counter.
        done = {id(targets[name]) for name in (*filled, *optional) if name in targets}
        return [n for n, t in targets.items() if id(t) not in done and not n.endswith("num_batches_tracked")]

    matched = [name for name in source if name in targets]
    unexpected = [name for name in source if name not in targets]
    if strict and (unexpected or unfilled(matched)):
        raise _mismatch(path, _report(unfilled(matched), unexpected, []))
    misshapen = {}
    for name in matched:
        tensor, target = source[name](), targets[name]
        if tensor.shape == target.shape:
            put(target, tensor)
        else:
            misshapen[name] = f"{name} {tuple(tensor.shape)} for {tuple(target.shape)}"
            if strict or len(misshapen) == len(matched):
                raise _mismatch(path, _report([], [], list(misshapen.values())))
    missing = unfilled(name for name in matched if name not in misshapen)
    if missing or unexpected:
        absent = [name for name in missing if name not in misshapen]
        log.warning("Loaded %s in part: %s.", path, _report(absent, unexpected, list(misshapen.values())))
    return Loaded(missing, [*unexpected, *misshapen])


def _put(target: torch.Tensor, values: torch.Tensor) -> None:
    target.detach().copy_(values)


def _report(missing: list[str], unexpected: list[str], misshapen: list[str]) -> str:
    kinds = {"missing": missing, "unexpected": unexpected, "of another shape": misshapen}
    return "; ".join(f"{kind}: {abridge(names)}" for kind, names in kinds.items() if names)


def _mismatch(path: Path, report: str) -> UsageError:
    return UsageError(f"The weights in {path} don't fit the model ({report}). Set strict to false to load what fits.")
