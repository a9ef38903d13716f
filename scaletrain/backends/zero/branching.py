"""ZeRO for ranks that take different paths. Its hooks are removed, and `Paths` says when to gather and reduce."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F

from scaletrain.backends.branching.paths import Paths
from scaletrain.backends.branching.unit import Unit
from scaletrain.backends.fsdp.units import untied
from scaletrain.backends.hints import repeated_backward
from scaletrain.backends.parts import OptimizerPlan, Part, Setting
from scaletrain.backends.zero.engine import ZeroEngine
from scaletrain.backends.zero.internals import Partitions


class ZeroUnit(Unit):
    """Some of a ZeRO engine's parameters, by name. Only stage 3 shards them.

    Each is gathered into the same storage every time, as FSDP does it. DeepSpeed would drop the storage, which frees
    nothing while the graph has a view of it, as it has of each expert in a stack of them.
    """

    def __init__(self, parameters: Mapping[str, Any], engine: "BranchingZeroEngine", partitions: Partitions) -> None:
        self.elements = sum(math.prod(engine.shapes[name]) for name in parameters)
        self.sharded = engine.shards_parameters and bool(parameters)
        self.is_reduced = False  # in this micro-batch
        self._parameters = parameters
        self._trained = {name: parameters[name] for name in reversed(engine.trainable) if name in parameters}
        self._engine = engine
        self._partitions = partitions
        self._wholes: dict[str, torch.Tensor] = {}
        self._handle: Any = None

    def leaves(self) -> list[torch.Tensor]:
        return list(self._trained.values())

    def start_gather(self) -> None:
        with torch.inference_mode(False), torch.no_grad():
            self._handle = self._partitions.start_gather(list(self._parameters.values()))

    def finish_gather(self) -> None:
        with torch.inference_mode(False), torch.no_grad():
            self._handle.wait()
            self._handle = None
            for name, parameter in self._parameters.items():
                if name not in self._wholes:
                    self._wholes[name] = torch.empty_like(parameter.data)
                whole = self._wholes[name]
                whole.untyped_storage().resize_(whole.nbytes)
                parameter.data = whole.copy_(parameter.data)

    def release(self) -> None:
        for name, parameter in self._parameters.items():
            self._partitions.free(parameter)
            self._wholes[name].untyped_storage().resize_(0)

    def reduce(self) -> None:
        if self.is_reduced:
            raise repeated_backward(next(iter(self._trained)), self._engine.setting.config.name)
        self.is_reduced = True
        for name, parameter in self._trained.items():
            if parameter.grad is None:
                self._give_zeros(name, parameter)
            self._partitions.reduce(parameter)

    def _give_zeros(self, name: str, parameter: torch.Tensor) -> None:
        """torch takes only a gradient of the parameter's shape, and a released parameter is empty."""
        zeros = torch.zeros(self._engine.shapes[name], dtype=parameter.dtype, device=self._engine.world.device)
        values = parameter.data
        parameter.data = zeros
        parameter.grad = zeros
        parameter.data = values


class BranchingZeroEngine(ZeroEngine):
    """Any parameter may go unused on any rank. Stage 3 gathers by blocks, and the rest for a whole loss."""

    def __init__(
        self, part: Part, plan: OptimizerPlan, setting: Setting, stage: int, offload: bool, paths: Paths
    ) -> None:
        linear = F.linear
        super().__init__(part, plan, setting, stage, offload)
        F.linear = linear  # stage 3's own would gather a weight by itself
        self.title += ", branching"
        self.shards_parameters = stage == 3
        self._paths = paths
        self._last = False  # whether this micro-batch is its update's last
        self._partitions.remove_hooks()
        if self.shards_parameters:
            self._partitions.release()
        self._units: list[ZeroUnit] = []
        self._unit_of: dict[str, ZeroUnit] = {}
        self._add_units()

    def _add_units(self) -> None:
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        for block in untied(self.part.blocks, self._shell):
            in_block = [names[id(parameter)] for parameter in block.parameters() if id(parameter) in names]
            self._paths.add_block(self._unit(in_block), block)
        rest = self._unit([name for name in self.parameters if name not in self._unit_of])
        rest.reduces_last = True  # DeepSpeed takes a gradient once, and the task's checkpointing may hide one
        self._paths.add_rest(rest)

    def _unit(self, names: list[str]) -> ZeroUnit:
        unit = ZeroUnit({name: self.parameters[name] for name in names}, self, self._partitions)
        self._units.append(unit)
        self._unit_of |= dict.fromkeys(names, unit)
        return unit

    def _watch_gathers(self) -> None:
        """`Paths` has hooks of its own."""

    def forward(self, call: Callable[[], Any], updating: bool) -> Any:
        return call()

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        self._last = last
        self._engine.set_gradient_accumulation_boundary(last)
        yield

    def before_pass(self, keep: bool) -> None:
        pass

    def before_backward(self, leaves: set[int]) -> None:
        self._partitions.start_backward(self._engine)
        self._partitions.expect_backward()
        self._arrived = set()
        for unit in self._units:
            unit.is_reduced = False

    def after_pass(self, updating: bool, keep: bool) -> None:
        self._arrived = None
        if not updating:
            return
        self._partitions.finish_backward(self._engine)
        if self._last:
            used = self._paths.anywhere([name in self._used for name in self.trainable])
            self._used.update(name for name, anywhere in zip(self.trainable, used, strict=True) if anywhere)

    @contextmanager
    def whole(self) -> Iterator[None]:
        for unit in self._units:
            self._paths.hold(unit)
        yield

    def live_parameter(self, name: str, needs_gradient: bool) -> torch.Tensor | None:
        if needs_gradient:
            self._paths.hold(self._unit_of[name])
        return super().live_parameter(name, needs_gradient=False)

    def refresh(self) -> None:
        self._paths.release_all()
        super().refresh()

    def _on_gradient(self, name: str, event: str) -> None:
        self._paths.note_gradient(self._unit_of[name], self.parameters[name])
