"""Moves the momentum teachers and target networks after each step."""

from scaletrain.callback import Callback, Trainer
from scaletrain.train_module.module import TrainModule
from scaletrain.train_module.state import TrainState
from scaletrain.train_module.steps import Steps


class Teachers(Callback):
    """It comes before the user's callbacks and the checkpointer, which see each teacher as the next step will."""

    def __init__(self, module: TrainModule, state: TrainState, steps: Steps) -> None:
        self._teachers = module.models.teachers
        self._state = state
        self._steps = steps

    def after_step(self, trainer: Trainer) -> None:
        self.move()

    def move(self) -> None:
        """Follows a completed step."""
        for teacher in self._teachers:
            teacher.after_step(self._steps.stepped, self._state.step - 1, self._state.known_total_steps)
