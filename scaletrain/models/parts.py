"""Divides a model's parameters among its optimizers. A part is what one optimizer owns."""

from collections.abc import Iterable, Mapping, Sequence

from torch import nn

from scaletrain.backends.parts import Part
from scaletrain.errors import UsageError, abridge, suggest
from scaletrain.models.buffers import spectral_vectors
from scaletrain.task import Model
from scaletrain.torch_internals import NormBase, parameter_table

_WHOLE_MODEL = ""  # the path of the root module


def divide(name: str, spec: Model, module: nn.Module, blocks: Sequence[nn.Module], meta: bool) -> list[Part]:
    """The parts that `spec` declares, or one for the whole model. Each trainable parameter is in exactly one."""
    if spec.parts is not None and not (isinstance(spec.parts, Mapping) and spec.parts):
        raise UsageError(f'parts of the model {name!r} should look like {{"ae": ["encoder"], "disc": ["critic"]}}.')
    declared = spec.parts or {name: [_WHOLE_MODEL]}
    parts = [_part(part_name, paths, name, module, blocks, spec.shard, meta) for part_name, paths in declared.items()]

    owners: dict[str, str] = {}
    for part in parts:
        _require_trainable(part, spec)
        for key in part.homes:
            owner = owners.setdefault(key, part.name)
            if owner != part.name:
                raise UsageError(f"{key} is in the parts {owner!r} and {part.name!r}, but may belong to one only.")

    trainable = [key for key, parameter in module.named_parameters() if parameter.requires_grad]
    orphans = [key for key in trainable if f"{name}/{key}" not in owners]
    if orphans:
        raise UsageError(f"No part of the model {name!r} holds {abridge(orphans)}. Add them to a part, or freeze them.")
    return parts


def whole_part(name: str, module: nn.Module, blocks: Sequence[nn.Module], meta: bool) -> Part:
    """A whole model as one part, which is how a backend takes a frozen model to shard."""
    return _part(name, [_WHOLE_MODEL], name, module, blocks, shard=True, meta=meta)


def _require_trainable(part: Part, spec: Model) -> None:
    if any(parameter.requires_grad for parameter in part.parameters().values()):
        return
    if spec.parts:
        fix = "Remove that part"
    else:
        fix = "Declare it as st.Model(..., frozen=True)"
    raise UsageError(f"{part.name!r} has no trainable parameter. {fix}.")


def _part(
    part_name: str,
    paths: Sequence[str],
    model_name: str,
    model: nn.Module,
    blocks: Sequence[nn.Module],
    shard: bool,
    meta: bool,
) -> Part:
    """The part made of the submodules and single parameters at `paths`."""
    # These list a shared module or a tied parameter under each of its paths.
    submodules = dict(model.named_modules(remove_duplicate=False))
    parameters = dict(model.named_parameters(remove_duplicate=False))

    if isinstance(paths, str):
        paths = [paths]
    paths = list(dict.fromkeys(paths))
    for path in paths:
        if path not in submodules and path not in parameters:
            choices = [known for known in (*submodules, *parameters) if known != _WHOLE_MODEL]
            hint = suggest(path, choices)
            raise UsageError(
                f"The part {part_name!r} names {path!r}, which the model {model_name!r} doesn't have. {hint}"
            )

    roots = [submodules[path] for path in _outermost(paths) if path in submodules]
    members: set[nn.Module] = set()
    for root in roots:
        members.update(root.modules())

    in_members = _parameter_ids(members)
    named_singly = {id(parameters[path]) for path in paths if path in parameters}
    # A parameter that is also mounted outside the members can't be swapped for a shard, so it counts as loose.
    outside_members = _parameter_ids(module for module in submodules.values() if module not in members)

    homes = {}
    loose = []
    for key, parameter in model.named_parameters():
        if id(parameter) in in_members or id(parameter) in named_singly:
            path, _, attribute = key.rpartition(".")
            homes[f"{model_name}/{key}"] = (submodules[path], attribute)
            if id(parameter) in outside_members:
                loose.append(f"{model_name}/{key}")

    titles = {}
    for path, module in model.named_modules():
        if module in members:
            titles[module] = f"{model_name}/{path}".rstrip("/")

    return Part(
        name=part_name,
        modules=list(dict.fromkeys(roots)),
        blocks=[block for block in blocks if block in members],
        titles=titles,
        homes=homes,
        loose=loose,
        shard=shard,
        meta=meta,
        needs_fp32=any(spectral_vectors(module) or isinstance(module, NormBase) for module in members),
    )


def _parameter_ids(modules: Iterable[nn.Module]) -> set[int]:
    """Of the parameters that these modules hold directly."""
    ids: set[int] = set()
    for module in modules:
        ids.update(id(parameter) for parameter in parameter_table(module).values())
    return ids


def _outermost(paths: Sequence[str]) -> list[str]:
    return [path for path in paths if not any(_is_below(path, outer) for outer in paths)]


def _is_below(path: str, outer: str) -> bool:
    if path == outer:
        return False
    return outer == _WHOLE_MODEL or path.startswith(f"{outer}.")
