"""Where each Stateful's state lies in a manifest. docs/checkpoint-format.md is the specification.

A few have fields of their own, which other programs read. Any other is an entry of `loop_state`, under its name.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from scaletrain.checkpoint.manifest import StoredData, StoredGroup, StoredModel, StoredOptimizer
from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.checkpoint.values import decode_value, encode_value

States = Mapping[str, dict[str, Any]]  # by the Stateful's name
Tensors = dict[str, torch.Tensor]  # those in encoded values, by their keys


def encode_states(states: States) -> tuple[dict[str, Any], Tensors]:
    """The manifest's fields, and the tensors that they refer to."""
    tensors: Tensors = {}
    loop: dict[str, Any] = dict(states)
    models = loop.pop("models")
    optimizers = loop.pop("optimizers")
    position = dict(loop.pop("position"))
    position["places"] = encode_value(position["places"], "The stream's state_dict()", tensors)
    fields = {
        "step": position.pop("step"),
        "data": StoredData(**position),
        "models": {name: _stored_model(name, models, tensors) for name in models["keys"]},
        "base": models["base"],
        "optimizers": {name: _stored_optimizer(state, tensors) for name, state in optimizers["updaters"].items()},
        "task_state": encode_value(loop.pop("task"), "state_dict()", tensors),
        "module_state": encode_value(models["extra_state"], "get_extra_state()", tensors),
    }
    loop["flags"] = models["flags"]
    loop["fixed_tensors"] = models["fixed_tensors"]
    loop["added_buffers"] = models["added_buffers"]
    loop["dormant"] = optimizers["dormant"]
    # These two are encoded ahead of the rest, so that the devices of their tensors are noted.
    edits = {name: state["edits"] for name, state in optimizers["updaters"].items()}
    loop["edits"] = encode_value(edits, "the optimizer's groups", tensors)
    loop["callbacks"] = encode_value(loop.get("callbacks"), "A callback's state_dict(), at ", tensors)
    loop["on_device"] = [key for key, tensor in tensors.items() if tensor.device != torch.device("cpu")]
    kept = {name: state for name, state in loop.items() if state}
    fields["loop_state"] = encode_value(kept, "the loop's state", tensors)
    return fields, tensors


def decode_states(checkpoint: Checkpoint, device: torch.device) -> States:
    """Each Stateful's state, which is empty for one that the checkpoint doesn't know."""
    manifest = checkpoint.manifest
    loop = decode_value(manifest.loop_state, checkpoint.read) or {}
    on_device = set(loop.get("on_device", ()))

    def read(key: str) -> torch.Tensor:
        tensor = checkpoint.read(key)
        if key in on_device:
            return tensor.to(device)
        return tensor

    edits = decode_value(loop.get("edits"), read) or {}
    updaters = {}
    for name, stored in manifest.optimizers.items():
        updaters[name] = stored.model_dump() | {"edits": edits.get(name, {})}
        for group in updaters[name]["groups"]:
            group["settings"] = decode_value(group["settings"], read)

    states: dict[str, dict[str, Any]] = defaultdict(dict, loop)
    states["models"] = {
        "extra_state": decode_value(manifest.module_state, read),
        "flags": loop.get("flags", {}),
        "fixed_tensors": loop.get("fixed_tensors", []),
        "added_buffers": loop.get("added_buffers", []),
    }
    states["optimizers"] = {"updaters": updaters, "dormant": loop.get("dormant", {})}
    places = decode_value(manifest.data.places, checkpoint.read)
    states["position"] = manifest.data.model_dump() | {"step": manifest.step, "places": places}
    states["task"] = decode_value(manifest.task_state, read)
    states["callbacks"] = decode_value(loop.get("callbacks"), read) or {}
    return states


def _stored_model(name: str, models: Mapping[str, Any], tensors: Tensors) -> StoredModel:
    files = models["files"][name]
    keys = {file: encode_value(content, file, tensors)["tensor"] for file, content in files.items()}
    return StoredModel(tensors=models["keys"][name], transformers=models["transformers"][name], files=keys)


def _stored_optimizer(state: Mapping[str, Any], tensors: Tensors) -> StoredOptimizer:
    groups = []
    for group in state["groups"]:
        settings = encode_value(group["settings"], f"{state['type']}'s settings", tensors)
        groups.append(StoredGroup(parameters=group["parameters"], settings=settings))
    plain = {key: value for key, value in state.items() if key not in ("groups", "edits")}
    return StoredOptimizer(groups=groups, **plain)
