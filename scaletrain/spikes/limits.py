"""How far a loss or a gradient norm may rise above its recent values."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

LEAST_VALUES = 20  # fewer say too little about the noise
_SETTLED_VALUES = 40  # fewer say too little about its rare values, and a run's first steps are rough
_LEVEL_VALUES = 10  # the newest, whose median is the present level


def level(recent: Sequence[float]) -> float:
    """Where the figure stands at present."""
    return statistics.median(recent[-_LEVEL_VALUES:])


def spike_limit(recent: Sequence[float], deviations: float, factor: float, batch_share: float = 1.0) -> float:
    """A spike is above this. Each bound alone would take some healthy run's ordinary steps for spikes.

    A mean over only `batch_share` of a full batch, as at the end of an epoch, is noisier, and gets more room.
    """
    if len(recent) < LEAST_VALUES:
        return math.inf
    present = level(recent)
    deviations *= max(1, _SETTLED_VALUES / len(recent))
    bounds = [present + deviations * float(np.std(recent))]  # wide for a loss that swings, as a GAN's does
    if min(recent) >= 0:
        bounds.append(_limit_by_ratio(recent, deviations))  # wide for one near zero, with a hard batch now and then
        bounds.append(factor * present)  # wide for one that hardly moves
    return present + (max(bounds) - present) / math.sqrt(batch_share)


def may_be_a_spike(value: float, recent: Sequence[float], factor: float) -> bool:
    """A quick look, which spares nearly every step the work of `spike_limit`."""
    if not math.isfinite(value) or min(recent, default=-1) < 0:
        return True
    return value > factor * level(recent)


def noise_limit(recent: Sequence[float]) -> float:
    """The upper edge of the figure's ordinary noise: two standard deviations above its level."""
    if len(recent) < LEAST_VALUES:
        return math.inf
    if min(recent) >= 0:
        return _limit_by_ratio(recent, 2)
    return level(recent) + 2 * _noise(np.array(recent))


def _limit_by_ratio(recent: Sequence[float], deviations: float) -> float:
    """The level plus so many standard deviations of the noise, on a logarithmic scale."""
    logarithms = np.log([value for value in recent if value > 0])
    if 2 * len(logarithms) < len(recent):  # a hinge loss can be zero for long, and then any value is a jump
        return math.inf
    with np.errstate(over="ignore"):
        return float(np.exp(level(logarithms.tolist()) + deviations * _noise(logarithms)))


def _noise(values: np.ndarray) -> float:
    """The standard deviation without the trend, from the differences between neighbours."""
    return math.sqrt(np.mean(np.diff(values) ** 2) / 2)
