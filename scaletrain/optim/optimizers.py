"""From the config's optimizer sections to a plan for each optimizer: its class, arguments and parameter groups.

The `optimizer` section is shared by all optimizers, and `optimizers.<name>` overrides it for one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from scaletrain.backends import Create, ModelUse, check_support
from scaletrain.backends.parts import OptimizerPlan, Part
from scaletrain.config.loading import by_name
from scaletrain.config.schema import Config, OptimizerConfig, ScheduleConfig
from scaletrain.errors import UsageError
from scaletrain.models.building import Models
from scaletrain.optim.arguments import merged_arguments, optimizer_class
from scaletrain.optim.groups import Group, check_patterns, check_shapes, form_groups
from scaletrain.optim.probe import Traits, probe
from scaletrain.optim.schedules import Schedule, build_schedule
from scaletrain.task import Task, overrides

_KERNEL_KEYS = {"fused", "foreach", "differentiable"}  # arguments that choose among torch's implementations


@dataclass(frozen=True)
class OptimizerSpec:
    """All that is settled about one optimizer before a backend creates it, with its schedule and gradient clipping."""

    plan: OptimizerPlan
    traits: Traits
    schedule: Schedule
    schedule_config: ScheduleConfig
    clip_norm: float | None
    clip_value: float | None


def check_optimizer_keys(task: Task | type[Task], config: Config) -> None:
    """Find misspelt classes and arguments before the data and the models are built."""
    if overrides(task, "optimizer"):
        return  # the class is the task's choice
    sections = {f"optimizers.{name}": override for name, override in config.optimizers.items()}
    if not sections:
        sections = {"optimizer": OptimizerConfig()}

    for where, override in sections.items():
        if "type" in override.model_fields_set:
            kind = optimizer_class(override.type, where)
        else:
            kind = optimizer_class(config.optimizer.type, where)
        merged_arguments(kind, config.optimizer, override, where)


def plan_optimizers(task: Task, config: Config, models: Models, device: torch.device) -> dict[str, OptimizerSpec]:
    """Plan the optimizer of each part, and check that the backend can run it."""
    part_names = [part.name for part in models.parts]
    overriding = by_name(config.optimizers, part_names, "optimizers", "trained model or part")
    check_patterns("optimizer", config.optimizer, models.parts)

    specs = {}
    for part in models.parts:
        model_use = ModelUse(models.modules.values())
        spec = _plan(task, config.optimizer, overriding.get(part.name), part, device, model_use)
        check_support(config.backend, part, spec.plan)
        watched_plan = replace(spec.plan, create=model_use.watching(spec.plan.create))
        check_shapes(part, watched_plan, device)
        specs[part.name] = spec
    return specs


def _plan(
    task: Task,
    shared: OptimizerConfig,
    override: OptimizerConfig | None,
    part: Part,
    device: torch.device,
    model_use: ModelUse,
) -> OptimizerSpec:
    if override is None:
        where = "optimizer"
        override = OptimizerConfig()
    else:
        where = f"optimizers.{part.name}"
    check_patterns(where, override, [part])
    settings = _merged_settings(shared, override)

    # A task that leaves this optimizer to the config returns None.
    trial_parameter = torch.zeros(2, 2, device=device, requires_grad=True)
    tasks_optimizer = task.optimizer(part.name, [{"params": [trial_parameter]}])
    if tasks_optimizer is None:
        kind = optimizer_class(settings.type, where)
        arguments = merged_arguments(kind, shared, override, where)
        if kind in (torch.optim.Adam, torch.optim.AdamW) and _KERNEL_KEYS.isdisjoint(arguments):
            arguments["fused"] = True
        create = _checked_factory(part.name, lambda groups: kind(groups, **arguments))
        create_trial = create
    else:
        kind = type(tasks_optimizer)
        arguments = merged_arguments(kind, shared, override, where)
        create = _checked_factory(part.name, _tasks_factory(task, part.name, arguments))
        create_trial = model_use.watching(create)  # only the task's own can know the models

    groups = form_groups(part, settings, kind, create_trial, device, f"{where}.groups")
    traits = _probe_and_scale_rates(part.name, create_trial, groups, device)
    plan = OptimizerPlan(
        title=traits.title,
        groups=[(group.names, group.settings) for group in groups],
        create=create,
        elementwise=traits.elementwise,
        independent=traits.independent,
        norm_type=float(settings.clip_norm_type),
        model_use=model_use,
    )
    schedule = build_schedule(settings.schedule)
    clip_value = settings.clip_value
    if "clip_value" in arguments:
        clip_value = None
    return OptimizerSpec(plan, traits, schedule, settings.schedule, settings.clip_norm, clip_value)


def _merged_settings(shared: OptimizerConfig, override: OptimizerConfig) -> OptimizerConfig:
    """`shared`, with the keys that `override` sets. The constructor's arguments are merged separately."""
    keys = override.model_fields_set - set(override.arguments())
    return shared.model_copy(update={key: getattr(override, key) for key in keys})


def _tasks_factory(task: Task, name: str, arguments: dict[str, Any]) -> Callable[[list[dict[str, Any]]], Any]:
    """The task calls the constructor itself, so the config's arguments reach it through the groups."""

    def construct(groups: list[dict[str, Any]]) -> Any:
        return task.optimizer(name, [arguments | group for group in groups])

    return construct


def _checked_factory(name: str, construct: Callable[[list[dict[str, Any]]], Any]) -> Create:
    """`construct`, with a check that its optimizer holds the very groups that it was given."""

    def create(groups: list[dict[str, Any]]) -> Any:
        given = _parameter_ids(groups)
        optimizer = construct(groups)
        if not isinstance(optimizer, torch.optim.Optimizer) or _parameter_ids(optimizer.param_groups) != given:
            raise UsageError(
                f"The optimizer of {name!r} should be a torch optimizer over exactly the groups that it was "
                "given. Their tensors may be shards, so form groups with the config's `groups` key."
            )
        return optimizer

    return create


def _parameter_ids(groups: list[dict[str, Any]]) -> list[list[int]]:
    return [[id(tensor) for tensor in group["params"]] for group in groups]


def _probe_and_scale_rates(name: str, create: Create, groups: list[Group], device: torch.device) -> Traits:
    """Turn each group's `lr_scale` into an `lr` in its settings, and return the traits of the optimizer with those."""
    group_settings = [group.settings for group in groups]
    traits = probe(name, create, group_settings, device)
    if all(group.lr_scale is None for group in groups):
        return traits

    # Only the optimizer knows the rate that a group gets by default.
    for group, unscaled in zip(groups, traits.settings, strict=True):
        if group.lr_scale is not None:
            group.settings["lr"] = group.lr_scale * float(unscaled["lr"])
    return probe(name, create, group_settings, device)
