"""The examples of the global batch that comes so many steps after a start's beginning."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from scaletrain.data.batches import read_example
from scaletrain.data.feed import training_sampling
from scaletrain.data.kinds import is_stream
from scaletrain.data.lookup.beginning import Beginning
from scaletrain.data.mixing.sampling import MixtureSampling, WeightedSampling
from scaletrain.data.order import Order, Position
from scaletrain.data.streams.reader import Place, Reader, keeps_state
from scaletrain.data.workers import ActivityLog
from scaletrain.errors import UsageError
from scaletrain.task import Data

_AS_IT_WAS = "Give the task the data that it had then, with --set task_args.NAME=VALUE."


@dataclass(frozen=True)
class Found:
    """One example of a step, with the augmentation that it had there."""

    index: int  # in the training set, or in the stream's epoch
    example: Any  # or the exception that reading it raises


def examples_after(data: Data, beginning: Beginning, steps: int) -> tuple[int, list[Found]]:
    """The epoch and the examples of the batch that follows `steps` others."""
    if is_stream(data.dataset):
        return _from_stream(data, beginning, steps)

    size = len(data.dataset)
    if beginning.size not in (None, size):
        raise UsageError(f"The training set had {beginning.size} examples at that step, and has {size}. {_AS_IT_WAS}")
    order = Order(size, beginning.batch_size, bool(data.shuffle), data.drop_last, beginning.later_seed)
    sampling = training_sampling(data, order, beginning.first_seed)
    if beginning.size is not None:
        _resume(sampling, beginning)
    batch = next((sampling or order).batches(order.after(beginning.position, steps)))

    found = []
    for index, key in zip(batch.indices, batch.keys, strict=True):
        try:
            found.append(Found(index, read_example(data.dataset, batch.start, index, key)))
        except Exception as error:
            found.append(Found(index, error))
    return batch.start.epoch, found


def _resume(sampling: MixtureSampling | WeightedSampling | None, beginning: Beginning) -> None:
    stored = beginning.sampling
    present = {}
    if sampling:
        present = dict(sampling.state(Position(0, 0, beginning.seed)))
    if any(present.get(key) != stored.get(key) for key in ("sources", "shares", "weights")):
        raise UsageError(f"The training set had other sources or sampling weights at that step. {_AS_IT_WAS}")
    if sampling:
        sampling.resume(beginning.position, stored)


def _from_stream(data: Data, beginning: Beginning, steps: int) -> tuple[int, list[Found]]:
    if beginning.per_rank or data.per_rank:
        raise UsageError("Each rank has a stream of its own, so one process can't tell a step's examples.")
    return next(islice(_stream_batches(data, beginning), steps, None))


def _stream_batches(data: Data, beginning: Beginning) -> Iterator[tuple[int, list[Found]]]:
    """A stream can only be read from its first example on, and one that keeps state may carry it across epochs."""
    first_state = None
    if keeps_state(data.dataset):
        first_state = data.dataset.state_dict()
    state = first_state
    for epoch in count():
        if epoch < beginning.epoch and first_state is None:
            continue
        seed = beginning.later_seed
        if epoch < beginning.epoch or (epoch == beginning.epoch and beginning.offset):
            seed = beginning.seed
        examples = _stream_epoch(data, Position(epoch, 0, seed), state, first_state)
        passed: int | None = 0
        if epoch < beginning.epoch:
            passed = None
        elif epoch == beginning.epoch:
            passed = beginning.offset
        seen = sum(1 for _ in islice(examples, passed))

        while batch := list(islice(examples, beginning.batch_size)):
            if len(batch) == beginning.batch_size or not data.drop_last:
                seen += len(batch)
                yield epoch, batch
        if not seen:
            raise UsageError(f"The training stream gives no batch in epoch {epoch + 1}.")
        if first_state is not None:
            state = data.dataset.state_dict()


def _stream_epoch(data: Data, start: Position, state: Any, first_state: Any) -> Iterator[Found]:
    reader = Reader(
        "train",
        data,
        start,
        Place(0, state),
        first_state,
        salt=0,
        size=1,
        drop_last=False,
        most=None,
        cut=lambda examples, read: Found(read, examples[0]),
        activity_log=ActivityLog(0),
    )
    for read in reader:
        if isinstance(read, UsageError):
            raise read
        chunk, found = read
        if chunk.fault:
            raise UsageError(f"Example {chunk.fault.indices[0]} of the training stream {chunk.fault.what}.")
        yield found
