"""From the config's optimizer sections to a plan for each optimizer: its class, arguments and parameter groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import torch

from scaletrain.backends import ModelUse, OptimizerPlan, Part, check_support
from scaletrain.config.keys import suggest_key
from scaletrain.config.loading import by_name
from scaletrain.config.schema import Config, OptimizerConfig, ScheduleConfig
from scaletrain.errors import UsageError, abridge, suggest
from scaletrain.importing import import_object, keywords
from scaletrain.models.building import Models
from scaletrain.optim.groups import check_shapes, split_scale
from scaletrain.optim.probe import Traits, probe
from scaletrain.optim.schedules import Schedule, build_schedule
from scaletrain.task import Task, overrides

_TORCH = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and kind is not torch.optim.Optimizer
}
_KERNEL_KEYS = {"fused", "foreach", "differentiable"}


@dataclass(frozen=True)
class OptimizerSpec:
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
    sections = {f"optimizers.{name}": own for name, own in config.optimizers.items()}
    for where, own in (sections or {"optimizer": OptimizerConfig()}).items():
        kind = _optimizer_class((own if "type" in own.model_fields_set else config.optimizer).type, where)
        _merged_arguments(kind, config.optimizer, own, where)


def plan_optimizers(task: Task, config: Config, models: Models, device: torch.device) -> dict[str, OptimizerSpec]:
    parts = models.parts
    own = by_name(config.optimizers, [part.name for part in parts], "optimizers", "trained model or part")
    _check_patterns("optimizer", config.optimizer, parts)
    specs = {}
    for part in parts:
        use = ModelUse(models.modules.values())
        specs[part.name] = _plan(task, config.optimizer, own.get(part.name), part, device, use)
        plan = specs[part.name].plan
        check_support(config.backend, part, plan)
        check_shapes(part, replace(plan, create=use.watching(plan.create)), device)
    return specs


def _plan(
    task: Task, shared: OptimizerConfig, own: OptimizerConfig | None, part: Part, device: torch.device, use: ModelUse
) -> OptimizerSpec:
    where, own = f"optimizers.{part.name}" if own else "optimizer", own or OptimizerConfig()
    _check_patterns(where, own, [part])
    settings = shared.model_copy(update={key: getattr(own, key) for key in own.model_fields_set - set(own.arguments())})
    custom = task.optimizer(part.name, [{"params": [torch.zeros(2, 2, device=device, requires_grad=True)]}])
    kind = _optimizer_class(settings.type, where) if custom is None else type(custom)
    arguments = _merged_arguments(kind, shared, own, where)
    if custom is None and kind in (torch.optim.Adam, torch.optim.AdamW) and not _KERNEL_KEYS & set(arguments):
        arguments["fused"] = True

    def create(groups: list[dict[str, Any]]) -> Any:
        given = _identities(groups)
        optimizer = (
            kind(groups, **arguments) if custom is None else task.optimizer(part.name, [arguments | g for g in groups])
        )
        if not isinstance(optimizer, torch.optim.Optimizer) or _identities(optimizer.param_groups) != given:
            raise UsageError(
                f"The optimizer of {part.name!r} should be a torch optimizer over exactly the groups that it was "
                "given. Their tensors may be shards, so form groups with the config's `groups` key."
            )
        return optimizer

    try_out = create if custom is None else use.watching(create)  # only the task's own can know the models
    members: list[list[str]] = [[] for _ in range(1 + len(settings.groups))]
    for name in _trainable(part):
        matching = (i for i, group in enumerate(settings.groups, 1) if any(_matches(name, p) for p in group.match))
        members[next(matching, 0)].append(name)
    groups, scales = [], []
    for names, given in zip(members, [{}, *(group.arguments() for group in settings.groups)], strict=True):
        scale, rest = split_scale(given, kind, try_out, device, f"{where}.groups")
        change = _arguments(kind, rest, f"{where}.groups")
        if names:
            groups.append((names, change))
            scales.append(scale)
    traits = probe(part.name, try_out, [change for _, change in groups], device)
    if any(scale is not None for scale in scales):
        # Only the optimizer knows the rate that a group gets by default.
        for (_, change), scale, unscaled in zip(groups, scales, traits.settings, strict=True):
            if scale is not None:
                change["lr"] = scale * float(unscaled["lr"])
        traits = probe(part.name, try_out, [change for _, change in groups], device)
    norm_type = float(settings.clip_norm_type)
    plan = OptimizerPlan(traits.title, groups, create, traits.elementwise, traits.independent, norm_type, use)
    schedule = build_schedule(settings.schedule)
    return OptimizerSpec(plan, traits, schedule, settings.schedule, settings.clip_norm, settings.clip_value)


def _merged_arguments(kind: Any, shared: OptimizerConfig, own: OptimizerConfig, where: str) -> dict[str, Any]:
    # An optimizer of another class doesn't inherit arguments that only the default class knows.
    default = _optimizer_class(shared.type, "optimizer")
    foreign = keywords(default, skip=1)[0].keys() - keywords(kind, skip=1)[0].keys()
    inherited = {key: value for key, value in shared.arguments().items() if key.lower() not in foreign}
    return _arguments(kind, inherited, "optimizer") | _arguments(kind, own.arguments(), where)


def _optimizer_class(name: str, where: str) -> Any:
    if ":" in name or "." in name:
        return import_object(name, f"{where}.type")
    for known, kind in _TORCH.items():
        if known.lower() == name.lower():
            return kind
    raise UsageError(f"{where}.type: torch.optim has no {name!r}. {suggest(name, _TORCH)}")


def _arguments(kind: Any, given: Mapping[str, Any], where: str) -> dict[str, Any]:
    named, takes_others = keywords(kind, skip=1)
    arguments = {}
    for written, value in given.items():
        key = written.lower() if written not in named and written.lower() in named else written
        if key not in named and not takes_others:
            hint = suggest_key(key, [*named, *OptimizerConfig.model_fields], ["optimizer"])
            raise UsageError(f"unknown key '{where}.{written}' for {kind.__name__}. {hint}")
        if key in arguments:
            raise UsageError(f"duplicate key '{where}.{written}': it is also there in another spelling. Keep one.")
        default = named[key].default if key in named else None
        # torch takes any non-empty text, "false" too, for true.
        if isinstance(default, bool | int | float) and isinstance(value, str | list | dict):
            wanted = "true or false" if isinstance(default, bool) else "a number"
            raise UsageError(f"{where}.{written}: should be {wanted}, not {value!r}.")
        arguments[key] = tuple(value) if isinstance(value, list) and isinstance(default, tuple) else value
    return arguments


def _identities(groups: list[dict[str, Any]]) -> list[list[int]]:
    return [[id(tensor) for tensor in group["params"]] for group in groups]


def _trainable(part: Part) -> list[str]:
    return [name for name, parameter in part.parameters().items() if parameter.requires_grad]


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name.partition("/")[2], pattern)


def _check_patterns(where: str, section: OptimizerConfig, parts: Sequence[Part]) -> None:
    names = [name for part in parts for name in _trainable(part)]
    for pattern in (pattern for group in section.groups for pattern in group.match):
        if not any(_matches(name, pattern) for name in names):
            raise UsageError(
                f"{where}.groups: {pattern!r} matches no trainable parameter. Patterns match whole names, "
                f"with * for any text. The names are {abridge([name.partition('/')[2] for name in names])}."
            )
