"""What peft saves for an adapter. Its own code is asked, since each method picks and names its tensors differently."""

import inspect
import json
import re
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from scaletrain.checkpoint.tensorfile import dtype_code
from scaletrain.checkpoint.weights.export_plan import AdapterPlan, Constant
from scaletrain.checkpoint.weights.libraries import adapter_configs, base_model, is_diffusers, is_peft, stand_in
from scaletrain.errors import UsageError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
DIFFUSERS_ADAPTER_WEIGHTS = "pytorch_lora_weights.safetensors"
PEFT_PREFIX = "base_model.model."
_PROMPT = "prompt_embeddings"
_ENCODERS = "prompt_encoder."
_WRAPPERS = re.compile(r"\.(token_adapter\.base_layer|base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def plan_adapters(module: nn.Module) -> list[AdapterPlan]:
    """Run peft's saving code on a copy without values, and note which of the module's tensors each result is."""
    copy = stand_in(module, _planning_device)
    generator = torch.Generator().manual_seed(0)
    # A prompt encoder is run, and its result is recognised by its values.
    encoders = getattr(copy, "prompt_encoder", nn.Module()).eval()
    for parameter in encoders.parameters():
        parameter.detach().normal_(generator=generator)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        return [_plan(copy, name) for name in adapter_configs(copy)]


def _planning_device(name: str) -> str:
    """Only prompt encoders need values."""
    if name.startswith(_ENCODERS):
        return "cpu"
    return "meta"


def belongs_to(adapter: str, name: str) -> bool:
    """Whether the tensor `name` is the adapter's own, as "q.lora_A.default.weight" is."""
    return re.search(rf"(_\w+|ranknum)\.{re.escape(adapter)}(\.|$)", name) is not None


def in_an_adapter(module: Any, name: str) -> bool:
    return any(belongs_to(adapter, name) for adapter in adapter_configs(module))


def plain_name(name: str) -> str:
    """What a tensor of the base model was called before peft wrapped its layer."""
    return _WRAPPERS.sub("", name)


def _plan(model: Any, adapter: str) -> AdapterPlan:
    from peft import get_peft_model_state_dict

    config = adapter_configs(model)[adapter]
    plan = _empty_plan(model, adapter)
    # peft compares the vocabulary with the base model's, and would ask the hub for it on every rank.
    config.base_model_name_or_path = local_folder(config.base_model_name_or_path)
    state = model.state_dict(keep_vars=True)
    names = {id(tensor): name for name, tensor in reversed(state.items())}  # a tied tensor gets its first name
    for key, tensor in get_peft_model_state_dict(model, state_dict=state, adapter_name=adapter).items():
        saved = plan.prefix + key
        table = f"{_ENCODERS}{adapter}.embedding.weight"
        if id(tensor) in names:
            plan.tensors[saved] = names[id(tensor)]
        elif key == _PROMPT and table in state and torch.equal(tensor, state[table]):
            plan.tensors[saved] = table
        elif key == _PROMPT or tensor.is_meta:
            plan.computed.append(saved)
        else:
            content = tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
            plan.constants[saved] = Constant(dtype=dtype_code(tensor.dtype, key), shape=tensor.shape, content=content)
    if plan.computed:
        plan.inputs = [name for name in state if belongs_to(adapter, name)]
    return plan


def _empty_plan(model: Any, adapter: str) -> AdapterPlan:
    """Where the model's library puts this adapter, and with which settings."""
    folder = f"{adapter}/"
    if adapter == "default":
        folder = ""
    config = adapter_configs(model)[adapter]
    text = _config_text(model, config)
    if is_peft(model):
        return AdapterPlan(name=adapter, path=folder + ADAPTER_WEIGHTS, config=text, tensors={})
    if len(adapter_configs(model)) == 1:  # transformers and diffusers save one adapter, whatever its name
        folder = ""
    if is_diffusers(model):
        metadata = {"lora_adapter_metadata": json.dumps(config.to_dict(), default=sorted)}
        path = folder + DIFFUSERS_ADAPTER_WEIGHTS
        return AdapterPlan(name=adapter, path=path, config=text, tensors={}, metadata=metadata)
    return AdapterPlan(name=adapter, path=folder + ADAPTER_WEIGHTS, config=text, tensors={}, prefix=PEFT_PREFIX)


def _config_text(model: Any, config: Any) -> str:
    base = base_model(model)
    if not config.base_model_name_or_path:
        config.base_model_name_or_path = vars(base).get("name_or_path") or None
    auto_mapping = None
    if not config.task_type:  # without a task, peft's Auto classes need the base model's class
        auto_mapping = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder, auto_mapping_dict=auto_mapping)
        settings = json.loads(Path(folder, ADAPTER_CONFIG).read_bytes())
    return json.dumps(settings | {"inference_mode": True}, indent=2)


def local_folder(name: Any) -> str | None:
    """The folder of a model that is named by its path or on the hub, if it is on this machine."""
    from huggingface_hub import try_to_load_from_cache

    if not name:
        return None
    if Path(name).is_dir():
        return str(name)
    try:
        config = try_to_load_from_cache(str(name), "config.json")
    except ValueError:  # not a name that the hub could have
        return None
    if not isinstance(config, str):
        return None
    return str(Path(config).parent)


def guess_plan(config: str, names: list[str], trained: list[str]) -> AdapterPlan:
    """For a checkpoint that holds an adapter's config and no plan. Most methods just leave out the adapter's name."""
    plan = AdapterPlan(name="default", path=ADAPTER_WEIGHTS, config=config, tensors={})
    encoder = {}  # from each name within the prompt encoder to the module's
    for name in names:
        if name.startswith(_ENCODERS):
            encoder[name.removeprefix(f"{_ENCODERS}default.")] = name
        elif name in trained or belongs_to("default", name):
            saved = re.sub(r"(\.modules_to_save)?\.default\b", "", name)
            plan.tensors[saved] = name
    if encoder.keys() <= {"embedding.weight", "prefix_task_cols", "prefix_task_rows"}:
        for key, name in encoder.items():
            if key == "embedding.weight":
                plan.tensors[_PROMPT] = name
            else:
                plan.tensors[key] = name
    else:
        plan.computed = [_PROMPT]
        plan.inputs = list(encoder.values())
    return plan


def compute_tensors(plan: AdapterPlan, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Have peft compute what it saves in place of some parameters, such as a prompt encoder's output."""
    settings = json.loads(plan.config) | {"inference_mode": False}
    try:
        import peft
    except ImportError:
        raise UsageError(
            f"peft computes what it saves for a {settings['peft_type']} adapter, so this export needs it: "
            "pip install peft"
        ) from None
    config = peft.PeftConfig.from_peft_type(**settings)
    # As much of a PeftModel as saving needs. The base model plays no part.
    model: Any = nn.Module()
    model.peft_config = {plan.name: config}
    if config.is_prompt_learning:
        config.token_dim = settings["token_dim"]  # CPT's config forgets it, and would ask the base model
        model.prompt_encoder = nn.ModuleDict({plan.name: _prompt_encoder(config)})
        model.load_state_dict({name: tensor for name, tensor in inputs.items() if name.startswith(_ENCODERS)})
        model.prompt_tokens = {plan.name: torch.arange(config.num_virtual_tokens * config.num_transformer_submodules)}
        model.get_prompt_embedding_to_save = partial(peft.PeftModel.get_prompt_embedding_to_save, model)
    saved = peft.get_peft_model_state_dict(model.eval(), inputs, plan.name, save_embedding_layers=False)
    return {name: saved[name.removeprefix(plan.prefix)].detach() for name in plan.computed}


def _prompt_encoder(config: Any) -> nn.Module:
    from peft.mapping import PEFT_TYPE_TO_TUNER_MAPPING

    kind = PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type]
    if "word_embeddings" not in inspect.signature(kind).parameters:
        return kind(config)
    # They give only its first values, which the trained ones replace.
    any_token = torch.zeros(config.token_dim).expand(2**31, -1)
    return kind(config, nn.Embedding.from_pretrained(any_token))
