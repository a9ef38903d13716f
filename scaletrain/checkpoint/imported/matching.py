"""Finds each of a task's models among another trainer's weights, under whatever prefix its wrapper gave it."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from scaletrain.checkpoint.imported.source import ACCELERATE, Shape, Source, Stored
from scaletrain.checkpoint.imported.trees import with_tensors
from scaletrain.checkpoint.weight_files import Tensors, is_extra_state
from scaletrain.checkpoint.weights.conversion import from_library
from scaletrain.checkpoint.weights.libraries import adapter_configs, stand_in
from scaletrain.checkpoint.weights.peft_loading import from_peft
from scaletrain.errors import UsageError, abridge

_COPY = re.compile(r"(?i)(^|[._])(ema|swa|avg|averaged?|teacher|target|momentum|ref|reference)($|[._])")


@dataclass(frozen=True)
class Parameter:
    """One of a model's parameters, as it was before any backend sharded it."""

    key: str  # "<model>/<name>"
    shape: Shape
    trainable: bool
    stored_names: tuple[str, ...]  # what the source would call it; a tied one has several
    layer: type = nn.Module

    @property
    def name(self) -> str:
        return self.key.partition("/")[2]


@dataclass(frozen=True)
class Match:
    """How a model fits the weights under one prefix.

    Attributes:
        inner: The path in the model of the module that was saved, if the model is a wrapper itself.
        tensors: What there is to load, by that module's names.
        kept: The names of those that the source lacks, and that keep the task's own weights.
        unused: What the source has under the prefix, and the model hasn't.
        faults: Why it doesn't fit, if it doesn't.
    """

    prefix: str
    inner: str
    tensors: Tensors
    kept: list[str]
    unused: list[str]
    faults: list[str]


class Matcher:
    """Assigns a source's weights to a task's models, one model after another as they are built.

    Args:
        spelled: The prefixes that the config gives, by model.

    Attributes:
        matches: By model. A teacher that the source lacks has none.
        parameters: By model, in its own order.
    """

    def __init__(self, source: Source, spelled: Mapping[str, str]) -> None:
        self.source = source
        self.matches: dict[str, Match] = {}
        self.parameters: dict[str, list[Parameter]] = {}
        self._spelled = {name: _dotted(prefix) for name, prefix in spelled.items()}

    def match(self, name: str, module: nn.Module, models: Collection[str], is_teacher: bool, has_lora: bool) -> bool:
        """Returns whether the source has the model. `models` names all of the task's."""
        attempts = list(self._attempts(name, module, has_lora))
        fitting = self._distinct([match for match in attempts if not match.faults])
        if not fitting and (not is_teacher or name in self._spelled):
            raise self._misfit(name, attempts)
        prefixes = self._narrowed(name, sorted(fitting), models, is_teacher)
        if not prefixes and is_teacher:
            return False
        if len(prefixes) != 1:
            raise self._ambiguous(name, sorted(fitting))
        match = self.matches[name] = fitting[prefixes[0]]
        self.parameters[name] = _parameters(name, module, match)
        return True

    def load(self, name: str, module: nn.Module, put: Callable[[torch.Tensor, Stored], None]) -> list[str]:
        """Hand `put` each of the model's tensors in turn, with what to read for it. Returns their keys."""
        match = self.matches[name]
        saved = module.get_submodule(match.inner)
        targets = saved.state_dict(keep_vars=True)
        loaded = {}
        for key, read in match.tensors.items():
            if is_extra_state(key):
                saved.get_submodule(key.rpartition(".")[0]).set_extra_state(with_tensors(read))
            elif id(targets[key]) not in loaded:
                stored = read if isinstance(read, Stored) else Stored.of(read().detach)
                if stored.shape != targets[key].shape:  # of a converted tensor, this shows only now
                    raise self._another_model(name, [_misshapen(key, stored.shape, targets[key].shape)])
                put(targets[key], stored)
                loaded[id(targets[key])] = f"{name}/{_dotted(match.inner)}{key}"
        return list(loaded.values())

    def strangers(self) -> list[str]:
        """The names of the source's tensors that belong to no trained model."""
        prefixes = tuple(match.prefix for match in self.matches.values())
        unused = {match.prefix + name for match in self.matches.values() for name in match.unused}
        tensors = [name for name, value in self.source.weights.items() if isinstance(value, Stored)]
        return [name for name in tensors if name in unused or not name.startswith(prefixes)]

    def _attempts(self, name: str, module: nn.Module, has_lora: bool) -> Iterator[Match]:
        is_spelled = name in self._spelled
        may_lack_frozen = has_lora or is_spelled or self.source.omits_frozen
        for inner in _inner_paths(module):
            saved = module.get_submodule(inner)
            prefixes = ["", *likely_prefixes(self.source.weights, saved.state_dict())]
            if is_spelled:
                prefixes = [self._spelled[name], f"{self._spelled[name]}module."]
            attempts = [self._attempt(saved, inner, prefix, may_lack_frozen, is_spelled) for prefix in {*prefixes}]
            yield from sorted(attempts, key=lambda match: match.prefix)
            if not all(match.faults for match in attempts):
                return

    def _attempt(self, module: nn.Module, inner: str, prefix: str, may_lack_frozen: bool, may_skip: bool) -> Match:
        source = self.source
        stored = {name.removeprefix(prefix): value for name, value in source.weights.items() if name.startswith(prefix)}
        targets = module.state_dict(keep_vars=True)
        try:
            if adapter_configs(module):
                # On a copy with memory, so that an adapter doesn't bring the base model that it names.
                found = from_peft(stand_in(module, lambda name: "cpu"), stored, source.path, source.file)
            else:
                found = from_library(module, stored, targets.keys())
        except UsageError as error:
            return Match(prefix, inner, {}, [], [], [" ".join(str(error).splitlines()[:2]).rstrip(".")])
        tensors = {name: read for name, read in found.tensors.items() if name in targets}
        computed = dict(module.named_buffers())  # which earlier versions of a model may have saved
        unused = [name for name in found.tensors if name not in targets and name not in computed]

        filled = {id(targets[name]) for name in tensors}
        kept = []
        missing = []
        for name, target in targets.items():
            if id(target) in filled or is_extra_state(name):
                continue
            kept.append(name)
            may_lack = may_lack_frozen or name in found.optional or name.endswith("num_batches_tracked")
            if target.requires_grad or not may_lack:
                missing.append(name)
        faults = []
        for name, read in tensors.items():
            if isinstance(read, Stored) and not is_extra_state(name) and read.shape != targets[name].shape:
                faults.append(_misshapen(name, read.shape, targets[name].shape))
        faults = faults[:3]
        if missing or not tensors:
            faults.append(f"it lacks {abridge(missing or kept, 3)}")
        if unused and not may_skip:
            faults.append(f"the model lacks {abridge(unused, 3)}")
        return Match(prefix, inner, tensors, kept, unused, faults)

    def _distinct(self, matches: list[Match]) -> dict[str, Match]:
        """By prefix. transformers adds or removes "model." by itself, and so finds one set of tensors under several."""

        def unchanged_names(match: Match) -> int:
            return sum(match.prefix + name in self.source.weights for name in match.tensors)

        distinct = {}
        seen: set[int] = set()
        for match in sorted(matches, key=unchanged_names, reverse=True):
            tensors = {id(read) for read in match.tensors.values() if isinstance(read, Stored)}
            if not tensors or not tensors <= seen:
                distinct[match.prefix] = match
            seen |= tensors
        return distinct

    def _narrowed(self, name: str, prefixes: list[str], models: Collection[str], is_teacher: bool) -> list[str]:
        """Where the model fits in several places, as beside its average, the names may tell which is meant."""
        if name in self._spelled:
            return prefixes
        if is_teacher and len(prefixes) == 1 and not _is_named(prefixes[0], name):
            return []  # those are its source's weights
        taken = {*self._spelled.values(), *(match.prefix for match in self.matches.values())}
        free = [prefix for prefix in prefixes if prefix not in taken]
        if len(prefixes) == 1:
            return free
        if self.source.kind == ACCELERATE and {prefix.partition(".")[0] for prefix in free} > {"model"}:
            return free  # its files are numbered, and the first is called "model" whatever it holds
        others = [model for model in models if model != name]
        free = [prefix for prefix in free if not any(_is_named(prefix, other) for other in others)] or free
        alike = [prefix for prefix in free if bool(_COPY.search(prefix)) == is_teacher]
        for choice in (alike, free):
            named = [prefix for prefix in choice if _is_named(prefix, name)]
            if len(named) == 1:
                return named
            if len(choice) == 1:
                return choice
        return free

    def _misfit(self, name: str, attempts: list[Match]) -> UsageError:
        nearest = max(attempts, key=lambda match: (len(match.tensors), -len(match.unused)))
        faults = nearest.faults
        if nearest.prefix:
            faults = [f"under {nearest.prefix!r}, {faults[0]}", *faults[1:]]
        error = self._another_model(name, faults)
        if len(faults) == 1 and nearest.unused and nearest.tensors and name not in self._spelled:
            return UsageError(f"{error} To leave those out, add {_how_to_spell(name, nearest.prefix)}.")
        return error

    def _another_model(self, name: str, faults: list[str]) -> UsageError:
        return UsageError(
            f"Can't resume from {self.source.path}: it is of another model than {name!r}: {'; '.join(faults)}. "
            "Build the model as it was built there, or load what fits with `weights`."
        )

    def _ambiguous(self, name: str, prefixes: list[str]) -> UsageError:
        places = " and ".join(repr(prefix.removesuffix(".")) for prefix in prefixes)
        return UsageError(
            f"Can't resume from {self.source.path}: it is ambiguous which weights are those of {name!r}. It fits "
            f"{places}, and so may another model. Name each model's prefix, as in {_how_to_spell(name, prefixes[0])}."
        )


def likely_prefixes(stored: Iterable[str], names: Collection[str]) -> list[str]:
    """The prefixes under which many of `names` are among the `stored` ones."""
    counts: Counter[str] = Counter()
    for name in stored:
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
            if name[start:] in names:
                counts[name[:start]] += 1
    most = max(counts.values(), default=0)
    return [prefix for prefix, count in counts.items() if 2 * count >= most]


def _inner_paths(module: nn.Module) -> Iterator[str]:
    """The model itself and then, for as long as one child holds all its tensors, that child."""
    path = ""
    while True:
        yield path.removesuffix(".")
        heads = {name.partition(".")[0] for name in module.state_dict()}
        children = dict(module.named_children())
        if len(heads) != 1 or not heads <= children.keys() or adapter_configs(module):
            return
        head = heads.pop()
        module = children[head]
        path += f"{head}."


def _parameters(model: str, module: nn.Module, match: Match) -> list[Parameter]:
    names: dict[nn.Parameter, list[str]] = {}
    for name, tensor in module.named_parameters(remove_duplicate=False):
        names.setdefault(tensor, []).append(name)
    parameters = []
    for tensor, aliases in names.items():
        stored = tuple(match.prefix + alias.removeprefix(_dotted(match.inner)) for alias in aliases)
        layer = type(module.get_submodule(aliases[0].rpartition(".")[0]))
        parameters.append(Parameter(f"{model}/{aliases[0]}", tuple(tensor.shape), tensor.requires_grad, stored, layer))
    return parameters


def _is_named(prefix: str, model: str) -> bool:
    return f".{prefix}".endswith((f".{model}.", f".{model}.module."))


def _dotted(prefix: str) -> str:
    if prefix:
        return prefix.removesuffix(".") + "."
    return ""


def _misshapen(name: str, stored: Any, wanted: Any) -> str:
    return f"{name} is {tuple(stored)} there and {tuple(wanted)} here"


def _how_to_spell(model: str, prefix: str) -> str:
    return '"resume_mapping": ' + json.dumps({"models": {model: prefix.removesuffix(".")}})
