"""Tells whether a base model lies in a folder that the run will outlast."""

import os
import re
import tempfile
from pathlib import Path

from scaletrain.checkpoint.base.reading import is_in_hub_cache

_MADE_BY_MKDTEMP = re.compile(r"tmp\w{8}|tmp\.\w{10}")  # Python's names, and those of the shell's mktemp


def temporary_folder_of(file: Path, run: Path) -> Path | None:
    """The temporary folder that holds `file`, unless the run would go with it, or the hub can give the file back."""
    if is_in_hub_cache(file):
        return None
    names = [tempfile.gettempdir(), "/tmp", "/dev/shm", os.environ.get("SLURM_TMPDIR")]
    roots = {Path(name).resolve() for name in names if name}
    for folder in file.parents:
        is_temporary = folder in roots or _MADE_BY_MKDTEMP.fullmatch(folder.name)
        if is_temporary and not run.resolve().is_relative_to(folder):
            return folder
    return None
