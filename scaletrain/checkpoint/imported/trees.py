"""Finds the weights, the optimizers and the step in nested dicts, such as torch files and distributed checkpoints."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from scaletrain.checkpoint.imported.eight_bit import WRAPPER
from scaletrain.checkpoint.imported.source import Entry, Source, Stored, StoredOptimizer, unwrapped, whole_number
from scaletrain.checkpoint.weight_files import is_extra_state

_STEP_NAMES = re.compile(r"(global_|train_|completed_|num_)?(steps?|iter|iterations?|updates)|iter_num")
_NO_MODEL = re.compile(r"sched|scaler|rng|random|loader|sampler")  # in the names of entries beside the model's
# A stored config has its budget in `steps`, and a log or a list of records has earlier steps.
_OTHER_STEPS = re.compile(r"config|args|hparams|cfg|best|history|(^|\.)\d+($|\.)")


def with_stored(content: Any) -> Any:
    """A torch file's `content`, with a Stored in place of each tensor."""
    if isinstance(content, torch.Tensor):
        return Stored.of(content.detach)
    if isinstance(content, Mapping):
        return {key: with_stored(value) for key, value in content.items()}
    if type(content) in (list, tuple):
        return type(content)(with_stored(value) for value in content)
    return content


def with_tensors(content: Any) -> Any:
    """The inverse of `with_stored`. The tensors are copies, which outlast their file."""
    if isinstance(content, Stored):
        return content().clone()
    if isinstance(content, Mapping):
        return {key: with_tensors(value) for key, value in content.items()}
    if type(content) in (list, tuple):
        return type(content)(with_tensors(value) for value in content)
    return content


def weights_in(tree: Any, prefix: str = "") -> dict[str, Any]:
    """The tensors and the modules' extra state, under dotted names."""
    leaves = _leaves(tree, prefix)
    return {unwrapped(name): value for name, value in leaves if isinstance(value, Stored) or is_extra_state(name)}


def optimizers_in(tree: Any, place: str) -> list[StoredOptimizer]:
    """`place` names the file, for messages."""
    found = []
    for name, value in _leaves(tree, ""):
        if _is_optimizer(value):
            title = f"{name} in {place}".removeprefix(" in ")
            found.append(StoredOptimizer(title, _groups(value)))
    return found


def fill_from_tree(source: Source, tree: Any) -> None:
    """For a checkpoint whose layout was up to the user's script."""
    source.optimizers = optimizers_in(tree, source.path.name)
    source.weights = weights_in(tree)
    source.state_dicts = list(dict.fromkeys(unwrapped(prefix) for prefix in _state_dicts(tree, "")))
    for name, _ in _leaves(tree, ""):
        if _NO_MODEL.search(name) and name not in source.weights:
            source.left_behind.append(name.rpartition(".")[0] or name)
    find_step(source, tree)


def find_step(source: Source, tree: Any) -> None:
    """A script's own counter may count anything, so it is held against the optimizers' counts of their updates."""
    entries = {}
    for name, value in _leaves(tree, ""):
        if _may_be_the_step(name, value):
            entries[whole_number(value)] = name
    steps = [step for step in entries if step is not None]
    counts = source.update_counts
    steps = [step for step in steps if step in counts] or steps
    if len(steps) != 1:
        return
    step = steps[0]
    entry = f"its entry {entries[step]!r}"
    if counts and step == counts[0] - 1:
        source.step = counts[0]
        source.step_origin = f"the optimizer's count of its updates, since {entry} counts from 0"
    elif counts and step < counts[0]:  # as a count within the epoch is
        source.step_doubt = f"{entry} is {step}, and its optimizer has made {counts[0]} updates"
    else:
        source.step = step
        source.step_origin = entry


def _may_be_the_step(name: str, value: Any) -> bool:
    place, _, last = name.rpartition(".")
    if not _STEP_NAMES.fullmatch(last) or _NO_MODEL.search(place) or _OTHER_STEPS.search(place):
        return False
    return not isinstance(value, Stored) or not re.search("model|net|ema", place)  # a buffer may be called `step`


def _state_dicts(tree: Any, prefix: str) -> Iterator[str]:
    """The prefix of each tensor's own dict."""
    for key, value in _children(tree, prefix).items():
        if isinstance(value, Stored):
            yield prefix
        else:
            yield from _state_dicts(value, f"{prefix}{key}.")


def _leaves(tree: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    children = _children(tree, prefix)
    if not children:
        yield prefix.removesuffix("."), tree
    for key, value in children.items():
        yield from _leaves(value, f"{prefix}{key}.")


def _children(tree: Any, prefix: str) -> Mapping[Any, Any]:
    """An optimizer has none, and neither has a module's extra state."""
    if is_extra_state(prefix.removesuffix(".")) or _is_optimizer(tree):
        return {}
    if isinstance(tree, list | tuple) and any(isinstance(value, Mapping) for value in tree):
        return dict(enumerate(tree))
    if isinstance(tree, Mapping):
        return tree
    return {}


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, Mapping) and any(str(key).partition(".")[0] == "param_groups" for key in value)


def _groups(optimizer: Mapping[str, Any]) -> list[list[Entry]]:
    """A parameter is listed by its position or, where FSDP has written the file, by its name."""
    if "param_groups" not in optimizer:
        return _flattened_groups(optimizer)
    states = {str(key): state for key, state in optimizer.get("state", {}).items()}
    groups = []
    for group in optimizer["param_groups"]:
        settings = with_tensors({key: value for key, value in group.items() if key not in ("params", "param_names")})
        entries = []
        for key, name in zip(group["params"], group.get("param_names") or group["params"], strict=True):
            if isinstance(key, str):
                name = key
            entries.append(_entry(name, states.get(str(key), {}), settings))
        groups.append(entries)
    return groups


def _flattened_groups(optimizer: Mapping[str, Any]) -> list[list[Entry]]:
    """Under `flatten_optimizer_state_dict`, the keys are "state.<name>.<slot>" and "param_groups.<name>.<setting>"."""
    parts: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, value in optimizer.items():
        part, _, rest = key.partition(".")
        name, _, slot = rest.rpartition(".")
        parts[part].setdefault(name, {})[slot] = value
    entries = []
    for name, settings in parts["param_groups"].items():
        entries.append(_entry(name, parts["state"].get(name, {}), with_tensors(settings)))
    return [entries]


def _entry(name: Any, state: Mapping[str, Any], settings: Mapping[str, Any]) -> Entry:
    state = {**state, **state.get(WRAPPER, {})}
    state = {slot: value for slot, value in state.items() if value is not None and slot != WRAPPER}
    if isinstance(name, str):
        return Entry(unwrapped(name), state, settings)
    return Entry(None, state, settings)
