"""Whose turn each draw is, so that every stretch of draws keeps to the shares."""

from collections.abc import Sequence

import numpy as np


def turns(shares: Sequence[float], first: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """How many of the draws before `first` each share has had, and whose the draws from `first` to `stop` are.

    A share's k-th turn is due at the time (k + 1/2) / share, and the draws take the turns in order of time, as the
    Sainte-Laguë method gives out seats. Draw n then falls within len(shares) of the time n, so only the turns around
    these draws have to be sorted.
    """
    rates = np.array(shares, dtype=np.float64)
    margin = len(rates) + 1
    surely_before = np.maximum(0, np.floor((first - margin) * rates) - 1).astype(np.int64)
    surely_after = np.where(rates > 0, np.ceil((stop + margin) * rates) + 1, 0).astype(np.int64)

    owners = np.repeat(np.arange(len(rates)), surely_after - surely_before)
    numbers = np.concatenate([np.arange(low, high) for low, high in zip(surely_before, surely_after, strict=True)])
    with np.errstate(over="ignore"):
        times = (numbers + 0.5) / rates[owners]
    in_order = owners[np.argsort(times, kind="stable")]

    skipped = first - int(surely_before.sum())
    before = surely_before + np.bincount(in_order[:skipped], minlength=len(rates))
    return before, in_order[skipped : skipped + stop - first]


def spread(count: int, sizes: Sequence[int]) -> list[int]:
    """`count` items divided in proportion to `sizes`. Each that isn't zero gets one before any gets two."""
    total = sum(sizes)
    most = [min(size, count * size // total + 1) for size in sizes]
    owners = np.repeat(np.arange(len(sizes)), most)
    times = np.concatenate([np.arange(items) / max(1, size) for items, size in zip(most, sizes, strict=True)])
    chosen = owners[np.argsort(times, kind="stable")[:count]]
    return np.bincount(chosen, minlength=len(sizes)).tolist()
