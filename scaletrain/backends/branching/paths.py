"""Follows this rank's path through the blocks, and tells the schedule which weights and gradients it needs."""

import dataclasses
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from scaletrain.backends.branching.schedule import EVERY_UNIT, Schedule
from scaletrain.backends.branching.status import union
from scaletrain.backends.branching.unit import Unit
from scaletrain.backends.graph import ancestors, without_views
from scaletrain.distributed.lockstep import Lockstep
from scaletrain.distributed.world import World
from scaletrain.torch_internals import next_node_number, node_number, tree_leaves


@dataclass(frozen=True)
class _Call:
    """One forward of a block."""

    number: int  # a backward reaches the calls from the highest number down
    bit: int
    first_node: int  # the lowest number that one of its autograd nodes may have
    earlier: int  # the units that the pass had called before
    recomputed: bool  # the task's own checkpointing has made it, during the backward


class Paths:
    """Gathers a unit while its block runs, in the forward and in the backward. Sets of units have a bit for each.

    A pass is a micro-batch or an evaluation, between `start_pass` and `end_pass`.
    """

    def __init__(self, world: World, lockstep: Lockstep, gather_once: bool, cleanup: ExitStack) -> None:
        self.in_backward = False  # of the pass's loss, and not of the task's own making
        self.before_gather: Callable[[], None] = lambda: None  # brings the task's writes to the pieces
        self._cleanup = cleanup
        self._schedule = Schedule(world, self)
        self._lockstep = lockstep
        lockstep.meet = self._schedule.meet  # a rank on a longer path may need this one for its blocks first
        self._bits: dict[Unit, int] = {}
        self._sharded = 0
        self._outside_blocks = 0  # gathered for the whole of each pass
        self._reduced_last = 0
        self._staying = 0  # once gathered, these stay so for a whole update
        if gather_once:
            self._staying = EVERY_UNIT
        self._first_update = True
        self._kept = 0  # the same during an update, and otherwise none
        self._held = 0  # gathered until the pass ends
        self._awaiting_backward = 0  # gathered until the backward has been through them
        self._running: list[_Call] = []  # in their forward
        self._reached: list[_Call] = []  # in their backward
        self._finished: list[tuple[_Call, int]] = []  # with a graph; each with the number that its nodes are below
        self._calls = 0
        self._called: dict[int, int] = {}  # by a unit's bit: those that this pass has called up to its first call
        self._called_so_far = 0
        self._usually_later: dict[int, int] = {}  # by a unit's bit: those that followed it the last time
        self._awaited: dict[int, set[int]] = {}  # by a unit's bit: the ids of leaves whose gradient is yet to come
        self._unfinished = EVERY_UNIT
        self._reduced_in_update = 0

    def add_block(self, unit: Unit, block: nn.Module) -> None:
        self._add(unit)
        enter = partial(torch.compiler.disable(self._enter), unit)
        leave = partial(torch.compiler.disable(self._leave), unit)
        self._cleanup.enter_context(block.register_forward_pre_hook(enter, prepend=True))
        # A recomputation ends with an exception, as soon as it has what the backward needs.
        self._cleanup.enter_context(block.register_forward_hook(leave, with_kwargs=True, always_call=True))

    def add_rest(self, unit: Unit) -> None:
        """A unit outside the blocks."""
        self._outside_blocks |= self._add(unit) & self._sharded

    def _add(self, unit: Unit) -> int:
        bit = self._schedule.add(unit)
        self._bits[unit] = bit
        if unit.sharded:
            self._sharded |= bit
        if unit.reduces_last:
            self._reduced_last |= bit
        return bit

    def in_use(self) -> int:
        in_use = self._kept | self._held | self._awaiting_backward
        for call in (*self._running, *self._reached):
            in_use |= call.bit
        return in_use

    def unfinished(self) -> int:
        unfinished = self._unfinished
        for call in self._reached:
            unfinished |= call.bit
        return unfinished

    def anywhere(self, flags: Sequence[bool]) -> list[bool]:
        """Which of `flags` any rank has set. The ranks must all be here, and not in a round."""
        own = sum(flag << place for place, flag in enumerate(flags))
        (bits,) = union([own], len(flags), self._schedule.group)
        return [bool(bits >> place & 1) for place in range(len(flags))]

    def start_pass(self) -> None:
        """The ranks must all be here, and not in a round."""
        self._reset(self._staying)
        self._schedule.start_pass()
        self._held = self._outside_blocks
        self._schedule.gather_together(self._outside_blocks)

    def end_pass(self, last: bool) -> None:
        """Unless it is the `last` of its update, the weights stay as they are for the next pass."""
        for bit, up_to_it in self._called.items():
            self._usually_later[bit] = self._called_so_far & ~up_to_it
        if last:
            self.release_all()
        else:
            self._reset(self._staying)

    def release_all(self) -> None:
        """Between passes: free what a gradient of the task's own, or an exception, has left gathered."""
        self._reset(kept=0)

    def _reset(self, kept: int) -> None:
        self.in_backward = False
        self._kept = kept
        self._held = 0
        self._awaiting_backward = 0
        self._reached = []
        self._finished = []
        self._called = {}
        self._called_so_far = 0
        self._unfinished = EVERY_UNIT
        self._schedule.end_pass()
        self._schedule.release_unused()

    def hold(self, unit: Unit) -> None:
        """Gather a unit that is used outside its block's call, until the pass ends."""
        bit = self._bits[unit]
        self.before_gather()
        self._held |= bit
        self._gather(bit, upcoming=0)

    def start_backward(self, loss: torch.Tensor, leaves: Collection[int]) -> None:
        """`leaves` holds the id of every tensor that is about to get a gradient."""
        self._watch_last_nodes(loss)
        self.in_backward = True
        self._unfinished = self._reduced_last
        self._schedule.reduced = 0
        for unit, bit in self._bits.items():
            self._awaited[bit] = {id(leaf) for leaf in unit.leaves() if id(leaf) in leaves}
            if self._awaited[bit]:
                self._unfinished |= bit

    def _watch_last_nodes(self, loss: torch.Tensor) -> None:
        """A backward may enter a call by another way than its output: by a router's loss, or a hook's features."""
        calls = [(call, end) for call, end in self._finished if call.bit & self._sharded]
        if not calls:
            return
        nodes = {node_number(node): node for node in ancestors([loss.grad_fn])}
        numbers = sorted(nodes)
        for call, end in calls:
            below_end = bisect_left(numbers, end)
            if below_end and numbers[below_end - 1] >= call.first_node:
                nodes[numbers[below_end - 1]].register_prehook(partial(self._reach, call))

    def note_gradient(self, unit: Unit, leaf: torch.Tensor) -> None:
        bit = self._bits[unit]
        self._schedule.with_gradient |= bit
        self._awaited[bit].discard(id(leaf))
        if not self._awaited[bit] and not unit.reduces_last:
            self._unfinished &= ~bit

    def finish_backward(self, last: bool) -> None:
        """Reduce what is left. `last` is for the last micro-batch of an update."""
        schedule = self._schedule
        self.in_backward = False
        self._reached = []
        self._awaiting_backward = 0
        self._unfinished = 0
        schedule.release_unused()
        if last:  # hsdp and ZeRO-1 put part of the reduction off until now
            schedule.with_gradient |= self._reduced_in_update & ~schedule.reduced
        self._lockstep.reach("ends its backward")
        self._reduced_in_update |= schedule.reduced
        if last:
            self._reduced_in_update = 0
        if last and self._first_update:  # which keeps none, so that a small trial fails where a large model would
            self._first_update = False
            self._staying |= schedule.smallest()

    def _gather(self, bit: int, upcoming: int) -> None:
        if bit & self._sharded:
            self._schedule.gather(bit, upcoming & ~bit)

    def _enter(self, unit: Unit, *_: Any) -> None:
        bit = self._bits[unit]
        self._calls += 1
        self._running.append(_Call(self._calls, bit, next_node_number(), self._called_so_far, self.in_backward))
        if self.in_backward:  # the backward of the last recomputation is over
            self._reached = [call for call in self._reached if not call.recomputed]
        self._called_so_far |= bit
        self._called.setdefault(bit, self._called_so_far)
        self.before_gather()
        self._gather(bit, self._usually_later.get(bit, 0))

    def _leave(self, unit: Unit, block: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        call = self._running.pop()
        if torch.is_grad_enabled():
            output = without_views(output)
            self._finished.append((call, next_node_number()))
            passed_through = set(map(id, _tensors_in((args, kwargs))))
            for tensor in _tensors_in(output):
                if tensor.grad_fn is not None and id(tensor) not in passed_through:
                    tensor.register_hook(partial(self._reach, call))
                    if unit.stays_for_backward and self._schedule.prefetches:
                        self._awaiting_backward |= call.bit
        self._schedule.release_unused()
        return output

    def _reach(self, call: _Call, _: Any) -> None:
        """A backward has come to `call`. Autograd is then done with all later calls."""
        if not self.in_backward:  # a gradient penalty, whose graph will use the weights where no hook sees it
            self._held |= call.bit
            self._gather(call.bit, call.earlier)
            return
        if call in self._reached:
            return
        self._reached = [other for other in self._reached if other.number < call.number]
        self._reached.append(call)
        self._awaiting_backward &= ~call.bit
        self._schedule.release_unused()
        if call.bit & self._sharded & ~self._schedule.gathered:
            self._gather(call.bit, call.earlier)
        else:
            self._schedule.offer_gradients()


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            yield from _tensors_in([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
