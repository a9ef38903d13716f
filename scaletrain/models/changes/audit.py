"""Checks that cost time: they run after a start's first steps, then ever more rarely, and before each save."""

from scaletrain.backends import Backend
from scaletrain.distributed.agreement import require_same, require_same_weights
from scaletrain.distributed.world import World
from scaletrain.models.building import Models
from scaletrain.models.changes.fixed_tensors import FixedTensors

_MOST_STEPS_APART = 1024


class Audit:
    """Whether the ranks still agree, and the models still hold the parameters that are being trained."""

    def __init__(self, models: Models, backend: Backend, fixed: FixedTensors, world: World) -> None:
        self._models, self._backend, self._fixed, self._world = models, backend, fixed, world
        self._steps = 0  # of this start

    def after_step(self) -> None:
        self._steps += 1
        if self._steps.bit_count() == 1 or not self._steps % _MOST_STEPS_APART:
            self._fixed.watch_buffers()
            self.run()

    def run(self) -> None:
        """Every rank must call this."""
        self._check_modules()
        self._fixed.warn_of_late_state()
        engines = self._backend.engines
        pieces = [piece for engine in engines.values() for piece in engine.values.values()]
        require_same_weights([*pieces, *self._fixed.whole_weights()], self._world)
        facts = {
            f"{key} in group {number} of the optimizer of {name}": group[key]
            for name, engine in engines.items()
            for number, group in enumerate(engine.optimizer.param_groups)
            for key in ("lr", "weight_decay", "momentum", "betas")
            if isinstance(group.get(key), int | float | tuple)
        }
        require_same(facts, self._world, "Change it alike on every rank, and not by one rank's own loss.")

    def _check_modules(self) -> None:
        present = {module for model in self._models.trained.values() for module in model.modules()}
        for engine in self._backend.engines.values():
            for name, (owner, _) in engine.part.homes.items():
                view = engine.values[name].view
                resized = view is engine.parameters[name] and tuple(view.shape) != engine.shapes[name]
                if resized or owner not in present:
                    raise engine.replaced(name)
