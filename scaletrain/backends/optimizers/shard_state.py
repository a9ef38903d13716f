"""The state of an optimizer that steps shards, which the model's own parameters can't look up."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from scaletrain.errors import UsageError


class ShardState(defaultdict[Any, Any]):
    """A plain dict would say that such a parameter has no state, and a reset of it would do nothing."""

    def __init__(self, state: dict[Any, Any], shards: Iterable[torch.Tensor]) -> None:
        super().__init__(dict, state)
        self._shards = set(map(id, shards))

    def _checked(self, key: Any) -> Any:
        if isinstance(key, torch.nn.Parameter) and id(key) not in self._shards:
            raise UsageError(
                "The task looks a model's parameter up in optimizer.state, but on this backend the optimizer holds "
                "shards. Go through optimizer.state.values(), with a part of its own for the layers that you mean."
            )
        return key

    def __missing__(self, key: Any) -> Any:
        return super().__missing__(self._checked(key))

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(self._checked(key))

    def __delitem__(self, key: Any) -> None:
        super().__delitem__(self._checked(key))

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(self._checked(key), default)

    def pop(self, key: Any, *default: Any) -> Any:
        return super().pop(self._checked(key), *default)

    def __reduce__(self) -> Any:
        return defaultdict, (dict, dict(self))
