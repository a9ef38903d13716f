"""An export may be a LoRA run's base. The run says so, and a later export then sets it aside instead of losing it."""

import logging
import tempfile
from contextlib import suppress
from pathlib import Path

from scaletrain.checkpoint.disk import link_or_copy

log = logging.getLogger("scaletrain")

_IN_USE = ".used-as-base"  # an empty file beside the export's weights
_KEPT = ".earlier-exports"


def note_use(folder: Path) -> None:
    with suppress(OSError):  # where this user can't write, no export of theirs can either
        (folder / _IN_USE).touch()


def is_used(folder: Path) -> bool:
    return (folder / _IN_USE).exists()


def set_aside(folder: Path) -> None:
    """Give the export's files a second name, which outlasts their replacement."""
    (folder / _KEPT).mkdir(exist_ok=True)
    kept = Path(tempfile.mkdtemp(prefix="export-", dir=folder / _KEPT))
    kept.chmod(folder.stat().st_mode)
    for file in folder.iterdir():
        if file.is_file() and not file.name.startswith("."):
            link_or_copy(file, kept / file.name)
    (folder / _IN_USE).unlink()
    log.warning("The earlier export is a LoRA run's base model, so it is kept in %s.", kept)


def kept_in(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"{_KEPT}/*"))
