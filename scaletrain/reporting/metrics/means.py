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

    def names(self) -> list[str]:
        return list(self._values)

    def total(self, name: str) -> float:
        terms = zip(self._values.get(name, ()), self._weights.get(name, ()), strict=True)
        return sum(float(value) * weight for value, weight in terms)

    def total_on(self, name: str, device: torch.device) -> torch.Tensor:
        """The same as a new tensor, so that the host doesn't wait for the device."""
        total = torch.zeros((), device=device)
        for value, weight in zip(self._values.get(name, ()), self._weights.get(name, ()), strict=True):
            total += value * weight
        return total

    def totals(self) -> Totals:
        fetch([self])
        return {name: (math.fsum(weights), self.total(name)) for name, weights in self._weights.items()}


def fetch(all_means: Iterable[Means]) -> None:
    """Turn their tensors into numbers, with one wait for the device."""
    places: dict[torch.device, list[tuple[list[Any], int]]] = {}
    for means in all_means:
        for values in means._values.values():
            for index, value in enumerate(values):
                if isinstance(value, torch.Tensor):
                    places.setdefault(value.device, []).append((values, index))
    for on_one_device in places.values():
        numbers = torch.stack([values[index] for values, index in on_one_device]).tolist()
        for (values, index), number in zip(on_one_device, numbers, strict=True):
            values[index] = number


def combine(everyone: Sequence[Mapping[str, Totals]]) -> dict[str, float]:
    """The means over all ranks, as "<prefix>/<name>". Ranks may have logged different names."""
    shares: dict[str, list[tuple[float, float]]] = {}
    for of_one_rank in everyone:
        for prefix, totals in of_one_rank.items():
            for name, share in totals.items():
                shares.setdefault(f"{prefix}/{name}", []).append(share)
    return {name: _mean(of_all_ranks) for name, of_all_ranks in shares.items()}


def _mean(shares: Sequence[tuple[float, float]]) -> float:
    return sum(total for _, total in shares) / sum(weight for weight, _ in shares)


def reduce_means(own: Mapping[str, Totals], world: World) -> dict[str, float]:
    """`combine` over all ranks' totals, on every rank."""
    everyone = world.per_loss.gather_on_main(own)
    return world.on_main(lambda: combine(everyone))
