"""Weighted means over all ranks."""

import math
from collections.abc import Mapping

import torch

from scaletrain.cluster.world import World


class Means:
    """This rank's share of some weighted means. Values stay on the device until `reduce`."""

    def __init__(self) -> None:
        self._terms: dict[str, list[tuple[torch.Tensor | float, float]]] = {}

    def add(self, values: Mapping[str, torch.Tensor | float], weight: float) -> None:
        for name, value in values.items():
            self._terms.setdefault(name, []).append((value, weight))

    def totals(self) -> dict[str, tuple[float, float]]:
        return {
            name: (math.fsum(weight for _, weight in terms), sum(float(value) * weight for value, weight in terms))
            for name, terms in self._terms.items()
        }


def reduce_means(named: Mapping[str, Means], world: World) -> dict[str, float]:
    """The means over all ranks, as "<prefix>/<name>". Ranks may have logged different names."""
    own = {f"{prefix}/{name}": pair for prefix, means in named.items() for name, pair in means.totals().items()}
    everyone = world.collect(own)

    def combine() -> dict[str, float]:
        names = dict.fromkeys(name for theirs in everyone for name in theirs)
        pairs = {name: [theirs[name] for theirs in everyone if name in theirs] for name in names}
        return {name: sum(total for _, total in p) / sum(weight for weight, _ in p) for name, p in pairs.items()}

    return world.on_main(combine)
