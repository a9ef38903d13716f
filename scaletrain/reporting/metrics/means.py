"""Weighted means over all ranks."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from scaletrain.distributed.world import World

Totals = dict[str, tuple[float, float]]  # by name: the sum of the weights, and that of the weighted values


class Means:
    """This rank's share of some weighted means. Values stay on the device until they are asked for."""

    def __init__(self) -> None:
        self._values: dict[str, list[torch.Tensor | float]] = {}
        self._weights: dict[str, list[float]] = {}

    def add(self, values: Mapping[str, torch.Tensor | float], weight: float) -> None:
        for name, value in values.items():
            self._values.setdefault(name, []).append(value)
            self._weights.setdefault(name, []).append(weight)

    def total(self, name: str) -> float:
        terms = zip(self._values.get(name, ()), self._weights.get(name, ()), strict=True)
        return sum(float(value) * weight for value, weight in terms)

    def totals(self) -> Totals:
        fetch([self])
        return {name: (math.fsum(weights), self.total(name)) for name, weights in self._weights.items()}


def fetch(all_means: Iterable[Means]) -> None:
    """Turn their tensors into numbers, with one wait for the device."""
    places: dict[torch.device, list[tuple[list[Any], int]]] = {}
    for values in (values for means in all_means for values in means._values.values()):
        for index, value in enumerate(values):
            if isinstance(value, torch.Tensor):
                places.setdefault(value.device, []).append((values, index))
    for own in places.values():
        numbers = torch.stack([values[index] for values, index in own]).tolist()
        for (values, index), number in zip(own, numbers, strict=True):
            values[index] = number


def combine(everyone: Sequence[Mapping[str, Totals]]) -> dict[str, float]:
    """The means over all ranks, as "<prefix>/<name>". Ranks may have logged different names."""
    pairs: dict[str, list[tuple[float, float]]] = {}
    for prefix, totals in (item for theirs in everyone for item in theirs.items()):
        for name, pair in totals.items():
            pairs.setdefault(f"{prefix}/{name}", []).append(pair)
    return {name: sum(total for _, total in own) / sum(weight for weight, _ in own) for name, own in pairs.items()}


def reduce_means(own: Mapping[str, Totals], world: World) -> dict[str, float]:
    everyone = world.gather_on_main(own)
    return world.on_main(lambda: combine(everyone))
