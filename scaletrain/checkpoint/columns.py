"""Turns the columns that a tensor group's ranks hold of a matrix into the ranges that checkpoint files hold."""

import math
from collections.abc import Sequence

import torch

from scaletrain.distributed.messages import Channel
from scaletrain.pieces import Piece


class ColumnTrade:
    """Trades each piece that has `columns` for a range of the same size, when its turn comes to be written.

    The ranks of a group write such pieces in the same order, so one tensor at a time takes memory. The trade is between
    the hosts, on the saver's own channel: it may run in the background, and needs no group that training uses.
    """

    def __init__(self, share: Sequence[Piece], channel: Channel, rank: int) -> None:
        self._channel = channel
        self._rank = rank
        in_file_order = sorted(share, key=lambda piece: -piece.view.itemsize)
        self._waiting = [piece for piece in in_file_order if piece.columns and len(piece.view)]
        self._range = torch.empty(0)  # of the piece that is being written

    def read(self, piece: Piece, start: int, stop: int) -> torch.Tensor:
        """What the file holds for `piece`, from `start` to `stop`."""
        if not piece.columns:
            return piece.view[start:stop]
        if start == 0:
            assert piece is self._waiting[0]
            self._range = self._trade(piece.view.cpu())
        return self._range[start:stop]

    def finish(self) -> None:
        """A rank that has failed to write still trades, or its group would wait. The save fails, so zeros will do."""
        while self._waiting:
            self._trade(torch.zeros_like(self._waiting[0].view, device="cpu"))

    def _trade(self, values: torch.Tensor) -> torch.Tensor:
        columns = self._waiting[0].columns
        assert columns
        first_rank = self._rank - columns.slice  # a tensor group's ranks are neighbours
        rows = values.view(-1, columns.width)
        outgoing = {}
        for other in range(columns.slices):
            outgoing[first_rank + other] = rows[_rows_of_range(other, columns.slices, len(rows))]
        own = outgoing.pop(self._rank)
        incoming = {rank: torch.empty_like(own) for rank in outgoing}
        self._waiting.pop(0)
        self._channel.swap(outgoing, incoming)

        incoming[self._rank] = own
        whole_rows = torch.cat([incoming[rank] for rank in sorted(incoming)], dim=1)
        start = columns.slice * len(values) % whole_rows.shape[1]  # a range may begin inside a row
        return whole_rows.view(-1)[start : start + len(values)]


def _rows_of_range(number: int, ranges: int, rows: int) -> slice:
    """The rows that one of so many equal ranges touches."""
    return slice(rows * number // ranges, math.ceil(rows * (number + 1) / ranges))
