"""Weighted means over all ranks."""

import math
from collections.abc import Mapping, Sequence

import torch

from scaletrain.cluster.world import World

Totals = dict[str, tuple[float, float]]  # by name: the sum of the weights, and that of the weighted values


class Means:
    """This rank's share of some weighted means. Values stay on the device until they are asked for."""

    def __init__(self) -> None:
        self._terms: dict[str, list[tuple[torch.Tensor | float, float]]] = {}

    def add(self, values: Mapping[str, torch.Tensor | float], weight: float) -> None:
        for name, value in values.items():
            self._terms.setdefault(name, []).append((value, weight))

    def total(self, name: str) -> float:
        return sum(float(value) * weight for value, weight in self._terms.get(name, ()))

    def totals(self) -> Totals:
        return {name: (math.fsum(w for _, w in terms), self.total(name)) for name, terms in self._terms.items()}


def combine(everyone: Sequence[Mapping[str, Totals]]) -> dict[str, float]:
    """The means over all ranks, as "<prefix>/<name>". Ranks may have logged different names."""
    pairs: dict[str, list[tuple[float, float]]] = {}
    for prefix, totals in (item for theirs in everyone for item in theirs.items()):
        for name, pair in totals.items():
            pairs.setdefault(f"{prefix}/{name}", []).append(pair)
    return {name: sum(total for _, total in own) / sum(weight for weight, _ in own) for name, own in pairs.items()}


def reduce_means(own: Mapping[str, Totals], world: World) -> dict[str, float]:
    everyone = world.collect(own)
    return world.on_main(lambda: combine(everyone))
