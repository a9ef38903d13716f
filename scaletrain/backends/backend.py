"""All of a run's engines, driven together."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from scaletrain.backends.base import Engine, OptimizerPlan, Part, Setting
from scaletrain.backends.graph import leaves_of
from scaletrain.backends.hints import with_hints
from scaletrain.cluster.device import return_freed_memory, synchronize
from scaletrain.cluster.host import using_threads
from scaletrain.cluster.lockstep import Lockstep
from scaletrain.cluster.world import World
from scaletrain.config.schema import BackendConfig
from scaletrain.errors import UsageError

_LARGE = 50_000_000  # parameters, from which host memory matters more than the cost of fresh pages
_SHARDED_EVALUATION = (
    "The models stay sharded in this evaluation, so every rank must make the same forwards. Set eval.whole_weights "
    "to true if they fit, or give `generate` synced_gpus=True."
)


def check_support(config: BackendConfig, part: Part, plan: OptimizerPlan) -> None:
    """Refuse what the backend would get wrong, on any number of ranks, so that a small trial shows it."""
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
    def __init__(
        self,
        config: BackendConfig,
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
            "weight the unwanted outputs by zero, or use the backend ddp or ddp-zero1."
        )
        size = sum(p.numel() for part in (*parts, *frozen) for p in part.parameters().values())
        if size >= _LARGE and not config.name.startswith("ddp"):
            return_freed_memory()
        self._world = world
        self._gather_once = gather_once
        self._step_so_far = ""
        self._lockstep = Lockstep(world, advice)
        cleanup.callback(self._lockstep.close)
        setting = Setting(config, world, dtype, accumulates, gather_once, self._lockstep, cleanup)
        self.engines = {part.name: _engine(part, plans[part.name], setting, i) for i, part in enumerate(parts)}
        self.frozen = {part.name: _frozen_engine(part, setting) for part in frozen}
        self._all = [*self.engines.values(), *self.frozen.values()]

    @contextmanager
    def updating(self, names: Sequence[str]) -> Iterator[None]:
        """Freeze every other optimizer's parameters, so that no gradient leaks into them."""
        others = [engine for name, engine in self.engines.items() if name not in names]
        frozen = [p for engine in others for p in engine.parameters.values() if p.requires_grad]
        for parameter in frozen:
            parameter.requires_grad = False
        try:
            yield
        finally:
            for parameter in frozen:
                parameter.requires_grad = True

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
        self._step_so_far = ""

    def _reach_in_step(self, event: str) -> None:
        """A step's updates are one path, so the ranks compare notes only where steps have differed."""
        self._lockstep.start_pass(f"step{self._step_so_far}")
        self._lockstep.reach(event, "train_step must make the same updates on every rank.")
        self._step_so_far += f", {event}"

    def accumulate(self, names: Sequence[str], compute: Callable[[], torch.Tensor], live: bool, last: bool) -> None:
        """Add the gradient of `compute()`, averaged over the ranks, to the optimizers `names`.

        If this rank is not `live` it adds exact zeros, even where its loss is NaN.
        """
        active = [self.engines[name] for name in names]
        self._lockstep.start_pass(f"micro-batch {names}")
        keep = self._gather_once and not last
        for engine in self._all:
            engine.before_pass(keep)
        with with_hints(), ExitStack() as stack:
            for engine in active:
                stack.enter_context(engine.accumulating(last))
            loss = self._nested(compute, names)()
            leaves = leaves_of(loss) if not live or any(engine.needs_leaves for engine in active) else []
            if not live:
                for leaf in leaves:
                    stack.callback(leaf.register_hook(_zeros).remove)
            reached = set(map(id, leaves))
            for engine in active:
                engine.before_backward(reached)
            loss.backward()
        self._finish_pass(names, keep)
        for engine in self.engines.values() if last else ():
            engine.check_unwritten()

    def infer(self, call: Callable[[], Any], whole: bool) -> None:
        """Run `call` without gradients and with every model usable. All ranks must call it.

        With `whole`, the ranks may run their models as differently as they like.
        """

        def gathered() -> None:
            with ExitStack() as stack:
                for engine in self._all:
                    stack.enter_context(engine.whole())
                self._lockstep.paused = True
                call()
                self._lockstep.paused = False

        self.start_pass()
        usual, self._lockstep.advice = self._lockstep.advice, _SHARDED_EVALUATION
        with with_hints(), torch.no_grad():
            self._nested(gathered if whole else call, ())()
        self._lockstep.reach("is done evaluating")
        self._lockstep.advice = usual
        self._finish_pass((), keep=False)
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


def _zeros(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)


def _family(config: BackendConfig, part: Part) -> str:
    if config.name.startswith("zero"):
        return "zero"
    return "fsdp" if part.shard and not config.name.startswith("ddp") else "ddp"


def _frozen_engine(part: Part, setting: Setting) -> Engine:
    """FSDP, beside ZeRO-3 too: without an optimizer there is nothing that DeepSpeed would add."""
    from scaletrain.backends.fsdp import FsdpEngine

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
        from scaletrain.backends.deepspeed import ZeroEngine

        stage = min(int(name.removeprefix("zero")[0]), 3 if part.shard else 2)
        return ZeroEngine(part, plan, setting, stage, offload=name.endswith("-offload"))
    if family == "fsdp":
        from scaletrain.backends.fsdp import FsdpEngine

        return FsdpEngine(part, plan, setting)
    from scaletrain.backends.replicated import ReplicatedEngine

    return ReplicatedEngine(part, plan, setting, index, spread_state=name == "ddp-zero1")
