"""All of a run's engines, driven together."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from scaletrain.backends.access.rules import Access
from scaletrain.backends.batch_norm.layers import SyncedLayers
from scaletrain.backends.batch_norm.runner import SyncedRunner
from scaletrain.backends.branching.paths import Paths
from scaletrain.backends.engine import Engine, gradient_norms
from scaletrain.backends.gradient_hooks import GradientHooks
from scaletrain.backends.hints import with_hints
from scaletrain.backends.parts import OptimizerPlan, Part, Setting
from scaletrain.backends.runner import MicroPass, Runner
from scaletrain.backends.selection import create_engine, create_frozen_engine
from scaletrain.backends.tensor.models import SplitModels
from scaletrain.backends.whole_gradients import WholeGradients, refusing_backward, whole_norms
from scaletrain.config.backends import BACKENDS
from scaletrain.config.schema import BackendConfig
from scaletrain.distributed.device import return_freed_memory
from scaletrain.distributed.host import using_threads
from scaletrain.distributed.lockstep import Lockstep
from scaletrain.distributed.world import World
from scaletrain.errors import UsageError, suggest
from scaletrain.torch_internals import gradient_hook_tables

_LARGE = 50_000_000  # parameters, from which host memory matters more than the cost of fresh pages
_SAME_STEP = "train_step must make the same updates on every rank, and use sharded parameters on all or on none."
_SAME_CALLS = (
    "Callbacks and a loop of your own must use sharded parameters, gradients and norms on all ranks or on none."
)
_SAME_COLLECTIVES = (
    "With branching=True the ranks may run different blocks, but what needs all ranks must be on every path: "
    "sync_batchnorm's layers, and reading or changing a sharded parameter outside its block without a gradient."
)


class Backend:
    """Creates the engines, and lends their parameters and gradients to the task's code.

    Attributes:
        runner: Makes the forwards and backwards.
    """

    def __init__(
        self,
        config: BackendConfig,
        models: Mapping[str, nn.Module],
        parts: Sequence[Part],
        frozen: Sequence[Part],
        plans: Mapping[str, OptimizerPlan],
        world: World,
        dtype: torch.dtype,
        accumulates: bool,
        gather_once: bool,
        branching: bool,
        synced: SyncedLayers,
        split: SplitModels,
        cleanup: ExitStack,
    ) -> None:
        advice = (
            f"{config.name} expects every micro-batch to run the same modules in the same order. If they needn't, "
            "declare the model as st.Model(..., branching=True). If the loss calls `generate`, do that in step.infer, "
            "or give it synced_gpus=True."
        )
        if branching:
            advice = _SAME_COLLECTIVES
        size = sum(map(_size, (*parts, *frozen)))
        if size >= _LARGE and BACKENDS[config.name].engine != "ddp":
            return_freed_memory()
        self._world = world
        self.out_of_step = False  # once the ranks have taken different paths
        self._gradients: WholeGradients | None = None  # while callbacks are looking at them
        self._step_so_far = 0  # a hash of its events
        self._in_train_step = False  # of the task's own
        self._failed: Sequence[str] = ()  # the optimizers of an update that has raised
        self._lockstep = Lockstep(world, advice)
        cleanup.callback(self._lockstep.close)
        paths = None
        if branching and world.size > 1 and BACKENDS[config.name].engine != "ddp":  # DDP takes any path as it is
            paths = Paths(world, self._lockstep, gather_once, cleanup)
        setting = Setting(config, world, dtype, accumulates, gather_once, paths, self._lockstep, split, cleanup)
        built: dict[str, Any] = {}  # the parameters' hooks, before an engine replaces the parameters
        for part in parts:
            built |= {name: gradient_hook_tables(parameter) for name, parameter in part.parameters().items()}
        with synced.hidden_from_ddp():
            self.engines = {
                part.name: create_engine(part, plans[part.name], setting, index) for index, part in enumerate(parts)
            }
        self.frozen = {part.name: create_frozen_engine(part, setting) for part in frozen}
        self._all = [*self.engines.values(), *self.frozen.values()]
        self.hooks = {name: GradientHooks(engine, built) for name, engine in self.engines.items()}
        self._access = Access(self._all, models, world, cleanup)
        if paths:
            paths.before_gather = self._all[0].before_gather  # all engines have the same
        self.runner = Runner(self.engines, self.frozen, self.hooks, self._access, setting)
        if synced.communicates:
            self.runner = SyncedRunner(self.engines, self.frozen, self.hooks, self._access, setting, synced)

    def train_step(self) -> AbstractContextManager[None]:
        """Surrounds the user's code between updates, which may use the parameters as it would in plain torch."""
        return self._users_turn(self.announce)

    @contextmanager
    def between_steps(self, place: str) -> Iterator[None]:
        """The same for the user's code at a `place` that all ranks come to together, such as a hook."""
        # A path of its own. As part of the next step's, it would make the ranks compare notes in every step.
        self._step_so_far = hash(place)
        with self._users_turn(self.announce_in_callback):
            yield
        self.announce_in_callback(f"has changed nothing more in {place}")
        self._step_so_far = 0

    @contextmanager
    def _users_turn(self, announce: Callable[[str], None]) -> Iterator[None]:
        with self._lending(announce):
            yield
        self.runner.drop_stray_gradients()

    @contextmanager
    def _lending(self, announce: Callable[[str], None]) -> Iterator[None]:
        self._access.leave_update(announce)
        was_in_train_step = self._in_train_step
        self._in_train_step = True
        try:
            with with_hints():
                yield
        except BaseException:
            self._access.stop_watching()  # the finished steps may still be saved
            raise
        finally:
            self._in_train_step = was_in_train_step
        self._access.enter_update(announce)

    @contextmanager
    def taking_over(self) -> Iterator[None]:
        """Surrounds what `train_step` asks of us."""
        if self._in_train_step:
            self._access.enter_update(self.announce)
        try:
            yield
        finally:  # the task may catch an exception, and go on
            if self._in_train_step:
                self._access.leave_update(self.announce)

    @contextmanager
    def updating(self, names: Sequence[str]) -> Iterator[None]:
        """Surrounds an update. If it raises and the task goes on, its gradients reach no later one."""
        if self._failed:
            self._discard_failed_update()
        with self.runner.freezing_others(names):
            try:
                yield
            except Exception:
                self._failed = names
                self.runner.drop_stray_gradients()
                raise

    def _discard_failed_update(self) -> None:
        """It waits for the next update, since it takes collectives, and mostly a failure ends the run.

        An engine clears its gradients only after an update's last micro-batch, so an empty one stands in for that.
        """
        if self.runner.stuck_in_backward:
            raise UsageError(
                f"An update of {' and '.join(self._failed)} has raised in its backward, from which this backend can't "
                "go on. Let that exception end the run, and resume. A loss that returns NaN has its update skipped."
            )
        names = self._failed
        self._failed = ()
        zero = torch.zeros((), device=self._world.device)
        empty = MicroPass(lambda: zero, weight=lambda: 0.0, unit=lambda: 0.0, live=False, first=False, last=True)
        engines = [self.engines[name] for name in names]
        with self.runner.freezing_others(names):
            self.runner.accumulate(names, empty)
        gradient_norms(engines)
        for engine in engines:
            engine.discard()

    def finish_gradients(
        self, names: Sequence[str], scale: float, may_overflow: bool, callbacks: Callable[[], None] | None
    ) -> dict[str, float]:
        """Call the task's hooks and then `callbacks` on gradients that are `scale` times too large.

        Returns the true norm of each optimizer that has a gradient. An overflow is shown to neither, since they might
        hide it.
        """
        scaled = gradient_norms([self.engines[name] for name in names])
        if may_overflow and not all(map(math.isfinite, scaled.values())):
            return {name: norm / scale for name, norm in scaled.items()}
        norms = {name: self.hooks[name].apply(scale, norm) / scale for name, norm in scaled.items()}
        if callbacks and norms:
            norms |= self._show_gradients(list(names), scale, callbacks)
        return norms

    def _show_gradients(self, names: Sequence[str], scale: float, callbacks: Callable[[], None]) -> dict[str, float]:
        gradients = WholeGradients([self.engines[name] for name in names], scale, self.announce_in_callback)
        self._gradients = gradients
        try:
            with self._lending(self.announce_in_callback), gradients.behind_grad(), refusing_backward(self._all):
                callbacks()
        finally:
            self._gradients = None
        norms = gradients.write_back()
        self.announce_in_callback("has changed nothing more in before_optimizer_step")
        return norms

    def gradient_norms(self, name: str) -> dict[str, float]:
        """The 2-norm of each whole gradient of an optimizer or a model, by the module's own parameter names."""
        engines = self._engines_of(name)
        if self._gradients is None:
            raise UsageError("Gradients exist only during an update. Call gradient_norms in before_optimizer_step.")
        updating = [engine for engine in engines if engine in self._gradients.engines]
        if not updating:
            raise UsageError(f"This update has no gradients of {name!r}. Ask only for the `names` that the hook gets.")
        norms: dict[str, float] = {}
        for engine in updating:
            norms |= self._gradients.norms(engine)
        return _by_own_names(norms)

    def weight_norms(self, name: str) -> dict[str, float]:
        """The same for the trained weights."""
        engines = self._engines_of(name)
        norms: dict[str, float] = {}
        with self.taking_over():  # so that the pieces have what the caller has just written
            for engine in engines:
                pieces = {key: engine.values[key].view for key in engine.trainable}
                norms |= whole_norms(engine, pieces, 2.0, self.announce_in_callback)
        return _by_own_names(norms)

    def _engines_of(self, name: str) -> list[Engine]:
        """An optimizer's engine, or those of a model's parts."""
        if name in self.engines:
            return [self.engines[name]]
        by_model: dict[str, list[Engine]] = {}
        for engine in self.engines.values():
            model = next(iter(engine.values)).partition("/")[0]
            by_model.setdefault(model, []).append(engine)
        if name not in by_model:
            raise UsageError(f"There is no optimizer or trained model {name!r}. {suggest(str(name), self.engines)}")
        return by_model[name]

    def stepping(self, names: Sequence[str]) -> AbstractContextManager[Any]:
        """Launchers leave a rank one thread, but an offloaded optimizer should have all of its cores."""
        if any(self.engines[name].offloaded for name in names):
            return using_threads(int(self._world.cores))
        return nullcontext()

    def announce(self, event: str, advice: str = _SAME_STEP) -> None:
        """Precedes collectives that a rank which is elsewhere in its step would never join, and raises if one is.

        A step's events are one path, so the ranks compare notes only where steps have differed.
        """
        self._lockstep.start_pass(f"step {self._step_so_far}")
        try:
            self._lockstep.reach(event, advice)
        except UsageError:
            self.out_of_step = True
            raise
        self._step_so_far = hash((self._step_so_far, event))

    def announce_in_callback(self, event: str) -> None:
        self.announce(event, _SAME_CALLS)

    def end_step(self) -> None:
        self.announce("ends its step")
        self._step_so_far = 0
        self._access.end_step()


def _size(part: Part) -> int:
    return sum(parameter.numel() for parameter in part.parameters().values())


def _by_own_names(values: Mapping[str, float]) -> dict[str, float]:
    """From "<model>/<parameter>" to the parameter's name in its model."""
    return {key.partition("/")[2]: value for key, value in values.items()}
