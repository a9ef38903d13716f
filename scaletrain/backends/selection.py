"""Chooses and creates the engine for each optimizer, and refuses what a backend can't run."""

from dataclasses import replace

from scaletrain.backends.engine import Engine
from scaletrain.backends.parts import OptimizerPlan, Part, Setting
from scaletrain.config.backends import BACKENDS, backend_name
from scaletrain.config.schema import BackendConfig
from scaletrain.errors import UsageError


def check_support(config: BackendConfig, part: Part, plan: OptimizerPlan) -> None:
    """Refuse what the backend would get wrong, on any number of ranks, so that a small trial shows it."""
    family = _family(config, part)
    if plan.model_use:
        on_owners = family != "ddp" and bool(plan.not_elementwise())
        plan.model_use.check(part.name, config.name, steps_shards=family != "ddp", on_owners=on_owners)
    for method in plan.methods:
        if not method.independent and BACKENDS[config.name].shards_optimizer_state:
            raise UsageError(
                f"The optimizer {method.title} of {part.name!r} keeps state across parameters, which {config.name} "
                "would split between ranks. Use the backend ddp."
            )


def shards_frozen(config: BackendConfig, ranks: int) -> bool:
    """Whether frozen models are worth an engine of their own."""
    kind = BACKENDS[config.name]
    return kind.shards_parameters and (ranks > 1 or kind.offload)


def create_engine(part: Part, plan: OptimizerPlan, setting: Setting, index: int) -> Engine:
    """The engine of the run's `index`-th optimizer. Each is imported only when it is needed."""
    kind = BACKENDS[setting.config.name]
    family = _family(setting.config, part)
    if family == "zero":
        return _zero_engine(part, plan, setting)
    if family == "fsdp":
        return _fsdp_engine(part, plan, setting)
    from scaletrain.backends.ddp.engine import ReplicatedEngine

    if setting.paths:  # only the first engine may use the default process group, which FSDP's rounds now have
        index += 1
    spread_state = kind.engine == "ddp" and kind.shards_optimizer_state
    return ReplicatedEngine(part, plan, setting, index, spread_state=spread_state)


def create_frozen_engine(part: Part, setting: Setting) -> Engine:
    """FSDP, beside ZeRO-3 too: without an optimizer there is nothing that DeepSpeed would add."""
    kind = BACKENDS[setting.config.name]
    name = backend_name("fsdp", 3, offload=kind.offload and setting.config.offload_parameters, hybrid=kind.hybrid)
    config = setting.config.model_copy(update={"name": name, "half_weights": False})
    no_optimizer = OptimizerPlan("", [], lambda groups: None, [], 2.0)  # type: ignore[arg-type, return-value]
    return _fsdp_engine(part, no_optimizer, replace(setting, config=config))


def _zero_engine(part: Part, plan: OptimizerPlan, setting: Setting) -> Engine:
    from scaletrain.backends.zero.branching import BranchingZeroEngine
    from scaletrain.backends.zero.engine import ZeroEngine

    kind = BACKENDS[setting.config.name]
    stage = kind.stage
    if not part.shard:
        stage = min(stage, 2)
    if setting.paths:
        return BranchingZeroEngine(part, plan, setting, stage, kind.offload, setting.paths)
    return ZeroEngine(part, plan, setting, stage, kind.offload)


def _fsdp_engine(part: Part, plan: OptimizerPlan, setting: Setting) -> Engine:
    from scaletrain.backends.fsdp.branching import BranchingFsdpEngine
    from scaletrain.backends.fsdp.one_path import OnePathFsdpEngine

    if setting.paths:
        return BranchingFsdpEngine(part, plan, setting, setting.paths)
    return OnePathFsdpEngine(part, plan, setting)


def _family(config: BackendConfig, part: Part) -> str:
    """The backend's own engine, but DDP's for a model that FSDP is told not to shard."""
    engine = BACKENDS[config.name].engine
    if engine == "fsdp" and not part.shard:
        return "ddp"
    return engine
