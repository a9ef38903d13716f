"""Makes a torch scheduler a function of the step, as our own schedules are, so that it has no state to save."""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import torch

from scaletrain.errors import UsageError
from scaletrain.optim.schedulers.recipes import Recipe


class Replay:
    """Steps a scheduler over a stand-in for the optimizer, from the run's first step to the one that is asked for.

    The real optimizer is left as the backend made it, and a resume needs only the step.

    Args:
        name: The optimizer's, for messages.
        groups: Each group's hyperparameters, as they are configured.

    Attributes:
        changed_keys: By group, the entries that the scheduler has set so far.
        readings: The watched metric at each check so far, for a scheduler that steps on those.
    """

    def __init__(self, name: str, recipe: Recipe, groups: Sequence[Mapping[str, Any]]) -> None:
        self.recipe = recipe
        self.readings: list[float] = []
        self._name = name
        self._groups = groups
        self.changed_keys: list[set[str]] = [{"lr"} for _ in groups]
        self._length: int | None = None  # that the scheduler was created for
        self._steps_made = 0

    def settings_at(self, step: int, total_steps: int) -> list[dict[str, Any]]:
        """Each group's rate after `step` completed steps, and whatever else the scheduler has changed."""
        try:
            self._move_to(step, total_steps)
            return [self._changed_settings(number) for number in range(len(self._groups))]
        except Exception as error:
            raise UsageError(
                f"The schedule {self.recipe.title} of {self._name} fails at step {step + 1}: "
                f"{type(error).__name__}: {str(error).rstrip('.')}."
            ) from error

    def _move_to(self, step: int, total_steps: int) -> None:
        wanted = step
        if self.recipe.watches_metric:
            wanted = len(self.readings)
        if total_steps != self._length or wanted < self._steps_made:
            self._optimizer = _StandIn(self._groups)
            self._scheduler = self.recipe.create(self._optimizer, total_steps)
            self._optimizer.step()  # or torch would warn that the scheduler steps first
            self._length = total_steps
            self._steps_made = 0
        while self._steps_made < wanted:
            if self.recipe.watches_metric:
                self._scheduler.step(self.readings[self._steps_made])
            else:
                self._scheduler.step()
            self._steps_made += 1

    def _changed_settings(self, number: int) -> dict[str, Any]:
        present = self._optimizer.settings(number)
        if not 0 <= float(present["lr"]) < math.inf:
            raise ValueError(f"the rate {present['lr']} should be a number from 0 up")
        changed = self.changed_keys[number]
        for key, first in self._groups[number].items():
            if isinstance(first, int | float | tuple | list) and present[key] != first:
                changed.add(key)
        return {key: copy(present[key]) for key in changed}


class _StandIn(torch.optim.Optimizer):
    """An optimizer's groups without their parameters.

    A cyclic scheduler sets either `momentum` or the first of the `betas`, in all groups alike. So where the groups'
    classes differ, as Muon and AdamW do, each shows a `momentum`.
    """

    def __init__(self, groups: Sequence[Mapping[str, Any]]) -> None:
        copies = [{key: copy(value) for key, value in group.items()} for group in groups]
        has_betas = ["betas" in group for group in copies]
        self._hidden_betas: dict[int, Sequence[float]] = {}  # by group
        for number, group in enumerate(copies):
            group["params"] = [torch.zeros(1, device="cpu")]
            group["lr"] = float(group["lr"])
            if has_betas[number] and not all(has_betas):
                self._hidden_betas[number] = group.pop("betas")
                group["momentum"] = self._hidden_betas[number][0]
        super().__init__(copies, {})
        for group in reversed(copies):
            self.defaults |= {key: value for key, value in group.items() if key != "params"}

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        pass

    def settings(self, number: int) -> Mapping[str, Any]:
        """A group's, as its own class names them."""
        group = self.param_groups[number]
        if number not in self._hidden_betas:
            return group
        _, *later_betas = self._hidden_betas[number]
        return group | {"betas": (group["momentum"], *later_betas)}
