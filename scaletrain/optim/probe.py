"""Learns how an optimizer behaves by running it on small tensors, so that any class can be used safely."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from scaletrain.backends import Create
from scaletrain.errors import ScaletrainError, UsageError

_SHAPE = (48, 96)
_CUT = 1000  # inside a row, as a flat shard's edge may be
_STEPS = 3


@dataclass(frozen=True)
class Counter:
    """A number that the optimizer keeps for each parameter, such as Adam's step."""

    example: Any
    follows_parameter: bool  # it lives on the parameter's device

    def make(self, value: float, device: torch.device) -> Any:
        """`value` as the optimizer keeps it, for a parameter on `device`."""
        if not isinstance(self.example, torch.Tensor):
            return type(self.example)(value)
        if self.follows_parameter:
            return torch.tensor(value, dtype=self.example.dtype, device=device)
        return torch.tensor(value, dtype=self.example.dtype, device="cpu")


@dataclass(frozen=True)
class Traits:
    """What trial steps have shown of an optimizer: how it may be sharded, and what state it keeps."""

    title: str  # the name of its class
    elementwise: bool  # it steps a flat range of a parameter as it would step the whole
    independent: bool  # it steps a parameter without looking at the others
    counters: dict[str, Counter]
    settings: list[dict[str, Any]]  # each group's hyperparameters, defaults included
    slots: list[set[str]]  # the state that each group's parameters get
    slot_bytes: float  # of state, for each element of a parameter
    running_keys: set[str]  # group entries that the optimizer changes as it steps


@dataclass(frozen=True)
class _Trial:
    """The outcome of a few steps."""

    optimizer: torch.optim.Optimizer
    settings: list[dict[str, Any]]  # each group's hyperparameters before the first step
    movements: torch.Tensor  # a row for each group: how far the elements of its parameters moved


def probe(name: str, create: Create, groups: list[dict[str, Any]], device: torch.device) -> Traits:
    """Step optimizers from `create`, with each group's settings, and compare the outcomes. `name` is for messages."""
    # Two parameters of very different magnitudes.
    generator = torch.Generator().manual_seed(0)
    first = _random_history(generator, device)
    second = 10 * _random_history(generator, device)
    try:
        together = _run(create, groups, [first, second])
        alone = _run(create, groups, [first]).movements
    except ScaletrainError:
        raise
    except Exception as error:
        raise UsageError(f"The optimizer of {name!r} fails a trial step: {type(error).__name__}: {error}") from error
    same_when_cut = _moves_alike_when_cut(create, groups, first, alone)

    optimizer = together.optimizer
    states = [optimizer.state[group["params"][0]] for group in optimizer.param_groups]
    counters = _counters(name, states, device)
    running_keys = _running_keys(together)
    size = math.prod(_SHAPE)
    same_beside_another = _close(together.movements[:, :size], alone)
    return Traits(
        title=type(optimizer).__name__,
        elementwise=same_when_cut and not running_keys,
        independent=same_beside_another and not running_keys,
        counters=counters,
        settings=together.settings,
        slots=[_slots(state) for state in states],
        slot_bytes=max(_state_bytes(state) for state in states) / size,
        running_keys=running_keys,
    )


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

    for step in range(1, 1 + _STEPS):
        for parameters in parameters_by_group:
            for parameter, history in zip(parameters, histories, strict=True):
                parameter.grad = history[step].clone()
        optimizer.step()

    movements = [_movement(parameters, histories) for parameters in parameters_by_group]
    return _Trial(optimizer, settings, torch.stack(movements))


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


def _counters(name: str, states: list[dict[str, Any]], device: torch.device) -> dict[str, Counter]:
    """The states that are single numbers. Any other must be a tensor or None."""
    counters = {}
    for state in states:
        for slot, value in state.items():
            if _is_number(value):
                follows_parameter = getattr(value, "device", None) == device
                counters[slot] = Counter(value, follows_parameter)
            elif value is not None and not isinstance(value, torch.Tensor):
                raise UsageError(
                    f"The optimizer of {name!r} keeps {slot!r} as a {type(value).__name__}, which can't be saved."
                )
    return counters


def _is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.ndim == 0
    return isinstance(value, int | float)


def _running_keys(trial: _Trial) -> set[str]:
    keys = set()
    for before, after in zip(trial.settings, trial.optimizer.param_groups, strict=True):
        for key in after.keys() - {"params", "lr"}:
            if repr(before.get(key)) != repr(after[key]):
                keys.add(key)
    return keys


def _slots(state: dict[str, Any]) -> set[str]:
    return {slot for slot, value in state.items() if value is not None}


def _state_bytes(state: dict[str, Any]) -> int:
    """Without the counters."""
    return sum(value.nbytes for value in state.values() if torch.is_tensor(value) and value.ndim > 0)


def _close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((actual - expected).norm() <= 1e-3 * expected.norm())
