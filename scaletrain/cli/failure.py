"""Prints an error once, however many ranks raise it."""

import hashlib
import os
import sys
import time
import traceback
from pathlib import Path

from scaletrain.errors import ScaletrainError


def explain(error: Exception) -> int:
    exit_code = getattr(error, "told", None) or (error.exit_code if isinstance(error, ScaletrainError) else 1)
    if hasattr(error, "told"):
        pass  # the ranks have settled among themselves who says it
    elif not _first_to_raise(error):
        time.sleep(0.5)  # the launcher ends every rank when one exits, and the first may still be printing
    elif isinstance(error, ScaletrainError):
        print(f"error: {error}", file=sys.stderr)
    else:
        traceback.print_exception(error)
        if summary := getattr(error, "summary", None):
            print(f"error: {summary}", file=sys.stderr)
    if hasattr(error, "told") or (int(os.environ.get("WORLD_SIZE", "1")) > 1 and "TORCHELASTIC_RUN_ID" in os.environ):
        from scaletrain.health.diagnosis import quit_now

        quit_now(exit_code)
    return exit_code


def _first_to_raise(error: Exception) -> bool:
    # The launcher gives each rank a file in <its temporary folder>/<attempt>/<rank>/.
    own_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if own_file.name != "error.json":
        return True
    try:
        (own_file.parent.parent / hashlib.sha256(str(error).encode()).hexdigest()).touch(exist_ok=False)
    except OSError as failure:
        return not isinstance(failure, FileExistsError)
    return True
