"""Profiles the steps that the config's `profile` names."""

from collections.abc import Collection
from pathlib import Path

import torch

from scaletrain.callback import Callback, Trainer
from scaletrain.reporting.profiling import StepProfile


class ProfileStart(Callback):
    """Starts the profiler if the next step is to be traced. It runs last, so that the trace holds that step alone."""

    def __init__(self, steps: Collection[int], device: torch.device) -> None:
        self.running: StepProfile | None = None
        self._steps = steps
        self._device = device

    def on_start(self, trainer: Trainer) -> None:
        self.after_step(trainer)

    def after_step(self, trainer: Trainer) -> None:
        if trainer.is_main and trainer.step + 1 in self._steps:
            self.running = StepProfile(trainer.step + 1, self._device)

    def discard(self) -> None:
        """For a step that didn't come, or didn't end."""
        if self.running:
            self.running.discard()
            self.running = None


class ProfileEnd(Callback):
    """Writes the trace of the step that has just ended. It runs first, for the same reason."""

    def __init__(self, start: ProfileStart, folder: Path) -> None:
        self._start = start
        self._folder = folder

    def after_step(self, trainer: Trainer) -> None:
        profile = self._start.running
        self._start.running = None
        if profile:
            profile.write(self._folder)

    def on_end(self, trainer: Trainer) -> None:
        self._start.discard()
