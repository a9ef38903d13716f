"""Keeps buffers independent of how a batch was split."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from scaletrain.distributed.world import World

log = logging.getLogger("scaletrain")

Home = tuple[nn.Module, str]

_FIRST_UPDATES = 2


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


class Snapshot:
    def __init__(self, homes: list[Home]) -> None:
        self._homes = homes
        self._copies: dict[Home, torch.Tensor] = {}

    def take(self) -> None:
        live = _by_home(self._homes)
        self._copies = {home: self._fitting(home, buffer) for home, buffer in live.items()}
        if live:
            torch._foreach_copy_(list(self._copies.values()), list(live.values()))

    def restore(self) -> None:
        live = _by_home(self._homes)
        homes = [home for home, copy in self._copies.items() if home in live and live[home].shape == copy.shape]
        if homes:
            torch._foreach_copy_([live[home] for home in homes], [self._copies[home] for home in homes])

    def changed(self) -> list[Home]:
        live = _by_home(self._homes)
        return [home for home, copy in self._copies.items() if home in live and not torch.equal(live[home], copy)]

    def _fitting(self, home: Home, buffer: torch.Tensor) -> torch.Tensor:
        copy = self._copies.get(home)
        fits = copy is not None and (copy.shape, copy.dtype) == (buffer.shape, buffer.dtype)
        return copy if copy is not None and fits else torch.empty_like(buffer)


class Buffers:
    def __init__(self, named: Mapping[str, nn.Module], world: World) -> None:
        self._world, self._models = world, named
        self._built = self._names().keys()
        models = list(named.values())
        self._homes = list(dict.fromkeys(home for model in models for _, home in persistent_buffers(model)))
        modules = [module for model in models for module in model.modules()]
        self._spectral = Snapshot([home for module in modules for home in spectral_vectors(module)])
        self._all = Snapshot(self._homes)
        self._updates = 0
        self._warned = False

    def added(self) -> list[str]:
        """The names of those that the task has registered during the run. From now on they are kept alike too."""
        added = {name: home for name, home in self._names().items() if name not in self._built}
        self.include(added.values())
        return list(added)

    def make_room(self, names: Iterable[str]) -> None:
        """Register what an earlier start had `added`, as None, for a checkpoint to fill."""
        for name in names:
            model, _, rest = name.partition("/")
            path, _, key = rest.rpartition(".")
            with suppress(KeyError, AttributeError):  # the model has changed, which the resume then says
                module = self._models[model].get_submodule(path)
                if not hasattr(module, key):
                    module.register_buffer(key, None)

    def _names(self) -> dict[str, Home]:
        return {
            f"{name}/{key}": home for name, model in self._models.items() for key, home in persistent_buffers(model)
        }

    def include(self, homes: Iterable[Home]) -> None:
        """Treat these as a trained model's from now on."""
        self._homes.extend(home for home in dict.fromkeys(homes) if home not in self._homes)

    def start_update(self) -> None:
        self._spectral.take()
        self._all.take()

    def next_micro_batch(self) -> None:
        """Spectral norm iterates at each forward. Every micro-batch must see the iteration that a whole batch would."""
        self._spectral.restore()

    def end_forwards(self, batch_is_cut: bool) -> None:
        """Warn of buffers that follow the micro-batches. It costs time, so it looks at a start's first updates only."""
        self._updates += 1
        if self._warned or not batch_is_cut or self._updates > _FIRST_UPDATES:
            return
        for module, key in self._all.changed():
            # BatchNorm has a warning of its own.
            if not isinstance(module, _BatchNorm) and not spectral_vectors(module):
                self._warned = True
                log.warning(
                    "The forward changes the buffer %s of a %s. It sees one micro-batch at a time, and rank 0's is "
                    "kept, so the training depends on micro_batch_size and on the number of ranks.",
                    *(key, type(module).__name__),
                )
                return

    def undo_update(self) -> None:
        """A NaN would stay in a running average for good, and reach every later checkpoint."""
        self._all.restore()

    def sync(self) -> None:
        """Rank 0's buffers win: it never runs a filler."""
        self._world.broadcast(list(_by_home(self._homes).values()))


def _by_home(homes: list[Home]) -> dict[Home, torch.Tensor]:
    return {(module, key): buffer.detach() for module, key in homes if (buffer := module._buffers[key]) is not None}
