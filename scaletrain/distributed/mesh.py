"""The axes along which the ranks divide the work."""

from dataclasses import dataclass, replace

from scaletrain.config.sections.parallel import ParallelConfig
from scaletrain.errors import UsageError


@dataclass(frozen=True)
class Mesh:
    """This rank's place on each axis: data, context and tensor, from the outermost to the innermost.

    The ranks of one `data_rank` are a group, and get the same examples. Along the context axis they take different
    slices of each sequence. Along the tensor axis they take different slices of layers, and compute the same loss.
    Code that deals out data or weights a loss asks the mesh, never for the world's rank.

    For sharded parameters, the data and context axes together are a grid of two. Neighbouring ranks lie along the shard
    axis, and hold one copy of the parameters between them. The copies lie along the replicate axis, and only hsdp has
    more than one.
    """

    rank: int
    ranks: int
    replicate_size: int = 1
    context_size: int = 1
    tensor_size: int = 1

    @property
    def tensor_rank(self) -> int:
        """Which slice of each planned layer this rank runs."""
        return self.rank % self.tensor_size

    @property
    def context_rank(self) -> int:
        """Which slice of each sequence this rank gets."""
        return self.rank // self.tensor_size % self.context_size

    @property
    def group_size(self) -> int:
        """How many ranks get the same examples."""
        return self.context_size * self.tensor_size

    @property
    def data_rank(self) -> int:
        """Which share of each global batch this rank gets."""
        return self.rank // self.group_size

    @property
    def data_size(self) -> int:
        """How many shares a global batch is dealt into."""
        return self.ranks // self.group_size

    @property
    def loss_size(self) -> int:
        """How many ranks compute different losses. Engines average the gradients of so many."""
        return self.data_size * self.context_size

    @property
    def shard_rank(self) -> int:
        """Which shard of each parameter this rank holds."""
        return self.rank // self.tensor_size % self.shard_size

    @property
    def shard_size(self) -> int:
        """How many ranks share one copy of the parameters, or of a slice of a planned layer."""
        return self.loss_size // self.replicate_size

    @property
    def replicate_rank(self) -> int:
        """Which copy of the parameters this rank's shards belong to."""
        return self.rank // self.tensor_size // self.shard_size

    def place(self) -> str:
        """Such as "data 1, tensor 0", without the axes that aren't in use."""
        words = [f"data {self.data_rank}"]
        if self.context_size > 1:
            words.append(f"context {self.context_rank}")
        if self.tensor_size > 1:
            words.append(f"tensor {self.tensor_rank}")
        return ", ".join(words)

    def tensor_groups(self) -> list[list[int]]:
        """The ranks of each line along the tensor axis."""
        return [list(range(first, first + self.tensor_size)) for first in range(0, self.ranks, self.tensor_size)]

    def context_groups(self) -> list[list[int]]:
        """The ranks of each line along the context axis."""
        lines = []
        for group in range(0, self.ranks, self.group_size):
            for tensor_rank in range(self.tensor_size):
                lines.append(list(range(group + tensor_rank, group + self.group_size, self.tensor_size)))
        return lines

    def parameter_axes(self) -> dict[str, int]:
        """The names and sizes for torch's DeviceMesh, outermost first. A single copy needs no replicate axis."""
        if self.replicate_size == 1:
            return {"shard": self.shard_size}
        return {"replicate": self.replicate_size, "shard": self.shard_size}

    def divided(self, context: int, tensor: int) -> "Mesh":
        """The same ranks, with these sizes of the context and tensor axes."""
        if self.ranks % (context * tensor):
            raise UsageError(
                f"parallel: context {context} and tensor {tensor} take groups of {context * tensor} ranks, which don't "
                f"divide the run's {self.ranks}. Start a multiple of {context * tensor} ranks, or lower `parallel`."
            )
        return replace(self, context_size=context, tensor_size=tensor)

    def node_misfit(self, node_size: int) -> str | None:
        """Why the tensor axis doesn't fit nodes of `node_size` ranks, if it doesn't."""
        if node_size % self.tensor_size == 0:
            return None
        return (
            f"parallel.tensor is {self.tensor_size}, which doesn't divide the {node_size} rank(s) of a node, so layers "
            "would be split between nodes."
        )

    def hybrid(self, group_size: int | None, node_size: int) -> "Mesh":
        """The same ranks with a copy of the parameters in each group of `group_size`, which by default is a node."""
        copy_size = group_size or self._default_group_size(node_size)
        if self.ranks % copy_size:
            raise UsageError(
                f"backend.group_size: {copy_size} does not divide the {self.ranks} ranks. Set one that does."
            )
        if copy_size % self.tensor_size:
            raise UsageError(
                f"backend.group_size: {copy_size} ranks can't hold a copy of layers that parallel.tensor cuts into "
                f"{self.tensor_size}. Set a multiple of {self.tensor_size}."
            )
        return replace(self, replicate_size=self.ranks // copy_size)

    def _default_group_size(self, node_size: int) -> int:
        """A single node is cut in half, if that leaves two equal groups that can each shard."""
        single_node = node_size == self.ranks
        if single_node and node_size > 2 and node_size % (2 * self.tensor_size) == 0:
            return node_size // 2
        return node_size


def data_ranks(parallel: ParallelConfig, ranks: int) -> int:
    """How many of `ranks` are data-parallel, for code that runs before they start. Refuses ranks that don't divide."""
    return Mesh(0, ranks).divided(parallel.context, parallel.tensor).data_size
