"""The axes along which the ranks divide the work."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Mesh:
    """This rank's place on each axis. Data parallelism is the only axis so far, so it spans all ranks.

    Code that deals out data or weights a loss asks for `data_rank` and `data_size`, never for the world's rank.
    """

    rank: int
    ranks: int

    @property
    def data_rank(self) -> int:
        """Which share of each global batch this rank gets."""
        return self.rank

    @property
    def data_size(self) -> int:
        """How many shares a global batch is dealt into."""
        return self.ranks
