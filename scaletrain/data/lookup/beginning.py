"""Where in the data a start of a run began. With that and the dataset, each of its steps' examples is known."""

from dataclasses import asdict
from typing import Any

from pydantic import BaseModel

from scaletrain.data.feed import Feed
from scaletrain.data.order import Position


class Beginning(BaseModel):
    """The `data` of a row in starts.jsonl."""

    epoch: int = 0
    offset: int = 0
    seed: int  # of that epoch
    later_seed: int  # of the epochs after it
    first_seed: int  # of the run, which data() and a mixture's draws keep
    batch_size: int
    size: int | None = None  # of an indexed set
    per_rank: bool = False  # whether each rank had a stream of its own
    sampling: dict[str, Any] = {}  # the state of a mixture, or of a set with weights

    @classmethod
    def of(cls, feed: Feed, position: Position) -> "Beginning":
        loading = feed.loading
        sampling = {}
        if feed.sampling:
            sampling = dict(feed.sampling.state(position))
        return cls(
            **asdict(position),
            later_seed=loading.seed,
            first_seed=loading.first_seed,
            batch_size=loading.batch_size,
            size=feed.size,
            per_rank=feed.per_rank,
            sampling=sampling,
        )

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.offset, self.seed)
