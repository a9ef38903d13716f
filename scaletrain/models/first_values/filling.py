"""Gives each model the weights that it starts from: its own, another trainer's, or its source's if it is a teacher."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from scaletrain.backends import Engine
from scaletrain.checkpoint.imported.matching import Matcher
from scaletrain.checkpoint.weights.loading import Put, put_whole
from scaletrain.distributed.world import World
from scaletrain.models.base.origins import Origins, has_lora
from scaletrain.models.base.quantized import QuantizedWeight, quantize_blocks
from scaletrain.models.first_values.instantiating import load_weights
from scaletrain.models.first_values.meta_device import MetaModel, named_tensors
from scaletrain.models.teachers.following import Teacher
from scaletrain.models.teachers.pairing import Pairing
from scaletrain.pieces import Piece
from scaletrain.task import Model

log = logging.getLogger("scaletrain")


class Filling:
    """A model with values gets its weights in `add`. One on the meta device waits for `fill`, when it is sharded.

    Attributes:
        meta_models: By name, the models that are waiting.
        origins: Where the parameters of the LoRA models were read from.
        quantized: The weights that are kept quantized, by the names that they had as parameters.

    Args:
        resuming: A checkpoint will replace the trained models' weights.
        fills: False leaves meta tensors as they are, for tools that need only shapes.
        imported: Another trainer's weights, which the trained models start from.
    """

    def __init__(
        self,
        specs: Mapping[str, Model],
        modules: Mapping[str, nn.Module],
        resuming: bool,
        fills: bool,
        imported: Matcher | None,
    ) -> None:
        self._specs = specs
        self._modules = modules
        self._resuming = resuming
        self._fills = fills
        self._imported = imported
        self.meta_models: dict[str, MetaModel] = {}
        self.origins = Origins()
        self.quantized: dict[str, QuantizedWeight] = {}
        self._weights_to_fill: dict[str, Any] = {}  # by meta-device model, where `fill` gets its weights
        self._to_import: dict[str, Matcher] = {}  # the meta-device models that `fill` gives imported weights
        self._starting_as_copies: set[str] = set()  # the teachers that have no weights of their own
        self._only_to_compare: set[str] = set()  # the LoRA models whose weights a resume reads for their base

    def add(self, name: str, blocks: list[nn.Module], weights: Any) -> None:
        """Take on a model that has just been built."""
        spec = self._specs[name]
        module = self._modules[name]
        if self._fills and any(tensor.is_meta for tensor in named_tensors(module).values()):
            self.meta_models[name] = MetaModel(name, module, blocks)
        if spec.quantize:
            self._quantize(name, blocks, spec.quantize)
        if self._imported and is_saved(spec):
            self._plan_import(self._imported, name, weights)
        else:
            self._plan_first_weights(name, weights)

    def unquantized(self, name: str) -> nn.Module:
        """The model with every weight as a parameter, which is how checkpoints and exports show it."""
        if self._specs[name].quantize and name in self.meta_models:
            return self.meta_models[name].meta_copy
        return self._modules[name]

    def fill(self, engines: Sequence[Engine], world: World, seed: int) -> None:
        """Give the meta-device models their values, once `engines` have sharded them."""
        engine_pieces: dict[str, Piece] = {}
        for engine in engines:
            engine_pieces.update(engine.values)

        for weight in self.quantized.values():
            weight.reserve(world.device)
        for name, weights in (dict.fromkeys(self._to_import) | self._weights_to_fill).items():
            meta_model = self.meta_models[name]
            meta_model.begin(self._local_pieces(name, engine_pieces, world))
            if weights is not None:
                self._load(name, weights)
            if name in self._to_import:
                self._fill_imported(name, self._to_import[name])
            if name not in self._only_to_compare:
                meta_model.finish(self._specs[name].init, seed)

        if self._weights_to_fill or self._to_import:
            for engine in engines:
                engine.refresh()

    def fill_teacher(self, name: str, teacher: Teacher, pairing: Pairing) -> None:
        """After `fill`. One without weights of its own starts as a copy of its source."""
        if name not in self._starting_as_copies:
            return
        teacher.move(momentum=0.0)
        self.origins.note_copies(pairing.parameters)
        if name in self.meta_models:
            self.meta_models[name].require_filled(besides=[*pairing.parameters, *pairing.buffers])

    def release(self) -> None:
        """Let go of the sources, once every model is filled."""
        self.meta_models.clear()
        self._to_import.clear()
        self._imported = None  # which has the other trainer's files mapped

    def _quantize(self, name: str, blocks: list[nn.Module], kind: str) -> None:
        for key, weight in quantize_blocks(name, self._modules[name], blocks, kind).items():
            self.quantized[f"{name}/{key}"] = weight
            if self._fills:
                self.meta_models[name].quantized[key] = weight.take
            else:
                weight.leave_blank()

    def _plan_first_weights(self, name: str, weights: Any) -> None:
        """Load them, or note them for `fill` if the model is on the meta device."""
        spec = self._specs[name]
        if is_saved(spec) and has_lora(self._modules[name]):
            self.origins.follow(name)

        # A checkpoint replaces a trained model's weights, and the file they first came from may be gone.
        needs_first_weights = not self._resuming or not is_saved(spec)
        if needs_first_weights and spec.follows and weights is None:
            self._starting_as_copies.add(name)
            needs_first_weights = spec.init is not None  # for the buffers that the source lacks
        elif not needs_first_weights and weights is not None and name in self.origins.models:
            self._only_to_compare.add(name)
            needs_first_weights = True
        if needs_first_weights and name in self.meta_models:
            if weights is None and spec.init is None:
                self.meta_models[name].require_filled()  # raises, since nothing would fill it
            self._weights_to_fill[name] = weights
        elif needs_first_weights and weights is not None:
            self._load(name, weights)

    def _plan_import(self, imported: Matcher, name: str, weights: Any) -> None:
        """The task's own weights are read only where the other trainer has left some out, as it does LoRA's base."""
        module = self.unquantized(name)
        is_teacher = bool(self._specs[name].follows)
        if not imported.match(name, module, self._specs, is_teacher, has_lora(module)):
            self._plan_first_weights(name, None)  # a teacher, which then starts as a copy
            return
        if imported.matches[name].kept:
            self._plan_first_weights(name, weights)
        if name in self.meta_models:
            self._to_import[name] = imported
        else:
            imported.load(name, module, lambda target, stored: put_whole(target, stored()))

    def _fill_imported(self, name: str, imported: Matcher) -> None:
        meta_model = self.meta_models[name]
        for key in imported.load(name, meta_model.meta_copy, meta_model.put_stored):
            self.origins.tensors.pop(key, None)  # the base's files may not have these values

    def _load(self, name: str, weights: Any) -> None:
        module = self._modules[name]
        put: Put = put_whole
        meta_model = self.meta_models.get(name)
        if meta_model:
            module, put = meta_model.meta_copy, meta_model.put
        try:
            with self.origins.noting(name, module, put, self.quantized) as put:
                if meta_model and callable(weights):
                    meta_model.take_from(weights, put)
                else:
                    load_weights(name, module, weights, put)
        except Exception as error:
            if name not in self._only_to_compare:
                raise
            # The checkpoint may hold everything, or know another place for its base.
            log.info("The first weights of %s can't be read, so the resume does without them: %s", name, error)

    def _local_pieces(self, name: str, engine_pieces: Mapping[str, Piece], world: World) -> dict[str, Piece]:
        """What this rank holds of each of a model's tensors: an engine's piece, or else the whole."""
        pieces = {}
        for key, tensor in named_tensors(self._modules[name]).items():
            full_name = f"{name}/{key}"
            if full_name in engine_pieces:
                pieces[full_name] = engine_pieces[full_name]
            else:
                pieces[full_name] = Piece.whole(full_name, tensor, world.rank, world.size)
        return pieces


def is_saved(spec: Model) -> bool:
    """Whether checkpoints hold the model: it has an optimizer, or is a teacher."""
    return not spec.frozen or bool(spec.follows)
