"""`st.Callback`: the places where a user's code can join the training loop."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from scaletrain.errors import UsageError

# An `st.Trainer`. That class is built on this module, so it can't be named here.
Trainer: TypeAlias = Any


class Callback:
    """Subclass this with the hooks that you need. Every hook runs on every rank.

    List it in `Task.callbacks()`, or by its import path in the config's `callbacks`.
    """

    def on_start(self, trainer: Trainer) -> None:
        """Runs in every start of a run, after any resume and before the first step."""

    def before_optimizer_step(self, trainer: Trainer, names: Sequence[str]) -> None:
        """Runs in each update of the optimizers `names`. Their gradients are reduced and unscaled, not yet clipped."""

    def after_step(self, trainer: Trainer) -> None:
        """Runs once a step is complete, before it is logged, saved or evaluated."""

    def after_evaluation(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        """Runs with an evaluation's metrics, which are the same on every rank."""

    def after_save(self, trainer: Trainer, path: Path) -> None:
        """Runs once the checkpoint `path` is complete. For a background save, that may be some steps later."""

    def on_end(self, trainer: Trainer) -> None:
        """Runs after the last save of a start that has finished or was stopped, but not after a failure."""

    def state_dict(self) -> dict[str, Any]:
        """The callback's own state, for checkpoints. Rank 0's is stored, and every rank gets it back."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned. It precedes `on_start`."""
        if state:
            name = type(self).__name__
            raise UsageError(f"The checkpoint holds state of {name}, which has no load_state_dict(state). Add one.")
