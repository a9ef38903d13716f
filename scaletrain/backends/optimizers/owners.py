"""Gives each tensor that is stepped whole an owner rank, and cuts the owners' work into buckets."""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scaletrain.backends.optimizers.methods import Method
from scaletrain.backends.optimizers.plan import OptimizerPlan

BUCKET = 2**23  # the elements that an owner is sent at a time, unless one tensor has more

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Assignment:
    """Who steps the tensors of the groups that share one method."""

    method: Method
    groups: list[int]  # their places in the plan
    owners: dict[str, int]  # by parameter name
    buckets: list[list[str]]  # each holds some of every owner's tensors, so that all owners work at once


def assign(plan: OptimizerPlan, groups: Sequence[int], shapes: Shapes, ranks: int) -> list[Assignment]:
    """The methods step one after another, so each one's work is spread by itself. Every rank gets the same answer."""
    by_method: dict[Method, list[int]] = defaultdict(list)
    for index in groups:
        by_method[plan.methods[index]].append(index)

    held = [0] * ranks  # elements
    assignments = []
    for method, indices in by_method.items():
        costs: dict[str, int] = {}
        for index in indices:
            names, _ = plan.groups[index]
            costs |= {name: method.cost(shapes[name]) for name in names}
        owners = _spread(costs, held)
        for name, owner in owners.items():
            held[owner] += math.prod(shapes[name])
        assignments.append(Assignment(method, indices, owners, _buckets(owners, shapes)))
    return assignments


def _spread(costs: Mapping[str, int], held: Sequence[int]) -> dict[str, int]:
    """The dearest tensor goes first, each to the rank with the least work so far, or else the least memory."""
    loads = sorted((0, elements, rank) for rank, elements in enumerate(held))  # a sorted list is a heap
    owners = {}
    for name in sorted(costs, key=lambda name: -costs[name]):
        work, elements, rank = loads[0]
        owners[name] = rank
        heapq.heapreplace(loads, (work + costs[name], elements, rank))
    return owners


def _buckets(owners: Mapping[str, int], shapes: Shapes) -> list[list[str]]:
    buckets: dict[int, list[str]] = defaultdict(list)
    current: dict[int, int] = defaultdict(int)  # by owner, the bucket that it is filling
    filled: dict[int, int] = defaultdict(int)  # by owner, its elements there
    for name, owner in owners.items():
        size = math.prod(shapes[name])
        if filled[owner] and filled[owner] + size > BUCKET:
            current[owner] += 1
            filled[owner] = 0
        buckets[current[owner]].append(name)
        filled[owner] += size
    return list(buckets.values())
