"""A set as a supply of batches."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from scaletrain.data.batches import LOST, Examples, LocalBatch, with_upcoming
from scaletrain.data.dealing import MicroBatch, sliced
from scaletrain.data.faults import Skips
from scaletrain.data.fingerprints.groups import imbalance, same_in_group
from scaletrain.data.fingerprints.sample import Sample
from scaletrain.data.mixing.mixture import Sources
from scaletrain.data.mixing.sampling import MixtureSampling, WeightedSampling, by_source, first_of_each
from scaletrain.data.order import GlobalBatch, Group, Order, Position
from scaletrain.data.sets import label_of, sources_of
from scaletrain.distributed.world import World
from scaletrain.task import Data

log = logging.getLogger("scaletrain")

Batches = Generator[LocalBatch, None, None]

_SEED_IT = (
    "In the dataset and in collate, draw from torch, NumPy or `random`, which are seeded alike, and not from a "
    "generator of your own."
)


@dataclass(frozen=True)
class Loading:
    """How a run loads its sets."""

    world: World
    seed: int
    batch_size: int
    micro_batch_size: int
    workers: int
    stream_workers: int
    prefetch_steps: int
    micro_batch_tokens: int | None
    skip_limit: int
    ahead: bool  # whether all ranks may load a batch, and speak of it, a step before its turn
    first_seed: int
    size_is_given: bool  # or else micro_batch_size follows from the number of ranks, and so may the cut

    @property
    def rounds(self) -> int:
        """The gradient accumulation: how many micro-batches a rank runs for a full batch."""
        return math.ceil(self.batch_size / (self.micro_batch_size * self.world.mesh.data_size))


class Feed(ABC):
    """A dataset as this rank's share of each global batch. The ranks agree on the examples that fail to load."""

    size: int | None  # None for a stream
    per_rank = False
    sources: Sources | None = None  # of a mixture
    sampling: MixtureSampling | WeightedSampling | None = None  # the training order, unless that is of plain epochs

    def __init__(self, name: str, data: Data, loading: Loading) -> None:
        self.name = name
        self.data = data
        self.loading = loading
        self.skips = Skips(name, loading.skip_limit, loading.world, self._label)
        # Of its examples, to compare with other ranks' and a checkpoint's: by source, or under "" if it has none.
        self.samples: dict[str, Sample] = {}
        self._stand_in: MicroBatch | None = None  # the last that was loaded, to run in place of one that is lost

    @property
    def separates(self) -> bool:
        """Whether each micro-batch of the training holds one source of a mixture."""
        return isinstance(self.sampling, MixtureSampling) and self.sampling.separates

    @property
    def most_rounds(self) -> int:
        """The most micro-batches that a rank runs in a step, where no token budget cuts them."""
        loading = self.loading
        cuts = math.ceil(loading.batch_size / loading.micro_batch_size)
        if self.sources and self.separates:
            # At worst, every source but one has a single example.
            singles = min(loading.batch_size - 1, self.sources.most_extra_cuts)
            cuts = singles + math.ceil((loading.batch_size - singles) / loading.micro_batch_size)
        return math.ceil(cuts / loading.world.mesh.data_size)

    def mix_sources_for_batch_norm(self) -> None:
        """Its statistics would be those of one source, or of one example. Only `loss_by_source=True` asks for that."""
        if isinstance(self.sampling, MixtureSampling) and self.sampling.sources.loss_by_source is None:
            self.sampling.separates = False
            log.info("A model has BatchNorm, so micro-batches mix the sources. Only evaluations give a loss by source.")

    def figures(self, position: Position) -> dict[str, float]:
        """What the metrics show of the data."""
        if isinstance(self.sampling, MixtureSampling):
            return self.sampling.figures(position)
        return {}

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def steps_until(self, epochs: int, position: Position) -> int | None:
        """None where that shows only at the end."""

    def batches(self, position: Position, place: Any, steps: int) -> Batches:
        """For training: `steps` batches, from `position` and, in a stream, from `place`."""
        return self._each(self.checked, self.unchecked_batches(position, place, steps))

    @abstractmethod
    def unchecked_batches(self, position: Position, place: Any, steps: int) -> Batches:
        """The same, but each has yet to pass through `checked`."""

    @abstractmethod
    def once(self, micro_batch_size: int, most: int | None) -> Batches:
        """For evaluation: each example once, or the first `most`."""

    def checked(self, batch: LocalBatch) -> LocalBatch:
        """Waits for the other ranks' word on `batch`. All raise a DataError, or leave out the same examples.

        Under context parallelism, the result has this rank's slices.
        """
        if batch.tally is None:
            return self._sliced(batch)
        _, troubles, unlike = batch.tally.result()
        if troubles or unlike:
            batch = self._without_faults(batch)
        return self._sliced(replace(batch, tally=None))

    def _without_faults(self, batch: LocalBatch) -> LocalBatch:
        world = self.loading.world
        batch = same_in_group(batch, world, self.name, self._how_to_load_alike())
        whole = self._without(batch, self.skips.judge(batch.faults))
        supplied = world.all_gather(self._stand_in is not None)
        if any(supplied) and not all(supplied):
            lender = supplied.index(True)
            offered = None
            if world.rank == lender:
                offered = self._stand_in
            self._stand_in = world.all_gather(offered)[lender]
        return self._with_stand_ins(replace(batch, whole=whole, faults=[]))

    def _how_to_load_alike(self) -> str:
        return _SEED_IT

    def _without(self, batch: LocalBatch, left_out: set[int]) -> GlobalBatch:
        whole = batch.whole
        if whole.draws is None:
            return replace(whole, indices=[index for index in whole.indices if index not in left_out])
        # An example that comes twice may have failed under only one of its seeds.
        own = [draw for micro in batch.micro_batches if not micro.filler for draw in micro.keys]
        loaded = sorted(chain.from_iterable(self.loading.world.per_group.all_gather(own)))
        index_of = dict(zip(whole.draws, whole.indices, strict=True))
        return replace(whole, indices=[index_of[draw] for draw in loaded], draws=loaded)

    def _with_stand_ins(self, batch: LocalBatch) -> LocalBatch:
        """A rank runs a filler for a micro-batch that it has lost, to stay in the collectives."""
        loaded = (micro for micro in batch.micro_batches if micro.content is not LOST)
        self._stand_in = next(loaded, self._stand_in)
        if self._stand_in is None or not is_incomplete(batch):
            return batch
        filler = replace(self._stand_in, filler=True)
        micro_batches = list(batch.micro_batches)
        for slot, micro in enumerate(micro_batches):
            if micro.content is LOST:
                micro_batches[slot] = filler
        return replace(batch, micro_batches=micro_batches)

    def _sliced(self, batch: LocalBatch) -> LocalBatch:
        """This comes last, so that ranks compare and lend whole micro-batches."""
        if self.loading.world.mesh.context_size == 1:
            return batch
        upcoming = batch.upcoming and [self._slice_of(micro) for micro in batch.upcoming]
        return replace(batch, micro_batches=[self._slice_of(micro) for micro in batch.micro_batches], upcoming=upcoming)

    def _slice_of(self, micro: MicroBatch) -> MicroBatch:
        if micro.content is LOST:
            return micro
        return sliced(micro, self.data.sequence or (), self.loading.world.mesh, self.name)

    def _label(self, index: int) -> str:
        return label_of(self.data.dataset, index)

    @staticmethod
    def _each(change: Callable[[LocalBatch], LocalBatch], batches: Batches) -> Batches:
        with closing(batches):
            for batch in batches:
                yield change(batch)


def is_incomplete(batch: LocalBatch) -> bool:
    return any(micro.content is LOST for micro in batch.micro_batches)


def training_sampling(data: Data, order: Order, seed: int) -> MixtureSampling | WeightedSampling | None:
    """None for a set that is gone through in plain epochs."""
    sources = sources_of(data.dataset)
    if sources:
        return MixtureSampling(sources, order, seed)
    if data.weights is not None:
        return WeightedSampling(data.weights, order, seed)
    return None


class IndexedFeed(Feed):
    """A dataset with `len()` and indexing, whose order follows from the seed."""

    def __init__(self, name: str, data: Data, loading: Loading) -> None:
        self._examples = Examples(data, loading.world, loading.workers, skipping=loading.skip_limit > 0)
        super().__init__(name, self._examples.data, loading)
        self.size = len(data.dataset)
        self._order = Order(self.size, loading.batch_size, bool(data.shuffle), data.drop_last, loading.seed)
        self.sources = sources_of(data.dataset)
        if name == "train":
            self.sampling = training_sampling(data, self._order, loading.first_seed)

    def describe(self) -> str:
        examples = f"{self.size:,} examples"
        if self.sampling:
            examples = self.sampling.describe()
        steps = self._order.steps_left_in_epoch(0)
        return f"{examples}, {steps:,} steps per epoch, {self.loading.workers} loader workers per rank"

    def steps_until(self, epochs: int, position: Position) -> int:
        return self._order.steps_until(epochs, position)

    def unchecked_batches(self, position: Position, place: Any, steps: int) -> Batches:
        loading = self.loading
        order = self.sampling or self._order
        batches = islice(order.batches(position), steps)
        multiple = None
        if not loading.size_is_given:
            multiple = loading.world.mesh.data_size
        loaded = self._load(batches, loading.micro_batch_size, self.most_rounds * loading.prefetch_steps, multiple)
        # Without workers nothing is loaded ahead, so a dataset may depend on the step before.
        if loading.ahead and loading.world.size > 1:
            return with_upcoming(loaded)
        return loaded

    def once(self, micro_batch_size: int, most: int | None) -> Batches:
        start = Position(0, 0, self.loading.seed)
        indices = self._evaluated(start, most)
        if self.data.length:  # all at once, so that the micro-batches don't depend on the number of ranks
            indices.sort(key=self.data.length, reverse=True)
        batches = self._evaluation_batches(indices, micro_batch_size, start)
        return self._each(self.checked, self._load(batches, micro_batch_size, self.loading.prefetch_steps, multiple=1))

    def _evaluated(self, start: Position, most: int | None) -> list[int]:
        count = min(self._order.size, most or self._order.size)
        if self.sources and not self._order.shuffle:
            return first_of_each(self.sources, count)
        return next(replace(self._order, batch_size=count, drop_last=False).batches(start)).indices

    def _evaluation_batches(self, indices: list[int], size: int, start: Position) -> Iterator[GlobalBatch]:
        """Each has `size` examples for every rank. Such a share is of one source, and is packed by itself."""
        groups = [Group(None, indices)]
        if self.sources:
            groups = by_source(self.sources, indices, indices)
        shares = []
        for source, keys in groups:
            shares += [Group(source, keys[first : first + size]) for first in range(0, len(keys), size)]
        ranks = self.loading.world.mesh.data_size
        for first in range(0, len(shares), ranks):
            some = shares[first : first + ranks]
            batch = GlobalBatch([index for share in some for index in share.keys], start, start)
            if self.sources or self.data.pack:
                batch = replace(batch, groups=some)
            yield batch

    def _load(self, batches: Iterable[GlobalBatch], size: int, prefetch: int, multiple: int | None) -> Batches:
        loaded = self._examples.load(batches, size, prefetch, self.loading.micro_batch_tokens, multiple)
        return self._each(self._announced, loaded)

    def _announced(self, batch: LocalBatch) -> LocalBatch:
        """Tells the other ranks how the loading went, without waiting for them."""
        batch = self._with_stand_ins(batch)
        world = self.loading.world
        loaded = 0
        if world.per_group.speaks:
            loaded = sum(micro.size for micro in batch.micro_batches)
        troubles = len(batch.faults) + is_incomplete(batch)
        return replace(batch, tally=world.start_sum([loaded, troubles, imbalance(batch, world)]))
