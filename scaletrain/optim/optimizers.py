"""From the config's optimizer sections to a plan for each optimizer: its class, arguments and parameter groups.

The `optimizer` section is shared by all optimizers, and `optimizers.<name>` overrides it for one.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from scaletrain.backends import CombinedOptimizer, Create, ModelUse, check_support
from scaletrain.backends.parts import OptimizerPlan, Part
from scaletrain.config.loading import by_name
from scaletrain.config.schema import Config, GroupConfig, OptimizerConfig, ScheduleConfig
from scaletrain.errors import UsageError
from scaletrain.models.building import Models
from scaletrain.optim.arguments import inherited_arguments, merged_arguments, optimizer_class
from scaletrain.optim.groups import Group, as_read_by, check_conditions, check_shapes, form_group, members_by_group
from scaletrain.optim.probe import GroupTraits, Traits, probe
from scaletrain.optim.schedules import Schedule, build_schedule
from scaletrain.task import Task, overrides

log = logging.getLogger("scaletrain")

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


@dataclass(frozen=True)
class _Member:
    """One class of an optimizer: the section's own, or that of a group with a `type`."""

    kind: Any
    arguments: dict[str, Any]
    create: Create
    create_trial: Create
    from_config: bool
    places: list[int] = field(default_factory=list)  # of its groups among the optimizer's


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
        for group in as_read_by(kind, _merged_settings(config.optimizer, override).groups):
            if group.type is not None:
                optimizer_class(group.type, f"{where}.groups[]")


def plan_optimizers(task: Task, config: Config, models: Models, device: torch.device) -> dict[str, OptimizerSpec]:
    """Plan the optimizer of each part, and check that the backend can run it."""
    part_names = [part.name for part in models.parts]
    overriding = by_name(config.optimizers, part_names, "optimizers", "trained model or part")

    specs = {}
    for part in models.parts:
        spec = _plan(task, config.optimizer, overriding.get(part.name), part, models, device)
        check_support(config.backend, part, spec.plan)
        specs[part.name] = spec
    return specs


def _plan(
    task: Task,
    shared: OptimizerConfig,
    override: OptimizerConfig | None,
    part: Part,
    models: Models,
    device: torch.device,
) -> OptimizerSpec:
    if override is None:
        where = "optimizer"
        override = OptimizerConfig()
    else:
        where = f"optimizers.{part.name}"
    settings = _merged_settings(shared, override)
    model_use = ModelUse(models.modules.values())

    # A task that leaves this optimizer to the config returns None.
    trial_parameter = torch.zeros(2, 2, device=device, requires_grad=True)
    tasks_optimizer = task.optimizer(part.name, [{"params": [trial_parameter]}])
    if tasks_optimizer is None:
        kind = optimizer_class(settings.type, where)
        main = _configured(part.name, kind, merged_arguments(kind, shared, override, where))
    else:
        kind = type(tasks_optimizer)
        arguments = merged_arguments(kind, shared, override, where)
        create = _checked_factory(part.name, _tasks_factory(task, part.name, arguments))
        main = _Member(kind, arguments, create, model_use.watching(create), from_config=False)  # it may know the models

    check_conditions("optimizer", as_read_by(kind, shared.groups), models.parts)
    check_conditions(where, as_read_by(kind, override.groups), [part])
    groups, members = _form_groups(part, as_read_by(kind, settings.groups), main, device, f"{where}.groups")
    traits = _traits(part, groups, members, device)
    if model_use.in_step:
        traits = _trusting_the_trials(part.name, traits)
    create = members[0].create
    if len(members) > 1:
        create = partial(CombinedOptimizer, [(member.create, member.places) for member in members])
    plan = OptimizerPlan(
        title=traits.title,
        groups=[(group.names, group.settings) for group in groups],
        create=create,
        methods=[group.method for group in traits.groups],
        norm_type=float(settings.clip_norm_type),
        model_use=model_use,
        from_config=main.from_config,
    )
    schedule = build_schedule(settings.schedule)
    clip_value = settings.clip_value
    if "clip_value" in main.arguments:
        clip_value = None
    return OptimizerSpec(plan, traits, schedule, settings.schedule, settings.clip_norm, clip_value)


def _configured(name: str, kind: Any, arguments: dict[str, Any]) -> _Member:
    passed = dict(arguments)
    if kind in (torch.optim.Adam, torch.optim.AdamW) and _KERNEL_KEYS.isdisjoint(arguments):
        passed["fused"] = True
    create = _checked_factory(name, lambda groups: kind(groups, **passed))
    return _Member(kind, arguments, create, create, from_config=True)


def _form_groups(
    part: Part, configs: Sequence[GroupConfig], main: _Member, device: torch.device, where: str
) -> tuple[list[Group], list[_Member]]:
    """The groups that aren't empty, and their classes. That of the unmatched parameters comes first."""
    groups: list[Group] = []
    members = [main]
    for names, config in zip(members_by_group(part, configs), [GroupConfig(), *configs], strict=True):
        # An empty group's keys are checked too.
        if config.type is None:
            member = main
            group = form_group(names, config.arguments(), main.kind, main.create_trial, device, where)
        else:
            member, group = _typed_group(part.name, names, config, main, device, where)
            members.append(member)
        if names:
            member.places.append(len(groups))
            groups.append(group)
    return groups, [member for member in members if member.places]


def _typed_group(
    name: str, names: list[str], config: GroupConfig, main: _Member, device: torch.device, where: str
) -> tuple[_Member, Group]:
    """Its keys go to a constructor of its own, since a class may read some of them nowhere else."""
    if not main.from_config:
        raise UsageError(
            f"{where}: a group names the type {config.type!r}, but the task's optimizer() builds the optimizer of "
            f"{name!r}. Remove that `type`, or return None there and name both classes in the config."
        )
    kind = optimizer_class(str(config.type), f"{where}[]")
    inherited = inherited_arguments(kind, main.kind, main.arguments)
    group = form_group(names, config.arguments(), kind, _configured(name, kind, inherited).create, device, where)
    return _configured(name, kind, inherited | group.settings), Group(names, {}, group.lr_scale)


def _traits(part: Part, groups: list[Group], members: list[_Member], device: torch.device) -> Traits:
    """Try each class on its groups."""
    by_place: dict[int, GroupTraits] = {}
    for member in members:
        own_groups = [groups[place] for place in member.places]
        found = _probe_and_scale_rates(part.name, member.create_trial, own_groups, device)
        by_place.update(zip(member.places, found, strict=True))
        for group, traits in zip(own_groups, found, strict=True):
            if not traits.method.elementwise:
                check_shapes(part, group, traits.method.title, member.create_trial, device)

    parameters = part.parameters()
    state_bytes = 0
    elements = 0
    for place, group in enumerate(groups):
        for name in group.names:
            state_bytes += by_place[place].method.state_bytes(tuple(parameters[name].shape))
            elements += parameters[name].numel()
    return Traits([by_place[place] for place in range(len(groups))], state_bytes / max(elements, 1))


def _trusting_the_trials(name: str, traits: Traits) -> Traits:
    """A step that uses the model's own parameters can't run on copies, so it gets shards if it seems to take them."""
    groups = []
    for group in traits.groups:
        if group.method.seems_elementwise and not group.method.elementwise:
            log.warning(
                "The step of %s's optimizer uses a model's own parameters, so FSDP gives it shards instead of whole "
                "tensors. That is right only if it always works element by element, as it did in a short trial.",
                name,
            )
            group = replace(group, method=replace(group.method, elementwise=True))
        groups.append(group)
    return replace(traits, groups=groups)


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


def _probe_and_scale_rates(name: str, create: Create, groups: list[Group], device: torch.device) -> list[GroupTraits]:
    """Turn each group's `lr_scale` into an `lr` in its settings, and return the groups' traits with those."""
    group_settings = [group.settings for group in groups]
    traits = probe(name, create, group_settings, device)
    if all(group.lr_scale is None for group in groups):
        return traits

    # Only the optimizer knows the rate that a group gets by default.
    for group, unscaled in zip(groups, traits, strict=True):
        if group.lr_scale is not None:
            group.settings["lr"] = group.lr_scale * float(unscaled.settings["lr"])
    return probe(name, create, group_settings, device)
