"""FSDP as it runs by itself: its own hooks gather and reduce, so every rank must take the same path."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from scaletrain import torch_internals
from scaletrain.backends.fsdp.engine import FsdpEngine
from scaletrain.backends.graph import gradient_event, without_views
from scaletrain.backends.parts import OptimizerPlan, Part, Setting
from scaletrain.errors import UsageError
from scaletrain.torch_internals import tree_leaves


class OnePathFsdpEngine(FsdpEngine):
    """Announces each of FSDP's collectives, so that ranks on different paths are stopped before they make one."""

    def __init__(self, part: Part, plan: OptimizerPlan, setting: Setting) -> None:
        super().__init__(part, plan, setting)
        self._first_event: str | None = None  # which gradients this update's first micro-batch had
        self._in_loss = False
        self._last = False  # whether this micro-batch is its update's last
        self._keep = False  # whether what is gathered stays so for the next micro-batch
        self._pinned = False  # whether every block stays gathered for this pass
        self._held: list[Any] = []  # blocks that stay gathered for this pass, since it uses them from outside
        self._recomputed = False  # whether the task's own checkpointing has called a block in this backward
        self._leaves_before_head: set[int] | None = None  # of a backward that has yet to reduce the head
        self._optional = self._trainable_in_root
        self._required = [name for name in self.trainable if name not in self._in_root]
        for name in self._optional:
            self._after_gradient(self._gathered[name], partial(self._note_used, name))

    def _shard_block(self, block: nn.Module, fully_shard: Callable[[nn.Module], Any]) -> None:
        block.register_forward_hook(self._watch_outputs)
        fully_shard(block)
        block.register_forward_pre_hook(partial(self._announce, f"runs {self.part.titles[block]}"), prepend=True)
        block.register_forward_pre_hook(self._after_gather)

    def forward(self, call: Callable[[], Any], updating: bool) -> Any:
        def with_vocabulary() -> Any:
            self._vocabulary.gather()
            return self._passing_flags_on(call)

        self._in_loss = True
        try:
            return self._shell(with_vocabulary)
        finally:
            self._in_loss = False

    def before_pass(self, keep: bool) -> None:
        if self.setting.gather_once:
            self._keep = keep
            self._shell.set_reshard_after_backward(not keep)

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        # Shards are reduced every time, as waiting would hold whole gradients. Only replicas can wait for free.
        self._last = last
        if self._has_replicas:
            self._shell.set_requires_all_reduce(last)
        yield

    def before_backward(self, leaves: set[int]) -> None:
        if self._pinned:
            self._shell.set_requires_gradient_sync(False)
        for block in self._held:
            block.set_requires_gradient_sync(False)
        if self.world.size == 1:
            return
        if self._vocabulary.head is not None and not self._pinned:
            self._leaves_before_head = leaves
        self._zeros_for_unused(self._optional, leaves)  # so a head outside the blocks may go unused
        unreached = [name for name in self._required if id(self._gathered.get(name)) not in leaves]
        event = gradient_event(self.part.name, unreached)
        self.setting.lockstep.reach(event)
        if self._first_event is None:
            self._first_event = event
        if self._has_replicas and event != self._first_event:
            raise UsageError(
                f"hsdp needs the same blocks in every micro-batch of an update, but one {self._first_event} and "
                f"another {event}. Declare the model as st.Model(..., branching=True)."
            )

    def after_pass(self, updating: bool, keep: bool) -> None:
        self._leaves_before_head = None
        if self._pinned or self._held or self._recomputed:
            self._held = []
            self._recomputed = False
            self._pin(False)
            if updating:
                # Second-order terms, uses from outside and reentrant recomputation come after FSDP's own hook.
                self._shell.set_requires_gradient_sync(True)
                self._shell.set_requires_all_reduce(self._last)
                torch_internals.fsdp_finish_backward(self._shell)
        if keep:
            return
        self._keep = False
        still_gathered = self._units
        if updating:  # after a backward, FSDP has released the rest by itself
            still_gathered = self._vocabulary.modules
        for unit in still_gathered:
            unit.reshard()

    @contextmanager
    def whole(self) -> Iterator[None]:
        self._pin(True)
        for block in self._blocks:
            block.unshard()
        with self._unmarked():
            yield

    def discard(self) -> None:
        super().discard()
        self._first_event = None

    def _hold(self, block: Any) -> None:
        """Its gradient is reduced after the backward."""
        if block in self._held:
            return
        self.before_gather()
        self.setting.lockstep.reach(f"uses {self.part.titles[block]} outside its call")
        self._held.append(block)
        block.set_reshard_after_forward(False)
        block.set_reshard_after_backward(False)
        block.unshard()
        self._note_gathered(self._in_block[block])

    def _announce(self, event: str, *_: Any) -> None:
        self.before_gather()
        if not self._in_loss:
            self._recomputed = True
        self.world.stopwatch.pause()
        self.setting.lockstep.reach(event)

    def _after_gather(self, block: nn.Module, _: Any) -> None:
        self.world.stopwatch.resume()
        self._note_gathered(self._in_block[block])

    def _note_used(self, name: str, _: torch.Tensor) -> None:
        self._used.add(name)

    def _watch_outputs(self, block: nn.Module, args: Any, output: Any) -> Any:
        output = without_views(output)
        for leaf in tree_leaves(output):
            if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
                leaf.register_hook(self._on_gradient)
        return output

    def _on_gradient(self, _: torch.Tensor) -> None:
        # A backward inside the loss is a gradient penalty. Its graph uses the weights outside FSDP's hooks.
        if self._in_loss and not self._pinned:
            self.setting.lockstep.reach(f"calls autograd.grad through {self.part.name}")
            self._pin(True)
        if self._leaves_before_head is not None:
            self._reduce_head(self._leaves_before_head)

    def _reduce_head(self, leaves: set[int]) -> None:
        """As the backward reaches the blocks. Otherwise FSDP reduces the head when the backward ends."""
        self._leaves_before_head = None
        head = self.part.titles[self._vocabulary.head]
        if self._vocabulary.head_is_done(leaves):
            self.setting.lockstep.reach(f"uses {head} after the blocks only")
            self._vocabulary.reduce_head()
        else:
            self.setting.lockstep.reach(f"uses {head} before the blocks")

    def _pin(self, pinned: bool) -> None:
        self._pinned = pinned
        self._shell.set_reshard_after_backward(not pinned and not self._keep)
        for block in self._blocks:
            block.set_reshard_after_forward(not pinned and self._reshards_after_forward)
