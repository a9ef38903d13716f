"""`st.LogNorms`. It uses nothing but the public trainer, so it is also an example of a callback."""

from collections.abc import Sequence

from scaletrain.callback import Callback, Trainer
from scaletrain.errors import UsageError

PREFIXES = ("grad_norm/", "weight_norm/")


class LogNorms(Callback):
    """Logs the 2-norm of each trained parameter and of its gradient, before clipping and before the optimizer's step.

    The names are "grad_norm/<optimizer>/<parameter>" and "weight_norm/<optimizer>/<parameter>".

    Args:
        every_steps: A multiple of `log.every_steps`, which is the default.
    """

    def __init__(self, every_steps: int | None = None) -> None:
        if every_steps is not None and (type(every_steps) is not int or every_steps < 1):
            raise UsageError(f"LogNorms: every_steps should be a whole number from 1 up, not {every_steps!r}.")
        self._every_steps = every_steps

    def on_start(self, trainer: Trainer) -> None:
        rows_every = trainer.config.log.every_steps
        if self._every_steps and self._every_steps % rows_every:
            raise UsageError(
                f"LogNorms: every_steps is {self._every_steps}, so the norms would show in the row of a later step. "
                f"Make it a multiple of log.every_steps, which is {rows_every}."
            )

    def before_optimizer_step(self, trainer: Trainer, names: Sequence[str]) -> None:
        if (trainer.step + 1) % (self._every_steps or trainer.config.log.every_steps):
            return
        for name in names:
            for key, norm in trainer.gradient_norms(name).items():
                trainer.log(**{f"grad_norm/{name}/{key}": norm})
            for key, norm in trainer.weight_norms(name).items():
                trainer.log(**{f"weight_norm/{name}/{key}": norm})
