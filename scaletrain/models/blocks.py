"""Finds a model's repeated blocks, and checkpoints them in place, so that no name changes."""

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


def find_blocks(name: str, model: nn.Module, classes: Sequence[type[nn.Module]] | None) -> list[nn.Module]:
    """The outermost blocks below `model`."""
    if classes is not None:
        if isinstance(classes, type | str) or not all(isinstance(kind, type) for kind in classes):
            raise UsageError(f"blocks of the model {name!r} should be a list of classes, such as blocks=[Block].")
        for kind in classes:
            if not any(isinstance(module, kind) for module in model.modules() if module is not model):
                raise UsageError(f"blocks names {kind.__name__}, but the model {name!r} contains none.")
        return _outermost(model, lambda module: isinstance(module, tuple(classes)))
    declared = {kind for module in model.modules() for kind in getattr(module, "_no_split_modules", None) or ()}
    listed = [
        child
        for module in model.modules()
        if isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(module, ParametrizationList)
        for child in module
        if child is not None and type(child).forward is not nn.Module.forward and _has_parameters(child)
    ]
    kinds = Counter(map(type, listed))
    repeated = {child for child in listed if kinds[type(child)] > 1}
    return (
        _outermost(model, lambda module: type(module).__name__ in declared and not _is_embedding(module))
        or _outermost(model, lambda module: module in repeated and not _is_layer(module))
        or _outermost(model, lambda module: module in repeated and not _is_embedding(module))
    )


def named_classes(
    name: str, model: nn.Module, own: Sequence[type[nn.Module]] | None, wanted: list[str] | None
) -> Sequence[type[nn.Module]] | None:
    """The task's `own` classes of blocks, or those in `model` that the config names."""
    found = list({type(module) for module in model.modules() if type(module).__name__ in (wanted or ())})
    if found and isinstance(own, list | tuple) and set(own) != set(found):
        theirs = [getattr(kind, "__name__", kind) for kind in own]
        raise UsageError(f"The config's blocks is {wanted}, but the model {name!r} names {theirs}. Remove one.")
    return found or own


def checkpoint_in_place(block: nn.Module, device: torch.device) -> None:
    if any(isinstance(hook, SpectralNorm) for hook in block._forward_pre_hooks.values()):
        return  # its weight is computed outside `forward`, and a second call would replace it before the replay
    forward = block.forward
    # torch replays dropout only on the devices of positional tensors, and a block may be called without any.
    marker = torch.empty(0, device=device)
    owners = [module for module in block.modules() if module._buffers]

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        replay = _Replay(owners)
        return checkpoint(
            lambda _, *inputs: forward(*inputs, **kwargs),
            marker,
            *args,
            use_reentrant=False,
            context_fn=lambda: (nullcontext(), replay),
        )

    block.forward = checkpointed


class _Replay:
    """Recomputes a block with scratch copies of the buffers that its forward started from.

    Otherwise BatchNorm would count the batch twice, and spectral norm would differentiate a different weight.
    """

    def __init__(self, owners: list[nn.Module]) -> None:
        self._before = [(m, key, b.detach().clone()) for m in owners for key, b in m._buffers.items() if b is not None]

    def __enter__(self) -> None:
        self._phase = phase("recomputation")
        self._phase.__enter__()
        self._live = [module._buffers[key] for module, key, _ in self._before]
        for module, key, buffer in self._before:
            module._buffers[key] = buffer.clone()

    def __exit__(self, *error: object) -> None:
        for (module, key, _), buffer in zip(self._before, self._live, strict=True):
            module._buffers[key] = buffer
        self._phase.__exit__(None, None, None)


def _outermost(model: nn.Module, is_block: Callable[[nn.Module], bool]) -> list[nn.Module]:
    blocks: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        if path and is_block(module) and not any(path.startswith(f"{outer}.") for outer in blocks):
            blocks[path] = module
    return list(blocks.values())


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_layer(module: nn.Module) -> bool:
    return all(name == "parametrizations" for name, _ in module.named_children())


def _is_embedding(module: nn.Module) -> bool:
    # Its weight is often read from outside, for a tied head, where a sharded block's would not be gathered.
    return isinstance(module, nn.Embedding)
