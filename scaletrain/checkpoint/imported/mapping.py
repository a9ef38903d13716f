"""Works out which parameter each state of a stored optimizer belongs to, and refuses where that is in doubt."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from itertools import permutations
from typing import Any

from torch import nn

from scaletrain.checkpoint.imported.matching import Matcher, Parameter, likely_prefixes
from scaletrain.checkpoint.imported.orders import TOO_MANY, Assignment, Candidate, Rule, assignments
from scaletrain.checkpoint.imported.source import HF_TRAINER, Entry, StoredOptimizer
from scaletrain.errors import UsageError, abridge

Order = Sequence[str | list[str]]  # as in the config: patterns, or lists of them
Scope = list[Candidate]

_MOST_MODELS_TO_REORDER = 4
_REST = "*"


def _has_no_decay_in_hf_trainer(parameter: Parameter) -> bool:
    named = re.search(r"bias|layernorm|rmsnorm|(^|\.)norm($|\.)|_norm($|\.)", parameter.name.lower())
    return bool(named) or issubclass(parameter.layer, nn.LayerNorm)


def _is_bias_or_norm(parameter: Parameter) -> bool:
    return "bias" in parameter.name or "Norm" in parameter.layer.__name__


# The usual choices of the parameters that are spared weight decay.
_SPLITS: list[Callable[[Parameter], bool]] = [
    _has_no_decay_in_hf_trainer,
    _is_bias_or_norm,
    lambda parameter: len(parameter.shape) < 2,
    lambda parameter: "bias" in parameter.name,
    lambda parameter: bool(re.search(r"bias|LayerNorm\.weight|layer_norm\.weight", parameter.name)),
    lambda parameter: _is_bias_or_norm(parameter) or issubclass(parameter.layer, nn.Embedding),
]


class OptimizerMapping:
    """Assigns the states of all of a source's optimizers, once its weights have been matched.

    Args:
        parts: The keys of the parameters of each of our optimizers.
        settings: By key, the hyperparameters that a parameter has here.
        spelled: The orders that the config gives, by the number of the stored optimizer.

    Attributes:
        notes: For each stored optimizer, how its parameters were told.
    """

    def __init__(
        self,
        matcher: Matcher,
        parts: Sequence[Collection[str]],
        settings: Mapping[str, Mapping[str, Any]],
        spelled: Mapping[str, Order],
    ) -> None:
        self.notes: list[str] = []
        self._source = matcher.source
        self._models = matcher.parameters
        self._parts = parts
        self._settings = settings
        self._spelled = spelled
        # A tensor outside our models has no "<model>" in its key. It may be a parameter there, or a buffer.
        weights = self._source.weights
        self._strangers = [Parameter(f"/{name}", weights[name].shape, False, (name,)) for name in matcher.strangers()]
        self._everything = [parameter for model in self._models.values() for parameter in model] + self._strangers

    def states(self) -> dict[str, Entry]:
        """By the parameter's key."""
        optimizers = self._source.optimizers
        unknown = self._spelled.keys() - set(map(str, range(len(optimizers))))
        if unknown:
            known = ", ".join(f'"{number}" for {optimizer.title}' for number, optimizer in enumerate(optimizers))
            raise UsageError(f"resume_mapping.optimizers has {min(unknown)!r}, but its keys are {known}.")
        states: dict[str, Entry] = {}
        for number, optimizer in enumerate(optimizers):
            entries = optimizer.entries
            assignment, how = self._assign(number, optimizer)
            for position, key in sorted(assignment):
                if key in states:
                    raise self._refusal(number, f"it gives a second state to {key}")
                states[key] = entries[position]
            self.notes.append(f"{optimizer.title}: {len(assignment)} parameter(s), {how}")
        return states

    def _assign(self, number: int, optimizer: StoredOptimizer) -> tuple[Assignment, str]:
        if all(entry.shape is None for entry in optimizer.entries):
            return frozenset(), "since it has no state"
        if str(number) in self._spelled:
            return self._as_spelled(number, optimizer), "in the order of resume_mapping"
        for search, how in (
            (self._by_name, "by name"),
            (self._by_order, "in the model's order within each group, checked by their shapes"),
            (self._by_shape, "by their shapes, which all differ"),
        ):
            found = search(optimizer)
            if len(found) == 1:
                return found.pop(), how
            if found:
                raise self._ambiguous(number, found)
        sizes = " + ".join(str(len(group)) for group in optimizer.groups)
        trainable = sum(parameter.trainable for parameter in self._everything)
        raise self._refusal(
            number,
            f"the shapes of its {sizes} parameters fit no usual order of the {trainable} that are trained here. "
            "It may be of another model",
        )

    def _by_name(self, optimizer: StoredOptimizer) -> set[Assignment]:
        """The names may be those of a submodule, or have DDP's prefix where the weights don't."""
        stateful = {position: entry for position, entry in enumerate(optimizer.entries) if entry.shape is not None}
        by_name = {name: parameter for parameter in self._everything for name in parameter.stored_names}
        for wrapper in ("", "module."):
            names = {position: (entry.name or "").removeprefix(wrapper) for position, entry in stateful.items()}
            roots = likely_prefixes(by_name, set(names.values()))
            if optimizer.root in roots:
                roots = [optimizer.root]
            found = set()
            for root in roots:
                pairs = [(position, by_name.get(root + name)) for position, name in names.items()]
                fitting = [(at, known.key) for at, known in pairs if known and known.shape == stateful[at].shape]
                if len(fitting) == len(pairs):
                    found.add(frozenset(fitting))
            of_trained = {assignment for assignment in found if all(key in self._settings for _, key in assignment)}
            if found:
                return of_trained or found  # an average or a teacher has the same names
        return set()

    def _by_order(self, optimizer: StoredOptimizer) -> set[Assignment]:
        groups = [group for group in optimizer.groups if group]
        for scopes in self._scopes():
            found = _search(groups, scopes, [_any_group])
            if len(found) > 1:
                for rules in self._rules(groups):
                    narrowed = _search(groups, scopes, rules)
                    if narrowed:
                        return narrowed
            if found:
                return found
        return set()

    def _by_shape(self, optimizer: StoredOptimizer) -> set[Assignment]:
        trainable = [parameter for parameter in self._everything if parameter.trainable]
        counts = Counter(parameter.shape for parameter in trainable)
        keys = {parameter.shape: parameter.key for parameter in trainable if counts[parameter.shape] == 1}
        shapes = {position: entry.shape for position, entry in enumerate(optimizer.entries) if entry.shape is not None}
        if not set(shapes.values()) <= keys.keys():
            return set()
        return {frozenset((position, keys[shape]) for position, shape in shapes.items())}

    def _scopes(self) -> Iterator[list[Scope]]:
        """What an optimizer may have been given, likeliest first: all or one of ours, and then any selection."""
        orders = self._orders()
        wholes = [self._settings, *self._parts, *({p.key for p in model} for model in self._models.values())]
        scopes = [_scope(order, whole) for order in orders for whole in wholes]
        yield list({tuple(scope): scope for scope in scopes}.values())
        yield [[Candidate(parameter, "may") for parameter in order] for order in orders]
        yield [[Candidate(parameter, "may") for parameter in order] for order in self._orders_of_models()]

    def _orders(self) -> list[list[Parameter]]:
        """The parameters in the order that the other trainer's module had, or in each that it may have had."""
        places = {name: place for place, name in enumerate(self._source.weights)}
        known = {p.key: [places[name] for name in p.stored_names if name in places] for p in self._everything}
        if self._source.ordered and all(known.values()):
            as_stored = sorted(self._everything, key=lambda parameter: min(known[parameter.key]))
            return _in_any_order(self._by_state_dict(as_stored))
        return self._orders_of_models()

    def _orders_of_models(self) -> list[list[Parameter]]:
        return _in_any_order([model for model in (*self._models.values(), self._strangers) if model])

    def _by_state_dict(self, parameters: list[Parameter]) -> list[list[Parameter]]:
        """Split by the dict that each was saved in. All dicts with nothing of our models count as one."""

        def state_dict_of(parameter: Parameter) -> str:
            return max(filter(parameter.stored_names[0].startswith, self._source.state_dicts), key=len, default="")

        ours = {state_dict_of(parameter) for model in self._models.values() for parameter in model}
        parts: dict[str | None, list[Parameter]] = {}
        for parameter in parameters:
            prefix = state_dict_of(parameter)
            parts.setdefault(prefix if prefix in ours else None, []).append(parameter)
        return list(parts.values())

    def _rules(self, groups: Sequence[Sequence[Entry]]) -> Iterator[list[Rule]]:
        """What may decide between several assignments. The first list of rules that any of them obeys counts."""
        if len(groups) == 2 and self._source.kind == HF_TRAINER:
            yield [partial(_split, _has_no_decay_in_hf_trainer, 1)]
        rules: list[Rule] = []
        if len({_rate_and_decay(group[0].settings) for group in groups}) == len(groups):
            rules.append(partial(self._has_settings_of, groups))
        for group in _groups_spared_decay(groups):
            rules += [partial(_split, is_spared, group) for is_spared in _SPLITS]
        yield rules

    def _has_settings_of(self, groups: Sequence[Sequence[Entry]], parameter: Parameter, group: int) -> bool:
        """A config that repeats each group's rate and decay says which parameters were in it."""
        ours = self._settings.get(parameter.key)
        return ours is None or _rate_and_decay(ours) == _rate_and_decay(groups[group][0].settings)

    def _as_spelled(self, number: int, optimizer: StoredOptimizer) -> Assignment:
        listed = self._listed(number)
        entries = optimizer.entries
        as_they_are = [Candidate(parameter, "must") for parameter in listed]
        for scope in (_scope(listed, self._settings), as_they_are):
            found = assignments([entries], scope, _any_group)
            if len(found) == 1:
                return found.pop()
        if len(listed) != len(entries):
            listed = [parameter for parameter in listed if parameter.trainable]
        fault = f"resume_mapping lists {len(listed)} parameters, and it has {len(entries)}"
        if len(listed) == len(entries):
            for position, (parameter, entry) in enumerate(zip(listed, entries, strict=True)):
                if entry.shape not in (None, parameter.shape):
                    fault = f"its state {position} is {entry.shape}, and resume_mapping has {parameter.key} there"
                    break
        raise self._refusal(number, fault)

    def _listed(self, number: int) -> list[Parameter]:
        """Each item takes what it matches, in the model's order. "*" takes what no other item does."""
        order = self._orders()[0]
        claimed: set[Parameter] = set()
        for items in self._spelled.values():
            for item in items:
                if item != _REST:
                    claimed.update(_matching(item, order))
        listed: list[Parameter] = []
        for item in self._spelled[str(number)]:
            if item == _REST:
                listed += [parameter for parameter in order if parameter not in claimed]
            else:
                listed += _matching(item, order)
        return list(dict.fromkeys(listed))

    def _ambiguous(self, number: int, found: set[Assignment]) -> UsageError:
        if found & TOO_MANY:
            return self._refusal(number, "the order of its parameters is ambiguous, since many have the same shape")
        one, other = map(dict, sorted(map(sorted, found))[:2])
        position = min(at for at in one if one[at] != other[at])
        keys = [one[position], other[position]]
        fault = f"the order of its parameters is ambiguous. By the shapes, its state {position} could be that of "
        return self._refusal(number, fault + " or ".join(key.removeprefix("/") for key in keys))

    def _refusal(self, number: int, fault: str) -> UsageError:
        example = ["*", ["*.bias", "*norm*"]]
        return UsageError(
            f"Can't resume from {self._source.path}: {self._source.optimizers[number].title} names its state by "
            f"position, and {fault}. List the parameters in the order in which that optimizer was given them, as in "
            f'"resume_mapping": {json.dumps({"optimizers": {str(number): example}})}. Each item is a pattern, or '
            'a list of them, and takes its parameters in the model\'s order. "*" takes all that no other item does.'
        )


def _scope(order: Sequence[Parameter], whole: Collection[str]) -> Scope:
    """All trainable parameters of `whole`. Frozen ones may have been handed to the optimizer too, or not."""
    scope = []
    for parameter in order:
        if parameter.trainable and parameter.key in whole:
            scope.append(Candidate(parameter, "must"))
        elif not parameter.trainable:
            scope.append(Candidate(parameter, "idle"))
    return scope


def _in_any_order(models: Sequence[list[Parameter]]) -> list[list[Parameter]]:
    """The parameters of `models`, one model after another. The given order comes first."""
    if len(models) > _MOST_MODELS_TO_REORDER:
        return [[parameter for model in models for parameter in model]]
    return [[parameter for model in order for parameter in model] for order in permutations(models)]


def _search(groups: Sequence[Sequence[Entry]], scopes: Sequence[Scope], rules: Sequence[Rule]) -> set[Assignment]:
    found: set[Assignment] = set()
    for scope in scopes:
        for rule in rules:
            found |= assignments(groups, scope, rule)
    return found


def _rate_and_decay(settings: Mapping[str, Any]) -> tuple[str, str]:
    """Rounded, since one trainer's 3e-4 may be another's 3 * 1e-4."""
    rate = settings.get("initial_lr", settings.get("lr"))
    return f"{float(rate or 0):.6g}", f"{float(settings.get('weight_decay') or 0):.6g}"


def _groups_spared_decay(groups: Sequence[Sequence[Entry]]) -> list[int]:
    """Which may be the one without decay, if the groups can be a split for weight decay at all."""
    if len(groups) != 2:
        return []
    rates, decays = zip(*(_rate_and_decay(group[0].settings) for group in groups), strict=True)
    if decays[0] != decays[1]:
        return [decays.index(min(decays, key=float))]
    if rates[0] != rates[1]:  # they were split for their rates
        return []
    return [0, 1]


def _any_group(parameter: Parameter, group: int) -> bool:
    return True


def _split(is_spared: Callable[[Parameter], bool], spared_group: int, parameter: Parameter, group: int) -> bool:
    return is_spared(parameter) == (group == spared_group)


def _matching(item: str | list[str], order: Sequence[Parameter]) -> list[Parameter]:
    """A pattern is over a parameter's name, with or without "<model>/" before it."""
    patterns = [item] if isinstance(item, str) else item
    found = []
    for parameter in order:
        if any(fnmatchcase(name, pattern) for name in (parameter.key, parameter.name) for pattern in patterns):
            found.append(parameter)
    if not found:
        names = abridge([parameter.key for parameter in order], 3)
        raise UsageError(f"resume_mapping.optimizers has {item!r}, which matches no parameter. They are {names}.")
    return found
