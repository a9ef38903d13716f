"""Loads this rank's micro-batches, and moves them to its device."""

import sys
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from scaletrain.cluster.device import pins_memory
from scaletrain.cluster.host import left_out_of_forks
from scaletrain.cluster.signals import held_back, obey_parent_only
from scaletrain.cluster.world import World
from scaletrain.data.copies import to_device as to_device
from scaletrain.data.dealing import MicroBatch, deal
from scaletrain.data.order import GlobalBatch, Position
from scaletrain.errors import UsageError
from scaletrain.seeds import derive, seed_all
from scaletrain.task import Data

# These draw no noise, and seeding would cost more than reading them.
_PLAIN = (list, tuple, torch.Tensor, np.ndarray, TensorDataset)


@dataclass(frozen=True)
class LocalBatch:
    """This rank's share of a global batch."""

    whole: GlobalBatch
    micro_batches: list[MicroBatch]
    place: Any = None  # where a stream stands after it
    waited: float = 0.0  # seconds that training stood still for it
    upcoming: list[MicroBatch] | None = None  # the next step's, where the loader has them ready


def load_batches(
    data: Data,
    batches: Iterable[GlobalBatch],
    micro_batch_size: int,
    world: World,
    workers: int,
    prefetch: int,
    budget: int | None = None,
) -> Generator[LocalBatch, None, None]:
    """This rank's share of each of `batches`, with `prefetch` micro-batches loaded ahead by `workers` processes."""
    planned: deque[LocalBatch] = deque()

    def plan() -> Iterator[MicroBatch]:
        for batch in batches:
            planned.append(LocalBatch(batch, deal(batch, data, micro_batch_size, world.rank, world.size, budget)))
            yield from planned[-1].micro_batches

    contents: Iterator[Any]
    if workers or pins_memory(world.device):
        contents = start_loader(_Loading(data), world, workers, prefetch, sampler=plan())
    else:
        contents = map(_Loading(data).__getitem__, plan())  # a DataLoader would only add its own time
    asked = time.perf_counter()
    for first in contents:
        local = planned.popleft()
        loaded = [first, *islice(contents, len(local.micro_batches) - 1)]
        if mistake := next((content for content in loaded if isinstance(content, UsageError)), None):
            raise mistake
        filled = [replace(micro, content=content) for micro, content in zip(local.micro_batches, loaded, strict=True)]
        yield LocalBatch(local.whole, filled, waited=time.perf_counter() - asked)
        asked = time.perf_counter()


def with_upcoming(batches: Generator[LocalBatch, None, None]) -> Generator[LocalBatch, None, None]:
    """Each of `batches` with the micro-batches of the next. A fault in a batch still shows only at its own step."""
    with closing(batches):
        current = next(batches, None)
        while current is not None:
            try:
                following = next(batches, None)
            except Exception:
                yield current
                raise
            yield current if following is None else replace(current, upcoming=following.micro_batches)
            current = following


def start_loader(dataset: Any, world: World, workers: int, prefetch: int, **options: Any) -> Iterator[Any]:
    loader = DataLoader(
        dataset,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        prefetch_factor=max(2, -(-prefetch // workers)) if workers else None,
        pin_memory=pins_memory(world.device),
        # Forked workers need no pickling, so datasets may hold lambdas or come from a task file.
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        generator=torch.Generator(),
        worker_init_fn=obey_parent_only,
        **options,
    )
    with held_back(), left_out_of_forks(world.private_state() if workers else ()):
        return iter(loader)


def collated(data: Data, examples: list[Any], start: Position, first_index: int) -> Any:
    seed_all(derive(start.seed, "collate", start.epoch, first_index))
    if data.collate:
        return data.collate(examples)
    try:
        return default_collate(examples)
    except (RuntimeError, TypeError) as error:
        raise UsageError(
            f"Examples can't be stacked into a batch: {error}. Pad or convert them in st.Data(..., collate=fn)."
        ) from error


class _Loading(Dataset[Any]):
    def __init__(self, data: Data) -> None:
        self.data = data

    def __getitem__(self, micro: MicroBatch) -> Any:
        try:
            return self._load(micro)
        except UsageError as error:
            return error  # raised in a worker, it would get a traceback pasted into its message

    def _load(self, micro: MicroBatch) -> Any:
        start, examples = micro.start, []
        for index in micro.indices:
            if type(self.data.dataset) not in _PLAIN:
                seed_all(derive(start.seed, "example", start.epoch, index))
            examples.append(self.data.dataset[index])
        return collated(self.data, examples, start, micro.indices[0])


def _unchanged(content: Any) -> Any:
    return content
