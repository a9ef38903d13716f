"""Which sizes of the context and tensor axes a task can use, and why not the others."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from scaletrain.distributed.mesh import Mesh


@dataclass(frozen=True)
class Axes:
    """What a trace of the task shows about the axes. The default is a task that can use neither."""

    problems: Mapping[str, str] = field(default_factory=lambda: dict.fromkeys(("context", "tensor"), "it is unknown"))
    """By axis: why no size of it can be used, and what to add."""
    heads: frozenset[int] = frozenset()
    """Of the attention's queries, which both axes divide."""
    sliced: Mapping[str, int] = field(default_factory=dict)
    """What else the tensor axis has to divide, by its name."""

    def refusal(self, mesh: Mesh, node_size: int) -> str | None:
        """Why the task can't run with the axes of `mesh`, if it can't."""
        sizes = {"context": mesh.context_size, "tensor": mesh.tensor_size}
        for axis, problem in self.problems.items():
            if sizes[axis] > 1:
                return f"parallel.{axis}: {problem}."
        if node_size % mesh.tensor_size:
            return f"parallel.tensor: {mesh.tensor_size} does not divide the {node_size} ranks of a node."
        for name, size in self.sliced.items():
            if size % mesh.tensor_size:
                return f"parallel.tensor: {mesh.tensor_size} does not divide the {size} {name}."
        for heads in sorted(self.heads):
            if heads % mesh.group_size:
                return f"parallel: groups of {mesh.group_size} ranks don't divide the attention's {heads} heads."
        return None
