"""Thins a matrix of cases. `make test-full` runs every case, and `make test` leaves out those marked `full`."""

from itertools import product

import pytest


def thinned(cases, usual):
    """All of `cases`, for `parametrize`. `make test` runs those in `usual`."""
    cases = list(cases)
    unknown = [case for case in usual if case not in cases]
    assert not unknown, f"{unknown} are not among the cases"
    marked = []
    for case in cases:
        if case in usual:
            marked.append(case)
        elif isinstance(case, tuple):
            marked.append(pytest.param(*case, marks=pytest.mark.full))
        else:
            marked.append(pytest.param(case, marks=pytest.mark.full))
    return marked


def diagonal(*axes):
    """The fewest combinations in which every value of every axis appears. Shorter axes go round again."""
    longest = max(len(axis) for axis in axes)
    return [_case(axis[turn % len(axis)] for axis in axes) for turn in range(longest)]


def matrix(*axes, also=()):
    """Every combination of `axes`, for `parametrize`. `make test` runs their diagonal, and the cases in `also`."""
    return thinned([_case(values) for values in product(*axes)], [*diagonal(*axes), *also])


def _case(values):
    """A value that is a tuple stands for several of the test's arguments."""
    arguments = []
    for value in values:
        if isinstance(value, tuple):
            arguments.extend(value)
        else:
            arguments.append(value)
    return tuple(arguments)
