"""Checks that cost time: they run after a start's first steps, then ever more rarely, and before each save."""

from typing import Any

from torch import nn

from scaletrain.backends import Backend
from scaletrain.distributed.agreement import require_same, require_same_weights
from scaletrain.distributed.world import World
from scaletrain.models.building import Models
from scaletrain.models.changes.fixed_tensors import FixedTensors
from scaletrain.pieces import Piece

_MAX_INTERVAL = 1024  # steps
_COMPARED_SETTINGS = ("lr", "weight_decay", "momentum", "betas")


class Audit:
    """Checks that the ranks still agree, and that the models still hold the parameters that are being trained."""

    def __init__(self, models: Models, backend: Backend, fixed: FixedTensors, world: World) -> None:
        self._models = models
        self._backend = backend
        self._fixed = fixed
        self._world = world
        self._steps = 0  # of this start

    def after_step(self) -> None:
        """Count the step, and run the checks if they are due."""
        self._steps += 1
        is_power_of_two = self._steps.bit_count() == 1
        if is_power_of_two or self._steps % _MAX_INTERVAL == 0:
            self._fixed.watch_buffers()
            self.run()

    def run(self) -> None:
        """Every rank must call this."""
        self._check_modules()
        self._fixed.warn_of_late_state()

        pieces: list[Piece] = []
        for engine in self._backend.engines.values():
            pieces += engine.values.values()
        for teacher in self._models.teachers:
            pieces += teacher.pieces()
        pieces += self._fixed.whole_weights()
        require_same_weights(pieces, self._world)

        settings = self._optimizer_settings()
        require_same(settings, self._world, "Change it alike on every rank, and not by one rank's own loss.")

    def _optimizer_settings(self) -> dict[str, Any]:
        """Each under a description of it, for the message."""
        settings = {}
        for name, engine in self._backend.engines.items():
            for number, group in enumerate(engine.optimizer.param_groups):
                for key in _COMPARED_SETTINGS:
                    if isinstance(group.get(key), int | float | tuple):
                        settings[f"{key} in group {number} of the optimizer of {name}"] = group[key]
        return settings

    def _check_modules(self) -> None:
        """Refuse a trained parameter that was resized, or whose module has left its model."""
        present: set[nn.Module] = set()
        for model in self._models.trained.values():
            present.update(model.modules())

        for engine in self._backend.engines.values():
            for name, (owner, _) in engine.part.homes.items():
                view = engine.values[name].view
                resized = view is engine.parameters[name] and tuple(view.shape) != engine.shapes[name]
                if resized or owner not in present:
                    raise engine.replaced(name)
