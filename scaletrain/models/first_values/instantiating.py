"""Makes one module from its `st.Model`, in the mode and dtype that training needs, and loads its first weights."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn

from scaletrain.checkpoint.weights.loading import Put, load_into
from scaletrain.config.faults import explain
from scaletrain.config.schema import WeightsConfig
from scaletrain.errors import UsageError
from scaletrain.models.first_values.meta_device import meta_parameters
from scaletrain.task import Model, describe
from scaletrain.torch_internals import is_compiled_wrapper

log = logging.getLogger("scaletrain")

_HALF_DTYPES = (torch.float16, torch.bfloat16)


def build_module(name: str, spec: Model, dtype: torch.dtype, fills: bool = True) -> nn.Module:
    """The model's module, on the meta device if `spec` asks for that. `dtype` is what the forward computes in."""
    if spec.meta or spec.init or (spec.quantize and fills):
        with meta_parameters():
            module = _call_builder(spec.build)
    else:
        module = _call_builder(spec.build)
    _check_module(name, spec, module)

    if spec.follows:
        return _as_teacher(module, spec.frozen)
    if spec.frozen:
        module.requires_grad_(False).eval()
    elif not module.training:  # from_pretrained leaves it so; layers that the builder put in eval mode stay there
        module.train()
    _upcast_to_fp32(name, module, spec.frozen, dtype)
    return module


def _as_teacher(module: nn.Module, frozen: bool) -> nn.Module:
    """It keeps the builder's mode. It is averaged in fp32, since 16 bits would round a small move away."""
    module.requires_grad_(False)
    if frozen:
        module.eval()
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.dtype in _HALF_DTYPES:
            tensor.data = tensor.data.float()
    return module


def _call_builder(build: Any) -> Any:
    """`build` may also be the module itself."""
    if callable(build) and not isinstance(build, nn.Module):
        return build()
    return build


def _check_module(name: str, spec: Model, module: Any) -> None:
    if not isinstance(module, nn.Module):
        raise UsageError(f"The model {name!r} should be an nn.Module, but it is {describe(module)}.")
    if is_compiled_wrapper(module) or isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise UsageError(f"The model {name!r} is already wrapped. Return the plain module, and use the config's keys.")
    if spec.frozen and spec.parts:
        raise UsageError(f"The model {name!r} is frozen, so it can't have parts.")
    for key, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise UsageError(f"{name}/{key} has no shape yet. Initialise lazy parameters in the builder.")
        if type(parameter.data) is not torch.Tensor or hasattr(parameter, "ds_id"):
            raise UsageError(f"The model {name!r} is already sharded. Pass a function that builds a new one.")


def _upcast_to_fp32(name: str, module: nn.Module, frozen: bool, dtype: torch.dtype) -> None:
    """Trained weights are the fp32 masters. Frozen ones may stay in 16 bits where autocast reconciles them."""
    mixed_precision = dtype != torch.float32
    for key, parameter in module.named_parameters():
        if parameter.requires_grad and (parameter.is_complex() or parameter.dtype == torch.float64):
            raise UsageError(f"{name}/{key} is {parameter.dtype}, but trained weights are kept in fp32. Convert it.")
        if parameter.dtype in _HALF_DTYPES and (parameter.requires_grad or not mixed_precision):
            parameter.data = parameter.data.float()

    if frozen and mixed_precision:
        return
    for buffer in module.buffers():
        if buffer.dtype in _HALF_DTYPES:
            buffer.data = buffer.data.float()


def load_weights(name: str, module: nn.Module, weights: Any, put: Put | None = None) -> None:
    """Load the file or checkpoint that `weights` names. With `put`, each tensor goes to it and not into `module`."""
    if callable(weights):
        raise UsageError(f"weights of the model {name!r} is a function, which needs st.Model(..., meta=True).")
    if isinstance(weights, Mapping):
        weights = dict(weights)
    try:
        source = WeightsConfig.model_validate(weights)
    except ValidationError as error:
        raise UsageError(explain(error, f"weights.{name}")) from None

    path = Path(source.path).expanduser()
    load_into(module, path, source.model, name, source.prefix, source.strict, source.ema, put, source.base)
    log.info("Loaded the weights of %s from %s.", name, source.path)
