"""The recent losses and gradient norms of one kind of update, and what they say about the next."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from scaletrain.config.sections.spikes import SpikesConfig
from scaletrain.spikes.limits import may_be_a_spike, noise_limit, spike_limit


class Spike(NamedTuple):
    """A figure that is far above its window, or not finite."""

    figure: str  # "loss" or "gradient norm"
    value: float
    limit: float

    def __str__(self) -> str:
        if not math.isfinite(self.value):
            return f"its {self.figure} is not finite"
        return f"its {self.figure} is {self.value:.4g}, and the limit is {self.limit:.4g}"


@dataclass
class Rise:
    """A stretch of updates that began with a spike, or with a loss above the noise.

    It keeps the limits from before it, since the window follows a loss that climbs.
    """

    first_step: int
    noise_limit: float
    spike_limit: float
    updates: int = 0
    high_in_a_row: int = 0
    applied_spikes: list[int] = field(default_factory=list)  # steps whose spike was not skipped, and began a high loss


@dataclass
class Window:
    """Spikes stay out of the window, so that one doesn't hide the next."""

    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    spikes_in_a_row: int = 0
    rise: Rise | None = None
    has_been_sound: bool = False  # whether any update so far was no spike

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "Window":
        """From what `dataclasses.asdict` gave."""
        window = cls(**stored)
        if stored["rise"]:
            window.rise = Rise(**stored["rise"])
        return window

    def find_spike(self, loss: float, norm: float, batch_share: float, settings: SpikesConfig) -> Spike | None:
        for figure, value, recent in (("loss", loss, self.losses), ("gradient norm", norm, self.norms)):
            if not may_be_a_spike(value, recent, settings.factor):
                continue
            limit = spike_limit(recent, settings.deviations, settings.factor, batch_share)
            if not math.isfinite(value) or value > limit:
                return Spike(figure, value, limit)
        return None

    def follow_rise(
        self, step: int, loss: float, spike: Spike | None, applied: bool, adversarial: bool, settings: SpikesConfig
    ) -> None:
        """Begin, continue or end the rise. An `adversarial` loss climbs whenever its opponent gains."""
        if self.rise is None or (self.rise.updates >= settings.window and not self.rise.high_in_a_row):
            self.rise = None
            edge = noise_limit(self.losses)
            if spike is None and loss <= edge:
                return
            self.rise = Rise(step, edge, spike_limit(self.losses, settings.deviations, settings.factor))
        rise = self.rise
        rise.updates += 1
        if spike and applied and not (rise.applied_spikes and rise.high_in_a_row):
            rise.applied_spikes.append(step)

        high = spike is not None and (spike.figure == "loss" or not math.isfinite(spike.value))
        if rise.applied_spikes:  # the harm is likely, so less evidence will do
            high |= loss > rise.noise_limit
        elif not adversarial:
            high |= loss > rise.spike_limit
        if high:
            rise.high_in_a_row += 1
        else:
            rise.high_in_a_row = 0

        # Under Adam, the harm of a spike may show only after dozens of steps.
        if not (high or spike or loss > rise.noise_limit or rise.applied_spikes):
            self.rise = None

    def add(self, loss: float, norm: float, size: int) -> None:
        """Take in an update that is no spike."""
        self.losses = [*self.losses, loss][-size:]
        self.norms = [*self.norms, norm][-size:]
        self.has_been_sound = True
        self.spikes_in_a_row = 0

    def start_afresh(self) -> None:
        """A rise keeps its limits, so a loss that goes on climbing still shows."""
        self.losses = []
        self.norms = []
        self.spikes_in_a_row = 0
