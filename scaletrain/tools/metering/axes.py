"""Which sizes of the context and tensor axes a task can use, and why not the others."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from scaletrain.distributed.mesh import Mesh


@dataclass(frozen=True)
class Axes:
    """What a trace of the task shows about the axes.

    Args:
        problems: By axis, why no size of it can be used, and what to add.
        heads: Those of each attention's queries, and whether tensor parallelism divides them before context does.
        tensor_refusal: Why the layers can't be split among so many ranks, if they can't.
    """

    problems: Mapping[str, str] = field(default_factory=dict)
    heads: frozenset[tuple[int, bool]] = frozenset()
    tensor_refusal: Callable[[int], str | None] = lambda size: None

    def refusal(self, mesh: Mesh, node_size: int) -> str | None:
        """Why the task can't run with the axes of `mesh`, if it can't."""
        context = mesh.context_size
        tensor = mesh.tensor_size
        if context > 1 and "context" in self.problems:
            return self.problems["context"]
        misfit = mesh.node_misfit(node_size)
        if misfit:
            return f"{misfit} See --node-size."
        if tensor > 1 and self.tensor_refusal(tensor):
            return self.tensor_refusal(tensor)
        for heads, sliced in sorted(self.heads):
            ranks = mesh.group_size if sliced else context
            if context > 1 and heads % ranks:
                return f"parallel: {ranks} ranks can't share an attention's {heads} heads."
        return None


_UNTRACED = "The task has not been traced for `parallel`."
UNKNOWN = Axes({"context": _UNTRACED}, tensor_refusal=lambda size: _UNTRACED)
