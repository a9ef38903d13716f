"""The memory and the traffic of an optimizer that steps whole tensors, for the planner."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from scaletrain.backends.optimizers.owners import Assignment, Shapes, assign
from scaletrain.backends.optimizers.plan import OptimizerPlan


@dataclass(frozen=True)
class OwnersLoad:
    """Sizes are in bytes, on the owner that has the most."""

    other_slot_bytes: float  # of the state that has no owner, for each trainable element
    state: int
    kept: int  # the weights that stay whole, for an optimizer whose step can't be divided
    bucket: int  # the weights that travel at a time
    total: int  # all owners' weights


def owners_load(plan: OptimizerPlan, groups: Sequence[int], shapes: Shapes, ranks: int) -> OwnersLoad:
    """By the very assignment that a run makes for the tensors of `groups`."""
    owners: dict[str, int] = {}
    kept = 0
    bucket = 0
    for assignment in assign(plan, groups, shapes, ranks):
        owners |= assignment.owners
        bucket = max(bucket, *(_largest_share(assignment, names, shapes) for names in assignment.buckets))
        if not assignment.method.divisible:
            kept += _largest_share(assignment, list(assignment.owners), shapes)

    state = [0] * ranks
    other_state = 0
    trainable = 0
    for (names, _), method in zip(plan.groups, plan.methods, strict=True):
        for name in names:
            trainable += math.prod(shapes[name])
            if name in owners:
                state[owners[name]] += method.state_bytes(shapes[name])
            else:
                other_state += method.state_bytes(shapes[name])
    total = sum(_bytes(shapes[name]) for name in owners)
    return OwnersLoad(other_state / max(trainable, 1), max(state), kept, bucket, total)


def _largest_share(assignment: Assignment, names: Sequence[str], shapes: Shapes) -> int:
    shares = dict.fromkeys(assignment.owners.values(), 0)
    for name in names:
        shares[assignment.owners[name]] += _bytes(shapes[name])
    return max(shares.values())


def _bytes(shape: tuple[int, ...]) -> int:
    return 4 * math.prod(shape)
