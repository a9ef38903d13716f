"""`st.Mixture`: several datasets as one, each with its share of the training."""

import operator
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

from scaletrain.data.kinds import is_stream
from scaletrain.data.mixing.weights import source_shares
from scaletrain.errors import UsageError
from scaletrain.task import Data, describe


@dataclass(frozen=True)
class Sources:
    """A mixture without its examples. Its sources lie end to end, in this order."""

    names: list[str]
    sizes: list[int]
    shares: list[float]  # they add up to 1
    loss_by_source: bool | None

    @cached_property
    def starts(self) -> list[int]:
        """The index of each source's first example."""
        return [0, *accumulate(self.sizes[:-1])]

    @property
    def ranges(self) -> list[range]:
        """The indices of each source's examples."""
        return [range(start, start + size) for start, size in zip(self.starts, self.sizes, strict=True)]

    @property
    def most_extra_cuts(self) -> int:
        """The micro-batches that a global batch may gain when each is to hold one source."""
        if self.loss_by_source is False:
            return 0
        return sum(share > 0 for share in self.shares) - 1

    def number_of(self, index: int) -> int:
        """Which source holds the example `index`."""
        return bisect_right(self.starts, index) - 1


class Mixture:
    """A dataset for `st.Data` that draws from several. Each source is shuffled and repeats by itself.

    Its length is the sum of theirs, and so many draws make an epoch. Indexing goes through the sources end to end.

    Args:
        sources: Datasets with `len()` and indexing, by name.
        weights: Each source's share of the examples, by name and on any scale. By default, its size.
        loss_by_source: Give each source micro-batches of its own in training, so that its loss can be logged.
            The default is True, unless a model has BatchNorm.

    Attributes:
        sources: The datasets by name.
    """

    def __init__(
        self,
        sources: Mapping[str, Any],
        weights: Mapping[str, float] | None = None,
        *,
        loss_by_source: bool | None = None,
    ) -> None:
        if not isinstance(sources, Mapping):
            raise UsageError(f'st.Mixture takes datasets by name, as in {{"web": a}}, not {describe(sources)}.')
        if not sources:
            raise UsageError('st.Mixture got no sources. Give it datasets by name, as in {"web": a, "code": b}.')
        for name, dataset in sources.items():
            _check_source(name, dataset)
        self.sources = dict(sources)
        sizes = {name: len(dataset) for name, dataset in sources.items()}
        if weights is None:
            weights = sizes
        shares = source_shares(weights, list(sizes))
        self.layout = Sources(list(sizes), list(sizes.values()), shares, loss_by_source)
        self._size = sum(sizes.values())

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        name, index_in_source = self.locate(index)
        return self.sources[name][index_in_source]

    def locate(self, index: int) -> tuple[str, int]:
        """The name of the source that holds the example `index`, and its index there."""
        index = operator.index(index)
        if not -self._size <= index < self._size:
            raise IndexError(f"The mixture has {self._size} examples, so there is none at {index}.")
        index %= self._size
        number = self.layout.number_of(index)
        return self.layout.names[number], index - self.layout.starts[number]


def _check_source(name: Any, dataset: Any) -> None:
    if not isinstance(name, str) or not name:
        raise UsageError(f"A source's name goes into the metrics, so it should be a word, not {name!r}.")
    if isinstance(dataset, Mixture):
        raise UsageError(f"The source {name!r} is a mixture itself. List its sources in the outer one instead.")
    if isinstance(dataset, Data):
        raise UsageError(f"The source {name!r} is an st.Data. Give its dataset, and put st.Data around the mixture.")
    if isinstance(dataset, str | bytes | Mapping):
        raise UsageError(f"The source {name!r} is {describe(dataset)}. Give one dataset, with len() and indexing.")
    if is_stream(dataset):
        raise UsageError(
            f"The source {name!r} is {describe(dataset)}, but a mixture needs datasets with len() and indexing. To mix "
            "streams, join them into one, as datasets.interleave_datasets does, and give that to st.Data."
        )
    if not len(dataset):
        raise UsageError(f"The source {name!r} is empty. Check its path and filters, or take it out of the mixture.")
