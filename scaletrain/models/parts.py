"""Divides a model's parameters among its optimizers."""

from collections.abc import Mapping, Sequence

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from scaletrain.backends import Part
from scaletrain.errors import UsageError, abridge, suggest
from scaletrain.models.buffers import spectral_vectors
from scaletrain.task import Model


def divide(name: str, spec: Model, module: nn.Module, blocks: Sequence[nn.Module], meta: bool) -> list[Part]:
    if spec.parts is not None and not (isinstance(spec.parts, Mapping) and spec.parts):
        raise UsageError(f'parts of the model {name!r} should look like {{"ae": ["encoder"], "disc": ["critic"]}}.')
    wanted = spec.parts or {name: [""]}
    parts = [_part(owner, paths, name, module, blocks, spec.shard, meta) for owner, paths in wanted.items()]
    owners: dict[str, str] = {}
    for part in parts:
        if not any(parameter.requires_grad for parameter in part.parameters().values()):
            fix = "Remove that part" if spec.parts else "Declare it as st.Model(..., frozen=True)"
            raise UsageError(f"{part.name!r} has no trainable parameter. {fix}.")
        for key in part.homes:
            if (first := owners.setdefault(key, part.name)) != part.name:
                raise UsageError(f"{key} is in the parts {first!r} and {part.name!r}, but may belong to one only.")
    if orphans := [key for key, p in module.named_parameters() if p.requires_grad and f"{name}/{key}" not in owners]:
        raise UsageError(f"No part of the model {name!r} holds {abridge(orphans)}. Add them to a part, or freeze them.")
    return parts


def whole_part(name: str, module: nn.Module, blocks: Sequence[nn.Module], meta: bool) -> Part:
    return _part(name, [""], name, module, blocks, True, meta)


def _part(
    owner: str,
    paths: Sequence[str],
    name: str,
    model: nn.Module,
    blocks: Sequence[nn.Module],
    shard: bool,
    meta: bool,
) -> Part:
    submodules = dict(model.named_modules(remove_duplicate=False))
    aliases = dict(model.named_parameters(remove_duplicate=False))
    paths = [paths] if isinstance(paths, str) else list(dict.fromkeys(paths))
    for path in paths:
        if path not in submodules and path not in aliases:
            hint = suggest(path, [*filter(None, submodules), *aliases])
            raise UsageError(f"The part {owner!r} names {path!r}, which the model {name!r} doesn't have. {hint}")
    roots = [path for path in paths if path in submodules and not any(_below(path, outer) for outer in paths)]
    members = {module for path in roots for module in submodules[path].modules()}
    inside = {id(p) for module in members for p in module._parameters.values()}
    named = {id(aliases[path]) for path in paths if path in aliases}
    # A parameter that is also mounted outside the members can't be swapped for a shard, so it counts as loose.
    outside = {id(p) for module in submodules.values() if module not in members for p in module._parameters.values()}
    homes, loose = {}, []
    for key, parameter in model.named_parameters():
        if id(parameter) in inside or id(parameter) in named:
            path, _, attribute = key.rpartition(".")
            homes[f"{name}/{key}"] = submodules[path], attribute
            if id(parameter) in outside:
                loose.append(f"{name}/{key}")
    return Part(
        name=owner,
        modules=list(dict.fromkeys(submodules[path] for path in roots)),
        blocks=[block for block in blocks if block in members],
        titles={module: f"{name}/{path}".rstrip("/") for path, module in model.named_modules() if module in members},
        homes=homes,
        loose=loose,
        shard=shard,
        meta=meta,
        needs_fp32=any(spectral_vectors(module) or isinstance(module, _NormBase) for module in members),
    )


def _below(path: str, outer: str) -> bool:
    return path != outer and (not outer or path.startswith(f"{outer}."))
