"""Prints an error once, however many ranks raise it."""

import hashlib
import os
import sys
import time
import traceback
from pathlib import Path

from scaletrain.errors import ScaletrainError


def explain(error: Exception) -> int:
    """Print `error` unless another rank does, and return the exit code. A launched rank exits here."""
    # The watchdog sets `told` to the exit code once the ranks have settled among themselves who prints the error.
    settled = hasattr(error, "told")
    if not settled:
        _print_once(error)
    exit_code = _exit_code(error)
    if settled or _is_one_of_torchruns_ranks():
        from scaletrain.health.diagnosis import quit_now

        quit_now(exit_code)
    return exit_code


def _exit_code(error: Exception) -> int:
    agreed = getattr(error, "told", None)
    if agreed:
        return agreed
    if isinstance(error, ScaletrainError):
        return error.exit_code
    return 1


def _print_once(error: Exception) -> None:
    if not _first_to_raise(error):
        time.sleep(0.5)  # the launcher ends every rank when one exits, and the first may still be printing
    elif isinstance(error, ScaletrainError):
        print(f"error: {error}", file=sys.stderr)
    else:
        traceback.print_exception(error)
        summary = getattr(error, "summary", None)
        if summary:
            print(f"error: {summary}", file=sys.stderr)


def _is_one_of_torchruns_ranks() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "TORCHELASTIC_RUN_ID" in os.environ


def _first_to_raise(error: Exception) -> bool:
    # The launcher gives each rank a file in <its temporary folder>/<attempt>/<rank>/.
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if error_file.name != "error.json":
        return True
    try:
        marker = error_file.parent.parent / hashlib.sha256(str(error).encode()).hexdigest()
        marker.touch(exist_ok=False)
    except OSError as failure:
        return not isinstance(failure, FileExistsError)
    return True
