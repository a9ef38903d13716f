"""Loads weights into a plain module, from a run, a checkpoint, an export or another tool's file."""

import logging
import os
from collections.abc import Callable, Iterable
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from scaletrain.checkpoint.folder.store import damage_report
from scaletrain.checkpoint.tensorfile import DamagedError
from scaletrain.checkpoint.weight_files import Tensors, is_extra_state
from scaletrain.checkpoint.weights.sources import open_source
from scaletrain.errors import UsageError, abridge

log = logging.getLogger("scaletrain")

Put = Callable[[torch.Tensor, torch.Tensor], None]


class Loaded(NamedTuple):
    """What `load_weights` left out, by name. Both lists are empty if everything fitted."""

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
    base: str | os.PathLike[str] | None = None,
) -> Loaded:
    """Copy the weights at `path` into `module`, one tensor at a time.

    Args:
        module: A plain, unwrapped module.
        path: A run, a checkpoint, an export, a safetensors or torch file, or what `save_pretrained` wrote.
        model: Which model of a run, an export or a diffusers pipeline to take, where there are several.
        prefix: Take only this submodule of the source, such as "encoder".
        strict: False leaves out, and reports, names that are on one side only or differ in shape.
        ema: Take a run's moving average of the weights.
        base: Where the base model of a LoRA run lies now, if it has moved.
    """
    return load_into(module, Path(path).expanduser(), model, None, prefix, strict, ema, base=base)


def load_into(
    module: nn.Module,
    path: Path,
    model: str | None,
    namesake: str | None,
    prefix: str,
    strict: bool,
    ema: bool,
    put: Put | None = None,
    base: str | os.PathLike[str] | None = None,
) -> Loaded:
    """As `load_weights`. Without `model`, a source's model called `namesake` is taken.

    `put(target, values)` replaces the copy into each of the module's tensors.
    """
    try:
        source = open_source(module, path, model, namesake, prefix, ema, base)
        state = module.state_dict(keep_vars=True)
        targets = {}
        extra = []
        for name, value in state.items():
            if is_extra_state(name):
                extra.append(name)
            elif isinstance(value, torch.Tensor):
                targets[name] = value
        tensors = {name: read for name, read in source.tensors.items() if not is_extra_state(name)}
        if put is None and any(targets[name].is_meta for name in tensors if name in targets):
            log.warning("%s is loaded into meta tensors, which keep nothing. Use st.Model(..., weights=...).", path)
        loaded = _copy(tensors, targets, source.optional, path, strict, put or put_whole)
        _set_extra_state(module, extra, source.tensors, path)
        return loaded
    except DamagedError as error:
        raise damage_report(path, error) from None


def open_weights(module: nn.Module, path: str | os.PathLike[str]) -> dict[str, Callable[[], torch.Tensor]]:
    """What `load_weights` would copy into `module`: by each name in its state dict, a function that reads the tensor.

    Names that `path` has nothing for are left out. `module` may be on the meta device, and is not changed.
    """
    source = open_source(module, Path(path).expanduser(), model=None, namesake=None, prefix="", ema=False)
    return {name: source.tensors[name] for name in module.state_dict() if name in source.tensors}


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
    """Copy what matches in name and shape. With `strict`, names are checked before anything is copied."""
    matched = [name for name in source if name in targets]
    unexpected = [name for name in source if name not in targets]
    if strict:
        missing = _unfilled(targets, [*matched, *optional])
        if missing or unexpected:
            raise _mismatch(path, _report(missing, unexpected, []))
    misshapen = {}
    for name in matched:
        tensor = source[name]()
        target = targets[name]
        if tensor.shape == target.shape:
            put(target, tensor)
        else:
            misshapen[name] = f"{name} {tuple(tensor.shape)} for {tuple(target.shape)}"
            if strict or len(misshapen) == len(matched):
                raise _mismatch(path, _report([], [], list(misshapen.values())))
    copied = [name for name in matched if name not in misshapen]
    missing = _unfilled(targets, [*copied, *optional])
    if missing or unexpected:
        absent = [name for name in missing if name not in misshapen]
        log.warning("Loaded %s in part: %s.", path, _report(absent, unexpected, list(misshapen.values())))
    return Loaded(missing, [*unexpected, *misshapen])


def _unfilled(targets: dict[str, torch.Tensor], filled: Iterable[str]) -> list[str]:
    """A tied weight needs one of its names only, and torch itself does without BatchNorm's counter."""
    done = {id(targets[name]) for name in filled if name in targets}
    names = [name for name, tensor in targets.items() if id(tensor) not in done]
    return [name for name in names if not name.endswith("num_batches_tracked")]


def put_whole(target: torch.Tensor, values: torch.Tensor) -> None:
    """The `Put` of a plain module."""
    target.detach().copy_(values)


def _report(missing: list[str], unexpected: list[str], misshapen: list[str]) -> str:
    kinds = {"missing": missing, "unexpected": unexpected, "of another shape": misshapen}
    return "; ".join(f"{kind}: {abridge(names)}" for kind, names in kinds.items() if names)


def _mismatch(path: Path, report: str) -> UsageError:
    return UsageError(f"The weights in {path} don't fit the model ({report}). Set strict to false to load what fits.")
