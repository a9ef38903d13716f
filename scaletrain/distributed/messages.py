"""Messages between the ranks' hosts that don't hold up a step."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from scaletrain.errors import ScaletrainError

STACK_ACTIVITY = "waiting"  # for hang reports

T = TypeVar("T")


class Message:
    """A few numbers in a collective that travels while training goes on. Without `start`, they stay as they are."""

    def __init__(self, values: Sequence[float], start: Callable[[torch.Tensor], Any] | None = None) -> None:
        self._result = list(values)
        self._work = None
        if start is not None:
            self._tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
            self._work = start(self._tensor)

    def result(self) -> list[float]:
        if self._work is not None:
            self._work.wait()
            self._work = None
            self._result = self._tensor.tolist()
        return self._result


class MessagePart(Message):
    """Some of the numbers in another message."""

    def __init__(self, whole: Message, part: slice) -> None:
        self._whole = whole
        self._part = part

    def result(self) -> list[float]:
        return self._whole.result()[self._part]


class Passenger(Message):
    """Numbers that wait to travel with another message. If they are read before one has left, `send` takes them."""

    def __init__(self, values: Sequence[float], send: Callable[[], object]) -> None:
        self.values = list(values)
        self.seat: Message | None = None
        self._send = send

    def result(self) -> list[float]:
        if self.seat is None:
            self._send()
        assert self.seat is not None
        return self.seat.result()


class Channel:
    """Exchanges between the ranks' hosts, in tagged messages.

    Collectives from two threads would need a group each, but each thread can have a tag on the same group.
    """

    def __init__(self, group: Any, rank: int, size: int, tag: int) -> None:
        self._group = group
        self._rank = rank
        self._size = size
        self._tag = tag

    def gather_on_main(self, value: T) -> list[T]:
        """Every rank's `value` on rank 0, and an empty list elsewhere."""
        if self._rank != 0:
            self._send(value, [0])
            return []
        return [value, *self._receive(range(1, self._size))]

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0. Every rank gets its result, or raises its error."""
        if self._rank != 0:
            return unpack(self._receive([0])[0])
        outcome = attempt(action)
        self._send(outcome, range(1, self._size))
        return unpack(outcome)

    def swap(self, outgoing: Mapping[int, torch.Tensor], incoming: Mapping[int, torch.Tensor]) -> None:
        """Send and fill contiguous host tensors, each by the rank at the other end."""
        transfers = [dist.irecv(tensor, rank, self._group, self._tag) for rank, tensor in incoming.items()]
        transfers += [dist.isend(tensor, rank, self._group, self._tag) for rank, tensor in outgoing.items()]
        _wait(transfers)

    def _send(self, value: Any, ranks: Sequence[int]) -> None:
        if not ranks:
            return
        content = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        length = torch.tensor([len(content)], device="cpu")
        _wait([dist.isend(tensor, rank, self._group, self._tag) for rank in ranks for tensor in (length, content)])

    def _receive(self, ranks: Sequence[int]) -> list[Any]:
        """From all of `ranks` at once, or their round trips would add up."""
        lengths = [torch.zeros(1, dtype=torch.int64, device="cpu") for _ in ranks]
        self._fill(lengths, ranks)
        contents = [bytearray(int(length)) for length in lengths]
        self._fill([torch.frombuffer(content, dtype=torch.uint8) for content in contents], ranks)
        return [pickle.loads(content) for content in contents]  # from our own ranks, as in torch's object collectives

    def _fill(self, tensors: list[torch.Tensor], ranks: Sequence[int]) -> None:
        _wait([dist.irecv(tensor, rank, self._group, self._tag) for tensor, rank in zip(tensors, ranks, strict=True)])


def _wait(transfers: list[Any]) -> None:
    for transfer in transfers:
        transfer.wait()


def attempt(action: Callable[[], Any]) -> list[Any]:
    """The result of `action` and its error, in a form that can be sent."""
    try:
        return [action(), None]
    except ScaletrainError as error:
        return [None, error]


def unpack(outcome: list[Any]) -> Any:
    result, error = outcome
    if error is not None:
        raise error
    return result
