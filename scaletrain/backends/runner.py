"""Runs the task's functions through all engines: a micro-batch with its backward, or a pass without gradients."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from scaletrain.backends.access.rules import Access
from scaletrain.backends.engine import Engine
from scaletrain.backends.gradient_hooks import GradientHooks
from scaletrain.backends.graph import leaves_of, zeros_for
from scaletrain.backends.hints import with_hints
from scaletrain.backends.parts import Setting
from scaletrain.distributed.device import synchronize


@dataclass(frozen=True)
class MicroPass:
    """One micro-batch's forward and backward."""

    loss: Callable[[], torch.Tensor]
    weight: Callable[[], float]  # asked for after the forward, in which the ranks' counts have had time to arrive
    unit: Callable[[], float]  # the weight of a loss that every rank computes alike
    live: bool  # if not, this rank adds exact zeros, even where its loss is NaN
    first: bool  # of its update
    last: bool


class Runner:
    """Makes every engine's modules usable for the length of a call, and reduces the gradients of those that update.

    Attributes:
        stuck_in_backward: An exception has left an engine in the middle of its collectives.
    """

    def __init__(
        self,
        engines: Mapping[str, Engine],
        frozen: Mapping[str, Engine],
        hooks: Mapping[str, GradientHooks],
        access: Access,
        setting: Setting,
    ) -> None:
        self.stuck_in_backward = False
        self._engines = engines
        self._all = [*engines.values(), *frozen.values()]
        self._hooks = hooks
        self._access = access
        self._world = setting.world
        self._lockstep = setting.lockstep
        self._paths = setting.paths
        self._split = setting.split
        self._gather_once = setting.gather_once
        self._frozen_meanwhile: list[torch.Tensor] = []

    @contextmanager
    def freezing_others(self, names: Sequence[str]) -> Iterator[None]:
        """So that no gradient leaks into the other optimizers' parameters."""
        self._frozen_meanwhile = []
        for name, engine in self._engines.items():
            if name not in names:
                self._frozen_meanwhile += engine.freeze()
        try:
            yield
        finally:
            for parameter in self._frozen_meanwhile:
                parameter.requires_grad = True

    def drop_stray_gradients(self) -> None:
        for engine in self._engines.values():
            engine.drop_stray_gradients()
        if self._paths:
            self._paths.release_all()

    def accumulate(self, names: Sequence[str], micro: MicroPass) -> None:
        """Add the gradient of a micro-batch's loss, averaged over the ranks, to the optimizers `names`."""
        active = [self._engines[name] for name in names]
        self._lockstep.start_pass(f"micro-batch {names}")
        keep = self._gather_once and not micro.last
        self._begin_pass(keep)
        with with_hints(), self._split.in_step(), ExitStack() as stack:
            for engine in active:
                stack.enter_context(engine.accumulating(micro.last))
            with _gradients_aside(active, micro):
                loss = self._nested(partial(self._weighted_loss, micro), names)()
            self._split.check_loss(loss)
            for name, engine in self._engines.items():
                if name in names:
                    self._hooks[name].collect(micro.first)
                else:  # the loss may have thawed them
                    self._frozen_meanwhile += engine.freeze()
            leaves = []
            if not micro.live or any(engine.needs_leaves for engine in active):
                leaves = leaves_of(loss)
            if not micro.live:
                _zero_gradients_of(leaves, stack)
            self._backward(loss, set(map(id, leaves)), active, micro.last)
        self._finish_pass(names, keep, micro.last)
        self._split.compare_losses(loss, names, micro.last)
        if micro.last:
            for engine in self._all:
                engine.check_unwritten()

    def _backward(self, loss: torch.Tensor, leaves: set[int], active: Sequence[Engine], last: bool) -> None:
        for engine in active:
            engine.before_backward(leaves)
        self.stuck_in_backward = any(engine.communicates_in_backward for engine in self._all)
        if self._paths:
            self._paths.start_backward(loss, leaves)
        with self._access.backward(), self._split.backward():
            loss.backward()
        if self._paths:
            self._paths.finish_backward(last)
        self.stuck_in_backward = False

    def _weighted_loss(self, micro: MicroPass) -> torch.Tensor:
        with self._access.loss(self._lockstep.reach, micro.first, micro.last):
            loss = micro.loss()
        if not loss.requires_grad:  # a constant; this rank still has to join the backward
            loss = loss.detach().requires_grad_()
        return loss * micro.weight()

    def infer(self, call: Callable[[], Any], whole: bool, advice: str) -> None:
        """Run `call` without gradients and with every model usable. All ranks must call it.

        With `whole`, the ranks may run their models as differently as they like. Otherwise ranks that differ are
        stopped, with the `advice`.
        """

        def watched() -> None:
            with self._access.evaluation(self._lockstep.reach):
                call()

        def sharded() -> None:
            with self._split.in_step():
                watched()

        def gathered() -> None:
            with ExitStack() as stack:
                for engine in self._all:
                    stack.enter_context(engine.whole())
                stack.enter_context(self._split.whole())
                self._lockstep.paused = True
                watched()
                self._lockstep.paused = False

        self.start_pass()
        if self._paths:
            self._lockstep.reach("starts a pass without gradients")
            self._paths.start_pass()
        usual = self._lockstep.advice
        if not self._paths:
            self._lockstep.advice = advice
        run = sharded
        if whole:
            run = gathered
        with with_hints(), torch.no_grad():
            self._nested(run, ())()
        self._lockstep.reach("is done evaluating")
        self._lockstep.advice = usual
        self._finish_pass((), keep=False, last=True)
        self.drop_stray_gradients()
        synchronize(self._world.device)  # offloaded weights may still be on their way up when the caller changes them

    def gathered_bytes(self) -> int:
        return sum(engine.gathered_bytes() for engine in self._all) + self._split.slice_bytes()

    def start_pass(self) -> None:
        """Inside `infer`, marks the start of a micro-batch."""
        self._lockstep.start_pass("inference")

    def start_batch(self) -> None:
        """Inside `infer`, precedes the collectives between batches, which a rank that is elsewhere would never join."""
        self.start_pass()
        self._lockstep.reach("starts a batch of a set")

    def end_pass(self) -> None:
        """Returns once every rank has run its modules on a micro-batch, so that other collectives may follow."""
        self._lockstep.reach("is done with its micro-batch")

    def _nested(self, call: Callable[[], Any], names: Sequence[str]) -> Callable[[], Any]:
        active = [self._engines[name] for name in names]
        for engine in self._all:
            call = partial(engine.forward, call, engine in active)
        return call

    def _begin_pass(self, keep: bool) -> None:
        for engine in self._all:
            engine.before_pass(keep)
        if self._paths:
            self._paths.start_pass()

    def _finish_pass(self, names: Sequence[str], keep: bool, last: bool) -> None:
        if self._paths:
            self._paths.end_pass(last)
        active = [self._engines[name] for name in names]
        for engine in self._all:
            engine.after_pass(engine in active, keep)


@contextmanager
def _gradients_aside(engines: Sequence[Engine], micro: MicroPass) -> Iterator[None]:
    """A loss may call `zero_grad()` or `backward()`. Either must act on its own micro-batch alone."""
    trained = []
    for engine in engines:
        trained += [(engine, name, engine.parameters[name]) for name in engine.trainable]
    earlier = [parameter.grad for _, _, parameter in trained]
    for (_, _, parameter), gradient in zip(trained, earlier, strict=True):
        if gradient is not None:
            parameter.grad = None
        if gradient is not None and micro.first:  # train_step has called backward() before this update
            gradient.mul_(micro.unit())
    yield
    for (engine, name, parameter), gradient in zip(trained, earlier, strict=True):
        inner = parameter.grad
        if inner is not gradient:
            parameter.grad = gradient
        if inner is not None:
            engine.add_inner_gradient(name, inner, micro.weight())


def _zero_gradients_of(leaves: Sequence[torch.Tensor], until: ExitStack) -> None:
    for leaf in leaves:
        if leaf.requires_grad:
            until.callback(leaf.register_hook(zeros_for).remove)
