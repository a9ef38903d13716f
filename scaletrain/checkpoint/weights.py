"""Loads weights into a plain module, from a run, a checkpoint, an export or another tool's file."""

import logging
import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from scaletrain.checkpoint.foreign import Tensors, open_foreign
from scaletrain.checkpoint.manifest import MANIFEST
from scaletrain.checkpoint.store import Store, damage_report, open_newest, step_of
from scaletrain.checkpoint.tensorfile import DamagedError
from scaletrain.errors import UsageError, abridge, suggest

log = logging.getLogger("scaletrain")

Put = Callable[[torch.Tensor, torch.Tensor], None]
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
        path: A run, a checkpoint, an export, a folder with weights, or a safetensors or torch file.
        model: Which model of a run or export to take, where there are several.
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
        source = _open(path, model, namesake, prefix, ema)
        targets = {n: t for n, t in module.state_dict(keep_vars=True).items() if isinstance(t, torch.Tensor)}
        return _copy(_rename(source, prefix, set(targets), path), targets, path, strict, put or _put)
    except DamagedError as error:
        raise damage_report(path, error) from None


def _open(path: Path, model: str | None, namesake: str | None, prefix: str, ema: bool) -> Tensors:
    if not path.exists():
        raise UsageError(f"There are no weights at {str(path)!r}: it does not exist.")
    ours = path.name in (MANIFEST, "checkpoints") or step_of(path.name) is not None or (path / MANIFEST).is_file()
    if ours or Store(path).checkpoints():
        checkpoint = open_newest(path)
        keys = checkpoint.manifest.weights(_choose(list(checkpoint.manifest.models), model, namesake, path), ema)
        return {name: partial(checkpoint.read, key) for name, key in keys.items()}
    if ema:
        raise UsageError(f"{path} is no run or checkpoint, so `ema` doesn't apply.")
    exported = sorted({file.parent.name for end in ("safetensors*", "pt") for file in path.glob(f"*/model.{end}")})
    if exported and not any(path.glob("*.safetensors")) and not any(path.glob("*.bin")):
        return open_foreign(path / _choose(exported, model, namesake, path))
    if model is not None:
        raise UsageError(f"{path} holds no named models, so `model` doesn't apply. Use `prefix` to take a part of it.")
    return open_foreign(path, prefix)


def _choose(models: list[str], model: str | None, namesake: str | None, path: Path) -> str:
    if model is not None and model not in models:
        raise UsageError(f"{path} has no model {model!r}. {suggest(model, models)}")
    if chosen := model or (namesake if namesake in models else models[0] if len(models) == 1 else None):
        return chosen
    raise UsageError(f"{path} holds several models: {abridge(models)}. Name one with `model`.")


def _rename(source: Tensors, prefix: str, targets: set[str], path: Path) -> Tensors:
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
    if targets.isdisjoint(renamed):
        first = min(targets, default="")
        prefixes = [name.removesuffix(f".{first}") for name in source if name.endswith(f".{first}")]
        hint = f" Try the prefix {prefixes[0]!r}." if prefixes else ""
        raise UsageError(
            f"Nothing in {path}{f' under {prefix!r}' if prefix else ''} matches the model: the source has "
            f"{abridge(list(source), 3)}, and the model has {abridge(sorted(targets), 3)}.{hint}"
        )
    return renamed


def _copy(source: Tensors, targets: dict[str, torch.Tensor], path: Path, strict: bool, put: Put) -> Loaded:
    def unfilled(filled: Iterable[str]) -> list[str]:
        # A tied weight needs one of its names only, and torch itself does without BatchNorm's counter.
        done = {id(targets[name]) for name in filled}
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
