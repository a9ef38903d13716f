"""An exponential moving average (EMA) of the weights, kept on the same pieces, so that it is sharded as they are."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from scaletrain.callback import Callback, Trainer
from scaletrain.checkpoint.manifest import Manifest
from scaletrain.config.loading import by_name
from scaletrain.config.schema import EmaConfig
from scaletrain.errors import abridge
from scaletrain.pieces import EMA, Piece
from scaletrain.torch_internals import foreach_lerp_
from scaletrain.train_module.module import TrainModule
from scaletrain.train_module.steps import Steps

log = logging.getLogger("scaletrain")


class Ema(Callback):
    """Moves the averages after each step. Without `settings` it keeps none, and does nothing."""

    def __init__(self, settings: EmaConfig | None, module: TrainModule, steps: Steps) -> None:
        self._settings = settings
        self._module = module
        self._steps = steps
        self._averages: dict[str, list[tuple[Piece, torch.Tensor]]] = {}  # by optimizer: each weight with its average
        self._not_in_checkpoint: set[str] = set()
        if settings is None:
            return
        engines = module.backend.engines
        for name in by_name(
            dict.fromkeys(settings.optimizers or engines), list(engines), "ema.optimizers", "optimizer"
        ):
            weights = [engines[name].values[key] for key in engines[name].trainable]
            self._averages[name] = [(weight, weight.view.detach().clone()) for weight in weights]

    def after_step(self, trainer: Trainer) -> None:
        if self._settings is None:
            return
        decay = self._settings.decay
        if self._settings.warmup:
            decay = min(decay, trainer.step / (9 + trainer.step))
        for name in self._averages.keys() & self._steps.stepped:
            pairs = [(weight.view.detach(), average) for weight, average in self._averages[name] if average.numel()]
            if pairs:
                foreach_lerp_([average for _, average in pairs], [weight for weight, _ in pairs], 1 - decay)

    @contextmanager
    def for_evaluation(self) -> Iterator[None]:
        """Inside, the models have the averaged weights, if the config asks for that."""
        if self._settings is None or not self._settings.evaluate:
            yield
            return
        self._module.wait_for_save()
        self._swap()
        yield
        self._swap()

    def pieces(self) -> list[Piece]:
        return [replace(weight, slot=EMA, view=average) for weight, average in self._pairs()]

    def pieces_to_load(self, manifest: Manifest, state: dict[str, Any]) -> list[Piece]:
        self._not_in_checkpoint = {piece.name for piece in self.pieces() if piece.key not in manifest.tensors}
        return [piece for piece in self.pieces() if piece.key in manifest.tensors]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        new = self._not_in_checkpoint
        if new:
            log.warning("The checkpoint has no EMA of %s, so that starts from its weights.", abridge(sorted(new), 2))
        for weight, average in self._pairs():
            if weight.name in new:
                average.copy_(weight.view.detach())

    def _pairs(self) -> Iterator[tuple[Piece, torch.Tensor]]:
        for pairs in self._averages.values():
            yield from pairs

    def _swap(self) -> None:
        for name, pairs in self._averages.items():
            for weight, average in pairs:
                held = average.clone()
                average.copy_(weight.view.detach())
                weight.view.detach().copy_(held)
            self._module.backend.engines[name].refresh()
