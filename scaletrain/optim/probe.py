"""Learns how an optimizer behaves by running it on small tensors, so that any class can be used safely."""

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
        if not isinstance(self.example, torch.Tensor):
            return type(self.example)(value)
        return torch.tensor(value, dtype=self.example.dtype, device=device if self.follows_parameter else "cpu")


@dataclass(frozen=True)
class Traits:
    title: str
    elementwise: bool
    independent: bool
    counters: dict[str, Counter]
    settings: list[dict[str, Any]]  # each group's hyperparameters, defaults included
    slots: list[set[str]]  # the state that each group's parameters get
    slot_bytes: float  # of state, for each element of a parameter
    running_keys: set[str]  # group entries that the optimizer changes as it steps


def probe(name: str, create: Create, groups: list[dict[str, Any]], device: torch.device) -> Traits:
    generator = torch.Generator().manual_seed(0)
    # Weights, then gradients, for two parameters of very different sizes.
    first, second = (scale * torch.randn(1 + _STEPS, *_SHAPE, generator=generator).to(device) for scale in (1, 10))
    try:
        optimizer, settings, together = _run(create, groups, [first, second])
        alone = _run(create, groups, [first])[2]
    except ScaletrainError:
        raise
    except Exception as error:
        raise UsageError(f"The optimizer of {name!r} fails a trial step: {type(error).__name__}: {error}") from error
    try:
        halves = _run(create, groups, [first.flatten(1)[:, :_CUT], first.flatten(1)[:, _CUT:]])[2]
        elementwise = _close(halves, alone)
    except Exception:  # such as Muon, which takes matrices only
        elementwise = False

    states = [optimizer.state[group["params"][0]] for group in optimizer.param_groups]
    counters = {}
    for slot, value in (item for state in states for item in state.items()):
        if isinstance(value, int | float) or (isinstance(value, torch.Tensor) and not value.ndim):
            counters[slot] = Counter(value, getattr(value, "device", None) == device)
        elif not (value is None or isinstance(value, torch.Tensor)):
            raise UsageError(
                f"The optimizer of {name!r} keeps {slot!r} as a {type(value).__name__}, which can't be saved."
            )
    running = {
        key
        for before, after in zip(settings, optimizer.param_groups, strict=True)
        for key in after.keys() - {"params", "lr"}
        if repr(before.get(key)) != repr(after[key])
    }
    return Traits(
        title=type(optimizer).__name__,
        elementwise=elementwise and not running,
        independent=_close(together[:, : alone.shape[1]], alone) and not running,
        counters=counters,
        settings=settings,
        slots=[{slot for slot, value in state.items() if value is not None} for state in states],
        slot_bytes=max(sum(t.nbytes for t in state.values() if torch.is_tensor(t) and t.ndim) for state in states)
        / first[0].numel(),
        running_keys=running,
    )


def _run(
    create: Create, groups: list[dict[str, Any]], histories: list[torch.Tensor]
) -> tuple[torch.optim.Optimizer, list[dict[str, Any]], torch.Tensor]:
    """Step every group over the same parameters. Returns the optimizer, its first settings, and the movements."""
    tensors = [[history[0].clone().requires_grad_() for history in histories] for _ in groups]
    optimizer = create([{"params": list(own), **group} for own, group in zip(tensors, groups, strict=True)])
    settings = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        float(group["lr"])
        group["lr"] = 0.1  # large enough for differences to show above rounding
    for step in range(1, 1 + _STEPS):
        for own in tensors:
            for tensor, history in zip(own, histories, strict=True):
                tensor.grad = history[step].clone()
        optimizer.step()
    moved = [torch.cat([(t.detach() - h[0]).flatten() for t, h in zip(own, histories, strict=True)]) for own in tensors]
    return optimizer, settings, torch.stack(moved)


def _close(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool((a - b).norm() <= 1e-3 * b.norm())
