"""What transformers' models need to run on slices: positions, masks and rotary embeddings of the whole sequence.

Everything here acts only while a sliced micro-batch runs, and is undone when the run ends.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scaletrain.checkpoint.weights.libraries import is_transformers
from scaletrain.context.mode import running_exchange
from scaletrain.errors import UsageError

_MASKING = "transformers.masking_utils"
_BY_POSITION = ("attention_mask", "position_ids", "block_sequence_ids")  # of the arguments that a mask is made from
_ROPE_BY_LENGTH = ("dynamic", "longrope")  # their frequencies follow the largest position


def adapt_transformers(model: nn.Module, cleanup: ExitStack) -> None:
    """Does nothing to a model without parts from transformers."""
    sources: set[str] = set()
    for module in model.modules():
        if is_transformers(module):
            sources.update(kind.__module__ for kind in type(module).__mro__)
            _hook_model(module, cleanup)
        if any(kind in str(getattr(module, "rope_type", "")) for kind in _ROPE_BY_LENGTH):
            cleanup.enter_context(module.register_forward_pre_hook(_all_positions, with_kwargs=True))
            cleanup.enter_context(module.register_forward_hook(_own_rotations))

    # A model's file has imported the functions by name, so that is where they are replaced.
    for source in sources & (sys.modules.keys() - {_MASKING}):
        for name, function in list(vars(sys.modules[source]).items()):
            if _makes_masks(function):
                cleanup.enter_context(patch.object(sys.modules[source], name, _for_whole_sequences(function)))


def _hook_model(model: Any, cleanup: ExitStack) -> None:
    signature = inspect.signature(type(model).forward)
    if model.base_model is model and "position_ids" in signature.parameters:
        cleanup.enter_context(model.register_forward_pre_hook(partial(_add_positions, signature), with_kwargs=True))
    if hasattr(model, "generate"):
        cleanup.enter_context(patch.object(model, "generate", partial(_generate_from_whole, model.generate)))
    if model.can_generate() and not model.config.is_encoder_decoder:
        # On the loss and not on the model, whose hooks peft passes by.
        loss_function = model.loss_function
        model.loss_function = partial(_shifting_whole_labels, loss_function)
        cleanup.callback(setattr, model, "loss_function", loss_function)


@torch.compiler.disable
def _add_positions(signature: inspect.Signature, model: nn.Module, args: Any, kwargs: Any) -> Any:
    """The model would count from 0 on every rank."""
    exchange = running_exchange()
    if exchange is None:
        return None
    given = dict(zip(list(signature.parameters)[1:], args, strict=False)) | kwargs
    inputs = given.get("input_ids")
    if inputs is None:
        inputs = given.get("inputs_embeds")
    if inputs is None or given.get("position_ids") is not None:
        return None
    slices = exchange.slices
    positions = torch.arange(slices.start, slices.start + inputs.shape[1], device=inputs.device)
    return (), given | {"position_ids": positions.unsqueeze(0)}


@torch.compiler.disable
def _generate_from_whole(generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if running_exchange():
        raise UsageError(
            "parallel.context can't generate from slices, which a loss and step.infer get. Only call `generate` in "
            "evaluate() itself or in ev.collect, where sequences are whole, or set parallel.context to 1."
        )
    return generate(*args, **kwargs)


@torch.compiler.disable
def _shifting_whole_labels(loss_function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A slice's last label is the next slice's first. Every rank gets the loss of the whole sequences."""
    exchange = running_exchange()
    if exchange is None or kwargs.get("shift_labels") is not None:
        return loss_function(*args, **kwargs)
    _require_usual_loss(loss_function)
    given = dict(zip(inspect.signature(loss_function).parameters, args, strict=False)) | kwargs
    labels = given["labels"]
    if labels.shape[1] != exchange.slices.length:
        labels = exchange.gather(labels, 1)
    ignored = given.get("ignore_index", -100)
    shifted = F.pad(labels[:, 1:], (0, 1), value=ignored)
    given["shift_labels"] = exchange.slices.own(shifted).contiguous()
    if given.get("num_items_in_batch") is None:
        given["num_items_in_batch"] = (shifted != ignored).sum()
    exchange.has_whole_loss = True
    return exchange.sum(loss_function(**given))


def _require_usual_loss(loss_function: Callable[..., Any]) -> None:
    if getattr(loss_function, "__name__", None) != "ForCausalLMLoss":
        raise UsageError(
            "parallel.context: the model's own loss_function may shift `labels`, and so lose one at the end of each "
            'slice. In collate, add "shift_labels": F.pad(labels[:, 1:], (0, 1), value=-100). Name it in `sequence`, '
            "give it to the model beside `labels`, and count its labels in count()."
        )


def _makes_masks(function: Any) -> bool:
    if not inspect.isfunction(function) or function.__module__ != _MASKING or hasattr(function, "for_slices"):
        return False
    return {"inputs_embeds", "attention_mask"} <= inspect.signature(function).parameters.keys()


def _for_whole_sequences(make_mask: Callable[..., Any]) -> Callable[..., Any]:
    """Every rank then makes the mask that the unsplit model would, or none where that would make none."""
    names = list(inspect.signature(make_mask).parameters)

    @torch.compiler.disable
    def on_slices(*args: Any, **kwargs: Any) -> Any:
        exchange = running_exchange()
        given = dict(zip(names, args, strict=False)) | kwargs
        embeddings = given["inputs_embeds"]
        if exchange is None or embeddings.shape[1] != exchange.slices.size:
            return make_mask(**given)
        rows, size, *_ = embeddings.shape
        given["inputs_embeds"] = embeddings.new_empty(rows, exchange.slices.length, 0)  # only its shape is read
        exchange.makes_whole_masks = True
        if given.get("encoder_hidden_states") is not None:  # the mask is theirs, whatever its length
            return make_mask(**given)
        for name in _BY_POSITION:
            value = given.get(name)
            if isinstance(value, Tensor) and value.ndim == 2 and value.shape[1] == size:
                given[name] = exchange.gather(value, 1)
        return make_mask(**given)

    @wraps(make_mask)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return on_slices(*args, **kwargs)

    wrapper.for_slices = True  # type: ignore[attr-defined]
    return wrapper


@torch.compiler.disable
def _all_positions(rotary: nn.Module, args: Any, kwargs: Any) -> Any:
    exchange = running_exchange()
    if exchange is None:
        return None
    if "position_ids" in kwargs:
        return args, kwargs | {"position_ids": exchange.gather(kwargs["position_ids"], -1)}
    states, positions, *rest = args
    return (states, exchange.gather(positions, -1), *rest), kwargs


@torch.compiler.disable
def _own_rotations(rotary: nn.Module, args: Any, rotations: Any) -> Any:
    exchange = running_exchange()
    if exchange is None:
        return None
    return tuple(exchange.slices.own(part, -2) for part in rotations)
