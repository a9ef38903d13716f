"""The layouts of a number of ranks, in the order in which the plan tries them."""

import math
from collections.abc import Iterator

from scaletrain.distributed.mesh import Mesh

_NODE = 8  # ranks


def usual_node_size(ranks: int) -> int:
    """Where nothing says how many ranks a node has."""
    if ranks <= _NODE:
        return ranks
    return math.gcd(ranks, _NODE)


def simplest_first(ranks: int, batch: int | None) -> list[Mesh]:
    """Fewer axes come first, then smaller groups, and then more of context, which runs on every backend.

    Before all that, a layout comes late if it has twice as many groups as `batch` has examples, or more.
    """

    def cost(mesh: Mesh) -> tuple[int, ...]:
        axes = (mesh.context_size > 1) + (mesh.tensor_size > 1)
        return groups_per_example(mesh, batch), axes, mesh.group_size, mesh.tensor_size

    meshes = [
        Mesh(0, ranks, context_size=context, tensor_size=tensor)
        for tensor in _divisors(ranks)
        for context in _divisors(ranks // tensor)
    ]
    return sorted(meshes, key=cost)


def groups_per_example(mesh: Mesh, batch: int | None) -> int:
    """Rounded down, and at least 1. From 2 on, half of the ranks or more have no example to work on."""
    return max(1, mesh.data_size // (batch or mesh.data_size))


def parallel_section(mesh: Mesh) -> dict[str, int]:
    """The config's `parallel`, without the axes that are off."""
    sizes = {"context": mesh.context_size, "tensor": mesh.tensor_size}
    return {axis: size for axis, size in sizes.items() if size > 1}


def _divisors(number: int) -> Iterator[int]:
    for low in range(1, math.isqrt(number) + 1):
        if number % low == 0:
            yield from {low, number // low}
