"""FSDP for ranks that take different paths. Its hooks are removed, and `Paths` says when to gather and reduce."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from scaletrain.backends.branching.paths import Paths
from scaletrain.backends.branching.unit import Unit
from scaletrain.backends.fsdp.engine import FsdpEngine
from scaletrain.backends.parts import OptimizerPlan, Part, Setting
from scaletrain.torch_internals import fsdp_finish_backward, fsdp_reduce_gradients, fsdp_remove_forward_hooks


class FsdpUnit(Unit):
    """One FSDP group. `trained` are its gathered trainable parameters, and `fill` gives the unused ones zeros."""

    def __init__(self, module: Any, elements: int, trained: list[torch.Tensor], fill: Callable[[], None]) -> None:
        self.elements = elements
        self._module = module
        self._trained = trained
        self._fill = fill
        self._handle: Any = None

    def leaves(self) -> list[torch.Tensor]:
        return self._trained

    def start_gather(self) -> None:
        self._handle = self._module.unshard(async_op=True)

    def finish_gather(self) -> None:
        with torch.inference_mode(False):  # the next backward may use this memory
            self._handle.wait()

    def release(self) -> None:
        self._module.reshard()

    def reduce(self) -> None:
        self._fill()
        fsdp_reduce_gradients(self._module)


class BranchingFsdpEngine(FsdpEngine):
    """Any parameter may go unused on any rank."""

    def __init__(self, part: Part, plan: OptimizerPlan, setting: Setting, paths: Paths) -> None:
        super().__init__(part, plan, setting)
        self.title += ", branching"
        self._paths = paths
        self._optional = self.trainable
        self._trainable_whole = [name for name in self.trainable if name in self._whole]
        self._shell.set_reshard_after_backward(False)
        for module in (self._shell, *self._blocks):
            fsdp_remove_forward_hooks(module)
        for name in self._trainable_whole:
            self._after_gradient(self._gathered[name], partial(self._note_gradient, name, None))
        setting.cleanup.enter_context(self._unmarked())
        self._add_root()
        self._unit_of = {block: self._add_block(block) for block in self._blocks}

    def _add_root(self) -> None:
        rest = self._in_root - set(self._whole)
        for layer in self._vocabulary.modules:
            names = {name for name in rest if self.part.homes[name][0] is layer}
            rest -= names
            self._paths.add_rest(self._unit(layer, names))
        self._paths.add_rest(self._unit(self._shell, rest))

    def _add_block(self, block: Any) -> Unit:
        block.unshard()  # FSDP creates the gathered parameters only now
        self._note_gathered(self._in_block[block])
        block.reshard()
        unit = self._unit(block, self._in_block[block])
        unit.stays_for_backward = not self._reshards_after_forward
        self._paths.add_block(unit, block)
        return unit

    def _unit(self, module: Any, names: set[str]) -> Unit:
        trained = [name for name in self.trainable if name in names]
        elements = sum(math.prod(self.shapes[name]) for name in names)
        leaves = [self._gathered[name] for name in trained]
        unit = FsdpUnit(module, elements, leaves, partial(self._zeros_for_unused, trained))
        for name in trained:
            self._after_gradient(self._gathered[name], partial(self._note_gradient, name, unit))
        return unit

    def forward(self, call: Callable[[], Any], updating: bool) -> Any:
        return self._passing_flags_on(call)

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        if self._has_replicas:
            self._shell.set_requires_all_reduce(last)
        yield

    def after_pass(self, updating: bool, keep: bool) -> None:
        if updating:
            self._zeros_for_unused(self._trainable_whole)
            fsdp_finish_backward(self._shell)

    @contextmanager
    def whole(self) -> Iterator[None]:
        for block in self._blocks:
            self._hold(block)
        yield

    def refresh(self) -> None:
        self._paths.release_all()

    def _hold(self, block: Any) -> None:
        self._paths.hold(self._unit_of[block])

    def _note_gradient(self, name: str, unit: Unit | None, leaf: torch.Tensor) -> None:
        if not self._paths.in_backward:
            leaf.grad = None
            raise self.inner_backward(name)
        if leaf.grad is not None:
            self._used.add(name)
        if unit:
            self._paths.note_gradient(unit, leaf)
