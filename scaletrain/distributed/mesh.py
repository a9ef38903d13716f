"""The axes along which the ranks divide the work."""

from dataclasses import dataclass, replace

from scaletrain.errors import UsageError


@dataclass(frozen=True)
class Mesh:
    """This rank's place on each axis.

    The data axis spans all ranks. Code that deals out data or weights a loss asks for `data_rank` and `data_size`,
    never for the world's rank.

    For sharded parameters, the data axis is a grid of two. Neighbouring ranks lie along the shard axis, and hold one
    copy of the parameters between them. The copies lie along the replicate axis, and only hsdp has more than one.
    """

    rank: int
    ranks: int
    replicate_size: int = 1

    @property
    def data_rank(self) -> int:
        """Which share of each global batch this rank gets."""
        return self.rank

    @property
    def data_size(self) -> int:
        """How many shares a global batch is dealt into."""
        return self.ranks

    @property
    def shard_rank(self) -> int:
        """Which shard of each parameter this rank holds."""
        return self.data_rank % self.shard_size

    @property
    def shard_size(self) -> int:
        """How many ranks share one copy of the parameters."""
        return self.data_size // self.replicate_size

    @property
    def replicate_rank(self) -> int:
        """Which copy of the parameters this rank's shards belong to."""
        return self.data_rank // self.shard_size

    def parameter_axes(self) -> dict[str, int]:
        """The names and sizes for torch's DeviceMesh, outermost first. A single copy needs no replicate axis."""
        if self.replicate_size == 1:
            return {"shard": self.shard_size}
        return {"replicate": self.replicate_size, "shard": self.shard_size}

    def hybrid(self, group_size: int | None, node_size: int) -> "Mesh":
        """The same ranks with a copy of the parameters in each group of `group_size`, which by default is a node."""
        shard_size = group_size or self._default_group_size(node_size)
        if self.data_size % shard_size:
            raise UsageError(
                f"backend.group_size: {shard_size} does not divide the {self.data_size} ranks. Set one that does."
            )
        return replace(self, replicate_size=self.data_size // shard_size)

    def _default_group_size(self, node_size: int) -> int:
        """A single node is cut in half, if that leaves two equal groups that can each shard."""
        single_node = node_size == self.data_size
        if single_node and node_size > 2 and node_size % 2 == 0:
            return node_size // 2
        return node_size
