"""An exponential moving average of the weights, kept on the same pieces, so that it is sharded as they are."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch

from scaletrain.backends import Engine
from scaletrain.config.loading import by_name
from scaletrain.config.schema import EmaConfig
from scaletrain.pieces import EMA, Piece


class Ema:
    def __init__(self, settings: EmaConfig, engines: Mapping[str, Engine]) -> None:
        self._settings = settings
        names = by_name(dict.fromkeys(settings.optimizers or engines), list(engines), "ema.optimizers", "optimizer")
        self._engines = {name: engines[name] for name in names}
        self._pairs = {
            name: [(value, value.view.detach().clone()) for value in map(engine.values.__getitem__, engine.trainable)]
            for name, engine in self._engines.items()
        }

    def pieces(self) -> list[Piece]:
        return [replace(value, slot=EMA, view=mean) for pairs in self._pairs.values() for value, mean in pairs]

    def restart(self, names: Collection[str]) -> None:
        """Begin the average of these parameters at their present values."""
        for value, mean in (pair for pairs in self._pairs.values() for pair in pairs if pair[0].name in names):
            mean.copy_(value.view.detach())

    def update(self, stepped: Collection[str], step: int) -> None:
        decay = min(self._settings.decay, (1 + step) / (10 + step) if self._settings.warmup else 1.0)
        for name in self._pairs.keys() & stepped:
            if pairs := [(value.view.detach(), mean) for value, mean in self._pairs[name] if mean.numel()]:
                torch._foreach_lerp_([mean for _, mean in pairs], [value for value, _ in pairs], 1 - decay)

    @contextmanager
    def in_place_of_the_weights(self) -> Iterator[None]:
        self._swap()
        yield
        self._swap()

    def _swap(self) -> None:
        for name, engine in self._engines.items():
            for value, mean in self._pairs[name]:
                held = mean.clone()
                mean.copy_(value.view.detach())
                value.view.detach().copy_(held)
            engine.refresh()
