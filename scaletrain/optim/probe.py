"""Learns how an optimizer behaves by running it on small tensors, so that any class can be used safely.

A few steps can show that an optimizer is not element-wise, but never that it is. Only a known class steps shards.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from scaletrain.backends import Create
from scaletrain.backends.optimizers.methods import TRIAL_SHAPE, Method, forked_generators, is_elementwise, is_familiar
from scaletrain.backends.optimizers.step_hooks import is_customised
from scaletrain.checkpoint.nested_state import flatten_state
from scaletrain.errors import ScaletrainError, UsageError
from scaletrain.torch_internals import OPTIMIZER_STEPPED_MARK

_SHAPE = TRIAL_SHAPE[:2]
_CUT = 1000  # inside a row, as a flat shard's edge may be
_STEPS = 3
_DEPTH = 4  # to which an optimizer's attributes are searched


@dataclass(frozen=True)
class Counter:
    """A number that the optimizer keeps in a tensor for each parameter, such as Adam's step."""

    dtype: torch.dtype
    follows_parameter: bool  # it lives on the parameter's device

    def make(self, value: float, device: torch.device) -> torch.Tensor:
        """`value` as the optimizer keeps it, for a parameter on `device`."""
        if self.follows_parameter:
            return torch.tensor(value, dtype=self.dtype, device=device)
        return torch.tensor(value, dtype=self.dtype, device="cpu")


@dataclass(frozen=True)
class GroupTraits:
    """What trial steps have shown of one parameter group: how it may be stepped, and what state it keeps."""

    method: Method
    settings: dict[str, Any]  # its hyperparameters, defaults included
    counters: dict[str, Counter]
    needed_slots: set[str]  # the state that a parameter must have if it has any
    running_keys: set[str]  # the entries that the optimizer changes as it steps
    slots: set[str]  # the state that it kept for a matrix


@dataclass(frozen=True)
class Traits:
    """The same for a whole optimizer."""

    groups: list[GroupTraits]
    slot_bytes: float  # of state, on average for each element of its parameters

    @property
    def title(self) -> str:
        """The names of its classes."""
        return " + ".join(dict.fromkeys(group.method.title for group in self.groups))

    @property
    def settings(self) -> list[dict[str, Any]]:
        return [group.settings for group in self.groups]

    @property
    def running_keys(self) -> set[str]:
        return {key for group in self.groups for key in group.running_keys}


@dataclass(frozen=True)
class _Trial:
    """The outcome of a few steps."""

    optimizer: torch.optim.Optimizer
    settings: list[dict[str, Any]]  # each group's hyperparameters before the first step
    movements: torch.Tensor  # a row for each group: how far the elements of its parameters moved
    has_memory: bool  # it keeps something beside its groups and each parameter's state
    next_draw: list[float]  # tells how many random numbers it has drawn


def probe(name: str, create: Create, groups: list[dict[str, Any]], device: torch.device) -> list[GroupTraits]:
    """Step optimizers from `create`, with each group's settings, and compare the outcomes. `name` is for messages."""
    # Two parameters of very different magnitudes.
    generator = torch.Generator().manual_seed(0)
    first = _random_history(generator, device)
    second = 10 * _random_history(generator, device)
    try:
        together = _run(create, groups, [first, second])
        alone = _run(create, groups, [first])
        noisy = together.next_draw != alone.next_draw
        other_company = alone
        if noisy:  # the first parameter gets the same noise only beside as many others
            other_company = _run(create, groups, [first, _random_history(generator, device)])
    except ScaletrainError:
        raise
    except Exception as error:
        raise UsageError(f"The optimizer of {name!r} fails a trial step: {type(error).__name__}: {error}") from error

    optimizer = together.optimizer
    kind = type(optimizer)
    running_keys = _running_keys(together)
    same_when_cut = _moves_alike_when_cut(create, groups, first, alone.movements)
    independent = _is_independent(together, other_company, running_keys)
    familiar = is_familiar(kind) and not is_customised(optimizer)
    has_drawn = together.next_draw != _next_draw(device)
    divisible = familiar or not (together.has_memory or has_drawn or is_customised(optimizer))
    multiplies_matrices = not same_when_cut
    if is_familiar(kind):
        multiplies_matrices = kind is torch.optim.Muon

    traits = []
    for group, settings in zip(optimizer.param_groups, together.settings, strict=True):
        state = optimizer.state[group["params"][0]]
        leaves = flatten_state(state, f"The optimizer of {name!r}")
        tensors = [leaf for leaf in leaves.values() if torch.is_tensor(leaf) and leaf.ndim > 0]
        method = Method(
            title=kind.__name__,
            elementwise=is_elementwise(kind) and same_when_cut and not running_keys,  # a hook may spoil it
            seems_elementwise=same_when_cut and not running_keys,
            independent=independent,
            familiar=familiar,
            divisible=divisible,
            multiplies_matrices=multiplies_matrices,
            noisy=noisy,
            slots=tuple((tuple(tensor.shape), tensor.itemsize) for tensor in tensors),
        )
        needed_slots = set()
        if method.elementwise or (same_when_cut and not familiar):  # others choose slots by a parameter's shape
            needed_slots = {slot for slot, value in state.items() if type(value) in (torch.Tensor, int, float)}
        traits.append(GroupTraits(method, settings, _counters(state, device), needed_slots, running_keys, set(state)))
    return traits


def _random_history(generator: torch.Generator, device: torch.device) -> torch.Tensor:
    """A parameter's history: its first weights at index 0, and then its gradient for each step."""
    return torch.randn(1 + _STEPS, *_SHAPE, generator=generator).to(device)


def _run(create: Create, groups: list[dict[str, Any]], histories: list[torch.Tensor]) -> _Trial:
    """Step an optimizer in which every group has its own copy of the same parameters."""
    parameters_by_group = []
    param_groups = []
    for group in groups:
        parameters = [history[0].clone().requires_grad_() for history in histories]
        parameters_by_group.append(parameters)
        param_groups.append({"params": list(parameters), **group})
    optimizer = create(param_groups)

    settings = []
    for group in optimizer.param_groups:
        settings.append({key: value for key, value in group.items() if key != "params"})
    for group in optimizer.param_groups:
        float(group["lr"])  # raises unless there is a rate for a schedule to set
        group["lr"] = 0.1  # large enough for differences to show above rounding

    device = histories[0].device
    memory = list(_memory(optimizer))
    with forked_generators(device):
        for step in range(1, 1 + _STEPS):
            for parameters in parameters_by_group:
                for parameter, history in zip(parameters, histories, strict=True):
                    parameter.grad = history[step].clone()
            optimizer.step()
        next_draw = _next_draw(device)

    movements = [_movement(parameters, histories) for parameters in parameters_by_group]
    memory_now = list(_memory(optimizer))
    has_memory = any(map(torch.is_tensor, memory_now)) or repr(memory) != repr(memory_now)
    return _Trial(optimizer, settings, torch.stack(movements), has_memory, next_draw)


def _next_draw(device: torch.device) -> list[float]:
    with forked_generators(device):
        return [torch.rand((), device=place).item() for place in ("cpu", device)]


def _memory(optimizer: torch.optim.Optimizer) -> Iterator[Any]:
    """All that it holds apart from its parameters and their state. Several calls would each advance that."""
    attributes = dict(vars(optimizer))
    for key in ("state", "param_groups", "step", OPTIMIZER_STEPPED_MARK):
        attributes.pop(key, None)
    yield from _leaves(attributes, _DEPTH)
    for group in optimizer.param_groups:
        yield from _leaves({key: value for key, value in group.items() if key != "params"}, _DEPTH)
    yield from _leaves([value for key, value in optimizer.state.items() if not torch.is_tensor(key)], _DEPTH)


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, Mapping):
        children = [*value.keys(), *value.values()]
    elif isinstance(value, list | tuple | set | deque):
        children = list(value)
    elif isinstance(value, torch.Tensor) or callable(value) or not hasattr(value, "__dict__"):
        yield value
        return
    else:
        children = list(vars(value).values())
    if depth:
        for child in children:
            yield from _leaves(child, depth - 1)


def _movement(parameters: list[torch.Tensor], histories: list[torch.Tensor]) -> torch.Tensor:
    differences = []
    for parameter, history in zip(parameters, histories, strict=True):
        difference = parameter.detach() - history[0]
        differences.append(difference.flatten())
    return torch.cat(differences)


def _moves_alike_when_cut(
    create: Create, groups: list[dict[str, Any]], history: torch.Tensor, expected: torch.Tensor
) -> bool:
    """Whether a parameter that is cut into two flat shards moves as the whole one did."""
    flat = history.flatten(1)
    try:
        trial = _run(create, groups, [flat[:, :_CUT], flat[:, _CUT:]])
        return _close(trial.movements, expected)
    except Exception:  # such as Muon, which takes matrices only
        return False


def _is_independent(trial: _Trial, other: _Trial, running_keys: set[str]) -> bool:
    """Whether the first parameter moves alike in both. A running key that is the same in both only counts steps."""
    for group, other_group in zip(trial.optimizer.param_groups, other.optimizer.param_groups, strict=True):
        if any(repr(group.get(key)) != repr(other_group.get(key)) for key in running_keys):
            return False
    size = math.prod(_SHAPE)
    return _close(trial.movements[:, :size], other.movements[:, :size])


def _counters(state: Mapping[str, Any], device: torch.device) -> dict[str, Counter]:
    counters = {}
    for slot, value in state.items():
        if torch.is_tensor(value) and value.ndim == 0:
            counters[slot] = Counter(value.dtype, follows_parameter=value.device == device)
    return counters


def _running_keys(trial: _Trial) -> set[str]:
    keys = set()
    for before, after in zip(trial.settings, trial.optimizer.param_groups, strict=True):
        for key in after.keys() - {"params", "lr"}:
            if repr(before.get(key)) != repr(after[key]):
                keys.add(key)
    return keys


def _close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((actual - expected).norm() <= 1e-3 * expected.norm())
