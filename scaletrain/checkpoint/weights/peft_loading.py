"""Weights for a model with peft adapters: the whole model's, an adapter's as peft saves it, or the base model's."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch

from scaletrain.checkpoint.weight_files import Tensors
from scaletrain.checkpoint.weights.adapters import (
    ADAPTER_CONFIG,
    PEFT_PREFIX,
    in_an_adapter,
    local_folder,
    plain_name,
    plan_adapters,
)
from scaletrain.checkpoint.weights.conversion import Source, from_library
from scaletrain.checkpoint.weights.export_plan import AdapterPlan
from scaletrain.checkpoint.weights.foreign import ADAPTER_FILES, open_foreign, usual_file
from scaletrain.checkpoint.weights.libraries import adapter_configs, base_model, is_diffusers, is_peft, stand_in
from scaletrain.errors import UsageError, abridge
from scaletrain.torch_internals import version_of

log = logging.getLogger("scaletrain")

# Other methods start from the base model's weights as they were when the adapter was added.
_INDEPENDENT = {"LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "BOFT", "VERA"}
_INDEPENDENT |= {"P_TUNING", "PREFIX_TUNING", "PROMPT_TUNING"}
_SCALING = ("peft_type", "lora_alpha", "alpha", "alpha_pattern", "use_rslora")  # settings that no shape gives away


def from_peft(module: Any, stored: Tensors, path: Path, file: Path | None) -> Source:
    """`stored` was read from `file`, in or at the `path` that was asked for. A run's weights have no one file."""
    names = list(module.state_dict())
    if file is not None and file.name in ADAPTER_FILES:
        return _from_adapter_files(module, stored, path, file)
    adapter_names = [name for name in names if in_an_adapter(module, name)]
    if stored.keys() <= set(names) or not stored.keys().isdisjoint(adapter_names):
        return Source(stored, set())
    if file is not None and _holds_an_adapter(module, stored):
        return _from_adapter_files(module, stored, path, file)
    source = _from_base(module, stored)
    renamed = source.tensors.keys() & (set(names) - stored.keys())
    if not renamed:  # no base model's names, so not a base model's file
        return Source(stored, set())
    for name, config in adapter_configs(module).items():
        if _starts_from_base(config):
            raise UsageError(
                f"The adapter {name!r} may start from its base model's weights, so those can't be loaded after it. "
                "Load them in the builder, before you add the adapter."
            )
    return source


def _holds_an_adapter(module: Any, stored: Tensors) -> bool:
    """Whether this is what get_peft_model_state_dict returns, in a file with a name of the user's choice."""
    saved = set()
    for plan in plan_adapters(module):
        for name in (*plan.tensors, *plan.computed):
            saved.add(name.removeprefix(PEFT_PREFIX))
    saved.difference_update(_plain_names(module))
    return any(name.removeprefix(PEFT_PREFIX) in saved for name in stored)


def _starts_from_base(config: Any) -> bool:
    """Whether the adapter's first values may depend on the base model's weights."""
    if config.peft_type not in _INDEPENDENT or _changes_base(config):
        return True
    if getattr(config, "use_dora", False) or getattr(config, "trainable_token_indices", None):
        return True
    return getattr(config, "prompt_tuning_init", "RANDOM") != "RANDOM"


def _changes_base(config: Any) -> bool:
    """PiSSA and its like move a part of each weight into the adapter."""
    return getattr(config, "init_lora_weights", True) not in (True, False, "gaussian", "orthogonal")


def _plain_names(module: Any) -> dict[str, list[str]]:
    """From each of the base model's names before peft wrapped it, to the module's. `modules_to_save` makes copies."""
    base = base_model(module)
    prefix = next(path for path, submodule in module.named_modules() if submodule is base)
    if prefix:
        prefix += "."
    names: dict[str, list[str]] = {}
    for name in base.state_dict():
        plain = plain_name(name)
        if not in_an_adapter(module, plain):
            names.setdefault(plain, []).append(prefix + name)
    return names


def _from_base(module: Any, stored: Tensors) -> Source:
    """The base model's weights under the module's names. They needn't hold the adapters."""
    names = _plain_names(module)
    source = from_library(base_model(module), stored, names)
    tensors: Tensors = {}
    for plain, read in source.tensors.items():
        for name in names.get(plain, [plain]):
            tensors[name] = read
    optional: set[str] = set()
    for plain in source.optional:
        optional.update(names[plain])
    for name in module.state_dict():
        if in_an_adapter(module, name) and ".modules_to_save." not in name:
            optional.add(name)
    return Source(tensors, optional)


def _from_adapter_files(module: Any, stored: Tensors, path: Path, file: Path) -> Source:
    """Have peft load the adapters into a copy of the module, and take the tensors that it changed."""
    plans = {plan.name: plan for plan in plan_adapters(module)}
    files = _files_by_adapter(list(plans), file, path)
    # Memory that nothing writes to costs nothing, so this copy takes only as much as the adapters do.
    copy = stand_in(module, lambda name: "cpu")
    before = {name: (tensor, version_of(tensor)) for name, tensor in _tensors(copy).items()}
    tensors: Tensors = {}
    for adapter, adapter_file in files.items():
        readers = stored
        if adapter_file != file:
            readers = open_foreign(adapter_file)
        _warn_of_other_settings(plans[adapter], adapter_file)
        state = {name: read() for name, read in readers.items()}
        unexpected = _set_adapter(copy, plans[adapter], state, adapter_file)
        tensors |= dict.fromkeys(unexpected, torch.empty(0).clone)  # only their names matter, for the report
    for name, tensor in _tensors(copy).items():
        earlier, earlier_version = before.get(name, (None, None))
        if tensor is not earlier or version_of(tensor) != earlier_version:
            tensors[name] = tensor.detach
    required = set()
    for adapter in files:
        for name in (*plans[adapter].tensors.values(), *plans[adapter].inputs):
            if in_an_adapter(module, name):
                tensor, _ = before[name]
                required.add(id(tensor))
    optional = {name for name, (tensor, _) in before.items() if id(tensor) not in required}
    return Source(_base_of_a_meta_model(module, file) | tensors, optional)


def _tensors(module: Any) -> dict[str, torch.Tensor]:
    return {name: value for name, value in module.state_dict(keep_vars=True).items() if torch.is_tensor(value)}


def _files_by_adapter(adapters: list[str], file: Path, top: Path) -> dict[str, Path]:
    """peft saves the adapter "default" in the folder `top`, and each other one in a folder of its name below that."""
    below = {name: usual_file(top / name) for name in adapters}
    files = {name: found for name, found in below.items() if found is not None}
    if file in files.values():
        return files
    for name in (file.parent.name, "default"):
        if name in adapters:
            return files | {name: file}
    if len(adapters) > 1:
        raise UsageError(f"{file} holds one adapter. Put it in a folder named as one of these: {abridge(adapters)}.")
    return files | {adapters[0]: file}


def _set_adapter(model: Any, plan: AdapterPlan, state: dict[str, torch.Tensor], file: Path) -> list[str]:
    """Returns the names that peft has no use for."""
    from peft import set_peft_model_state_dict

    for name, constant in plan.constants.items():
        if name not in state:
            continue
        content = state[name].view(-1).view(torch.uint8).numpy().tobytes()
        if content != constant.content:
            raise UsageError(
                f"{name} in {file} differs from the model's. It is in no state dict, so a resume would lose it. "
                "Build the model with PeftModel.from_pretrained(..., is_trainable=True)."
            )
    if is_diffusers(model) and not any(".lora_A." in name for name in state):
        from diffusers.utils import convert_unet_state_dict_to_peft

        state = convert_unet_state_dict_to_peft(state)
    if not is_peft(model):
        state = {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in state.items()}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = set_peft_model_state_dict(model, state, plan.name)
    except (RuntimeError, KeyError, ValueError) as error:
        raise UsageError(f"The adapter in {file} doesn't fit the model: {type(error).__name__}: {error}") from None
    return [name for name in result.unexpected_keys if name not in plan.tensors and name not in plan.computed]


def _warn_of_other_settings(plan: AdapterPlan, file: Path) -> None:
    saved = _settings(file)
    built = json.loads(plan.config)
    for key in _SCALING:
        if key in saved and key in built and saved[key] != built[key]:
            log.warning("%s was saved with %s=%s, and the model has %s.", file, key, saved[key], built[key])


def _settings(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.with_name(ADAPTER_CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _base_of_a_meta_model(module: Any, file: Path) -> Tensors:
    """A model on the meta device needs its base too: the one that the adapter names, if it is on this machine."""
    if not all(parameter.is_meta for parameter in module.parameters()):
        return {}
    folder = local_folder(_settings(file).get("base_model_name_or_path"))
    if folder is None or any(_changes_base(config) for config in adapter_configs(module).values()):
        raise UsageError(
            f"{file} holds an adapter alone, and the model is built without values. Its base model isn't on this "
            "machine, or the adapter changes it. Load the base model in the builder, without `meta` or `init`."
        )
    names = module.state_dict().keys()
    base = _from_base(module, open_foreign(Path(folder)))
    return {name: read for name, read in base.tensors.items() if name in names}
