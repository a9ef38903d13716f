"""All of a run's engines, driven together."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from scaletrain.backends.access.rules import Access
from scaletrain.backends.engine import Engine, OptimizerPlan, Part, Setting, gradient_norms
from scaletrain.backends.gradient_hooks import GradientHooks, tables_of
from scaletrain.backends.graph import leaves_of
from scaletrain.backends.hints import with_hints
from scaletrain.config.schema import BackendConfig
from scaletrain.distributed.device import return_freed_memory, synchronize
from scaletrain.distributed.host import using_threads
from scaletrain.distributed.lockstep import Lockstep
from scaletrain.distributed.world import World
from scaletrain.errors import UsageError

_LARGE = 50_000_000  # parameters, from which host memory matters more than the cost of fresh pages
_SHARDED_EVALUATION = (
    "The models stay sharded in this evaluation, so every rank must make the same forwards. Set eval.whole_weights "
    "to true if they fit, or give `generate` synced_gpus=True."
)
_SAME_STEP = "train_step must make the same updates on every rank, and use sharded parameters on all or on none."


@dataclass(frozen=True)
class MicroPass:
    """One micro-batch's forward and backward."""

    loss: Callable[[], torch.Tensor]
    weight: Callable[[], float]  # asked for after the forward, in which the ranks' counts have had time to arrive
    unit: Callable[[], float]  # the weight of a loss that every rank computes alike
    live: bool  # if not, this rank adds exact zeros, even where its loss is NaN
    first: bool  # of its update
    last: bool


def check_support(config: BackendConfig, part: Part, plan: OptimizerPlan) -> None:
    """Refuse what the backend would get wrong, on any number of ranks, so that a small trial shows it."""
    if plan.model_use:
        plan.model_use.check(part.name, config.name, steps_shards=_family(config, part) != "ddp")
    if plan.independent and not plan.elementwise and _family(config, part) != "ddp":
        raise UsageError(
            f"The optimizer {plan.title} of {part.name!r} is not element-wise, so it would be wrong on the flat shards "
            f"of {config.name}. Use the backend ddp or ddp-zero1, or an optimizer such as AdamW."
        )
    if not plan.independent and config.name != "ddp":
        raise UsageError(
            f"The optimizer {plan.title} of {part.name!r} keeps state across parameters, which {config.name} would "
            "split between ranks. Use the backend ddp."
        )
    if plan.norm_type != 2 and _family(config, part) == "zero":
        shown = "inf" if math.isinf(plan.norm_type) else f"{plan.norm_type:g}"
        raise UsageError(f"clip_norm_type {shown}: {config.name} has only the 2-norm. Use that, or ddp or fsdp.")


def shards_frozen(config: BackendConfig, ranks: int) -> bool:
    return config.name.startswith(("fsdp", "hsdp", "zero3")) and (ranks > 1 or config.name.endswith("offload"))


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
        cleanup: ExitStack,
    ) -> None:
        advice = (
            f"{config.name} needs every micro-batch to run the same modules in the same order. Run them all and "
            "weight the unwanted outputs by zero, or use the backend ddp or ddp-zero1. If the loss calls `generate`, "
            "give that synced_gpus=True."
        )
        size = sum(p.numel() for part in (*parts, *frozen) for p in part.parameters().values())
        if size >= _LARGE and not config.name.startswith("ddp"):
            return_freed_memory()
        self._world = world
        self._gather_once = gather_once
        self._step_so_far = 0  # a hash of its events
        self._in_train_step = False  # of the task's own
        self._frozen_meanwhile: list[torch.Tensor] = []
        self._lockstep = Lockstep(world, advice)
        cleanup.callback(self._lockstep.close)
        setting = Setting(config, world, dtype, accumulates, gather_once, self._lockstep, cleanup)
        built = {name: tables_of(p) for part in parts for name, p in part.parameters().items()}
        self.engines = {part.name: _engine(part, plans[part.name], setting, i) for i, part in enumerate(parts)}
        self.frozen = {part.name: _frozen_engine(part, setting) for part in frozen}
        self._all = [*self.engines.values(), *self.frozen.values()]
        self.hooks = {name: GradientHooks(engine, built) for name, engine in self.engines.items()}
        self._access = Access(self._all, models, world, cleanup)

    @contextmanager
    def train_step(self) -> Iterator[None]:
        """Surrounds a task's own `train_step`, which may use the parameters as it would in plain torch."""
        self._in_train_step = True
        self._access.leave_update(self._reach_in_step)
        try:
            with with_hints():
                yield
        except BaseException:
            self._access.stop_watching()  # the finished steps may still be saved
            raise
        finally:
            self._in_train_step = False
        self._access.enter_update(self._reach_in_step)
        self._drop_stray_gradients()

    def _drop_stray_gradients(self) -> None:
        for engine in self.engines.values():
            engine.drop_stray_gradients()

    @contextmanager
    def taking_over(self) -> Iterator[None]:
        """Surrounds what `train_step` asks of us."""
        if self._in_train_step:
            self._access.enter_update(self._reach_in_step)
        yield
        if self._in_train_step:
            self._access.leave_update(self._reach_in_step)

    @contextmanager
    def updating(self, names: Sequence[str]) -> Iterator[None]:
        """Freeze every other optimizer's parameters, so that no gradient leaks into them."""
        others = [engine for name, engine in self.engines.items() if name not in names]
        self._frozen_meanwhile = [parameter for engine in others for parameter in engine.freeze()]
        try:
            yield
        finally:
            for parameter in self._frozen_meanwhile:
                parameter.requires_grad = True

    def gradient_norms(self, names: Sequence[str], scale: float, may_overflow: bool) -> dict[str, float]:
        """Call the task's hooks on gradients that are `scale` times too large, and return their true norms.

        Optimizers without a gradient are left out. An overflow is not shown to the hooks, which might hide it.
        """
        norms = gradient_norms([self.engines[name] for name in names])
        if not may_overflow or all(map(math.isfinite, norms.values())):
            norms = {name: self.hooks[name].apply(scale, norm) for name, norm in norms.items()}
        return {name: norm / scale for name, norm in norms.items()}

    def stepping(self, names: Sequence[str]) -> AbstractContextManager[Any]:
        """Launchers leave a rank one thread, but an offloaded optimizer should have all of its cores."""
        if any(self.engines[name].offloaded for name in names):
            return using_threads(int(self._world.cores))
        return nullcontext()

    def announce_update(self, names: Sequence[str]) -> None:
        """Precedes all of an update's collectives, which a rank that is elsewhere would never join."""
        self._reach_in_step(f"updates {' and '.join(names)}")

    def end_step(self) -> None:
        self._reach_in_step("ends its step")
        self._step_so_far = 0
        self._access.end_step()

    def _reach_in_step(self, event: str) -> None:
        """A step's updates are one path, so the ranks compare notes only where steps have differed."""
        self._lockstep.start_pass(f"step {self._step_so_far}")
        self._lockstep.reach(event, _SAME_STEP)
        self._step_so_far = hash((self._step_so_far, event))

    def accumulate(self, names: Sequence[str], micro: MicroPass) -> None:
        """Add the gradient of a micro-batch's loss, averaged over the ranks, to the optimizers `names`."""
        active = [self.engines[name] for name in names]
        self._lockstep.start_pass(f"micro-batch {names}")
        keep = self._gather_once and not micro.last
        for engine in self._all:
            engine.before_pass(keep)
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
            leaves = leaves_of(loss) if not micro.live or any(engine.needs_leaves for engine in active) else []
            if not micro.live:
                for leaf in filter(attrgetter("requires_grad"), leaves):
                    stack.callback(leaf.register_hook(_zeros).remove)
            reached = set(map(id, leaves))
            for engine in active:
                engine.before_backward(reached)
            with self._access.backward():
                loss.backward()
        self._finish_pass(names, keep)
        for engine in self._all if micro.last else ():
            engine.check_unwritten()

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
        usual, self._lockstep.advice = self._lockstep.advice, _SHARDED_EVALUATION
        with with_hints(), torch.no_grad():
            self._nested(gathered if whole else watched, ())()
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

    def _finish_pass(self, names: Sequence[str], keep: bool) -> None:
        active = [self.engines[name] for name in names]
        for engine in self._all:
            engine.after_pass(engine in active, keep)


@contextmanager
def _gradients_aside(engines: Sequence[Engine], micro: MicroPass) -> Iterator[None]:
    """A loss may call `zero_grad()` or `backward()`. Either must act on its own micro-batch alone."""
    trained = [(engine, name, engine.parameters[name]) for engine in engines for name in engine.trainable]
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


def _zeros(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)


def _family(config: BackendConfig, part: Part) -> str:
    if config.name.startswith("zero"):
        return "zero"
    return "fsdp" if part.shard and not config.name.startswith("ddp") else "ddp"


def _frozen_engine(part: Part, setting: Setting) -> Engine:
    """FSDP, beside ZeRO-3 too: without an optimizer there is nothing that DeepSpeed would add."""
    from scaletrain.backends.fsdp.engine import FsdpEngine

    config = setting.config
    offload = config.name.endswith("offload") and config.offload_parameters
    name = "hsdp" if config.name == "hsdp" else "fsdp-offload" if offload else "fsdp"
    nothing = OptimizerPlan("", [], lambda groups: None, True, True, 2.0)  # type: ignore[arg-type, return-value]
    return FsdpEngine(
        part, nothing, replace(setting, config=config.model_copy(update={"name": name, "half_weights": False}))
    )


def _engine(part: Part, plan: OptimizerPlan, setting: Setting, index: int) -> Engine:
    name, family = setting.config.name, _family(setting.config, part)
    if family == "zero":
        from scaletrain.backends.zero.engine import ZeroEngine

        stage = min(int(name.removeprefix("zero")[0]), 3 if part.shard else 2)
        return ZeroEngine(part, plan, setting, stage, offload=name.endswith("-offload"))
    if family == "fsdp":
        from scaletrain.backends.fsdp.engine import FsdpEngine

        return FsdpEngine(part, plan, setting)
    from scaletrain.backends.ddp.engine import ReplicatedEngine

    return ReplicatedEngine(part, plan, setting, index, spread_state=name == "ddp-zero1")
