"""All of a run's engines, driven together."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from scaletrain.backends.access.rules import Access
from scaletrain.backends.branching.paths import Paths
from scaletrain.backends.engine import Engine, gradient_norms
from scaletrain.backends.gradient_hooks import GradientHooks
from scaletrain.backends.graph import leaves_of
from scaletrain.backends.hints import with_hints
from scaletrain.backends.parts import OptimizerPlan, Part, Setting
from scaletrain.backends.selection import create_engine, create_frozen_engine
from scaletrain.backends.whole_gradients import WholeGradients, refusing_backward, whole_norms
from scaletrain.config.backends import BACKENDS
from scaletrain.config.schema import BackendConfig
from scaletrain.distributed.device import return_freed_memory, synchronize
from scaletrain.distributed.host import using_threads
from scaletrain.distributed.lockstep import Lockstep
from scaletrain.distributed.world import World
from scaletrain.errors import UsageError, suggest
from scaletrain.torch_internals import gradient_hook_tables

_LARGE = 50_000_000  # parameters, from which host memory matters more than the cost of fresh pages
_SHARDED_EVALUATION = (
    "The models stay sharded in this evaluation, so every rank must make the same forwards. Set eval.whole_weights "
    "to true if they fit, or give `generate` synced_gpus=True."
)
_SAME_STEP = "train_step must make the same updates on every rank, and use sharded parameters on all or on none."
_SAME_CALLS = (
    "Callbacks and a loop of your own must use sharded parameters, gradients and norms on all ranks or on none."
)
_SAME_COLLECTIVES = (
    "With branching=True the ranks may run different blocks, but what needs all ranks must be on every path: "
    "sync_batchnorm's layers, and reading or changing a sharded parameter outside its block without a gradient."
)


@dataclass(frozen=True)
class MicroPass:
    """One micro-batch's forward and backward."""

    loss: Callable[[], torch.Tensor]
    weight: Callable[[], float]  # asked for after the forward, in which the ranks' counts have had time to arrive
    unit: Callable[[], float]  # the weight of a loss that every rank computes alike
    live: bool  # if not, this rank adds exact zeros, even where its loss is NaN
    first: bool  # of its update
    last: bool


class Backend:
    """Runs the task's code with every engine's modules usable."""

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
        self._gather_once = gather_once
        self.out_of_step = False  # once the ranks have taken different paths
        self._gradients: WholeGradients | None = None  # while callbacks are looking at them
        self._step_so_far = 0  # a hash of its events
        self._in_train_step = False  # of the task's own
        self._frozen_meanwhile: list[torch.Tensor] = []
        self._failed: Sequence[str] = ()  # the optimizers of an update that has raised
        self._stuck_in_backward = False  # an exception has left an engine in the middle of its collectives
        self._lockstep = Lockstep(world, advice)
        cleanup.callback(self._lockstep.close)
        self._paths: Paths | None = None
        if branching and world.size > 1 and BACKENDS[config.name].engine != "ddp":  # DDP takes any path as it is
            self._paths = Paths(world, self._lockstep, cleanup)
        setting = Setting(config, world, dtype, accumulates, gather_once, self._paths, self._lockstep, cleanup)
        built: dict[str, Any] = {}  # the parameters' hooks, before an engine replaces the parameters
        for part in parts:
            built |= {name: gradient_hook_tables(parameter) for name, parameter in part.parameters().items()}
        self.engines = {
            part.name: create_engine(part, plans[part.name], setting, index) for index, part in enumerate(parts)
        }
        self.frozen = {part.name: create_frozen_engine(part, setting) for part in frozen}
        self._all = [*self.engines.values(), *self.frozen.values()]
        self.hooks = {name: GradientHooks(engine, built) for name, engine in self.engines.items()}
        self._access = Access(self._all, models, world, cleanup)
        if self._paths:
            self._paths.before_gather = self._all[0].before_gather  # all engines have the same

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
        self._in_train_step = True
        try:
            with self._lending(announce):
                yield
        finally:
            self._in_train_step = False
        self._drop_stray_gradients()

    @contextmanager
    def _lending(self, announce: Callable[[str], None]) -> Iterator[None]:
        self._access.leave_update(announce)
        try:
            with with_hints():
                yield
        except BaseException:
            self._access.stop_watching()  # the finished steps may still be saved
            raise
        self._access.enter_update(announce)

    def _drop_stray_gradients(self) -> None:
        for engine in self.engines.values():
            engine.drop_stray_gradients()
        if self._paths:
            self._paths.release_all()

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
        with self._freezing_others(names):
            try:
                yield
            except Exception:
                self._failed = names
                self._drop_stray_gradients()
                raise

    def _discard_failed_update(self) -> None:
        """It waits for the next update, since it takes collectives, and mostly a failure ends the run.

        An engine clears its gradients only after an update's last micro-batch, so an empty one stands in for that.
        """
        if self._stuck_in_backward:
            raise UsageError(
                f"An update of {' and '.join(self._failed)} has raised in its backward, from which this backend can't "
                "go on. Let that exception end the run, and resume. A loss that returns NaN has its update skipped."
            )
        names = self._failed
        self._failed = ()
        zero = torch.zeros((), device=self._world.device)
        empty = MicroPass(lambda: zero, weight=lambda: 0.0, unit=lambda: 0.0, live=False, first=False, last=True)
        engines = [self.engines[name] for name in names]
        with self._freezing_others(names):
            self.accumulate(names, empty)
        gradient_norms(engines)
        for engine in engines:
            engine.discard()

    @contextmanager
    def _freezing_others(self, names: Sequence[str]) -> Iterator[None]:
        """So that no gradient leaks into the other optimizers' parameters."""
        self._frozen_meanwhile = []
        for name, engine in self.engines.items():
            if name not in names:
                self._frozen_meanwhile += engine.freeze()
        try:
            yield
        finally:
            for parameter in self._frozen_meanwhile:
                parameter.requires_grad = True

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
        was_in_train_step = self._in_train_step
        self._in_train_step = True
        try:
            with self._lending(self.announce_in_callback), gradients.behind_grad(), refusing_backward(self._all):
                callbacks()
        finally:
            self._gradients = None
            self._in_train_step = was_in_train_step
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

    def accumulate(self, names: Sequence[str], micro: MicroPass) -> None:
        """Add the gradient of a micro-batch's loss, averaged over the ranks, to the optimizers `names`."""
        active = [self.engines[name] for name in names]
        self._lockstep.start_pass(f"micro-batch {names}")
        keep = self._gather_once and not micro.last
        self._begin_pass(keep)
        with with_hints(), ExitStack() as stack:
            for engine in active:
                stack.enter_context(engine.accumulating(micro.last))
            with _gradients_aside(active, micro):
                loss = self._nested(partial(self._weighted_loss, micro), names)()
            for name, engine in self.engines.items():
                if name in names:
                    self.hooks[name].collect(micro.first)
                else:  # the loss may have thawed them
                    self._frozen_meanwhile += engine.freeze()
            leaves = []
            if not micro.live or any(engine.needs_leaves for engine in active):
                leaves = leaves_of(loss)
            if not micro.live:
                _zero_gradients_of(leaves, stack)
            self._backward(loss, set(map(id, leaves)), active, micro.last)
        self._finish_pass(names, keep)
        if micro.last:
            for engine in self._all:
                engine.check_unwritten()

    def _backward(self, loss: torch.Tensor, leaves: set[int], active: Sequence[Engine], last: bool) -> None:
        for engine in active:
            engine.before_backward(leaves)
        self._stuck_in_backward = any(engine.communicates_in_backward for engine in self._all)
        if self._paths:
            self._paths.start_backward(leaves)
        with self._access.backward():
            loss.backward()
        if self._paths:
            self._paths.finish_backward(last)
        self._stuck_in_backward = False

    def _weighted_loss(self, micro: MicroPass) -> torch.Tensor:
        with self._access.loss(self._lockstep.reach, micro.first, micro.last):
            loss = micro.loss()
        if not loss.requires_grad:  # a constant; this rank still has to join the backward
            loss = loss.detach().requires_grad_()
        return loss * micro.weight()

    def infer(self, call: Callable[[], Any], whole: bool) -> None:
        """Run `call` without gradients and with every model usable. All ranks must call it.

        With `whole`, the ranks may run their models as differently as they like.
        """

        def watched() -> None:
            with self._access.evaluation(self._lockstep.reach):
                call()

        def gathered() -> None:
            with ExitStack() as stack:
                for engine in self._all:
                    stack.enter_context(engine.whole())
                self._lockstep.paused = True
                watched()
                self._lockstep.paused = False

        self.start_pass()
        if self._paths:
            self._lockstep.reach("starts a pass without gradients")
            self._paths.start_pass(keep=False)
        usual = self._lockstep.advice
        self._lockstep.advice = _SHARDED_EVALUATION
        run = watched
        if whole:
            run = gathered
        with with_hints(), torch.no_grad():
            self._nested(run, ())()
        self._lockstep.reach("is done evaluating")
        self._lockstep.advice = usual
        self._finish_pass((), keep=False)
        self._drop_stray_gradients()
        synchronize(self._world.device)  # offloaded weights may still be on their way up when the caller changes them

    def gathered_bytes(self) -> int:
        return sum(engine.gathered_bytes() for engine in self._all)

    def start_pass(self) -> None:
        """Inside `infer`, marks the start of a micro-batch."""
        self._lockstep.start_pass("inference")

    def start_batch(self) -> None:
        """Inside `infer`, precedes the collectives between batches, which a rank that is elsewhere would never join."""
        self.start_pass()
        self._lockstep.reach("starts a batch of a set")

    def end_pass(self) -> None:
        self._lockstep.reach("is done with its micro-batch")

    def _nested(self, call: Callable[[], Any], names: Sequence[str]) -> Callable[[], Any]:
        active = [self.engines[name] for name in names]
        for engine in self._all:
            call = partial(engine.forward, call, engine in active)
        return call

    def _begin_pass(self, keep: bool) -> None:
        for engine in self._all:
            engine.before_pass(keep)
        if self._paths:
            self._paths.start_pass(keep)

    def _finish_pass(self, names: Sequence[str], keep: bool) -> None:
        if self._paths:
            self._paths.end_pass(keep)
        active = [self.engines[name] for name in names]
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
            until.callback(leaf.register_hook(_zeros).remove)


def _zeros(gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is None:
        return None
    return torch.zeros_like(gradient)


def _size(part: Part) -> int:
    return sum(parameter.numel() for parameter in part.parameters().values())


def _by_own_names(values: Mapping[str, float]) -> dict[str, float]:
    """From "<model>/<parameter>" to the parameter's name in its model."""
    return {key.partition("/")[2]: value for key, value in values.items()}
