"""The order of a mixture, or of a set with weights: one endless sequence of draws, which the epochs only count off."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from scaletrain.data.mixing.pools import Pool
from scaletrain.data.mixing.turns import turns
from scaletrain.data.order import GlobalBatch, Order, Position
from scaletrain.seeds import derive

_WINDOW = 4096  # draws that are worked out together


class Sampler:
    """Finds the batch at any position without going through the earlier ones.

    Args:
        order: It gives the epochs and their steps, and says whether to shuffle.
        seed: The run's first, since a new one in the middle of a pass would repeat some examples and miss others.
    """

    def __init__(self, pools: list[Pool], order: Order, seed: int) -> None:
        self._pools = pools
        self._shares = [pool.share for pool in pools]
        self._order = order
        self._first_seed = derive(seed, "draws")
        self._seed = self._first_seed
        # Where this start began, and the draws until there.
        self._origin = Position(0, 0, seed)
        self._drawn_at_origin = 0
        # The draw from which today's shares hold, and each pool's draws until there.
        self._since = 0
        self._earlier = [0] * len(pools)
        self._window: tuple[int, list[int]] = (-1, [])

    def batches(self, position: Position) -> Iterator[GlobalBatch]:
        """Batches from `position` on, without end."""
        for batch in replace(self._order, shuffle=False).batches(position):
            first = self._drawn(batch.start) - self._since
            indices = [self._example(draw) for draw in range(first, first + len(batch.indices))]
            yield replace(batch, indices=indices, draws=batch.indices)

    def counts(self, position: Position) -> list[int]:
        """Each pool's draws before `position`."""
        draw = self._drawn(position) - self._since
        counts, _ = turns(self._shares, draw, draw)
        return (counts + self._earlier).tolist()

    def state(self, position: Position) -> dict[str, Any]:
        return {
            "seed": self._seed,
            "shares": self._shares,
            "since": self._since,
            "earlier": self._earlier,
            "counts": self.counts(position),
        }

    def resume(self, position: Position, state: Mapping[str, Any]) -> None:
        """Go on with the same pools. If their shares have changed, each still goes on where it stood in its pass."""
        self._begin_at(position, state["seed"])
        self._drawn_at_origin = sum(state["counts"])
        if list(state["shares"]) == self._shares:
            self._since = state["since"]
            self._earlier = list(state["earlier"])
        else:
            self._since = self._drawn_at_origin
            self._earlier = list(state["counts"])

    def restart(self, position: Position) -> None:
        """Go on with other pools. They take a new seed, so that they don't replay the run's first steps."""
        self._begin_at(position, derive(self._first_seed, position.epoch, position.offset))
        self._drawn_at_origin = 0
        self._since = 0
        self._earlier = [0] * len(self._pools)

    def _begin_at(self, position: Position, seed: int) -> None:
        self._origin = position
        self._seed = seed
        self._window = (-1, [])

    def _drawn(self, position: Position) -> int:
        """The draws before `position`. drop_last shortens the epochs, and skips no draw."""
        origin = self._origin
        if position.epoch == origin.epoch:
            return self._drawn_at_origin + position.offset - origin.offset
        whole_epochs = position.epoch - origin.epoch - 1
        between = self._left_in_epoch(origin.offset) + whole_epochs * self._left_in_epoch(0)
        return self._drawn_at_origin + between + position.offset

    def _left_in_epoch(self, offset: int) -> int:
        order = self._order
        return min(order.size - offset, order.steps_left_in_epoch(offset) * order.batch_size)

    def _example(self, draw: int) -> int:
        """`draw` counts from where today's shares began."""
        number, place = divmod(draw, _WINDOW)
        if self._window[0] != number:
            self._window = (number, self._examples(number * _WINDOW))
        return self._window[1][place]

    def _examples(self, first: int) -> list[int]:
        seed = None
        if self._order.shuffle:
            seed = self._seed
        before, owners = turns(self._shares, first, first + _WINDOW)
        examples = np.empty(_WINDOW, dtype=np.int64)
        for number in np.unique(owners):
            places = np.flatnonzero(owners == number)
            drawn = self._earlier[number] + int(before[number])
            examples[places] = self._pools[number].examples(drawn, len(places), seed)
        return examples.tolist()
