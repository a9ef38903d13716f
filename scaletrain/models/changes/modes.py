"""Remembers which layers are in training mode."""

from collections.abc import Iterable

from torch import nn


class Modes:
    """The modes of all layers of `models`, as they are when this is made."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._models = list(models)
        self._training: dict[nn.Module, bool] = {}
        for model in self._models:
            self._training |= {layer: layer.training for layer in model.modules()}

    def restore(self) -> None:
        """A module's own `train` is called, since it may change weights, as loralib's merges them."""
        for model in self._models:
            if any(layer.training != self._training.get(layer, layer.training) for layer in model.modules()):
                model.train(self._training[model])
        self.restore_flags()

    def restore_flags(self) -> None:
        for layer, training in self._training.items():
            layer.training = training
