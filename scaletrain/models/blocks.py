"""Finds a model's repeated blocks, and gives them activation checkpointing (gradient checkpointing).

A block, such as a transformer layer, is the unit that is sharded, compiled and recomputed.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.utils.checkpoint import checkpoint

from scaletrain.errors import UsageError
from scaletrain.reporting.profiling import phase
from scaletrain.torch_internals import buffer_table, forward_pre_hook_table


def find_blocks(name: str, model: nn.Module, classes: Sequence[type[nn.Module]] | None) -> list[nn.Module]:
    """The outermost blocks below `model`: the instances of `classes`, or without those, a guess."""
    if classes is None:
        return _guess_blocks(model)
    if isinstance(classes, type | str) or not all(isinstance(kind, type) for kind in classes):
        raise UsageError(f"blocks of the model {name!r} should be a list of classes, such as blocks=[Block].")
    for kind in classes:
        if not any(isinstance(module, kind) for module in model.modules() if module is not model):
            raise UsageError(f"blocks names {kind.__name__}, but the model {name!r} contains none.")
    return _outermost(model, lambda module: isinstance(module, tuple(classes)))


def _guess_blocks(model: nn.Module) -> list[nn.Module]:
    """The classes that a Hugging Face model declares, or else repeated modules, or else repeated single layers."""
    declared: set[str] = set()
    for module in model.modules():
        declared.update(getattr(module, "_no_split_modules", None) or ())
    blocks = _outermost(model, lambda module: type(module).__name__ in declared and not _is_embedding(module))
    if blocks:
        return blocks

    repeated = _repeated_modules(model)
    blocks = _outermost(model, lambda module: module in repeated and not _is_layer(module))
    if blocks:
        return blocks
    return _outermost(model, lambda module: module in repeated and not _is_embedding(module))


def _repeated_modules(model: nn.Module) -> set[nn.Module]:
    """The callable items with parameters, of any ModuleList or Sequential, whose class occurs more than once."""
    items = []
    for module in model.modules():
        if not isinstance(module, nn.ModuleList | nn.Sequential) or isinstance(module, ParametrizationList):
            continue
        for child in module:
            if child is not None and type(child).forward is not nn.Module.forward and _has_parameters(child):
                items.append(child)
    counts = Counter(type(item) for item in items)
    return {item for item in items if counts[type(item)] > 1}


def named_classes(
    name: str, model: nn.Module, from_task: Sequence[type[nn.Module]] | None, from_config: list[str] | None
) -> Sequence[type[nn.Module]] | None:
    """The classes of blocks: those in `model` that the config names, or else the task's."""
    wanted = from_config or ()
    found = {type(module) for module in model.modules() if type(module).__name__ in wanted}
    if not found:
        return from_task
    if isinstance(from_task, list | tuple) and set(from_task) != found:
        names = [getattr(kind, "__name__", kind) for kind in from_task]
        raise UsageError(f"The config's blocks is {from_config}, but the model {name!r} names {names}. Remove one.")
    return list(found)


def checkpoint_in_place(block: nn.Module, device: torch.device) -> None:
    """Have the backward recompute the block's activations. It replaces `forward`, so that no name changes."""
    if any(isinstance(hook, SpectralNorm) for hook in forward_pre_hook_table(block).values()):
        return  # its weight is computed outside `forward`, and a second call would replace it before the replay
    forward = block.forward
    # torch replays dropout only on the devices of positional tensors, and a block may be called without any.
    marker = torch.empty(0, device=device)
    owners = [module for module in block.modules() if buffer_table(module)]

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        replay = _Replay(owners)
        call, inputs = _split_off_inputs(forward, args, kwargs)
        return checkpoint(
            lambda _, *tensors: call(tensors),
            marker,
            *inputs,
            use_reentrant=False,
            context_fn=lambda: (nullcontext(), replay),
        )

    block.forward = checkpointed


def _split_off_inputs(
    forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Callable[[Sequence[Any]], Any], list[Any]]:
    """A call as a function of its input tensors, which it doesn't hold, so that activation offload can move them.

    A tensor that is given twice is listed once, since attention asks whether its query `is` its key.
    """
    arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
    count = len(args)
    inputs: dict[int, torch.Tensor] = {}
    places = {}
    for key, value in arguments.items():
        if not isinstance(value, torch.Tensor) or isinstance(value, nn.Parameter):
            continue
        if isinstance(key, int) or id(value) in inputs or value.requires_grad:
            inputs[id(value)] = value
            places[key] = list(inputs).index(id(value))
    arguments |= dict.fromkeys(places)

    def call(tensors: Sequence[Any]) -> Any:
        named = arguments | {key: tensors[place] for key, place in places.items()}
        positional = [named.pop(index) for index in range(count)]
        return forward(*positional, **named)

    return call, list(inputs.values())


class _Replay:
    """Recomputes a block with scratch copies of the buffers that its forward started from.

    Otherwise BatchNorm would count the batch twice, and spectral norm would differentiate a different weight.
    """

    def __init__(self, owners: list[nn.Module]) -> None:
        self._before = []
        for module in owners:
            for key, buffer in buffer_table(module).items():
                if buffer is not None:
                    self._before.append((module, key, buffer.detach().clone()))

    def __enter__(self) -> None:
        self._phase = phase("recomputation")
        self._phase.__enter__()
        self._live = [buffer_table(module)[key] for module, key, _ in self._before]
        for module, key, buffer in self._before:
            buffer_table(module)[key] = buffer.clone()

    def __exit__(self, *error: object) -> None:
        for (module, key, _), buffer in zip(self._before, self._live, strict=True):
            buffer_table(module)[key] = buffer
        self._phase.__exit__(None, None, None)


def _outermost(model: nn.Module, is_block: Callable[[nn.Module], bool]) -> list[nn.Module]:
    blocks: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        if not path or not is_block(module):
            continue
        is_nested = any(path.startswith(f"{outer}.") for outer in blocks)
        if not is_nested:
            blocks[path] = module
    return list(blocks.values())


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_layer(module: nn.Module) -> bool:
    """Whether it has no submodules, as a Linear has none."""
    return all(name == "parametrizations" for name, _ in module.named_children())


def _is_embedding(module: nn.Module) -> bool:
    # Its weight is often read from outside, for a tied head, where a sharded block's would not be gathered.
    return isinstance(module, nn.Embedding)
