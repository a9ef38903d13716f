"""Errors whose message is the whole story: the command line prints them without a traceback."""

import errno
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

_OUT_OF_MEMORY_PATTERN = (
    "out of memory|(can't|Cannot) allocate memory|bad_alloc|ALLOC_FAILED|could not create a primitive$"
)


class ScaletrainError(Exception):
    """Training can't go on; the message names the cause and the fix."""

    exit_code = 1


class UsageError(ScaletrainError):
    """A mistake in the config, the task or the command."""

    exit_code = 2


class DataError(ScaletrainError):
    """An example can't be loaded. Every rank raises it at the same place, so the run can still be saved."""


class OutOfMemory(ScaletrainError):
    """A rank's device or host had no room."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch and its libraries mostly raise a RuntimeError for that, which only its message gives away."""
    if isinstance(error, MemoryError | OutOfMemory):
        return True
    return isinstance(error, RuntimeError) and re.search(_OUT_OF_MEMORY_PATTERN, str(error)) is not None


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them all when none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    near = [name for name in by_lower if name.startswith(f"{wrong.lower()}_")]
    if not near:
        near = get_close_matches(wrong.lower(), by_lower, n=1)
    if near:
        return f"Did you mean {by_lower[near[0]]!r}?"
    if not by_lower:
        return "There are none."
    return f"Choose from: {abridge(list(by_lower.values()), 30)}."


def abridge(items: Sequence[str], most: int = 5) -> str:
    """The first few items for a message, such as "a, b and 3 more"."""
    text = ", ".join(items[:most])
    if len(items) > most:
        text += f" and {len(items) - most} more"
    return text


@contextmanager
def explained(action: str, kind: type[ScaletrainError] = ScaletrainError) -> Iterator[None]:
    """Turn an operating system error during `action`, such as "write to runs/a", into a plain message."""
    try:
        yield
    except OSError as error:
        message = f"Can't {action}: {error.strerror or error}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message += " The disk or quota is full: free some space and run the same command again."
        raise kind(message) from error
