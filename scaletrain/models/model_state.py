"""What a checkpoint holds of the models: their tensors, and whatever the task has changed on them."""

from typing import Any

import torch
from torch import nn

from scaletrain.backends import Backend
from scaletrain.checkpoint.manifest import Manifest
from scaletrain.checkpoint.tensorfile import DTYPES
from scaletrain.config.schema import Config
from scaletrain.distributed.world import World
from scaletrain.errors import abridge
from scaletrain.models.base.left_out import LeftOut
from scaletrain.models.buffers import Buffers, persistent_buffers
from scaletrain.models.building import Models
from scaletrain.models.changes.audit import Audit
from scaletrain.models.changes.fixed_tensors import FixedTensors
from scaletrain.models.changes.flags import Flags
from scaletrain.pieces import Piece
from scaletrain.torch_internals import buffer_table


class ModelState:
    """Saves and restores the models, and checks between steps that they can still be saved."""

    def __init__(
        self, models: Models, backend: Backend, buffers: Buffers, flags: Flags, world: World, config: Config
    ) -> None:
        self._models = models
        self._backend = backend
        self._buffers = buffers
        self._world = world
        self.flags = flags
        self.fixed = FixedTensors(models, backend, buffers, world)
        self._audit = Audit(models, backend, self.fixed, world)
        self._changed_fixed: list[Piece] = []  # as of the last `state_dict`
        quantized = {key: weight for key, weight in models.quantized.items() if key.partition("/")[0] in models.trained}
        self._base = LeftOut(models.origins, quantized, self._frozen_pieces, world, config)

    def check_after_step(self) -> None:
        self.flags.check_resume()
        self._audit.after_step()

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this."""
        self._audit.run()
        keys = self._values()[1]
        self._changed_fixed = self.fixed.changed_pieces()
        return {
            "keys": keys,
            "base": self._base.choose(),
            "transformers": self._models.pretrained_files,
            "files": {name: files.present() for name, files in self._models.files.items()},
            "extra_state": {name: module.get_extra_state() for name, module in self._with_extra_state().items()},
            "flags": self.flags.state_dict(),
            "fixed_tensors": [piece.name for piece in self._changed_fixed],
            "added_buffers": self._buffers.added(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for engine in self._backend.engines.values():
            engine.refresh()
        self._base.finish_loading()
        self.fixed.note_changed(state["fixed_tensors"])
        self.flags.load_state_dict(state["flags"])
        for name, module in self._with_extra_state().items():
            if name in state["extra_state"]:
                module.set_extra_state(state["extra_state"][name])

    def reset(self, manifest: Manifest, state: dict[str, Any]) -> list[str]:
        """Returns the changes that loading can't undo, such as a tensor that the checkpoint has no values of."""
        lasting = set(self.flags.reset(state["flags"]))
        lasting |= self.fixed.changed_names() - set(state["fixed_tensors"])
        stored = _stored_shapes(manifest)
        unset = self._unset_buffers()
        for piece in self._values()[0]:
            has_grown = piece.shape != stored.get(piece.name) and piece.name not in unset
            if piece.name not in stored or has_grown:
                lasting.add(piece.name)
        return sorted(lasting.union(*self._world.all_gather(lasting)))

    def pieces(self) -> list[Piece]:
        changed, self._changed_fixed = self._changed_fixed, []
        return self._base.to_save(self._values()[0]) + changed

    def pieces_to_load(self, manifest: Manifest, state: dict[str, Any]) -> list[Piece]:
        for key, (module, attribute) in self._unset_buffers().items():
            stored = manifest.tensors.get(key)
            if stored:
                room = torch.empty(stored.shape, dtype=DTYPES[stored.dtype], device=self._world.device)
                buffer_table(module)[attribute] = room
        return self._base.load(manifest, self._values()[0]) + self.fixed.to_restore(manifest, state["fixed_tensors"])

    def misfits(self, manifest: Manifest, state: dict[str, Any]) -> list[str]:
        self._buffers.make_room(state["added_buffers"])
        stored = _stored_shapes(manifest)
        present = {piece.name: piece.shape for piece in self._values()[0]}
        present |= self._base.quantized_shapes()
        unset = self._unset_buffers()
        comparable = [key for key in present if key in stored and key not in unset]
        differences = {
            "shapes changed": [
                f"{key} {stored[key]} -> {present[key]}" for key in comparable if stored[key] != present[key]
            ],
            "new in the model": [key for key in present if key not in stored],
            "gone from the model": [key for key in stored if key not in present and key not in unset],
        }
        return [f"{kind}: {abridge(keys)}" for kind, keys in differences.items() if keys]

    def _with_extra_state(self) -> dict[str, nn.Module]:
        """The trained modules that have a `get_extra_state` of their own."""
        found = {}
        for model_name, model in self._models.trained.items():
            for path, module in model.named_modules():
                if type(module).get_extra_state is not nn.Module.get_extra_state:
                    found[f"{model_name}/{path}"] = module
        return found

    def _values(self) -> tuple[list[Piece], dict[str, dict[str, str]]]:
        """The pieces of the trained models' parameters and buffers and, by model, the key of each name in it.

        Tied tensors have one piece, and one key under several names.
        """
        sharded: dict[str, Piece] = {}
        for engine in (*self._backend.engines.values(), *self._backend.frozen.values()):
            sharded |= engine.values
        pieces = []
        keys: dict[str, dict[str, str]] = {}
        for model_name, model in self._models.trained.items():
            key_by_id: dict[int, str] = {}
            keys[model_name] = {}
            for name, tensor in _named_tensors(model):
                if id(tensor) not in key_by_id:
                    key = key_by_id[id(tensor)] = f"{model_name}/{name}"
                    pieces.append(sharded.get(key) or Piece.whole(key, tensor, self._world.rank, self._world.size))
                keys[model_name][name] = key_by_id[id(tensor)]
        for key in self._models.quantized:
            model_name, _, name = key.partition("/")
            if model_name in keys:
                keys[model_name][name] = key
        return pieces, keys

    def _frozen_pieces(self) -> dict[str, Piece]:
        """Of the trained models' tensors that no optimizer holds."""
        trainable: set[str] = set()
        for engine in self._backend.engines.values():
            trainable.update(engine.trainable)
        return {piece.name: piece for piece in self._values()[0] if piece.name not in trainable}

    def _unset_buffers(self) -> dict[str, tuple[nn.Module, str]]:
        """Buffers that get their shape only once the model has run."""
        unset = {}
        for model_name, model in self._models.trained.items():
            for name, (owner, attribute) in persistent_buffers(model):
                buffer = buffer_table(owner)[attribute]
                if buffer is None or not buffer.numel():
                    unset[f"{model_name}/{name}"] = owner, attribute
        return unset


def _stored_shapes(manifest: Manifest) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for model in manifest.models.values():
        shapes |= {key: tuple(manifest.described(key).shape) for key in model.tensors.values()}
    return shapes


def _named_tensors(model: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """What the model's state dict would hold, without calling it."""
    tensors: list[tuple[str, torch.Tensor]] = list(model.named_parameters(remove_duplicate=False))
    for name, (owner, attribute) in persistent_buffers(model):
        buffer = buffer_table(owner)[attribute]
        if buffer is not None:
            tensors.append((name, buffer))
    return tensors
