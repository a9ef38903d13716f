"""Gives stored tensors the names and layouts of a transformers or diffusers module, by that library's own rules."""

import inspect
import re
from collections.abc import Callable, Collection
from copy import deepcopy
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from scaletrain.checkpoint.weight_files import Tensors
from scaletrain.checkpoint.weights.libraries import is_diffusers, is_transformers
from scaletrain.errors import UsageError, abridge


class Source(NamedTuple):
    """Weights to load, by the module's names."""

    tensors: Tensors
    optional: set[str]  # the module's tensors that such a source needn't hold


class _Group(NamedTuple):
    """Stored tensors that transformers converts together, such as the experts of one layer."""

    converter: Any
    members: list[tuple[str, str]]  # each one's stored name, and the converter's pattern that it matches


def from_library(module: Any, stored: Tensors, names: Collection[str]) -> Source:
    """Convert `stored` for `module`. `names` are those of its state dict, as they would be without adapters."""
    if is_transformers(module):
        return _apply_ignore_lists(module, _from_transformers(module, stored, names), names)
    if is_diffusers(module):
        return Source(_from_diffusers(module, stored, names), set())
    return Source(stored, set())


def _from_diffusers(model: Any, stored: Tensors, names: Collection[str]) -> Tensors:
    stored = dict(stored)
    model._fix_state_dict_keys_on_load(stored)  # it only moves entries, so nothing is read
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    kept: Tensors = {}
    for name, read in stored.items():
        if name in names or not any(re.search(pattern, name) for pattern in ignored):
            kept[name] = read
    return kept


def _from_transformers(model: Any, stored: Tensors, names: Collection[str]) -> Tensors:
    try:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:  # before version 5, stored names differ by the base model's prefix at most
        return {_with_prefix(name, model.base_model_prefix, names): read for name, read in stored.items()}
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {}
    for converter in converters:
        for source_pattern in converter.source_patterns:
            by_pattern[source_pattern] = converter
    known = dict.fromkeys(names, True)
    # A plain state dict keeps its names, also where the base model has a tensor named as one of the head's.
    prefix = None
    if not stored.keys() <= known.keys():
        prefix = model.base_model_prefix
    tensors: Tensors = {}
    groups: dict[str, _Group] = {}
    for name in sorted(stored, key=loading.dot_natural_key):  # expert 2 comes before expert 10
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, known)
        if target not in known:
            tensors[name] = stored[name]
        elif pattern is None:
            tensors[target] = stored[name]
        else:
            group = groups.setdefault(target, _Group(by_pattern[pattern], []))
            group.members.append((name, pattern))
    return tensors | _converted_on_demand(model, stored, groups)


def _converted_on_demand(model: Any, stored: Tensors, groups: dict[str, _Group]) -> Tensors:
    """The tensors that `groups` give. A group is read and converted only when one of them is asked for."""

    @lru_cache(maxsize=1)  # one conversion may give several tensors, which are then read in a row
    def convert(target: str) -> dict[str, torch.Tensor]:
        return _convert(model, target, groups[target], lambda name: stored[name]())

    def read(target: str, name: str) -> torch.Tensor:
        return convert(target)[name]

    tensors: Tensors = {}
    for target, group in groups.items():
        patterns = group.converter.target_patterns
        results: Collection[str] = [target]
        if len(patterns) > 1 or "*" in patterns[0]:  # a dry run tells their names
            results = _convert(model, target, group, lambda name: stored[name]().to("meta"))
        tensors |= {name: partial(read, target, name) for name in results}
    return tensors


def _convert(model: Any, target: str, group: _Group, read: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
    converter = deepcopy(group.converter)  # it collects its inputs
    for name, pattern in group.members:
        converter.add_tensor(target, name, pattern, read(name))
    try:
        results = converter.convert(target, model=model, config=model.config)
    except (RuntimeError, ValueError, LookupError) as error:
        members = abridge([name for name, _ in group.members], 3)
        raise UsageError(f"transformers can't make {target} from {members}: {error}") from None
    tensors = {}
    for name, result in results.items():
        if isinstance(result, list):
            tensors[name] = result[0]
        else:
            tensors[name] = result
    return tensors


def _with_prefix(name: str, prefix: str, names: Collection[str]) -> str:
    for choice in (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}.")):
        if choice in names:
            return choice
    return name


def _apply_ignore_lists(model: Any, tensors: Tensors, names: Collection[str]) -> Source:
    """A model lists what its files may lack or hold in addition, such as the attention masks of older versions."""
    missing = set(names) - tensors.keys()
    unexpected = tensors.keys() - set(names)
    report = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
    adjust = getattr(model, "_adjust_missing_and_unexpected_keys", None)
    if adjust is not None and len(inspect.signature(adjust).parameters) == 1:  # it has had other signatures
        adjust(report)
    ignored = unexpected - report.unexpected_keys
    never_saved = set(model._keys_to_ignore_on_save or ())
    optional = (missing - report.missing_keys) | (missing & never_saved)
    kept = {name: read for name, read in tensors.items() if name not in ignored}
    return Source(kept, optional)
