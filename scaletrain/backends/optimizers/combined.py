"""One optimizer whose parameter groups are stepped by different classes."""

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch

from scaletrain.backends.optimizers.model_use import Create


class CombinedOptimizer(torch.optim.Optimizer):
    """Shares its `groups` with its `members`. Each of `recipes` creates one, from the groups at the given places."""

    def __init__(self, recipes: Sequence[tuple[Create, Sequence[int]]], groups: list[dict[str, Any]]) -> None:
        self.members: list[torch.optim.Optimizer] = []
        self._member_of_group: dict[int, int] = {}
        live_groups: dict[int, dict[str, Any]] = {}
        for number, (create, places) in enumerate(recipes):
            member = create([groups[place] for place in places])
            self.members.append(member)
            self._member_of_group |= dict.fromkeys(places, number)
            live_groups.update(zip(places, member.param_groups, strict=True))
        super().__init__([live_groups[place] for place in range(len(groups))], {})
        self.defaults = _shared_defaults(self.members)
        self.state = _CombinedState(self)  # type: ignore[assignment]

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for member in self.members:
            if any(group["params"] for group in member.param_groups):
                member.step()

    def member_for(self, tensor: torch.Tensor) -> torch.optim.Optimizer:
        """The member that steps `tensor`."""
        for place, group in enumerate(self.param_groups):
            if any(tensor is other for other in group["params"]):
                return self.members[self._member_of_group[place]]
        raise KeyError(tensor)


class _CombinedState(MutableMapping[Any, Any]):
    """The members' states, as one."""

    def __init__(self, optimizer: CombinedOptimizer) -> None:
        self._optimizer = optimizer

    def __getitem__(self, key: Any) -> Any:
        return self._holder(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._holder(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._holder(key)[key]

    def __contains__(self, key: Any) -> bool:
        return any(key in member.state for member in self._optimizer.members)

    def __iter__(self) -> Iterator[Any]:
        for member in self._optimizer.members:
            yield from member.state

    def __len__(self) -> int:
        return sum(len(member.state) for member in self._optimizer.members)

    def get(self, key: Any, default: Any = None) -> Any:
        """Unlike indexing, it adds no empty entry."""
        if key in self:
            return self[key]
        return default

    def _holder(self, key: Any) -> dict[Any, Any]:
        for member in self._optimizer.members:
            if key in member.state:
                return member.state
        return self._optimizer.member_for(key).state


def _shared_defaults(members: Sequence[torch.optim.Optimizer]) -> dict[str, Any]:
    """torch's schedulers look here for the keys that they may read and write in every group."""
    first = members[0].defaults
    return {key: value for key, value in first.items() if all(key in member.defaults for member in members)}
