"""Where a run stands: its step, and its position in the training data."""

import sys
from dataclasses import asdict
from typing import Any

from scaletrain.config.schema import Config, is_due
from scaletrain.data.batches import LocalBatch
from scaletrain.data.feed import Feed
from scaletrain.data.order import Position
from scaletrain.data.streams.reader import Place
from scaletrain.distributed.world import World

UNKNOWN = sys.maxsize  # the number of steps in a stream's epochs, until they end


class TrainState:
    """The completed steps and the data position. Randomness and schedules follow from these alone.

    Attributes:
        step: Completed steps.
        position: The epoch, and the examples of it that are done.
        place: Where a stream stands, and None for an indexed set.
        total_steps: The budget, which is also the length of the schedules.
        last_step: Where this start ends: the budget, or `stop_at_step` before it.
    """

    def __init__(self, config: Config, feed: Feed, world: World) -> None:
        self._config = config
        self._feed = feed
        self._world = world
        self.move_to(0, Position(0, 0, config.seed), getattr(feed, "first_place", None))

    def move_to(self, step: int, position: Position, place: Any) -> None:
        self.step = step
        self.position = position
        self.place = place
        self.total_steps = self._total_steps()
        self.last_step = min(self.total_steps, self._config.stop_at_step or self.total_steps)
        self._world.heartbeat.step = step

    def advance(self, batch: LocalBatch) -> None:
        """Count the step that has trained on `batch`."""
        self.move_to(self.step + 1, batch.whole.end, batch.place)

    def _total_steps(self) -> int:
        if self._config.steps:
            return self._config.steps
        left = self._feed.steps_until(self._config.epochs or 0, self.position)
        if left is None:
            return UNKNOWN
        return self.step + left

    @property
    def known_total_steps(self) -> int | None:
        if self.total_steps == UNKNOWN:
            return None
        return self.total_steps

    @property
    def steps_left(self) -> int:
        """In this start."""
        return max(0, self.last_step - self.step)

    @property
    def at_last_step(self) -> bool:
        return self.step == self.last_step

    def is_due(self, every_steps: int | None, every_epochs: int | None) -> bool:
        """Whether the step just completed ends a period of so many steps, or of so many epochs."""
        if is_due(self.step, every_steps):
            return True
        return not self.position.offset and is_due(self.position.epoch, every_epochs)

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this."""
        places = None
        if self.place is not None:
            places = [list(vars(self.place).values())]
        if self._feed.per_rank:
            places = [place for (place,) in self._world.per_group.gather_on_main(places or [])]
        return {"step": self.step, "size": self._feed.size, "places": places, **asdict(self.position)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        places = state["places"]
        place = self.place
        if places and len(places) == self._streams():  # otherwise an epoch is about to begin
            place = Place(*places[self._world.mesh.data_rank % len(places)])
        self.move_to(state["step"], Position(state["epoch"], state["offset"], state["seed"]), place)

    def misfits(self, manifest: object, state: dict[str, Any]) -> list[str]:
        if state["size"] != self._feed.size:
            before = state["size"] or "a stream"
            now = self._feed.size or "a stream"
            return [f"the training dataset's size changed: {before} -> {now} examples"]
        places = state["places"]
        if places is not None and len(places) != self._streams() and state["offset"]:
            return [
                f"it stands in the middle of {len(places)} stream(s), and now there are {self._streams()}. Where each "
                "rank has a stream of its own, the number of data-parallel ranks can change only at the end of an epoch"
            ]
        return []

    def _streams(self) -> int:
        if self._feed.per_rank:
            return self._world.mesh.data_size
        return 1
