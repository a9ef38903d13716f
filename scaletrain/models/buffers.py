"""Keeps buffers independent of how a batch was split."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import torch
from torch import nn
from torch.nn.utils.spectral_norm import SpectralNorm

from scaletrain.distributed.world import World
from scaletrain.torch_internals import (
    BatchNormBase,
    SpectralNormParametrization,
    buffer_table,
    foreach_copy_,
    forward_pre_hook_table,
    non_persistent_buffer_names,
)

log = logging.getLogger("scaletrain")

Home = tuple[nn.Module, str]  # a module and a buffer's attribute, which stay the same when the tensor is replaced

_FIRST_UPDATES = 2


def persistent_buffers(model: nn.Module) -> Iterator[tuple[str, Home]]:
    """Every buffer that belongs in a state dict, under each of its names, even if it is None for now."""
    for path, module in model.named_modules(remove_duplicate=False):
        for key in buffer_table(module):
            if key in non_persistent_buffer_names(module):
                continue
            if path:
                yield f"{path}.{key}", (module, key)
            else:
                yield key, (module, key)


def named_persistent_buffers(models: Mapping[str, nn.Module]) -> dict[str, Home]:
    """Those of several models, as "<model>/<buffer>"."""
    homes = {}
    for name, model in models.items():
        for key, home in persistent_buffers(model):
            homes[f"{name}/{key}"] = home
    return homes


def spectral_vectors(module: nn.Module) -> list[Home]:
    """The buffers of spectral norm's power iteration, in either of torch's two implementations."""
    if isinstance(module, SpectralNormParametrization):
        return [(module, key) for key in buffer_table(module)]
    vectors = []
    for hook in forward_pre_hook_table(module).values():
        if isinstance(hook, SpectralNorm):
            vectors.append((module, f"{hook.name}_u"))
            vectors.append((module, f"{hook.name}_v"))
    return vectors


class Snapshot:
    """Copies of some buffers, to compare with or go back to. Each `take` reuses the last one's memory."""

    def __init__(self, homes: list[Home]) -> None:
        self._homes = homes
        self._copies: dict[Home, torch.Tensor] = {}

    def take(self) -> None:
        live = _by_home(self._homes)
        self._copies = {home: self._room_for(home, buffer) for home, buffer in live.items()}
        if live:
            foreach_copy_(list(self._copies.values()), list(live.values()))

    def restore(self) -> None:
        live = _by_home(self._homes)
        targets = []
        sources = []
        for home, copy in self._copies.items():
            if home in live and live[home].shape == copy.shape:
                targets.append(live[home])
                sources.append(copy)
        if targets:
            foreach_copy_(targets, sources)

    def changed(self) -> list[Home]:
        live = _by_home(self._homes)
        return [home for home, copy in self._copies.items() if home in live and not torch.equal(live[home], copy)]

    def restore_changes_since(self, earlier: "Snapshot") -> None:
        """Put back only the elements that differ from `earlier`'s. The host doesn't wait for that."""
        live = _by_home(self._homes)
        for home, copy in self._copies.items():
            before = earlier._copies.get(home)
            if before is None or home not in live or copy.layout != torch.strided:
                continue
            if before.shape == copy.shape == live[home].shape:
                live[home].copy_(torch.where(copy == before, live[home], copy))

    def _room_for(self, home: Home, buffer: torch.Tensor) -> torch.Tensor:
        copy = self._copies.get(home)
        if copy is not None and copy.shape == buffer.shape and copy.dtype == buffer.dtype:
            return copy
        return torch.empty_like(buffer)


class Buffers:
    """Keeps the trained models' persistent buffers alike on all ranks, and unharmed by a skipped update."""

    def __init__(self, named: Mapping[str, nn.Module], world: World) -> None:
        self._world = world
        self._models = named
        built = named_persistent_buffers(named)
        self._built_names = built.keys()
        self._homes = list(dict.fromkeys(built.values()))

        vectors = []
        for model in named.values():
            for module in model.modules():
                vectors += spectral_vectors(module)
        self._spectral = Snapshot(vectors)
        self._all = Snapshot(self._homes)  # it shares the list, so it covers what `include` adds
        self._updates = 0
        self._warned = False
        self._inferred = False  # whether a pass without gradients has come since the last update

    def added(self) -> list[str]:
        """The names of those that the task has registered during the run. From now on they are kept alike too."""
        present = named_persistent_buffers(self._models)
        added = {name: home for name, home in present.items() if name not in self._built_names}
        self.include(added.values())
        return list(added)

    def make_room(self, names: Iterable[str]) -> None:
        """Register what an earlier start had `added`, as None, for a checkpoint to fill."""
        for name in names:
            model_name, _, buffer_name = name.partition("/")
            path, _, key = buffer_name.rpartition(".")
            with suppress(KeyError, AttributeError):  # the model has changed, which the resume then says
                module = self._models[model_name].get_submodule(path)
                if not hasattr(module, key):
                    module.register_buffer(key, None)

    def include(self, homes: Iterable[Home]) -> None:
        """Treat these as a trained model's from now on."""
        for home in homes:
            if home not in self._homes:
                self._homes.append(home)

    def snapshot(self, models: Mapping[str, nn.Module]) -> Snapshot:
        """Of all that a forward may move, which includes the layers of frozen `models` that are in train mode."""
        homes = list(self._homes)
        frozen = {name: model for name, model in models.items() if name not in self._models}
        for module, key in named_persistent_buffers(frozen).values():
            if module.training:
                homes.append((module, key))
        snapshot = Snapshot(homes)
        snapshot.take()
        return snapshot

    def start_update(self) -> None:
        """Remember the buffers as they are before an update's first forward."""
        self._spectral.take()
        if not self._inferred:
            self._all.take()
        self._inferred = False

    def start_inference(self) -> None:
        """If the next update is undone, so is this pass: it has seen the same bad batch."""
        self.start_update()
        self._inferred = True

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
            if not isinstance(module, BatchNormBase) and not spectral_vectors(module):
                self._warned = True
                log.warning(
                    "The forward changes the buffer %s of a %s. It sees one micro-batch at a time, and rank 0's is "
                    "kept, so the training depends on micro_batch_size and on the number of ranks.",
                    key,
                    type(module).__name__,
                )
                return

    def detach(self) -> None:
        """Take them out of the graph that they may have joined in this update."""
        for module, key in self._homes:
            buffer = buffer_table(module)[key]
            if buffer is not None and buffer.grad_fn is not None:
                buffer_table(module)[key] = buffer.detach()

    def undo_update(self) -> None:
        """Go back to `start_update`. A NaN would stay in a running average for good, and reach every checkpoint."""
        self._all.restore()

    def sync(self) -> None:
        """Broadcast rank 0's buffers: it never runs a filler, the dummy micro-batch that keeps ranks in step."""
        self._inferred = False
        self._world.broadcast(list(_by_home(self._homes).values()))


def _by_home(homes: list[Home]) -> dict[Home, torch.Tensor]:
    """The tensors that are there at present."""
    buffers = {}
    for home in homes:
        module, key = home
        buffer = buffer_table(module)[key]
        if buffer is not None:
            buffers[home] = buffer.detach()
    return buffers
