"""Prints an error once, however many ranks raise it."""

import hashlib
import os
import sys
import time
from pathlib import Path

from scaletrain.errors import ScaletrainError


def report(error: ScaletrainError) -> int:
    if _first_to_raise(error):
        print(f"error: {error}", file=sys.stderr, flush=True)
    else:
        time.sleep(0.5)  # the launcher ends every rank when one exits, and the first may still be printing
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "TORCHELASTIC_RUN_ID" in os.environ:
        # An orderly exit would wait for collectives that the other ranks will never join.
        sys.stdout.flush()
        os._exit(error.exit_code)
    return error.exit_code


def _first_to_raise(error: ScaletrainError) -> bool:
    # The launcher gives each rank a file in <its temporary folder>/<attempt>/<rank>/.
    own_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if own_file.name != "error.json":
        return True
    try:
        (own_file.parent.parent / hashlib.sha256(str(error).encode()).hexdigest()).touch(exist_ok=False)
    except OSError as failure:
        return not isinstance(failure, FileExistsError)
    return True
