"""Gives the caller's process back as it was, whatever a run and the libraries under it have set."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_found: list[dict[str, str]] = []  # the environment to go back to, for each `left_as_found` in progress


@contextmanager
def left_as_found() -> Iterator[None]:
    """Puts back the environment, the warnings filters, sys.excepthook and the gradient mode."""
    hook = sys.excepthook
    environment = dict(os.environ)
    _found.append(environment)
    try:
        with warnings.catch_warnings(), torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        _found.pop()
        sys.excepthook = hook
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        for name, value in environment.items():
            if os.environ.get(name) != value:
                os.environ[name] = value


@contextmanager
def lasting() -> Iterator[None]:
    """Variables that are set in here stay set, for what happens only once in a process, such as an import."""
    before = dict(os.environ)
    try:
        yield
    finally:
        changed = {name: value for name, value in os.environ.items() if before.get(name) != value}
        for environment in _found:
            environment.update(changed)
