"""The most demanding micro-batches and steps of a task."""

import heapq
import math
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from typing import Any

from scaletrain.config.schema import Config
from scaletrain.data.collating import collated, sound_examples
from scaletrain.data.order import Order, Position
from scaletrain.data.sets import is_stream, sources_of
from scaletrain.errors import UsageError
from scaletrain.task import Data
from scaletrain.tools.metering.stretching import length_of, stretched
from scaletrain.torch_internals import tree_leaves

_MOST_MEASURED = 2_000_000  # examples; a larger set is sampled evenly
_GLANCED_AT = 8  # examples of each source of a mixture


class Demanding:
    """The longest examples where lengths are known, or else the first: in a mixture, those of its bulkiest source."""

    def __init__(self, data: Data, most: int) -> None:
        self._data = data
        self._examples: list[Any] = []
        self.longest: float | None = None
        self.extra_cuts = 0  # the micro-batches that a mixture may add to a global batch
        if is_stream(data.dataset):
            self._source: Iterator[Any] = (example for example in data.dataset if example is not None)
            return
        indices = range(0, len(data.dataset), 1 + len(data.dataset) // _MOST_MEASURED)
        sources = sources_of(data.dataset)
        if sources:
            self.extra_cuts = sources.most_extra_cuts
        if data.length:
            longest_first = heapq.nlargest(most, indices, key=data.length)
            self.longest = float(data.length(longest_first[0]))
            self._source = sound_examples(data, longest_first)
        elif sources:
            drawn = [indices for indices, share in zip(sources.ranges, sources.shares, strict=True) if share]
            self._source = sound_examples(data, max(drawn, key=partial(_bulk, data)))
        else:
            self._source = sound_examples(data, indices)

    def micro_batch(self, size: int, length: int | None = None) -> Any:
        """`size` examples, collated. They repeat if the set has fewer. With `length`, each is made that long."""
        examples = self._first(size)
        if length:
            examples = [stretched(example, self._data.sequence, length) for example in examples]
        return collated(self._data, examples, Position(0, 0, 0), 0)

    def sequence_length(self) -> int:
        """That of the first example."""
        return length_of(self._first(1)[0], self._data.sequence)

    def _first(self, size: int) -> list[Any]:
        missing = max(0, size - len(self._examples))
        self._examples += islice(self._source, missing)
        if not self._examples:
            raise UsageError("The training set is empty. Check its path and filters.")
        return list(islice(cycle(self._examples), size))

    def telling_steps(self, config: Config) -> list[int]:
        """A step can depend on its number, as with a late discriminator. The last two also cover every second step."""
        data = self._data
        total = config.steps or 10**6  # a stream's epochs give no number
        if config.epochs and not is_stream(data.dataset):
            order = Order(len(data.dataset), config.batch_size, False, data.drop_last, 0)
            total = order.steps_until(config.epochs, Position(0, 0, 0))
        return [0, max(0, total - 2), total - 1]


def _bulk(data: Data, indices: range) -> int:
    """The most values in any of the first few of these examples."""
    examples = islice(sound_examples(data, indices), _GLANCED_AT)
    return max(sum(math.prod(getattr(leaf, "shape", ())) for leaf in tree_leaves(example)) for example in examples)
