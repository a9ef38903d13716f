"""Keeps buffers independent of how a batch was split."""

from collections.abc import Iterable, Iterator

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from scaletrain.cluster.world import World

Home = tuple[nn.Module, str]


def persistent_buffers(model: nn.Module) -> Iterator[tuple[str, Home]]:
    """Every buffer that belongs in a state dict, under each of its names, even if it is None for now."""
    for path, module in model.named_modules(remove_duplicate=False):
        for key in module._buffers:
            if key not in module._non_persistent_buffers_set:
                yield f"{path}.{key}" if path else key, (module, key)


def spectral_vectors(module: nn.Module) -> list[Home]:
    if isinstance(module, _SpectralNorm):
        return [(module, key) for key in module._buffers]
    hooks = [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, SpectralNorm)]
    return [(module, f"{hook.name}_{vector}") for hook in hooks for vector in "uv"]


def running_statistics(module: nn.Module) -> list[Home]:
    return [(module, key) for key in module._buffers] if isinstance(module, _NormBase) else []


class Snapshot:
    def __init__(self, homes: list[Home]) -> None:
        self._homes = homes
        self._copies = [torch.empty_like(buffer) for buffer in _tensors(homes)]

    def take(self) -> None:
        if self._copies:
            torch._foreach_copy_(self._copies, _tensors(self._homes))

    def restore(self) -> None:
        if self._copies:
            torch._foreach_copy_(_tensors(self._homes), self._copies)


class Buffers:
    def __init__(self, models: Iterable[nn.Module], world: World) -> None:
        self._world = world
        models = list(models)
        self._homes = list(dict.fromkeys(home for model in models for _, home in persistent_buffers(model)))
        modules = [module for model in models for module in model.modules()]
        self._spectral = Snapshot([home for module in modules for home in spectral_vectors(module)])
        self._statistics = Snapshot([home for module in modules for home in running_statistics(module)])

    def start_update(self) -> None:
        self._spectral.take()
        self._statistics.take()

    def next_micro_batch(self) -> None:
        """Spectral norm iterates at each forward. Every micro-batch must see the iteration that a whole batch would."""
        self._spectral.restore()

    def undo_update(self) -> None:
        """A NaN would stay in the running statistics for good."""
        self._spectral.restore()
        self._statistics.restore()

    def sync(self) -> None:
        """Rank 0's buffers win: it never runs a filler."""
        self._world.broadcast(_tensors(self._homes))


def _tensors(homes: list[Home]) -> list[torch.Tensor]:
    return [buffer.detach() for module, key in homes if (buffer := module._buffers[key]) is not None]
